"""Summarize a monitor's batch result on a table, by sensor and by event."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from itcore.monitoring.events import Reason
from itnet.cli.gaps import estimate_gaps
from itnet.cli.loading import SENSOR_FAULT_KINDS
from itnet.io.messages import format_count, format_largest_counts
from itnet.io.numbers import BoolArray, FloatArray
from itnet.io.reader import ParsedTable
from itnet.io.timestamps import format_timestamps
from itnet.runtime.monitoring.model import MEASUREMENT
from itnet.runtime.monitoring.monitor import Monitor
from itnet.runtime.monitoring.results import Event, Findings
from itnet.runtime.monitoring.stream import NOTES

REPAIR, KEEP = "repair", "keep"


@dataclass(frozen=True)
class LabeledEvent:
    """An event with the file's column names, local times and one-based data row numbers.

    `decision` is REPAIR if the cleaned table changes the event's cells. Otherwise it is KEEP, and `note` says why.
    """

    event: Event
    sensors: list[str]
    start: str
    end: str
    first_row: int
    last_row: int
    columns: list[int]
    decision: str
    note: str
    # False if the sensor's readings say little about its health, as for a rain gauge or a switch.
    is_checkable: bool

    @property
    def rank(self) -> tuple[bool, float]:
        """The sort key: decreasing severity, with the events of sensors that cannot be checked last."""
        return not self.is_checkable, -self.event.severity

    @property
    def rows(self) -> slice:
        """The event's indices in time order."""
        return slice(self.event.start_row, self.event.end_row + 1)

    @property
    def is_fault(self) -> bool:
        return self.event.kind in SENSOR_FAULT_KINDS

    @property
    def n_rows(self) -> int:
        return self.event.end_row - self.event.start_row + 1

    @property
    def subject(self) -> str:
        return "whole plant" if self.event.kind in ("process", "stale") else " or ".join(self.sensors)

    @property
    def period(self) -> str:
        if self.start == self.end:
            return f"at {self.start}"
        day, _, clock = self.end.partition(" ")
        end = clock if self.start.startswith(f"{day} ") else self.end
        return f"from {self.start} to {'the end' if self.event.ongoing else end}"

    @property
    def size(self) -> str:
        return "" if math.isnan(self.event.size) else _format_size(self.event.size, "+")

    @property
    def predicate(self) -> str:
        """The event's kind and size, to follow the sensor's name."""
        size = _format_size(abs(self.event.size))
        amount = f"{size} too {'high' if self.event.size > 0 else 'low'}"
        return {
            # The size of a burst is a root mean square, which has no direction.
            "spike": f"spiked {amount}" if self.n_rows == 1 else f"spiked by about {size}",
            "bias": f"read {amount}",
            "drift": f"drifted to {amount}",
            "frozen": "was frozen",
            "missing": "gave no readings",
            "process": "ran abnormally",
            "stale": "no longer matched the model",
        }[self.event.kind]

    def describe(self, sensor: str | None = None) -> str:
        """Return what happened and when, to follow the name `sensor`. The size applies only to the first sensor."""
        predicate = f"disagreed with {self.sensors[0]}" if sensor in self.sensors[1:] else self.predicate
        return f"{predicate} {self.period}" + (f" (not repaired: {self.note})" if self.note else "")

    def coincides_with(self, other: LabeledEvent) -> bool:
        """Return whether two events have the same kind and overlap by at least 80% of the longer one."""
        first, second = self.event, other.event
        overlap = min(first.end_row, second.end_row) - max(first.start_row, second.start_row) + 1
        return first.kind == second.kind and overlap >= 0.8 * max(self.n_rows, other.n_rows)

    def to_dict(self) -> dict[str, Any]:
        return {
            "sensors": self.sensors,
            "kind": self.event.kind,
            "start": self.start,
            "end": self.end,
            "first_row": self.first_row,
            "last_row": self.last_row,
            "size": None if math.isnan(self.event.size) else float(f"{self.event.size:.6g}"),
            "severity": float(f"{self.event.severity:.4g}"),
            "ongoing": self.event.ongoing,
            "note": self.note,
            "decision": self.decision,
        }


@dataclass(frozen=True)
class SensorSummary:
    """One sensor's cell counts and fault events."""

    name: str
    column: int
    n_faulty: int
    n_missing: int
    n_changed: int
    n_repaired: int
    # The gaps that could be filled, but have no reliable estimate.
    n_left_empty: int
    redundancy: float
    # By `rank`.
    faults: list[LabeledEvent]

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "faulty": self.n_faulty,
            "missing": self.n_missing,
            "changed": self.n_changed,
            "repaired": self.n_repaired,
            "left_empty": self.n_left_empty,
            "redundancy": round(self.redundancy, 4) if math.isfinite(self.redundancy) else None,
            "events": dict(Counter(fault.event.kind for fault in self.faults)),
        }


