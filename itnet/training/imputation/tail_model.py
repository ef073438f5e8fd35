"""Fit the Gaussian that models correlated extreme values. See `itcore.imputation.tail_model`."""

import numpy as np
from scipy.special import gammainc

from itcore.imputation.columns import find_cells_outside
from itcore.linalg.missing_cells import MissingCells
from itcore.linalg.symmetric import compute_scatter
from itnet.runtime.imputation.base_estimators import Gaussian, TailModel
from itnet.training.imputation.cleaning import CleanData, Outliers
from itnet.training.linalg.covariance import Moments, compute_moments, invert_covariance

TAIL_Z_SCORE = 4.0
HEAVY_TAIL_Z_SCORE = 5.0  # a feature that has exceeded this is heavy-tailed
MAX_EXTRAPOLATION = 3.0  # plausible values extend to this multiple of the training extreme
MAX_Z_SCORE = 1e6  # in standard deviations of the clean data
SIGNIFICANCE_LEVEL = 0.02  # for co-occurring tail values, over all pairs of features
MIN_EVENT_SIZE = 3  # tail values in one row that are not outliers
RIDGE = 0.05  # large, because a few rows determine the covariance
N_EM_STEPS = 3


def fit_tail_model(data: CleanData, outliers: Outliers, n_threads: int) -> TailModel | None:
    """Fit `data` with its `outliers` restored. Return None unless at least two features are heavy-tailed.

    Outliers are excluded unless they belong to an event, or co-occur significantly with another feature's tail values.
    """
    features = outliers.cells % len(data.scaling.scale)
    z_scores = (outliers.values - data.scaling.centre[features]) / data.scaling.scale[features]
    is_plausible = np.abs(z_scores) <= MAX_Z_SCORE
    restored = _select_real_outliers(data, Outliers(outliers.cells[is_plausible], z_scores[is_plausible]), n_threads)
    centre, std = _compute_restored_scaling(data, restored)
    std, extremes = np.maximum(std, 1), data.extremes.copy()
    np.minimum.at(extremes[0], restored.cells % len(std), restored.values)
    np.maximum.at(extremes[1], restored.cells % len(std), restored.values)
    extremes = np.abs(extremes - centre) / std
    if np.count_nonzero(extremes.max(axis=0) > HEAVY_TAIL_Z_SCORE) < 2:
        return None
    moments = _compute_restored_moments(data, restored, RIDGE * std**2, n_threads)
    outer = MAX_EXTRAPOLATION * np.maximum(extremes, HEAVY_TAIL_Z_SCORE)
    inner = np.where(extremes > HEAVY_TAIL_Z_SCORE, TAIL_Z_SCORE, outer)
    windows = (centre + std * np.array([-outer[0], -inner[0], inner[1], outer[1]])).T
    return TailModel(Gaussian(moments.mean, invert_covariance(moments.covariance, RIDGE * std**2)[0]), std, windows)


def _compute_restored_scaling(data: CleanData, outliers: Outliers) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and std of the observed values of `data` together with the standardized `outliers`."""
    n_clean = len(data.missing.mask) - data.missing.column_counts
    features = outliers.cells % len(n_clean)
    counts, sums, squares = (np.bincount(features, outliers.values**power, len(n_clean)) for power in range(3))
    counts = np.maximum(counts + n_clean, 1)
    variance = (squares + n_clean * (data.extremes[0] < data.extremes[1])) / counts - (sums / counts) ** 2
    return sums / counts, np.sqrt(np.where(variance > 0, variance, 1))


def _select_real_outliers(data: CleanData, outliers: Outliers, n_threads: int) -> Outliers:
    if not len(outliers.cells):
        return outliers
    (n_rows, n_features), (centre, std) = data.missing.mask.shape, _compute_restored_scaling(data, outliers)
    cells = find_cells_outside(
        data.moments.imputed, centre - TAIL_Z_SCORE * std, centre + TAIL_Z_SCORE * std, n_threads
    )
    cells = np.append(outliers.cells, cells[~data.missing.mask.take(cells)])
    rows, features = np.unique(cells // n_features, return_inverse=True)[1], cells % n_features
    is_tail = np.zeros((rows.max() + 1, n_features), bool)  # only the rows with an outlier or a tail value
    count = len(outliers.cells)
    is_tail[rows[count:], features[count:]] = True
    in_event = np.bincount(rows[count:], minlength=len(is_tail)) >= MIN_EVENT_SIZE
    rows, features = rows[:count], features[:count]
    is_tail[rows, features] = np.abs(outliers.values - centre[features]) > TAIL_Z_SCORE * std[features]
    is_real = (_find_cooccurrences(is_tail, n_rows) | is_tail & in_event[:, None])[rows, features]
    return Outliers(outliers.cells[is_real], outliers.values[is_real])


def _compute_restored_moments(data: CleanData, outliers: Outliers, ridge: np.ndarray, n_threads: int) -> Moments:
    """Update the moments of `data` for the rows with `outliers`, whose missing values are estimated again."""
    n_rows, n_features = data.missing.mask.shape
    rows, indices = np.unique(outliers.cells // n_features, return_inverse=True)
    X, is_missing = data.moments.imputed[rows], data.missing.mask[rows]
    scatter = data.moments.scatter - compute_scatter(X, None, n_threads)
    X[indices, outliers.cells % n_features], is_missing[indices, outliers.cells % n_features] = outliers.values, False
    missing, uncertainty = MissingCells(is_missing), data.moments.uncertainty
    moments = compute_moments(X, uncertainty, scatter + compute_scatter(X, None, n_threads))
    for _ in range(N_EM_STEPS if len(missing.cells) else 0):
        precision = invert_covariance(moments.covariance, ridge)[0]
        change, covariance_sum = missing.update_estimates(X, moments.mean, precision, n_threads)
        moments = compute_moments(X, uncertainty + covariance_sum / n_rows, moments.scatter + change)
    return moments


def _find_cooccurrences(is_tail: np.ndarray, n_rows: int) -> np.ndarray:
    """Find the tail values whose row has another, in a feature that co-occurs with theirs by a Poisson test."""
    rows, mask = np.flatnonzero(is_tail.sum(axis=1) > 1), np.zeros_like(is_tail)
    indicators, counts = is_tail[rows].astype(float), is_tail.sum(axis=0)
    observed, expected = indicators.T @ indicators, np.outer(counts, counts) / n_rows
    np.fill_diagonal(observed, 0)
    pairs, n_tests = observed > 0, np.count_nonzero(counts) ** 2 / 2
    pairs[pairs] = gammainc(observed[pairs], expected[pairs]) * n_tests < SIGNIFICANCE_LEVEL
    mask[rows] = indicators * (indicators @ pairs) > 0
    return mask
