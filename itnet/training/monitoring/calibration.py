"""Stage 3: variances and thresholds from the residuals of rows that the models have not seen.

Each statistic's tail is measured in blocks of time. A high quantile over the blocks follows what the plant does
repeatedly, and ignores one upset. Thresholds extrapolate that tail to the false alarm rate as a Gaussian's would.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from itcore.monitoring.detector import Diagnostic
from itcore.monitoring.process import N_DISTANCES
from itcore.monitoring.scan import Signature
from itnet.runtime.monitoring.constants import Constants
from itnet.runtime.monitoring.extremes import N_PRECEDENTS, estimate_extremes
from itnet.runtime.monitoring.intervals import scan_sensors
from itnet.runtime.monitoring.model import DECAY_ROWS, UNLIMITED, Calibration, DetectorModel, SensorProfiles
from itnet.runtime.monitoring.outputs import compute_diagnostics
from itnet.runtime.threads import map_in_threads
from itnet.training.monitoring.sample import Sample, thin_rows
from itnet.training.preprocessing.scaling import compute_quantiles

MAX_BLOCKS, MIN_BLOCK_ROWS = 8, 100
LEVEL_STD = 0.23  # of the running mean of white noise
MIN_VARIANCE = 1e-8
MAX_VARIANCE_ROWS = 3000  # the thresholds, which use all rows, make up for the variances' sampling error
BODY_LEVEL = 0.9  # the quantile of a residual's size that sets its variance


class Tail(NamedTuple):
    """Which quantile of a statistic measures its tail in a block, and which quantile of the blocks counts."""

    within_block: float
    across_blocks: float
    allows_excess: bool = False  # the worst block counts instead, up to a multiple of that


VALIDATION_TAIL = Tail(0.99, 0.75, True)
SCREENING_TAIL = Tail(0.9, 0.4)  # for rows that may hold many faults


class Fold(NamedTuple):
    model: DetectorModel
    sample: Sample


def create_initial_calibration(n_sensors: int) -> Calibration:
    """Return the models' own variances, with thresholds that nothing exceeds."""
    ones = np.ones(n_sensors)
    return Calibration(
        variances=np.outer([1, 0, 1, 0], ones),
        is_memoryless=np.zeros(n_sensors, bool),
        thresholds=np.full((3, n_sensors), UNLIMITED),
        static_std=np.full(n_sensors, UNLIMITED),
        persistence=0 * ones,
        decay_exponent=0 * ones,
        precedents=np.zeros((n_sensors, Signature.N_SIGNATURES)),
        usual_distances=np.full(2, UNLIMITED),
        distance_thresholds=np.outer([0, UNLIMITED], np.ones(N_DISTANCES)),
    )


def diagnose_folds(folds: Sequence[Fold], calibration: Calibration, last: Diagnostic, n_threads: int) -> np.ndarray:
    """Return the detector's diagnostics up to `last` on the folds' rows, (last + 1, n_rows, n_sensors + 1)."""

    def diagnose_fold(fold: Fold) -> np.ndarray:
        detector = dataclasses.replace(fold.model, calibration=calibration).create_detector()
        return compute_diagnostics(detector, fold.sample.values, fold.sample.create_stamps(), last)

    parts = map_in_threads(diagnose_fold, folds, n_threads)
    return np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]


def calibrate(folds: Sequence[Fold], false_alarm_rate: float, tail: Tail, n_threads: int) -> Calibration:
    model = folds[0].model
    max_rows = MAX_VARIANCE_ROWS // len(folds)
    thinned = [
        Fold(fold_model, sample.select_rows(thin_rows(np.ones(len(sample.values), bool), max_rows)))
        for fold_model, sample in folds
    ]
    calibration = _fit_variances(diagnose_folds(thinned, model.calibration, Diagnostic.GAIN, n_threads), model, tail)
    diagnostics = diagnose_folds(folds, calibration, Diagnostic.JUMP, n_threads)
    calibration = _fit_thresholds(diagnostics, calibration, false_alarm_rate, tail, model.settings.time_ordered)
    if not model.settings.time_ordered:
        return calibration
    if tail is VALIDATION_TAIL:  # unscreened rows may hold many faults
        calibration = dataclasses.replace(calibration, extremes=estimate_extremes(diagnostics[..., :-1]))
    return _fit_precedents(diagnostics, dataclasses.replace(model, calibration=calibration), n_threads)


