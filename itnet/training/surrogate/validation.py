"""Turn held-out predictions into an emulator's error model, its validation report and its lower bounds."""

import dataclasses
from typing import NamedTuple

import numpy as np

from itcore.surrogate.covariance import compute_squared_distances
from itcore.surrogate.uncertainty import convert_std, convert_to_weights
from itnet.runtime.surrogate.emulator import Emulator
from itnet.runtime.surrogate.runs import Validation
from itnet.runtime.surrogate.transform import apply_power
from itnet.runtime.surrogate.uncertainty import ErrorModel, moderate_variance
from itnet.runtime.table import Table
from itnet.runtime.threads import map_in_threads
from itnet.training.surrogate.gaussian_process import (
    Kernel,
    compute_held_out_residuals,
    compute_precision,
    list_shared_groups,
)
from itnet.training.surrogate.output_weights import MAX_SEPARATE_OUTPUTS, find_varying_outputs
from itnet.training.surrogate.shard import RunSample, RunSummary

MAX_RESIDUALS, MIN_RESIDUALS, RESIDUAL_CELLS = 500, 64, 1 << 20
MIN_NOISE_LEVEL = 1e-9  # below it, the variance of the process is round-off
BANDWIDTHS = (np.inf, 2.0, 1.0, 0.5, 0.25)  # in distances to the nearest run
MAX_SCORED_COLUMNS, MAX_REPORTED_CELLS = 128, 40_000
NORMAL_QUANTILE, COVERAGE = 1.96, 0.95
N_CALIBRATION_FOLDS = 5
# The COVERAGE quantile of absolute errors over their mean: between a Gaussian's 2.46 and a Laplace distribution's 3.
PRIOR_TAIL_RATIO, PRIOR_TAIL_RUNS = 2.7, 100
# The held-out errors also chose the transforms and the stack, so with n runs they are low by about this over n.
SELECTION_RUNS = 9
N_SIGN_PROBES, SIGNED_STD_COUNT, NEAR_ZERO_STD_COUNT = 256, 6.0, 0.05


class HeldOut(NamedTuple):
    """Runs, and their predicted outputs after the transforms but without the weights."""

    runs: RunSample
    predicted: np.ndarray


