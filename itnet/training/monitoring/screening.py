"""Finds the faults in a monitor's own training data, so that it does not learn them."""

import dataclasses
import operator
from typing import Any

import numpy as np

from itcore.monitoring.detector import Diagnostic
from itcore.monitoring.events import Cell, Reason
from itcore.monitoring.scan import Signature
from itnet.runtime.monitoring.hindsight import Hindsight, check_in_hindsight
from itnet.runtime.monitoring.intervals import Interval
from itnet.runtime.monitoring.model import DetectorModel, SensorProfiles
from itnet.runtime.threads import map_in_threads
from itnet.training.monitoring.calibration import SCREENING_TAIL, Fold, calibrate, diagnose_folds
from itnet.training.monitoring.models import ModelFitter
from itnet.training.monitoring.sample import Sample
from itnet.training.preprocessing.scaling import compute_quantiles

SCREENING_RATE = 1e-3
FAR_RANGES = 2  # beyond the central 70% of a sensor's readings, in multiples of that range
TRANSITION_ROWS = 8  # on each side of a shutdown
MIN_STEP_FRACTION = 0.7  # of a static residual's variance, for a step to be a lasting offset: the fit absorbs some
MIN_JUMP = 6
MAX_REDUNDANT_STD = 0.5  # of a static residual, in the sensor's usual deviations
MIN_RECURRING_ROWS = 16  # a shorter offset may be a transient of the process


def find_shutdowns(sample: Sample, profiles: SensorProfiles) -> np.ndarray:
    """Return the rows in which a third of the sensors, and at least three, are far from their usual range.

    A long stop widens that range, so a steady sensor that falls to half of its usual value counts as well.
    """
    values = sample.values
    low, lower, high = compute_quantiles(values[:: 1 + len(values) // 2000], 0.15, 0.35, 0.85)
    is_far = np.maximum(low - values, values - high) > FAR_RANGES * (high - low)
    is_far |= (values < lower / 2) & (high - lower < lower / 2)
    is_tested = (high > low) & (profiles.periods == 0)
    is_shutdown = is_far[:, is_tested].sum(axis=1) >= max(is_tested.sum() / 3, 3)
    return np.convolve(is_shutdown, np.ones(2 * TRANSITION_ROWS + 1))[TRANSITION_ROWS:-TRANSITION_ROWS] > 0


def find_faults(fitter: ModelFitter, sample: Sample, validation: Sample) -> tuple[np.ndarray, np.ndarray]:
    """Return the cells that are flagged, with thresholds from typical rows alone, and the confirmed ones among them.

    `validation` is `sample` without the faults that are confirmed so far. It keeps those that are only flagged, which
    may be the sensor's normal behaviour and so a precedent.
    """
    model, n_threads = fitter.fit_model(), fitter.n_threads
    model = dataclasses.replace(model, settings=dataclasses.replace(model.settings, repair="confirmed"))

    def check_sample() -> tuple[DetectorModel, Hindsight]:
        calibration = calibrate([Fold(model, validation)], SCREENING_RATE, SCREENING_TAIL, n_threads)
        calibrated = dataclasses.replace(model, calibration=calibration)
        return calibrated, check_in_hindsight(calibrated, sample.values, sample.create_stamps(), n_threads)

    def diagnose_without_adaptation() -> np.ndarray:
        calibration = dataclasses.replace(model.calibration, decay_exponent=np.ones(model.n_sensors))
        return diagnose_folds([Fold(model, sample)], calibration, Diagnostic.INNOVATION_STD, 1)

    tasks: list[Any] = [check_sample, diagnose_without_adaptation][: 1 + model.settings.time_ordered]
    (calibrated, hindsight), *diagnostics = map_in_threads(operator.call, tasks, n_threads)
    flags = hindsight.outputs.flags[:, :-1]
    is_faulty = flags & (Cell.FAULTY | Cell.CHANGED) == Cell.FAULTY | Cell.CHANGED
    for interval in hindsight.intervals:
        is_faulty[interval.cells] |= interval.signature == Signature.OFFSET and _is_clear(calibrated, interval)
    if diagnostics:
        _mark_lasting_offsets(is_faulty, model, sample, diagnostics[0][..., :-1].T)
    return is_faulty | (flags & Cell.FAULTY > 0), is_faulty


def _is_clear(model: DetectorModel, offset: Interval) -> bool:
    """Return whether the scan confirmed an offset, or the other sensors plainly contradict it.

    It then counts even if it recurs or coincides with an upset: it would widen the thresholds until it was not found.
    """
    sensor, calibration = offset.sensor, model.calibration
    is_redundant = calibration.static_std[sensor] < MAX_REDUNDANT_STD * model.profiles.usual_deviation[sensor]
    is_contradicted = abs(offset.size) > calibration.static_std[sensor] * calibration.thresholds[0, sensor]
    is_lasting = offset.stop - offset.start >= MIN_RECURRING_ROWS
    return offset.reason == Reason.CONFIRMED or (is_redundant and is_contradicted and is_lasting)


def _mark_lasting_offsets(is_faulty: np.ndarray, model: DetectorModel, sample: Sample, diagnostics: np.ndarray) -> None:
    """An offset in many of the rows is part of the fit, but begins with a jump and explains most of a residual."""
    jumps = np.nan_to_num(np.abs(diagnostics[..., Diagnostic.INNOVATION] / diagnostics[..., Diagnostic.INNOVATION_STD]))
    for sensor in np.flatnonzero((jumps.max(axis=1) > MIN_JUMP) & model.repairs_faults):
        residuals, onset = diagnostics[sensor, :, Diagnostic.STATIC_RESIDUAL], int(jumps[sensor].argmax())
        steps = np.abs(sample.values[onset] - sample.values[onset - 1]) / model.profiles.step_range[1]
        if (steps[jumps[:, onset] > jumps[sensor, onset] / 2] > steps[sensor]).any():
            continue  # it is the twin of the sensor that jumped
        second = int(np.where(np.abs(np.arange(len(residuals)) - onset) > 2, jumps[sensor], 0).argmax())
        is_usable = (residuals == residuals) & ~is_faulty[:, sensor]
        for rows in (slice(onset, None), slice(*sorted((onset, second)))) if is_usable.sum() > 2 else ():
            is_inside = np.zeros(len(residuals), bool)
            is_inside[rows] = True
            with np.errstate(all="ignore"):
                if np.corrcoef(is_inside[is_usable], residuals[is_usable])[0, 1] ** 2 > MIN_STEP_FRACTION:
                    is_faulty[rows, sensor] = True
