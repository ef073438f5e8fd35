"""The whole fit of a sensor monitor, from training data that is only mostly healthy."""

import dataclasses
import zlib
from typing import Any

import numpy as np

from itnet.runtime.monitoring.model import COUNTER, EMPTY, MEASUREMENT, DetectorModel
from itnet.runtime.monitoring.monitor import Monitor
from itnet.runtime.reducer import Reducer
from itnet.runtime.table import Columns
from itnet.training.monitoring import replay
from itnet.training.monitoring.calibration import VALIDATION_TAIL, calibrate
from itnet.training.monitoring.control_chart import fit_control_chart
from itnet.training.monitoring.models import CURVATURE_PENALTY, ModelFitter
from itnet.training.monitoring.network import NetworkFitter
from itnet.training.monitoring.options import MonitorOptions
from itnet.training.monitoring.profiles import fit_profiles
from itnet.training.monitoring.sample import Sample, read_sample
from itnet.training.monitoring.screening import find_faults, find_shutdowns

MIN_ROWS = 10
MAX_ROWS, MAX_CELLS = 12_000, 3_000_000  # of the sample that the models are fitted on
MIN_READINGS = 30  # with fewer, a sensor only seems to follow the others
MAX_SCREENING_ROUNDS = 2
RETRAIN_FRACTION = 0.002  # of the cells: if screening changes the flagged ones by more, the net is trained again
MIN_SCREENING_GAIN = 0.3  # the log error ratio by which a net must beat the plane, to be worth screening with


def fit_monitor(
    X: Any, times: Any, options: MonitorOptions, network: NetworkFitter, previous: Monitor | None = None
) -> Monitor:
    """With `previous`, learn its behaviour as well as that in `X`."""
    session, segments = network.session, None
    with session.phase("screen"):
        sample, columns, longest_step = read_sample(X, times, options.time_ordered)
        _check_shape(sample)
        angles = options.angles
        if previous is not None:
            sample, columns = _match_columns(sample, columns, previous.columns), previous.columns
            known = previous.detector_model.profiles.angles
            angles = dict(zip(known.columns.tolist(), known.periods.tolist()))
        settings = options.create_settings(columns)
        profiles, sample = fit_profiles(sample, columns, angles, settings.valid_ranges)
        sample = sample.subsample(min(MAX_ROWS, MAX_CELLS // columns.count))
        if previous is None and options.time_ordered:
            sample = sample.select_rows(~find_shutdowns(sample, profiles))
        sample = _drop_empty_rows(sample)
        if previous is not None:
            profiles = replay.merge_profiles(previous.detector_model.profiles, profiles)
            isolated, segments = replay.simulate_rows(previous.detector_model, network.create_rng())
            sample = isolated.append_rows(sample)

    def create_fitter(sample: Sample) -> ModelFitter:
        return ModelFitter(sample, profiles, settings, session.n_threads, segments)

    def fit_network(sample: Sample) -> Reducer:
        is_counter = profiles.has_role(COUNTER) & profiles.has_role(MEASUREMENT).any()
        return network.fit(sample._replace(values=np.where(is_counter, 0, sample.values)), columns, profiles.angles)

    # Flagged cells are not learned. Only confirmed ones are hidden from the thresholds, which would else be too tight.
    with session.phase("screen"):
        is_flagged, is_confirmed = find_faults(fitter := create_fitter(sample), sample, sample)
        fitter = create_fitter(sample.mask_cells(is_flagged)) if is_flagged.any() else fitter
    reducer = fit_network(fitter.sample)
    with session.phase("limits"):
        gain = fitter.select_curvature(reducer)
    if network.is_probe and (fitter.is_nonlinear or gain > MIN_SCREENING_GAIN):
        reducer = fit_network(fitter.sample)
        with session.phase("limits"):
            gain = fitter.select_curvature(reducer)
    for _ in range(MAX_SCREENING_ROUNDS if is_confirmed.mean() > RETRAIN_FRACTION or gain > MIN_SCREENING_GAIN else 0):
        with session.phase("screen"):
            was_flagged, validation = is_flagged, sample.mask_cells(is_confirmed)
            is_flagged, is_confirmed = find_faults(fitter.copy_with_sharpest_model(), sample, validation)
            if np.mean(is_flagged != was_flagged) < RETRAIN_FRACTION / 10:
                break
            fitter = create_fitter(sample.mask_cells(is_flagged))
        needs_training = gain > MIN_SCREENING_GAIN and abs(is_flagged.mean() - was_flagged.mean()) > RETRAIN_FRACTION
        reducer = fit_network(fitter.sample) if needs_training else reducer
        with session.phase("limits"):
            gain = fitter.select_curvature(reducer) if gain > CURVATURE_PENALTY else gain
        if not needs_training:
            break
    sample = sample.mask_cells(is_confirmed)

    with session.phase("limits"):
        calibration = calibrate(fitter.fit_folds(sample), options.false_alarm_rate, VALIDATION_TAIL, session.n_threads)
        if previous is not None:
            n_new_rows = np.count_nonzero(~sample.is_isolated)
            calibration = replay.merge_calibrations(previous.detector_model.calibration, calibration, n_new_rows)
        model = dataclasses.replace(fitter.fit_model(), calibration=calibration)
        chart = fit_control_chart(sample.values, reducer, options.false_alarm_rate, session.n_threads)
    identity = (zlib.crc32(model.row_model.precision.tobytes()), 0)
    if previous is not None:
        identity, longest_step = (previous.fingerprint, previous.revision + 1), previous.longest_step
    return Monitor(columns, chart, model, _compute_redundancy(model, sample), longest_step, *identity)


def _check_shape(sample: Sample) -> None:
    n_rows, n_sensors = sample.values.shape
    if n_sensors < 2:
        raise ValueError("X has one column (n_features=1), and a monitor checks sensors against each other")
    if n_rows < MIN_ROWS:
        raise ValueError(f"X has too few rows to set thresholds (n_samples={n_rows}); a monitor needs {MIN_ROWS}")


def _match_columns(sample: Sample, given: Columns, expected: Columns) -> Sample:
    if given.names and expected.names and set(given.names) == set(expected.names):
        return sample._replace(values=sample.values.take([given.names.index(name) for name in expected.names], axis=1))
    expected.check_same(given, "partial_fit")
    return sample


def _drop_empty_rows(sample: Sample) -> Sample:
    sample = sample.select_rows(~np.isnan(sample.values).all(axis=1))
    if (n_rows := np.count_nonzero(~sample.is_isolated)) < MIN_ROWS:
        raise ValueError(f"X has usable readings in {n_rows} rows, and a monitor needs {MIN_ROWS}")
    return sample


def _compute_redundancy(model: DetectorModel, sample: Sample) -> np.ndarray:
    ratio = (model.calibration.static_std + 1e-9) / (model.profiles.usual_deviation + 1e-9)
    n_readings = np.count_nonzero(sample.values == sample.values, axis=0)
    is_known = (n_readings >= min(MIN_READINGS, len(sample.values) / 2)) & ~model.profiles.has_role(COUNTER, EMPTY)
    return np.clip(1 - ratio**2, 0, 1) * is_known