def fit_error_model(
    model: Emulator, held_out: HeldOut, kernel: Kernel | None, n_rows: int, n_threads: int
) -> tuple[ErrorModel, np.ndarray]:
    """Return the error model and a standard deviation for each of the first held-out rows that did not use that row.

    Without `kernel`, the model stores no inputs.
    """
    transform, n_outputs = model.data_transform, held_out.predicted.shape[1]
    rows = slice(int(np.clip(RESIDUAL_CELLS // n_outputs, MIN_RESIDUALS, MAX_RESIDUALS)))
    runs = held_out.runs.select_rows(rows)
    features, outputs = transform.scale_inputs(runs.X), apply_power(runs.Y, transform.exponents)
    residuals = np.maximum(held_out.predicted[rows], transform.floor) - outputs
    is_observed, n_features = ~np.isnan(residuals), features.shape[1]
    points, inverse_length_scale, variance = features[:0], np.full(n_features, n_features**-0.5), np.ones(len(features))
    noise_level = MIN_NOISE_LEVEL
    if kernel is not None:
        points, inverse_length_scale = features, kernel.inverse_length_scale
        noise_level = max(kernel.noise_level, MIN_NOISE_LEVEL)
        variance = _compute_held_out_variance(runs, features, kernel, noise_level)
        if len(features) < n_rows:  # the other runs make the variance between the points more even
            noise_level = max(noise_level, float(np.median(variance)))
            variance = _compute_held_out_variance(runs, features, kernel, noise_level)
    typical_variance = 0.0 if kernel is None else float(variance.mean())
    root_variance = np.sqrt(moderate_variance(variance, typical_variance))[:, None]
    residuals, scale = _normalize_residuals(residuals / root_variance, transform.sqrt_output_weight)
    is_scored = is_observed & find_varying_outputs(np.fmin.reduce(runs.Y), np.fmax.reduce(runs.Y), runs.Y.dtype)

    metric = np.zeros(n_features) if kernel is None else inverse_length_scale
    importance = scale * transform.sqrt_output_weight
    inverse_bandwidth, std = _fit_local_std(features, metric, runs.groups, residuals, importance, n_threads)
    ratios = np.where(is_scored & (std > 0), np.abs(residuals) / np.where(std > 0, std, 1), np.nan)
    folds = np.unique(runs.groups, return_inverse=True)[1] % N_CALIBRATION_FOLDS
    for fold in np.unique(folds):
        std[folds == fold] *= _compute_calibration_factor(ratios[folds != fold])
    n_groups = len(np.unique(runs.groups)) * n_rows / len(features)  # in the whole training set
    calibrated_scale = scale * _compute_calibration_factor(ratios) * (1 + SELECTION_RUNS / n_groups)
    error_variance = np.sum((calibrated_scale * transform.sqrt_output_weight) ** 2)
    extrapolation_variance = transform.layer.variance.sum() / error_variance if error_variance > 0 else 0.0
    process = points, inverse_length_scale, kernel is not None and kernel.is_squared_exponential, noise_level
    locations = np.zeros_like(features) if kernel is None else features
    variances = min(extrapolation_variance, 1e30), typical_variance
    error_model = ErrorModel(residuals, calibrated_scale, locations, inverse_bandwidth, *process, *variances)
    return error_model, std * scale * root_variance


def _compute_held_out_variance(runs: RunSample, features: np.ndarray, kernel: Kernel, noise_level: float) -> np.ndarray:
    sample = runs.convert_to_sample(features, features[:, :0])._replace(weights=np.ones(len(features)))
    kernel = kernel._replace(log_parameters=np.r_[np.log(noise_level), kernel.log_parameters[1:]])
    precision, shared_groups = compute_precision(sample, kernel), list_shared_groups(runs.groups)
    return np.maximum(compute_held_out_residuals(precision, sample.targets, shared_groups)[1], noise_level)


def _normalize_residuals(residuals: np.ndarray, sqrt_output_weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return float32 residuals with a root mean square of 1 in each column, and the columns' scales.

    A missing residual becomes 1 or -1. A column with no residual gets the largest weighted scale.
    """
    is_observed = ~np.isnan(residuals)
    counts = is_observed.sum(axis=0)
    scale = np.sqrt(np.nansum(residuals**2, axis=0) / np.maximum(counts, 1))
    scale = np.where(counts > 0, scale, (scale * sqrt_output_weight).max() / sqrt_output_weight)
    normalized = (residuals / np.where(scale > 0, scale, 1)).astype(np.float32)
    normalized[np.abs(normalized) < 1e-12] = 0  # its square would be subnormal
    normalized[~is_observed] = np.random.default_rng(0).choice([-1, 1], np.count_nonzero(~is_observed))
    return normalized, scale


def _fit_local_std(
    features: np.ndarray,
    metric: np.ndarray,
    groups: np.ndarray,
    residuals: np.ndarray,
    importance: np.ndarray,
    n_threads: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the inverse bandwidth with the best held-out Laplace likelihood, and the held-out standard deviations."""
    distances = compute_squared_distances(features * metric, features * metric)
    is_excluded = groups[:, None] == groups if len(np.unique(groups)) > 1 else np.eye(len(groups), dtype=bool)
    distances[is_excluded] = np.inf
    spacing = np.sqrt(np.median(distances.min(axis=1)))
    squares, columns = residuals**2, slice(None, None, -(-residuals.shape[1] // MAX_SCORED_COLUMNS))

    def compute_std(bandwidth: float, columns: slice) -> np.ndarray:
        weights = convert_to_weights(distances, bandwidth)
        return np.sqrt(weights @ np.ascontiguousarray(squares[:, columns]))

    def compute_loss(bandwidth: float) -> float:
        std = compute_std(bandwidth, columns) + 1e-6
        ratios = np.abs(residuals[:, columns]) / std
        return float((np.log(std).mean(axis=0) + np.log(ratios.mean(axis=0) + 1e-6)) @ importance[columns])

    bandwidths = [spacing * factor for factor in BANDWIDTHS] if spacing > 0 else [np.inf]
    bandwidth = bandwidths[np.argmin(map_in_threads(compute_loss, bandwidths, n_threads))]
    return metric / bandwidth, compute_std(bandwidth, slice(None)).astype(float)


def _compute_calibration_factor(ratios: np.ndarray) -> float:
    """Return the factor that gives COVERAGE, from absolute residuals over standard deviations, (n_rows, n_outputs)."""
    values = ratios[:, :: -(-ratios.shape[1] // MAX_SCORED_COLUMNS)]
    values = values[~np.isnan(values)]
    if not values.any():
        return 1.0
    # The Weibull plotting position is unbiased for the coverage of a new value.
    quantile, prior = np.quantile(values, COVERAGE, method="weibull"), PRIOR_TAIL_RATIO * values.mean()
    weight = len(ratios) / (len(ratios) + PRIOR_TAIL_RUNS)  # few runs give a noisy quantile
    return float(quantile**weight * prior ** (1 - weight)) / NORMAL_QUANTILE or 1.0


def find_non_negative_outputs(model: Emulator, runs: RunSample, minimum: np.ndarray) -> np.ndarray:
    """Return the outputs to clip at 0: those that no run made negative, unless that seems to be chance."""
    is_candidate = minimum >= 0
    Y = np.where(np.isnan(runs.Y), np.fmax.reduce(runs.Y), runs.Y)
    # Runs that accumulate at 0 without crossing it show a bound.
    n_near_zero = np.count_nonzero(NEAR_ZERO_STD_COUNT * Y.std(axis=0, dtype=float) > Y, axis=0)
    is_bounded = is_candidate & (n_near_zero >= max(4, 0.1 * len(Y)))
    if len(minimum) > MAX_SEPARATE_OUTPUTS and (is_bounded.any() or not is_candidate.all()):
        return is_candidate if is_candidate.all() else is_bounded  # a field is signed or bounded as a whole
    if (is_candidate & ~is_bounded & (model.data_transform.exponents == 1)).any():
        rng, shape = np.random.default_rng(0), (N_SIGN_PROBES, len(model.low))
        corners = np.where(rng.random(shape) < 0.5, model.low, model.high)
        interior = np.take_along_axis(runs.X, rng.integers(len(runs.X), size=shape), axis=0)
        probes = np.where(rng.random(shape) < np.linspace(0, 1, N_SIGN_PROBES)[:, None], corners, interior)
        predicted = model.predict_table(Table(probes), 1)
        is_candidate &= (predicted >= -SIGNED_STD_COUNT * model.compute_std(probes, predicted)).all(axis=0)
    return is_candidate | is_bounded


def summarize_validation(
    model: Emulator, held_out: HeldOut, modelled_std: np.ndarray, summary: RunSummary
) -> Validation:
    runs, predicted = held_out.runs, model.data_transform.invert_power(held_out.predicted)
    errors = np.clip(predicted - runs.Y, -1e150, 1e150)
    weights = runs.weights[:, None] * ~np.isnan(errors)
    is_varying = find_varying_outputs(np.fmin.reduce(runs.Y), np.fmax.reduce(runs.Y), runs.Y.dtype)
    with np.errstate(invalid="ignore", divide="ignore"):
        totals = weights.sum(axis=0)
        losses = np.nansum(weights * errors**2, axis=0)
        deviations = np.nansum(weights * (runs.Y - np.nansum(weights * runs.Y, axis=0) / totals) ** 2, axis=0)
        output_errors = np.sqrt(losses / totals), np.where(is_varying, np.sqrt(losses / deviations), 0 / totals)
    rmse = np.sqrt(losses.sum() / totals.sum())
    relative_error = np.sqrt(losses.sum() / deviations.sum()) if is_varying.any() else 0.0
    rows, std = slice(len(modelled_std)), np.array(modelled_std, order="C")
    convert_std(std, np.ascontiguousarray(predicted[rows]), model.data_transform.exponents)
    is_covered = (np.abs(errors[rows]) <= NORMAL_QUANTILE * std)[is_varying & (weights[rows] > 0)]
    coverage, order = is_covered.mean() if len(is_covered) else 1.0, np.argsort(runs.indices)
    run_errors = runs.indices[order], np.sqrt(np.nanmean(errors**2, axis=1))[order]
    excluded_runs = summary.diverged_indices, summary.failed_indices
    columns = np.arange(0, errors.shape[1], -(-errors.shape[1] // max(1, MAX_REPORTED_CELLS // len(errors))))
    values = (values[:, columns][order] for values in (runs.Y, predicted))
    return Validation(rmse, relative_error, *output_errors, coverage, *run_errors, *excluded_runs, columns, *values)


def clip_outputs(model: Emulator, is_non_negative: np.ndarray) -> Emulator:
    transform = dataclasses.replace(model.data_transform, is_non_negative=is_non_negative)
    return dataclasses.replace(model, data_transform=transform)