@dataclass(frozen=True)
class CheckSummary:
    """The arrays and `findings` are in time order, which may not be the file's.

    The cleaned table takes its `changed` cells from `cleaned`. `is_left_empty` marks the gaps that may be filled, but
    have no reliable estimate.
    """

    table: ParsedTable
    monitor: Monitor
    values: FloatArray
    findings: Findings
    cleaned: FloatArray
    changed: BoolArray
    is_left_empty: BoolArray

    @classmethod
    def from_table(
        cls, table: ParsedTable, monitor: Monitor, keep_gaps: bool = False, n_threads: int = 0, seed: int = 0
    ) -> CheckSummary:
        values, settings = table.values[table.time_order], monitor.detector_model.settings
        findings = monitor.check(values, times=table.ordered_times, hindsight=True, n_threads=n_threads)
        is_missing = np.isnan(values)
        changed = findings.changed & ~is_missing
        cleaned = np.where(changed, findings.rectified, values)
        is_gap = is_missing & ~table.unfillable_mask[table.time_order] & ~settings.is_protected
        is_gap &= not keep_gaps and settings.repair != "none"
        cleaned[is_gap] = estimate_gaps(
            table, monitor, findings, is_gap, n_threads=n_threads or None, random_state=seed
        )
        is_left_empty = is_gap & np.isnan(cleaned)
        # The reader has masked the sentinels that it detected: blank those without an estimate.
        changed |= is_gap & (~is_left_empty | table.sentinel_mask[table.time_order])
        return cls(table, monitor, values, findings, cleaned, changed, is_left_empty)

    @cached_property
    def is_repaired(self) -> BoolArray:
        return self.changed & ~self.findings.missing

    @cached_property
    def labeled_events(self) -> list[LabeledEvent]:
        """The events, ordered by start row."""
        table, events = self.table, self.findings.events
        boundary_rows = np.array([(event.start_row, event.end_row) for event in events], int).ravel()
        data_rows = np.arange(len(table.row_indices))[table.time_order][boundary_rows]
        rows = (table.row_indices[data_rows] + 1).tolist()
        labels = format_timestamps(table.times.local[data_rows]) if table.times else [f"row {row}" for row in rows]
        labeled_events = []
        for event, start, end, first_row, last_row in zip(events, labels[::2], labels[1::2], rows[::2], rows[1::2]):
            columns = [self._column_indices.get(key, key) for key in event.sensors]
            sensors = [table.names[column] for column in columns]
            decision, note = self._get_decision(event, columns)
            is_measurement = event.kind not in SENSOR_FAULT_KINDS or self.monitor.roles[columns[0]] == MEASUREMENT
            is_checkable = decision == REPAIR or (is_measurement and note != NOTES[Reason.NO_REDUNDANCY])
            labeled_events.append(
                LabeledEvent(event, sensors, start, end, first_row, last_row, columns, decision, note, is_checkable)
            )
        return labeled_events

    @cached_property
    def _column_indices(self) -> dict[Any, int]:
        return {name: column for column, name in enumerate(self.monitor.columns.names or ())}

    def _get_decision(self, event: Event, columns: list[int]) -> tuple[str, str]:
        """Return the decision that the cleaned table reflects, and the reason if a fault was not repaired."""
        if not columns:
            return KEEP, ""
        cells = slice(event.start_row, event.end_row + 1), columns[0]
        if event.kind == "missing":
            return REPAIR if self.changed[cells].any() else KEEP, ""
        is_repaired = self.is_repaired[cells][~self.findings.missing[cells]]
        if event.kind not in SENSOR_FAULT_KINDS:
            return REPAIR if is_repaired.size and is_repaired.all() else KEEP, ""
        if is_repaired.any():
            return REPAIR, ""
        if (self.findings.changed[cells] & ~self.findings.missing[cells]).any():
            return KEEP, "kept by --decisions"
        if event.note == "protected":
            return KEEP, self._explain_protection(columns[0])
        return KEEP, event.note or "not confirmed"

    def _explain_protection(self, column: int) -> str:
        settings, role = self.monitor.detector_model.settings, self.monitor.roles[column]
        if settings.is_protected[column]:
            return "protected"
        return f"protected: {role}" if settings.repair == "confirmed" else f"protected: --repair {settings.repair}"

    @cached_property
    def ranked_events(self) -> list[LabeledEvent]:
        """The events other than "missing", by `rank`."""
        events = [labeled_event for labeled_event in self.labeled_events if labeled_event.event.kind != "missing"]
        return sorted(events, key=lambda labeled_event: labeled_event.rank)

    @cached_property
    def sensor_summaries(self) -> list[SensorSummary]:
        """Every sensor, by the `rank` of its worst fault, then by decreasing missing count."""
        faults: dict[str, list[LabeledEvent]] = {name: [] for name in self.table.names}
        for labeled_event in self.ranked_events:
            for name in labeled_event.sensors if labeled_event.is_fault else ():
                faults[name].append(labeled_event)
        masks = (
            self.findings.faulty | self.is_repaired,
            self.findings.missing,
            self.changed,
            self.is_repaired,
            self.is_left_empty & np.isnan(self.cleaned),
        )
        n_faulty, n_missing, n_changed, n_repaired, n_left_empty = (
            np.count_nonzero(mask, axis=0).tolist() for mask in masks
        )
        records = map(
            SensorSummary,
            self.table.names,
            range(len(faults)),
            n_faulty,
            n_missing,
            n_changed,
            n_repaired,
            n_left_empty,
            self.monitor.redundancy.tolist(),
            faults.values(),
        )
        return sorted(
            records,
            key=lambda sensor: (not sensor.faults, [fault.rank for fault in sensor.faults[:1]], -sensor.n_missing),
        )

    @cached_property
    def totals(self) -> dict[str, int]:
        findings = self.findings
        n_filled = int(np.count_nonzero(self.changed & findings.missing & ~np.isnan(self.cleaned)))
        return {
            "gaps": sum(sensor.n_missing for sensor in self.sensor_summaries),
            "filled": n_filled,
            "faulty": sum(sensor.n_faulty for sensor in self.sensor_summaries),
            "repaired": sum(sensor.n_repaired for sensor in self.sensor_summaries),
            "flagged": sum(sensor.n_faulty - sensor.n_repaired for sensor in self.sensor_summaries),
            "left_empty": sum(sensor.n_left_empty for sensor in self.sensor_summaries),
            "alarm_rows": int(np.count_nonzero(findings.alarm)),
        }

    def format_left_empty(self) -> str:
        """List the sensors that have gaps without a reliable estimate, by decreasing count."""
        return format_largest_counts({sensor.name: sensor.n_left_empty for sensor in self.sensor_summaries})

    @property
    def valid_fraction(self) -> float:
        return 1 - (self.totals["gaps"] + self.totals["faulty"]) / self.values.size

    @property
    def faulty_sensors(self) -> list[SensorSummary]:
        return [sensor for sensor in self.sensor_summaries if sensor.faults]

    @cached_property
    def fault_groups(self) -> list[list[SensorSummary]]:
        """The faulty sensors, grouped where their worst faults coincide, so that one failure is reported once."""
        groups: list[list[SensorSummary]] = []
        for sensor in self.faulty_sensors:
            group = next((group for group in groups if sensor.faults[0].coincides_with(group[0].faults[0])), None)
            if group is None:
                groups.append(group := [])
            group.append(sensor)
        return groups

    def count_repaired_readings(self, event: LabeledEvent) -> int:
        return int(np.count_nonzero(self.is_repaired[event.rows, event.columns[0]]))

    def get_faults(self, decision: str) -> list[LabeledEvent]:
        """Return the sensor faults with this decision, by `rank`."""
        return [event for event in self.ranked_events if event.is_fault and event.decision == decision]

    @property
    def process_events(self) -> list[LabeledEvent]:
        """The plant-wide events, by decreasing severity."""
        return [labeled_event for labeled_event in self.ranked_events if not labeled_event.is_fault]

    @property
    def headline(self) -> str:
        if not self.faulty_sensors:
            qualifier = ", but the plant ran abnormally" if self.process_events else ""
            return f"No faults were found in {format_count(len(self.sensor_summaries), 'sensor')}{qualifier}."
        total = format_count(len(self.sensor_summaries), "sensor")
        n_repaired = sum(sensor.n_repaired > 0 for sensor in self.faulty_sensors)
        n_flagged = len(self.faulty_sensors) - n_repaired
        if not n_repaired:
            return f"{n_flagged:,} of {total} had suspect readings."
        suffix = f", and {n_flagged:,} more had suspect ones" if n_flagged else ""
        return f"{n_repaired:,} of {total} had bad readings{suffix}."


def _format_size(size: float, sign: str = "") -> str:
    """Return about three significant digits, without an exponent for ordinary magnitudes."""
    return f"{size:{sign},.0f}" if 100 <= abs(size) < 1e9 else f"{size:{sign}.3g}"
