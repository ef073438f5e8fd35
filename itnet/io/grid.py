"""Align series with their own times on common rows, and map repairs of those rows back to the readings."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from itnet.io.numbers import BoolArray, FloatArray, IndexArray
from itnet.io.options import format_duration

type Ticks = NDArray[np.int64]  # microseconds since 1970

_STEP_SECONDS = (
    *(factor * 10.0**power for power in range(-6, 0) for factor in (1, 2, 5)),
    *(unit * factor for unit in (1, 60) for factor in (1, 2, 5, 10, 15, 20, 30)),
    *(3600 * factor for factor in (1, 2, 3, 4, 6, 8, 12, 24, 168)),
)
# Sensors check each other only in rows that they share, so irregular readings get a step that fills most cells.
_MIN_COVERAGE, _MAX_STEP_FACTOR = 0.8, 6
# A larger grid must have a reading in at least this fraction of its cells.
_MAX_UNCHECKED_CELLS, _MIN_DENSITY = 10_000_000, 0.02


@dataclass(frozen=True)
class Readings:
    """One sensor's readings: for each, its raw row, its row of the grid, and its value (NaN if missing)."""

    raw_rows: IndexArray
    grid_rows: IndexArray
    values: FloatArray
    is_fillable: BoolArray

    def compute_means(self, n_rows: int) -> FloatArray:
        is_valid = ~np.isnan(self.values)
        rows, values = self.grid_rows[is_valid], self.values[is_valid]
        # Summing differences from one of a cell's readings keeps a repeated value exact.
        means = np.full(n_rows, np.nan)
        means[rows] = values
        differences = values - means[rows]
        if values.size and values.min() >= 0 and values.max() <= 360 and np.ptp(values) > 300:
            differences[np.abs(differences) > 270] = 0  # a direction that passes north
        return means + np.bincount(rows, differences, n_rows) / np.maximum(np.bincount(rows, minlength=n_rows), 1)

    def select_repaired(self, rows: IndexArray, estimates: FloatArray) -> tuple[IndexArray, FloatArray]:
        """Return the indices of the readings that the `estimates` of the grid's ascending `rows` replace, and by what.

        Of the readings that share a cell, these are the missing ones and those that cause most of its error.
        """
        indices = np.flatnonzero(np.isin(self.grid_rows, rows) & self.is_fillable)
        cells = np.searchsorted(rows, self.grid_rows[indices])
        errors, largest = np.abs(self.values[indices] - estimates[cells]), np.zeros(len(rows))
        np.fmax.at(largest, cells, errors)
        is_repaired = ~(errors < largest[cells] / 2)
        return indices[is_repaired], estimates[cells[is_repaired]]


def align_times(series_ticks: Sequence[Ticks], step: int | None) -> tuple[Ticks, list[IndexArray], int | None]:
    """Return the grid's times, each reading's row, and the step, which is None if the series share their times.

    The grid has no row for an interval without readings.
    """
    reading_count, labels = sum(map(len, series_ticks)), series_ticks
    grid = np.unique(np.concatenate(series_ticks))
    # Where the typical series is present at most of the distinct times, they are a grid already.
    if step or np.median([len(ticks) for ticks in series_ticks]) < 0.6 * len(grid):
        steps = [step] if step else _list_steps(series_ticks)
        for step in steps:
            labels = [_assign_intervals(ticks, step) * step for ticks in series_ticks]
            grid = np.unique(np.concatenate(labels))
            if np.median([_compute_coverage(ticks, grid) for ticks in labels]) >= _MIN_COVERAGE:
                break
    if len(grid) * len(series_ticks) > max(_MAX_UNCHECKED_CELLS, reading_count / _MIN_DENSITY):
        raise ValueError(
            f"{len(series_ticks):,} tags on a grid of {len(grid):,} times would be over {1 - _MIN_DENSITY:.0%} empty; "
            f"pass a longer --resample step than {format_duration(step or 1)}, or choose tags with --columns"
        )
    return grid, [np.searchsorted(grid, ticks) for ticks in labels], step


def _list_steps(series_ticks: Sequence[Ticks]) -> list[int]:
    """Return a round duration near the typical series' interval between readings, and a few longer ones."""
    intervals = [np.median(np.diff(np.unique(ticks))) for ticks in series_ticks if np.ptp(ticks)]
    if not intervals:
        return [1_000_000]
    interval = np.quantile(intervals, 0.5, method="higher")
    round_steps = [round(1e6 * seconds) for seconds in _STEP_SECONDS]
    # A clock's own interval, such as 3 minutes, is kept.
    is_exact = interval % 1e6 == 0 and 2 * intervals.count(interval) > len(intervals)
    first = int(interval) if is_exact else min(round_steps, key=lambda step: abs(np.log(step / interval)))
    return [first, *(step for step in round_steps if first < step <= _MAX_STEP_FACTOR * first)]


def _compute_coverage(labels: Ticks, grid: Ticks) -> float:
    """Return the fraction of the grid's rows, between a series' first and last, in which it has a reading."""
    rows = np.searchsorted(grid, np.unique(labels))
    return len(rows) / (rows[-1] - rows[0] + 1)


def _assign_intervals(ticks: Ticks, step: int) -> Ticks:
    """Return the index of the interval of each time."""
    phasor = np.exp(2j * np.pi * (ticks % step) / step).mean()
    if abs(phasor) < 0.7:
        return ticks // step
    # A series that is scanned once per step keeps one reading per interval, even if it jitters around a boundary.
    phase = (np.angle(phasor) / (2 * np.pi) + 0.25) % 1 - 0.25
    return (ticks + round((0.5 - phase) * step)) // step
