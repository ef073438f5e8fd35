"""Flags and repairs a whole record, using the rows after each fault as well as those before it.

A live pass finds the frozen readings, and a scan of the residuals the faults that have an abrupt edge. A final live
pass without those intervals estimates them from the healthy sensors alone, and finds the remaining faults.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from itcore.monitoring.detector import Diagnostic, Status
from itcore.monitoring.events import Cell, Reason
from itcore.monitoring.repair import RepairRules
from itcore.monitoring.scan import Signature, smooth_residuals
from itnet.runtime.monitoring.constants import Constants
from itnet.runtime.monitoring.intervals import CONSTANT, Interval, find_intervals
from itnet.runtime.monitoring.model import DetectorModel
from itnet.runtime.monitoring.outputs import DetectorPass, EventRecord, Outputs, check_blocks, collect_events

FAULT_KINDS = ("spike", "bias", "drift", "frozen")
_KINDS = {
    CONSTANT: "frozen",
    Signature.SPIKE: "spike",
    Signature.OFFSET: "bias",
    Signature.RAMP: "drift",
    Signature.NOISE: "spike",
}
REACTION_ROWS = 2  # within which a change in another sensor makes an onset coincident
MIN_REACTION = 0.3  # the size of that change, as a fraction of the error's
MAX_PAUSE = 3  # rows within an event in which noise may be small by chance
MAX_INTERMITTENT_DEVIATION = 0.5  # the usual deviation over the standard deviation
MIN_UPSET_SCORE = 1.5
MIN_ROUGHNESS = 2**0.5  # of a noisy reading, relative to its estimate: the noise is at least as rough as the signal
MIN_FINAL_FALL = 1 / 3  # of an error's peak, in one row, for its end to be abrupt
MAX_MISFIT = 2.0  # in standard deviations: an offset that leaves more is replaced, not subtracted


class Hindsight(NamedTuple):
    outputs: Outputs  # each row's score and status are those of a live pass
    events: list[EventRecord]
    intervals: list[Interval]  # as the scan found them, before the other sensors' behaviour decides on their repair


def check_in_hindsight(model: DetectorModel, X: np.ndarray, stamps: np.ndarray | None, n_threads: int) -> Hindsight:
    detector = model.create_detector()
    live, intervals = check_blocks(detector, X, stamps), []
    if model.settings.time_ordered:
        intervals = find_intervals(model, X, stamps, live.flags, collect_events(detector), n_threads)
    final = DetectorPass(live, np.empty(0), collect_events(detector))
    if intervals:
        mask = np.zeros(X.shape, bool)
        for interval in intervals:
            if _has_moved(model, detector.rules, X, interval):
                mask[interval.cells] = live.flags[interval.cells] & Cell.INVALID == 0
            else:  # the final pass must see it too, or it would take the rest of the change for a new fault
                interval.reason = Reason.UNMOVED
        detector, diagnostics = model.create_detector(), np.empty((2, len(X), model.n_sensors + 1), np.float32)
        outputs = check_blocks(detector, X, stamps, diagnostics, mask.view(np.uint8))
        final = DetectorPass(outputs, diagnostics, collect_events(detector))
    review = _Review(model, detector.rules, X, stamps, live, final, intervals)
    events = [*map(review.apply_interval, intervals), *map(review.apply_event, final.events)]
    final.outputs.flags[:, -1], final.outputs.scores[:] = live.flags[:, -1], live.scores
    return Hindsight(final.outputs, _merge_events(events), intervals)


def _has_moved(model: DetectorModel, rules: RepairRules, X: np.ndarray, interval: Interval) -> bool:
    """Return whether the reading's own steps at the interval's abrupt edges can account for its error."""
    if interval.signature in (CONSTANT, Signature.NOISE):
        return True
    sensor, start, stop = interval.sensor, interval.start, interval.stop
    # A ramp is near its full size two rows before its end. If only the last row is off, that row is a spike.
    edges = [(stop - 1, stop), (stop - 2, stop) if interval.signature == Signature.RAMP else (start - 1, start)]
    steps = [
        model.profiles.measure_steps(sensor, X[edge, sensor])[0] for edge in edges if 0 <= edge[0] < edge[1] < len(X)
    ]
    return all(rules.is_sensor_step(sensor, step, abs(interval.size)) for step in steps)


class _Review:
    """Rewrites the final pass's outputs, so that the faulty cells are exactly those of the events."""

    def __init__(
        self,
        model: DetectorModel,
        rules: RepairRules,
        X: np.ndarray,
        stamps: np.ndarray | None,
        live: Outputs,
        final: DetectorPass,
        intervals: list[Interval],
    ) -> None:
        self.model, self.rules, self.X, self.diagnostics = model, rules, X, final.diagnostics
        self.was_changed = live.flags[:, :-1] & Cell.CHANGED > 0
        self.ticks = np.arange(len(X)) if stamps is None else stamps[:, 0]
        (self.expected, self.rectified), (self.std, self.z_scores) = final.outputs.values, final.outputs.measures
        self.flags = final.outputs.flags[:, :-1]
        self.was_flagged = self.flags & Cell.FAULTY > 0
        self.is_upset = np.isin(final.outputs.flags[:, -1], [Status.PROCESS, Status.STALE])
        self.is_upset &= final.outputs.scores > MIN_UPSET_SCORE
        # Several sensors that change gradually look healthy once the scan has masked all but one.
        self.was_upset = self.is_upset | (live.flags[:, -1] == Status.PROCESS) & (live.scores > MIN_UPSET_SCORE)
        self.edges: dict[int, list[tuple[int, float]]] = defaultdict(list)  # by row: sensor and scaled size
        for event in final.events:
            if event.kind in FAULT_KINDS:
                size = abs(event.size) / model.profiles.scaling.scale[event.sensors[0]]
                self.edges[event.start_row].append((event.sensors[0], size))
                self.edges[event.end_row + 1].append((event.sensors[0], size))
        for interval in intervals:
            residuals = self.diagnostics[Diagnostic.STATIC_RESIDUAL][interval.cells]
            size = np.fmax.reduce(np.abs(residuals))
            self.edges[interval.start].append((interval.sensor, size))
            self.edges[interval.stop].append((interval.sensor, size))
        is_withdrawn = self.flags & (Cell.FAULTY | Cell.INVALID) == Cell.FAULTY
        self.flags[is_withdrawn], self.rectified[is_withdrawn] = 0, X[is_withdrawn]

    def apply_interval(self, interval: Interval) -> EventRecord:
        sensor, cells = interval.sensor, interval.cells
        is_faulty = self.flags[cells] & (Cell.MISSING | Cell.INVALID) == 0
        sensors, reason = self._decide_repair(interval)
        errors = self._estimate_errors(interval) * self.model.profiles.scaling.scale[sensor]
        if interval.signature == CONSTANT and reason == Reason.CONFIRMED:
            # Replacing a constant gains nothing unless it is further off than the estimate's own error.
            is_distinct = np.nanmean(np.abs(errors) / self.std[cells]) > Constants.min_constant_error
            reason = reason if is_distinct else Reason.UNCONFIRMED
        self._flag_cells(interval.start + np.flatnonzero(is_faulty), sensors, reason, errors[is_faulty])
        size = interval.size * self.model.profiles.scaling.scale[sensor]
        size = np.nanmean(errors) if interval.signature == CONSTANT else size
        start, end = interval.start, interval.stop - 1
        times = start, end, int(self.ticks[start]), int(self.ticks[end])
        severity = interval.score + 12 * np.log1p(np.nanmax(np.abs(errors) / self.std[cells], initial=0))
        is_ongoing = interval.stop == len(self.X)
        return EventRecord(sensors, _KINDS[interval.signature], *times, float(size), severity, reason, is_ongoing)

    def apply_event(self, event: EventRecord) -> EventRecord:
        """Flag the rows of a live event in which its error is present. Repair them all if it was confirmed."""
        if event.kind not in FAULT_KINDS:
            return event
        sensor, rows = event.sensors[0], np.arange(event.start_row, event.end_row + 1)
        if event.reason == Reason.CONFIRMED and event.kind != "frozen":
            if self.was_upset[rows].mean() > 0.5:
                event = event._replace(reason=Reason.COINCIDENT)
            elif event.kind != "spike" and self._has_faded(sensor, event.start_row, event.end_row + 1):
                event = event._replace(reason=Reason.GRADUAL)
        rows = rows[self.flags[rows, sensor] & (Cell.MISSING | Cell.FAULTY) == 0]
        z_scores, was_flagged = self.z_scores[rows, sensor], self.was_flagged[rows, sensor]
        if event.kind != "spike" and was_flagged.any():
            typical = np.median(z_scores[was_flagged])
            was_flagged |= z_scores * typical > typical**2 / 2
        pauses = np.cumsum(was_flagged)
        was_flagged |= np.bincount(pauses, ~was_flagged)[pauses] <= MAX_PAUSE
        rows = rows[was_flagged & (self.was_changed[rows, sensor] | ~self.is_upset[rows])]
        self._flag_cells(rows, event.sensors, event.reason, self.z_scores[rows, sensor] * self.std[rows, sensor])
        return event

    def _decide_repair(self, interval: Interval) -> tuple[tuple[int, ...], int]:
        """Return the sensors to flag, and CONFIRMED or the reason not to repair."""
        sensor, start, stop = interval.sensor, interval.start, interval.stop
        if not self.model.repairs_faults[sensor]:
            return (sensor,), Reason.PROTECTED
        if interval.signature == CONSTANT or interval.reason == Reason.UNMOVED:
            return (sensor,), interval.reason
        if interval.signature == Signature.NOISE and not self._is_rougher_than_expected(interval):
            return (sensor,), Reason.UNMOVED
        if interval.signature == Signature.OFFSET and self._has_faded(sensor, start, stop):
            return (sensor,), Reason.GRADUAL
        if interval.rival is not None:
            return (sensor, interval.rival), Reason.AMBIGUOUS
        profiles = self.model.profiles
        rest_values = profiles.rest_values[:, sensor]
        distances = np.abs(self.X[start:stop, sensor, None] - rest_values)
        if (distances <= profiles.rest_tolerance[sensor]).any(axis=1).mean() > 0.5:
            return (sensor,), Reason.AT_REST
        is_intermittent = (
            np.isfinite(rest_values).any() and profiles.usual_deviation[sensor] < MAX_INTERMITTENT_DEVIATION
        )
        if is_intermittent and self.model.calibration.static_std[sensor] > profiles.usual_deviation[sensor] / 3:
            return (sensor,), Reason.NO_REDUNDANCY  # like a rain gauge, whose signal is its bursts
        edge = stop if interval.signature == Signature.RAMP else start
        n_rows = min(REACTION_ROWS, stop - start - 1)
        nearby = [*self.edges[row] for row in range(edge - n_rows, edge + n_rows + 1)]
        has_reaction = any(other != sensor and size > MIN_REACTION * abs(interval.size) for other, size in nearby)
        is_upset = self.is_upset if interval.signature == Signature.NOISE else self.was_upset
        is_rare_state = self.flags[interval.cells] & Cell.RARE_STATE > 0
        if has_reaction or is_rare_state.mean() >= 0.5 or is_upset[start:stop].mean() > 0.5:
            return (sensor,), Reason.COINCIDENT
        return (sensor,), Reason.CONFIRMED if self.was_changed[interval.cells].mean() > 0.5 else interval.reason

    def _has_faded(self, sensor: int, start: int, stop: int) -> bool:
        """A sensor's fault lasts, or ends abruptly. An error that decays is a disturbance of the process near it."""
        errors = np.abs(self.z_scores[start : stop + 1, sensor] * self.std[start : stop + 1, sensor])
        errors = errors[errors == errors]
        if not len(errors):
            return False
        decay, min_fall = errors[np.flatnonzero(errors >= errors.max() / 2)[-1] :], MIN_FINAL_FALL * errors.max()
        return bool(decay[-1] < min_fall and np.diff(decay).min() > -min_fall)

    def _is_rougher_than_expected(self, interval: Interval) -> bool:
        """Turbulence in the process also loosens a sensor's relation to the others, but it moves their estimate too."""
        own, expected = (
            self.model.profiles.measure_steps(interval.sensor, v[interval.cells]) for v in (self.X, self.expected)
        )
        return not np.nansum(own + 0 * expected) < MIN_ROUGHNESS * np.nansum(expected + 0 * own)

    def _estimate_errors(self, interval: Interval) -> np.ndarray:
        """Return reading minus true value, scaled: subtracting a known offset keeps more signal than replacing."""
        start, stop = max(interval.start - 1, 0), interval.stop + 1
        residuals, std = self.diagnostics[:, start:stop, interval.sensor].astype(float)
        inside, length = slice(interval.start - start, interval.stop - start), interval.stop - interval.start
        if interval.signature in (Signature.OFFSET, Signature.RAMP):
            errors = interval.size * (np.arange(1, length + 1) / length if interval.signature == Signature.RAMP else 1)
            misfit = np.abs(residuals[inside] - errors) / std[inside]
            if np.mean(misfit[misfit == misfit] ** 2) < MAX_MISFIT**2:
                return np.broadcast_to(errors, length)
        noise_variance = np.zeros(len(residuals))
        noise_variance[inside] = (interval.size / std[inside]) ** 2 if interval.signature == Signature.NOISE else 1e12
        observed = np.where(noise_variance > 0, residuals / std, np.clip(residuals / std, -3, 3))
        persistence = self.model.calibration.persistence[interval.sensor]
        return (residuals - std * smooth_residuals(observed, noise_variance, persistence))[inside]

    def _flag_cells(self, rows: np.ndarray, sensors: tuple[int, ...], reason: int, errors: np.ndarray) -> None:
        sensor = sensors[0]
        for flagged in sensors:
            self.flags[rows[self.flags[rows, flagged] & Cell.MISSING == 0], flagged] |= np.uint8(Cell.FAULTY)
        if reason == Reason.CONFIRMED:
            rows, errors = rows[errors == errors], errors[errors == errors]
            # A reading beyond the detector's range is rebuilt from its z-score, in which it is clipped.
            estimates = self.expected[rows, sensor] + self.z_scores[rows, sensor] * self.std[rows, sensor] - errors
            estimates = self.rules.limit_estimates(sensor, estimates.astype(float))
            self.expected[rows, sensor] = self.rectified[rows, sensor] = estimates
            self.z_scores[rows, sensor] = errors / self.std[rows, sensor]
            self.flags[rows, sensor] |= np.uint8(Cell.CHANGED)


def _merge_events(events: list[EventRecord]) -> list[EventRecord]:
    """Join a sensor's faults that touch, under the description of the longer. Return all in order of their start."""
    merged: list[EventRecord] = []
    latest: dict[int, int] = {}
    for event in sorted(events, key=lambda event: event.start_row):
        index = latest.get(event.sensors[0]) if event.kind in FAULT_KINDS else None
        if index is None or event.start_row > merged[index].end_row + REACTION_ROWS + 1:
            latest |= {event.sensors[0]: len(merged)} if event.kind in FAULT_KINDS else {}
            merged.append(event)
            continue
        first, last = merged[index], max(merged[index], event, key=lambda event: event.end_row)
        merged[index] = max(first, event, key=lambda event: event.end_row - event.start_row)._replace(
            start_row=first.start_row,
            start_tick=first.start_tick,
            end_row=last.end_row,
            end_tick=last.end_tick,
            severity=first.severity + event.severity,
            is_ongoing=last.is_ongoing,
        )
    return merged
