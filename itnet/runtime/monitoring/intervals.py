"""Finds the faulty intervals of a whole record: scans each sensor's residuals, takes the likeliest, and repeats."""

import dataclasses
from collections import defaultdict

import numpy as np

from itcore.monitoring.detector import Diagnostic
from itcore.monitoring.events import Cell, Reason
from itcore.monitoring.scan import SensorScan, Signature, transpose_diagnostics
from itnet.runtime.monitoring.constants import Constants
from itnet.runtime.monitoring.extremes import Extreme, find_repeated_maxima, measure_extremes
from itnet.runtime.monitoring.model import DetectorModel
from itnet.runtime.monitoring.outputs import EventRecord, compute_diagnostics
from itnet.runtime.threads import map_in_threads

CONSTANT = -1  # the signature of a frozen reading, which the live pass finds
GROSS_SIZE = 10  # standard deviations of the sensor: a Student-t understates how unlikely such a spike is
MAX_ROUNDS = 3
MIN_GAIN_RATIO = 2  # for a candidate to be attributed to another sensor
MIN_ECHO = 0.25  # the fraction of a candidate's gain that such a sensor must account for
CELLS_PER_TASK = 50_000
MAX_TASK_SENSORS = 16  # a cache line of each row of diagnostics
MIN_PARTIAL_CORRELATION = 0.05  # for one sensor's error to show in another's residual


@dataclasses.dataclass
class Interval:
    sensor: int
    start: int
    stop: int
    signature: int
    size: float  # scaled
    score: float
    reason: int = Reason.UNCONFIRMED
    rival: int | None = None  # another sensor that explains the same edges
    extremes: np.ndarray | float = 0  # the size of each Extreme in its error, once confirmed

    @property
    def cells(self) -> tuple[slice, int]:
        return slice(self.start, self.stop), self.sensor


