"""The result of reading a file: sensor values and times, with the raw cells that the writer needs."""

from collections import Counter
from dataclasses import dataclass
from enum import IntFlag
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd

from itnet.io.grid import Readings
from itnet.io.messages import format_count, format_list
from itnet.io.numbers import BoolArray, FloatArray, IndexArray
from itnet.io.raw_table import RawTable
from itnet.io.time_columns import ParsedTimes
from itnet.io.timestamps import DatetimeArray, format_timestamps

_YEAR = np.timedelta64(360, "D")


class CellFlag(IntFlag):
    UNFILLABLE = 1
    SENTINEL = 2


@dataclass(frozen=True)
class Sensor:
    """Where a sensor's readings are in the file, and how they are written."""

    name: str
    column_index: int
    decimal: str
    # The text that follows each number.
    unit: str
    # The numbers that denote a missing value.
    sentinels: list[float]
    # The times of all raw rows.
    times: ParsedTimes | None
    # None unless the table's rows are a grid, rather than the file's rows.
    readings: Readings | None = None


@dataclass(frozen=True)
class ParsedTable:
    """A table as `read_table` returns it.

    Attributes
    ----------
    values : (n_rows, n_sensors) float64, NaN if missing
        In the file's row order, or in time order if the readings were aligned on a grid.
    names : list of str
        The sensors' names.
    unfillable_mask : (n_rows, n_sensors) bool
        The missing cells that must stay as they are: status words such as OFF, and grid cells without a source row.
    times : ParsedTimes or None
        `times.local` holds each row's time as datetime64.
    notes : list of str
        What was detected or assumed.

    Examples
    --------
    >>> import itnet
    >>> itnet.datasets.simulate_plant(50).to_csv("plant.csv")
    >>> table = itnet.io.read_table("plant.csv")
    >>> table.values.shape, table.names[0]
    ((50, 12), 'TI-101')
    """

    path: Path
    raw_table: RawTable
    sensors: list[Sensor]
    values: FloatArray
    # (n_rows, n_sensors) of CellFlag.
    cell_flags: NDArray[np.uint8]
    times: ParsedTimes | None
    # Each row's index in raw_table; for a grid, that of its first reading.
    row_indices: IndexArray
    # The rows of raw_table that hold readings, and the times of all its rows: one set, or one per tag.
    is_data: BoolArray
    source_times: list[ParsedTimes]
    # Occurrences of each missing-value marker.
    missing_counts: Counter[str]
    notes: list[str]

    def __repr__(self) -> str:
        return "\n".join(self.format_summary())

    @property
    def names(self) -> list[str]:
        return [sensor.name for sensor in self.sensors]

    @property
    def sensor_indices(self) -> list[int]:
        """Each sensor's column in `raw_table`. The sensors of a long table share one."""
        return [sensor.column_index for sensor in self.sensors]

    @property
    def passthrough_indices(self) -> list[int]:
        """The columns that are copied to outputs without being modelled."""
        return sorted(set(range(len(self.raw_table.names))) - set(self.sensor_indices))

    @property
    def is_grid(self) -> bool:
        return self.sensors[0].readings is not None

    @property
    def unfillable_mask(self) -> BoolArray:
        return (self.cell_flags & np.uint8(CellFlag.UNFILLABLE)).astype(bool)

    @property
    def sentinel_mask(self) -> BoolArray:
        """The missing cells that hold a sentinel which was detected, not declared in `na_values`."""
        return (self.cell_flags & np.uint8(CellFlag.SENTINEL)).astype(bool)

    @property
    def decimal(self) -> str:
        return "," if any(sensor.decimal == "," for sensor in self.sensors) else "."

    @cached_property
    def time_order(self) -> IndexArray | slice:
        """The index that sorts the rows from oldest to newest."""
        if self.times is None:
            return slice(None)
        steps, zero = np.diff(self.times.continuous), np.timedelta64(0, "s")
        backward_steps = steps[steps < zero]
        # The end of daylight saving time repeats an hour, although the rows are in order.
        is_clock_change = (
            np.all(backward_steps >= np.timedelta64(-1, "h")) and len(backward_steps) <= 1 + steps.sum() // _YEAR
        )
        if is_clock_change or not backward_steps.size:
            return slice(None)
        rows = np.arange(len(self.row_indices))[:: -1 if len(backward_steps) > np.count_nonzero(steps > zero) else 1]
        return rows[np.argsort(self.times.continuous[rows], kind="stable")]

    def restore_file_order(self, array: np.ndarray) -> np.ndarray:
        """Return the rows of `array`, which are in `time_order`, in the order of `values`."""
        return array if isinstance(self.time_order, slice) else array[np.argsort(self.time_order)]

    @property
    def ordered_times(self) -> DatetimeArray | None:
        """The non-decreasing times of the rows in `time_order`."""
        return np.maximum.accumulate(self.times.continuous[self.time_order]) if self.times else None

    def to_frame(self) -> pd.DataFrame:
        """Return the sensors as a DataFrame in time order, as the commands pass them to a model.

        The index holds the times, if there are any; it is in UTC if the file gives zone offsets.
        """
        index = None
        if self.times:
            index = pd.DatetimeIndex(self.times.continuous[self.time_order], name="time")
            if self.times.utc_offset is not None:
                index = (index - self.times.utc_offset).tz_localize("UTC")
        return pd.DataFrame(self.values[self.time_order], index, self.names)

    def to_dict(self) -> dict[str, Any]:
        """Return the summary for ``--json``."""
        time_columns = self.times.column_indices if self.times else []
        return {
            "file": str(self.path),
            "rows": len(self.row_indices),
            "sensors": self.names,
            "time_columns": [self.raw_table.names[index] for index in time_columns],
            "other_columns": [
                self.raw_table.names[index] for index in sorted({*self.passthrough_indices} - {*time_columns})
            ],
            "gaps": dict(self.missing_counts.most_common()),
            "notes": self.notes,
        }

    def format_summary(self, noun: str = "sensor") -> list[str]:
        """Return the summary as lines of text."""
        summary = self.to_dict()
        size = f"{format_count(len(self.row_indices), 'row')} x {format_count(len(self.sensors), noun)}"
        lines = [f"Read {self.path}: {size}"]
        lines += [f"  {note}" for note in self.notes]
        if self.times:
            first, last = format_timestamps(np.array([self.times.local.min(), self.times.local.max()]))
            order = f" ({self.times.note})" if self.times.note else ""
            names = summary["time_columns"]
            label = format_list(names) if len(self.source_times) > 1 else " + ".join(names)
            lines.append(f"  time: {label}{order}, {first} to {last}")
        if summary["other_columns"]:
            lines.append(f"  carried along: {format_list(summary['other_columns'], 10)}")
        if self.missing_counts:
            kinds = (
                f"{count:,} equal to {label}" if label.lstrip("-")[0].isdigit() else f"{count:,} {label}"
                for label, count in self.missing_counts.most_common()
            )
            cell_count = sum(len(sensor.readings.values if sensor.readings else self.values) for sensor in self.sensors)
            lines.append(f"  gaps ({self.missing_counts.total() / cell_count:.1%} of cells): {format_list(kinds)}")
        return lines