def _compute_block_quantiles(values: np.ndarray, *levels: float) -> np.ndarray:
    """Return each column's quantiles in each block of rows, (n_levels, n_blocks, n_columns)."""
    blocks = np.array_split(values, np.clip(len(values) // MIN_BLOCK_ROWS, 1, MAX_BLOCKS))
    return np.stack([compute_quantiles(block, *levels) for block in blocks], axis=1)


def _combine_blocks(quantiles: np.ndarray, across_blocks: float, allows_excess: bool = False) -> np.ndarray:
    typical, worst = compute_quantiles(quantiles, across_blocks, 1)
    return np.minimum(worst, Constants.max_block_excess * typical) if allows_excess else typical


def _compute_tail(values: np.ndarray, level: float, across_blocks: float, allows_excess: bool = False) -> np.ndarray:
    """Return a quantile over blocks of each column's quantile in the block. NaN for an empty column."""
    return _combine_blocks(_compute_block_quantiles(values, level)[0], across_blocks, allows_excess)


def _estimate_block_stds(values: np.ndarray, *levels: float) -> np.ndarray:
    """Return the standard deviations of the centred Gaussians that have the same tails as the blocks."""
    return _compute_block_quantiles(np.abs(values), *levels) / ndtri((1 + np.array(levels)) / 2)[:, None, None]


def _extrapolate_std(values: np.ndarray, tail: Tail) -> np.ndarray:
    """A tail that is heavier than a Gaussian's at the measured quantile is heavier still at the threshold."""
    inner, outer = _estimate_block_stds(values, BODY_LEVEL, tail.within_block)
    ratio = _combine_blocks(outer, tail.across_blocks) / (_combine_blocks(inner, tail.across_blocks) + 1e-9)
    std = _combine_blocks(outer, tail.across_blocks, tail.allows_excess)
    return std * np.clip(ratio, 1, 2) ** Constants.tail_exponent


def _fit_variances(diagnostics: np.ndarray, model: DetectorModel, tail: Tail) -> Calibration:
    profiles: SensorProfiles = model.profiles
    sensors, row = diagnostics[..., :-1], diagnostics[..., -1].T
    variances, totals = [], []
    for residual, std in (sensors[:2], sensors[2:4]):
        ratio = _combine_blocks(_estimate_block_stds(residual / std, BODY_LEVEL)[0], tail.across_blocks)
        ratio = np.nan_to_num(ratio, nan=1) ** 2
        nominal = compute_quantiles(std[:: 1 + len(std) // 500], 0.5)[0] ** 2
        # A larger variance is added, not multiplied in: it must not grow when a sensor's twin is missing.
        factor, floor = np.clip(ratio, 1e-4, 1), np.maximum(ratio - 1, 0) * nominal
        quantization = (profiles.resolution / profiles.scaling.scale) ** 2 / 12
        floor = np.maximum(floor, np.maximum(quantization - factor * nominal, MIN_VARIANCE))
        variances += [factor, floor]
        totals.append(factor * nominal + floor)
    usual = np.fmax(compute_quantiles(row[:, N_DISTANCES : N_DISTANCES + 2], 0.5)[0], 1e-3)
    centres = np.cbrt(usual[[0, 0, 1]])
    static_range = _compute_tail(np.cbrt(row[:, N_DISTANCES, None]), *tail)[0] - centres[0]
    has_innovations = np.isfinite(sensors[Diagnostic.INNOVATION]).any(axis=0) & bool(len(model.autoregression.lags))
    return dataclasses.replace(
        model.calibration,
        variances=np.array(variances),
        is_memoryless=~has_innovations | (totals[0] < 1.1 * totals[1]),
        static_std=np.sqrt(totals[0]),
        usual_distances=usual,
        distance_thresholds=np.array(
            [centres, centres + np.array([np.fmax(static_range, 1e-3), UNLIMITED, UNLIMITED])]
        ),
    )


def _fit_thresholds(
    diagnostics: np.ndarray, calibration: Calibration, false_alarm_rate: float, tail: Tail, is_time_ordered: bool
) -> Calibration:
    sensors, n_sensors = diagnostics[..., :-1], diagnostics.shape[2] - 1
    z_scores = sensors[Diagnostic.STATIC_RESIDUAL] / sensors[Diagnostic.STATIC_STD]
    stds = [
        _extrapolate_std(values, tail) for values in (z_scores, sensors[Diagnostic.LEVEL], sensors[Diagnostic.JUMP])
    ]
    # A sensor and a row each have three statistics, or one without time. The two kinds mostly alarm together.
    rate = false_alarm_rate / (3 if is_time_ordered else 1)
    distance_stds = _compute_tail(diagnostics[:N_DISTANCES, :, -1].T, *tail) / ndtri(tail.within_block)
    white_std = np.sqrt(2 / (9 * n_sensors)) * calibration.distance_thresholds[0] * [1, LEVEL_STD, LEVEL_STD]
    ranges = -ndtri(rate) * np.fmax(distance_stds, white_std)

    persistence, decay_exponent = _measure_memory(z_scores)
    thresholds = -ndtri(rate / n_sensors / 2) * np.fmax(stds, [[1], [LEVEL_STD], [1]])
    thresholds[:2] *= _compute_margin(Constants.sensor_margin, len(z_scores), decay_exponent)
    ranges[:2] *= _compute_margin(
        Constants.distance_margin, len(z_scores), _measure_memory(diagnostics[0, :, -1:] / ranges[0] * 3)[1]
    )
    return dataclasses.replace(
        calibration,
        thresholds=thresholds,
        distance_thresholds=calibration.distance_thresholds[0] + np.outer([0, 1], ranges),
        persistence=persistence,
        decay_exponent=decay_exponent,
    )


def _measure_memory(z_scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's lag-1 autocorrelation, and the exponent by which the variance of its mean decays."""
    z_scores = np.nan_to_num(z_scores).clip(-4, 4)
    power, length = np.square(z_scores).mean(axis=0, dtype=float) + 1e-9, min(DECAY_ROWS, len(z_scores))
    means = z_scores[: len(z_scores) // length * length].reshape(-1, length, z_scores.shape[1]).mean(axis=1)
    decay_exponent = -np.log(np.square(means).mean(axis=0) / power + 1e-9) / np.log(max(length, 2))
    return np.clip((z_scores[1:] * z_scores[:-1]).mean(axis=0) / power, 0, 0.999), np.clip(decay_exponent, 0, 1)


def _compute_margin(margin: float, n_rows: int, decay_exponent: np.ndarray) -> np.ndarray:
    """A statistic that wanders has shown few independent values, so later rows will exceed what it has reached."""
    return 1 + margin / np.sqrt(n_rows**decay_exponent)


def _fit_precedents(diagnostics: np.ndarray, model: DetectorModel, n_threads: int) -> Calibration:
    precedents = np.zeros((model.n_sensors, Signature.N_SIGNATURES))
    counts = np.zeros(precedents.shape, int)
    for interval in scan_sensors(model, diagnostics, np.arange(model.n_sensors), n_threads):
        key = interval.sensor, interval.signature
        counts[key] += 1
        if counts[key] == N_PRECEDENTS:
            precedents[key] = interval.score
    return dataclasses.replace(model.calibration, precedents=precedents)