def scan_sensors(model: DetectorModel, diagnostics: np.ndarray, sensors: np.ndarray, n_threads: int) -> list[Interval]:
    """Return each sensor's candidate intervals that do not overlap a likelier one, the likeliest first."""
    n_rows, calibration = diagnostics.shape[1], model.calibration
    # Scan the sharper innovation: the autoregression's, or on a curved manifold often that of the static residual.
    _, static_std, _, innovation_std = diagnostics[:4, :: 1 + n_rows // 256, :-1]
    uses_static = np.median(static_std / innovation_std, axis=0) * np.sqrt(1 - calibration.persistence**2) < 1
    own_lags = np.where(uses_static, np.outer([1, 0], calibration.persistence), model.own_lags)
    parameters = np.vstack([own_lags, calibration.decay_exponent]).T.tolist()
    constants, block_size = vars(Constants), int(np.clip(CELLS_PER_TASK // max(n_rows, 1), 4, MAX_TASK_SENSORS))

    def scan_block(first: int) -> list[Interval]:
        intervals, block = [], sensors[first : first + block_size]
        for sensor, series in zip(block.tolist(), transpose_diagnostics(diagnostics, block)):
            lag_1, lag_2, decay_exponent = parameters[sensor]
            scan = SensorScan(series, lag_1, lag_2, decay_exponent, constants, uses_static[sensor])
            intervals += _remove_overlaps(sensor, scan.find_candidates(min(Constants.flag_scores)), n_rows)
        return intervals

    n_threads = n_threads if n_rows * len(sensors) > CELLS_PER_TASK else 1
    return [*block for block in map_in_threads(scan_block, range(0, len(sensors), block_size), n_threads)]


def _remove_overlaps(sensor: int, candidates: np.ndarray, n_rows: int) -> list[Interval]:
    intervals, is_taken = [], bytearray(n_rows + 1)
    for start, stop, signature, size, score in sorted(candidates.tolist(), key=lambda fields: -fields[-1]):
        # An interval includes the jump back, which cannot also start a fault.
        if score > Constants.flag_scores[signature] and is_taken.find(1, start, stop + 1) < 0:
            is_taken[start : stop + 1] = b"\1" * (stop + 1 - start)
            intervals.append(Interval(sensor, start, stop, signature, size, score))
    return intervals


def find_intervals(
    model: DetectorModel,
    X: np.ndarray,
    stamps: np.ndarray | None,
    flags: np.ndarray,
    events: list[EventRecord],
    n_threads: int,
) -> list[Interval]:
    """Return the faulty intervals, given a live pass. They are CONFIRMED if the evidence is enough to repair them."""
    intervals, mask = _find_constant_intervals(X, flags, events), np.zeros(X.shape, bool)
    for event in events:  # a fault too long for the scan would spoil the other sensors' residuals
        if event.kind in ("bias", "drift") and event.end_row - event.start_row > Constants.max_length:
            mask[event.start_row : event.end_row + 1, event.sensors[0]] = event.reason == Reason.CONFIRMED
    sensors = np.arange(model.n_sensors)
    for _ in range(MAX_ROUNDS):
        for interval in intervals:
            mask[interval.cells] = True
        diagnostics = compute_diagnostics(
            model.create_detector(isolates=False), X, stamps, Diagnostic.GAIN, mask if mask.any() else None
        )
        rows, columns = np.divmod(np.flatnonzero(mask), model.n_sensors)
        diagnostics[Diagnostic.STATIC_RESIDUAL, rows, columns] = diagnostics[Diagnostic.GAIN, rows, columns] = np.nan
        for lag in range(3):
            diagnostics[Diagnostic.INNOVATION, np.minimum(rows + lag, len(X) - 1), columns] = np.nan
        candidates = [
            interval
            for interval in scan_sensors(model, diagnostics, sensors, n_threads)
            if interval.score
            > Constants.flag_precedent * model.calibration.precedents[interval.sensor, interval.signature]
            and not mask[interval.cells].any()
        ]
        accepted, sensors = _select_intervals(model, diagnostics, candidates)
        intervals += accepted
        if not len(sensors):
            break
    if (extremes := model.calibration.extremes) is not None:
        _unconfirm_usual_errors(model, extremes, X, diagnostics[Diagnostic.INNOVATION], intervals)
    return intervals


def _unconfirm_usual_errors(
    model: DetectorModel, limits: np.ndarray, X: np.ndarray, innovations: np.ndarray, intervals: list[Interval]
) -> None:
    """Only flag an error that the healthy sensor matches: in training, or by jumps in `X` that are no fault."""
    faults = defaultdict(list)
    for interval in intervals:
        if interval.reason == Reason.CONFIRMED or interval.signature == CONSTANT:
            faults[interval.sensor].append(interval)
    for sensor, own in faults.items():
        # Unlike another sensor's error, a jump shows in both the innovation and the reading.
        jumps = np.minimum(np.abs(innovations[1:, sensor]), model.profiles.measure_steps(sensor, X[:, sensor]))
        needs_jump = []
        for interval in own:
            is_beyond = interval.extremes > limits[:, sensor]
            is_clear = interval.signature == CONSTANT or np.delete(is_beyond, Extreme.JUMP).any()
            if not is_clear:
                needs_jump.append((interval, is_beyond[Extreme.JUMP]))
            # A sawtooth, such as a filter's pressure drop, is a series of ramps that only their jumps confirm.
            if is_clear or interval.signature != Signature.RAMP:
                jumps[max(interval.start - 1, 0) : interval.stop + 2] = 0
        usual_jump = Constants.extreme_margins[0] * find_repeated_maxima(jumps[:, None])[0, 0]
        for interval, is_jump_beyond in needs_jump:
            if not (is_jump_beyond and abs(interval.size) > usual_jump):
                interval.reason = Reason.USUAL


def _select_intervals(
    model: DetectorModel, diagnostics: np.ndarray, candidates: list[Interval]
) -> tuple[list[Interval], np.ndarray]:
    """Return the likeliest of each set of candidates that may be one error, and the sensors to scan again."""
    candidates = sorted(candidates, key=lambda interval: -interval.score)
    sensors, starts, stops = np.array([(c.sensor, c.start, c.stop) for c in candidates], int).reshape(-1, 3).T
    is_open, is_deferred = np.ones(len(candidates), bool), np.zeros(len(candidates), bool)
    accepted: list[Interval] = []
    for index, interval in enumerate(candidates):
        if not is_open[index]:
            continue
        is_overlapping = is_open & (starts <= interval.stop) & (interval.start <= stops)
        is_overlapping &= model.partial_correlations[interval.sensor, sensors] > MIN_PARTIAL_CORRELATION
        is_open &= ~is_overlapping
        if interval.signature == Signature.NOISE:
            is_same_error = np.minimum(stops, interval.stop) - np.maximum(starts, interval.start) > (stops - starts) / 2
            rows = np.arange(interval.start, interval.stop)
        else:
            is_same_error = (stops == interval.stop) | (starts == interval.start)
            edges = [interval.stop] if interval.signature == Signature.RAMP else [interval.start, interval.stop]
            rows = np.unique(np.minimum([interval.stop - 1, *edges], diagnostics.shape[1] - 1))
        is_deferred |= is_overlapping & ~is_same_error
        # A Student-t score hardly tells twin sensors apart: the Gaussian likelihood of the rows that differ does.
        rivals = [candidates[rival] for rival in np.flatnonzero(is_overlapping & is_same_error)]
        gains = np.nansum(diagnostics[Diagnostic.GAIN, rows, :-1], axis=0)
        interval = max(rivals, key=lambda rival: gains[rival.sensor])
        # An error causes its gain times the squared correlation in another sensor. Unrelated errors do not compete.
        gains *= gains * model.partial_correlations[interval.sensor] ** 2 >= MIN_ECHO * gains[interval.sensor]
        if gains.max() > MIN_GAIN_RATIO * gains[interval.sensor] + Constants.min_lead:
            continue  # an echo of another sensor's error
        precedent = model.calibration.precedents[interval.sensor, interval.signature]
        min_score = Constants.repair_scores[interval.signature] + Constants.repair_precedent * precedent
        if interval.score > min_score or (interval.signature == Signature.SPIKE and abs(interval.size) > GROSS_SIZE):
            jump = None if interval.signature == Signature.NOISE else interval.size
            interval.reason = Reason.CONFIRMED
            interval.extremes = measure_extremes(diagnostics[:, *interval.cells], jump)
        leads = gains[interval.sensor] - gains
        leads[interval.sensor] = np.inf
        if leads.min() < min(Constants.min_lead, gains[interval.sensor] / 2):
            interval.reason, interval.rival = Reason.AMBIGUOUS, int(leads.argmin())
        accepted.append(interval)
    return accepted, np.unique(sensors[is_deferred])


def _find_constant_intervals(X: np.ndarray, flags: np.ndarray, events: list[EventRecord]) -> list[Interval]:
    """Return each run that the live pass called frozen, from its first row."""
    intervals = []
    for sensor in sorted({event.sensors[0] for event in events if event.kind == "frozen"}):
        observed = np.flatnonzero(X[:, sensor] == X[:, sensor])
        run_starts = np.flatnonzero(np.diff(X[observed, sensor], prepend=np.nan, append=np.nan))
        is_frozen = flags[observed, sensor] & (Cell.FROZEN | Cell.FAULTY | Cell.INVALID) == Cell.FROZEN | Cell.FAULTY
        for run in np.unique(np.searchsorted(run_starts, np.flatnonzero(is_frozen), "right")):
            span = slice(run_starts[run - 1], run_starts[run])
            rows = observed[span]
            was_repaired = flags[rows[is_frozen[span]], sensor] & Cell.CHANGED > 0
            reason = Reason.CONFIRMED if was_repaired.mean() > 0.5 else Reason.COINCIDENT
            intervals.append(Interval(sensor, int(rows[0]), int(rows[-1]) + 1, CONSTANT, np.nan, len(rows), reason))
    return intervals
