"""Prepare the noise model's training data: group related sensors, standardize them and mask their outliers."""

from typing import NamedTuple

import numpy as np
lazy from scipy.cluster.hierarchy import leaves_list, linkage
lazy from scipy.spatial.distance import squareform

from itcore.imputation.columns import find_cells_outside, sample_columns, standardize_rows
from itcore.linalg.missing_cells import MissingCells
from itcore.preprocessing.outliers import MAX_NORMAL_Z_SCORE, OutlierDetector
from itcore.preprocessing.sampling import compute_column_statistics
from itnet.runtime.imputation.base_estimators import Gaussian, OutlierFilter
from itnet.runtime.scaling import Scaling
from itnet.training.linalg.covariance import (
    MAX_EM_STEPS,
    Moments,
    compute_residual_variance,
    compute_shrunk_precision,
    initialize_estimates,
    run_em,
)
from itnet.training.preprocessing.scaling import ColumnSummary, compute_quantiles, merge_column_statistics

MAX_SINGLE_GROUP_SIZE = 256
MAX_GROUP_SIZE = 128  # when there are several groups
MAX_MISSING_PER_ROW, MISSING_PER_GROUP = 34, 16  # on average; a row's cost is cubic in its missing values
MAX_CLUSTERING_FEATURES, MAX_CLUSTERING_ROWS = 2048, 400
OUTLIER_THRESHOLD = 6.0  # in conditional standard deviations
CANDIDATE_THRESHOLD = 5.0  # lower, because spikes in the training data inflate those standard deviations
MAX_PASSES, EM_STEPS_PER_PASS = 8, 2
MIN_CLUSTER_DISTANCE = 3  # from the central 70% of a feature's values, in multiples of that range
MIN_CLUSTER_FRACTION = 0.02
MIN_DEVIATION_COUNT, MAX_DEVIATION_RATIO = 3, 50  # the ratio is to the median deviation
MIN_RIDGE = 1e-3
QUANTILE_LEVELS, MAX_QUANTILE_ROWS = (0.15, 0.35, 0.5, 0.65, 0.85), 500


class RawData(NamedTuple):
    values: np.ndarray  # C-contiguous float64; NaN if missing
    quantiles: np.ndarray  # (len(QUANTILE_LEVELS), n_features)
    summary: ColumnSummary

    def select_columns(self, columns: np.ndarray) -> RawData:
        """The result has its own copy of the values."""
        summary = ColumnSummary(*(field[columns] for field in self.summary))
        return RawData(self.values.take(columns, axis=1), self.quantiles.take(columns, axis=1), summary)


class CleanData(NamedTuple):
    scaling: Scaling
    missing: MissingCells  # including the outliers
    moments: Moments  # of the standardized rows
    residual_variance: np.ndarray  # of each feature, regressed on the others
    extremes: np.ndarray  # (2, n_features), standardized


class Outliers(NamedTuple):
    cells: np.ndarray  # ascending flat indices
    values: np.ndarray


def describe_data(values: np.ndarray) -> RawData:
    quantiles = compute_quantiles(sample_columns(values, MAX_QUANTILE_ROWS), *QUANTILE_LEVELS)
    return RawData(values, quantiles, _summarize_values(values, quantiles))


def _summarize_values(values: np.ndarray, quantiles: np.ndarray) -> ColumnSummary:
    """Sums about the median do not cancel, so one pass suffices."""
    median = quantiles[len(quantiles) // 2]
    return merge_column_statistics([compute_column_statistics(values, median)], median)


def group_sensors(values: np.ndarray, columns: np.ndarray) -> list[np.ndarray]:
    """Partition `columns` into groups of correlated sensors, so that the cost is linear in their number."""
    sample = values[:: -(-len(values) // MAX_CLUSTERING_ROWS)].take(columns, axis=1)
    n_features, missing_fraction = len(columns), np.isnan(sample).mean()
    if n_features <= MAX_SINGLE_GROUP_SIZE and missing_fraction * n_features <= MAX_MISSING_PER_ROW:
        return [columns]
    max_size = int(np.clip(MISSING_PER_GROUP / (missing_fraction + 1e-9), MAX_GROUP_SIZE // 3, MAX_GROUP_SIZE))
    chunks = np.array_split(np.arange(n_features), -(-n_features // MAX_CLUSTERING_FEATURES))
    return [columns[chunk[group]] for chunk in chunks for group in split_by_correlation(sample[:, chunk], max_size)]


def split_by_correlation(sample: np.ndarray, max_size: int) -> list[np.ndarray]:
    """Order the columns by hierarchical clustering on rank correlation, and cut where neighbours differ most."""
    ranks = _compute_centred_ranks(np.array(sample.T, order="C"))
    ranks /= np.maximum(np.linalg.norm(ranks, axis=1, keepdims=True), 1)
    distances = np.maximum(1 - np.abs(ranks @ ranks.T), 0)
    order = leaves_list(linkage(squareform(distances, checks=False), "average"))
    neighbour_distances, groups = distances[order[:-1], order[1:]], []
    while len(order) > max_size:
        cuts = np.arange(max_size // 2, max_size) + 1
        # A small group has few predictors, so only a clear boundary justifies one.
        shortfalls = 1 - np.minimum(cuts, len(order) - cuts) / max_size
        cut = cuts[(neighbour_distances[cuts - 1] - shortfalls**2).argmax()]
        groups.append(np.sort(order[:cut]))
        order, neighbour_distances = order[cut:], neighbour_distances[cut:]
    return [*groups, np.sort(order)]


def _compute_centred_ranks(values: np.ndarray) -> np.ndarray:
    """Rank each row, with ties averaged and 0 for NaN. Importing scipy.stats would take longer than most fits."""
    is_missing, positions = np.isnan(values), np.arange(values.shape[1], dtype=np.float32)
    values = np.where(is_missing, np.inf, values)
    order = values.argsort()
    is_step = np.ones((len(values), len(positions) + 1), bool)
    ordered = np.take_along_axis(values, order, 1)
    is_step[:, 1:-1] = ordered[:, 1:] != ordered[:, :-1]
    first = np.maximum.accumulate(is_step[:, :-1] * positions, axis=1)
    n_after_last = np.maximum.accumulate(is_step[:, :0:-1] * positions, axis=1)[:, ::-1]
    ranks = np.empty(values.shape, np.float32)
    np.put_along_axis(ranks, order, (first - n_after_last + is_missing.sum(axis=1, keepdims=True)) / 2, 1)
    return ranks * ~is_missing


def clean_data(raw: RawData, n_threads: int) -> tuple[CleanData, Outliers]:
    """Mask outlier candidates while that halves some feature's noise, then restore those that the filter accepts.

    The outliers in `raw.values` are overwritten with NaN.
    """
    values, n_features = raw.values, raw.values.shape[1]
    data, intermittent = _standardize_data(values, raw.summary, None, n_threads), _IntermittentFeatures(raw)
    cells, originals = np.empty(0, np.intp), np.empty(0)
    for _ in range(MAX_PASSES):
        candidates = np.union1d(_find_spikes(values, data, n_threads), _find_outlier_clusters(raw, data, n_threads))
        candidates = candidates[~intermittent.is_typical(candidates)]
        if not len(candidates):
            break
        cells, originals = np.append(cells, candidates), np.append(originals, values.take(candidates))
        values.put(candidates, np.nan)
        previous, summary = data, _summarize_values(values, raw.quantiles)
        data = _standardize_data(values, summary, previous, n_threads, EM_STEPS_PER_PASS)
        if (_compute_noise_variance(previous) < 2 * _compute_noise_variance(data)).all():
            break
    if not len(cells):
        return data, Outliers(cells, originals)
    values.put(cells, originals)
    rows = np.unique(cells // n_features)
    found = fit_outlier_filter(data).compiled.find_outliers(
        values[rows], data.scaling.centre, data.scaling.scale, n_threads
    )
    found = rows[found // n_features] * n_features + found % n_features
    found = found[data.missing.mask.take(found)]
    outliers = Outliers(found, values.take(found))
    values.put(found, np.nan)
    return _standardize_data(values, _summarize_values(values, raw.quantiles), data, n_threads), outliers


def _find_spikes(values: np.ndarray, data: CleanData, n_threads: int) -> np.ndarray:
    centre, scale = data.scaling.centre, data.scaling.scale
    detector = OutlierDetector(
        data.moments.mean, _compute_filter_precision(data), CANDIDATE_THRESHOLD, np.zeros_like(data.extremes)
    )
    spikes = detector.find_outliers(values, centre, scale, n_threads)
    # Two spikes in one row can look consistent, so include values of about the size of the feature's detected spikes.
    features, limits = spikes % len(scale), np.zeros(len(scale))
    np.maximum.at(limits, features, 2 * np.abs(values.take(spikes) - centre[features]))
    radius = np.where(limits > CANDIDATE_THRESHOLD * scale, CANDIDATE_THRESHOLD * scale, np.inf)
    if not (np.abs(data.extremes) * scale > radius).any():
        return spikes
    cells = find_cells_outside(values, centre - radius, centre + radius, n_threads)
    features = cells % len(scale)
    return np.append(spikes, cells[np.abs(values.take(cells) - centre[features]) < limits[features]])


def _find_outlier_clusters(raw: RawData, data: CleanData, n_threads: int) -> np.ndarray:
    """Find distant values of poorly predicted features that are too frequent for a z-score, such as a week of -999."""
    low, high = raw.quantiles[0], raw.quantiles[-1]
    margin = np.where((data.residual_variance > 0.5) & (high > low), MIN_CLUSTER_DISTANCE * (high - low), np.inf)
    minimum, maximum = data.scaling.inverse_transform(data.extremes)
    if not ((minimum < low - margin) | (maximum > high + margin)).any():
        return np.empty(0, np.intp)
    cells = find_cells_outside(raw.values, low - margin, high + margin, n_threads)
    features = cells % len(low)
    return cells[np.bincount(features)[features] > MIN_CLUSTER_FRACTION * len(raw.values)]


class _IntermittentFeatures:
    """Mostly constant features, such as rainfall, in which a typical deviation from the constant is no outlier."""

    def __init__(self, raw: RawData) -> None:
        self.values = raw.values
        _, low, self.baselines, high, _ = raw.quantiles
        self.is_pending = (low == self.baselines) | (high == self.baselines)
        self.limits = np.zeros(len(low))

    def is_typical(self, cells: np.ndarray) -> np.ndarray:
        """Call this before any of the `cells` are masked: a feature's limit is computed on its first use."""
        features = cells % len(self.limits)
        for feature in np.unique(features[self.is_pending[features]]):
            deviations = np.abs(self.values[:, feature] - self.baselines[feature])
            non_zero = np.sort(deviations[deviations > 0])
            if MIN_DEVIATION_COUNT <= len(non_zero) < np.count_nonzero(deviations == 0):
                self.limits[feature] = MAX_DEVIATION_RATIO * non_zero[len(non_zero) // 2]
            self.is_pending[feature] = False
        return np.abs(self.values.take(cells) - self.baselines[features]) < self.limits[features]


def fit_outlier_filter(data: CleanData) -> OutlierFilter:
    return OutlierFilter(Gaussian(data.moments.mean, _compute_filter_precision(data)), OUTLIER_THRESHOLD, data.extremes)


def _compute_filter_precision(data: CleanData) -> np.ndarray:
    return compute_shrunk_precision(
        data.moments.covariance, data.moments.n_rows, min_ridge=MIN_RIDGE, residual_variance=data.residual_variance
    )


def _compute_noise_variance(data: CleanData) -> np.ndarray:
    """Return each feature's residual variance in the user's units."""
    return (data.residual_variance + MIN_RIDGE) * data.scaling.scale**2


def _standardize_data(
    values: np.ndarray,
    summary: ColumnSummary,
    previous: CleanData | None,
    n_threads: int,
    max_em_steps: int = MAX_EM_STEPS,
) -> CleanData:
    """Standardize `values` and fit their Gaussian. EM starts from the `previous` estimates, and overwrites them."""
    is_non_constant, is_observed = (summary.maximum > summary.minimum) & (summary.std > 0), summary.n_observed > 0
    scale = np.where(is_non_constant, summary.std, 1 if previous is None else previous.scaling.scale)
    scaling, missing = Scaling(np.where(is_observed, summary.mean, 0), scale), MissingCells(np.isnan(values))
    if previous is None:
        imputed = np.empty(values.shape)
        standardize_rows(values, scaling.centre, scale, imputed, n_threads)
        uncertainty = initialize_estimates(imputed, missing, n_threads)
    else:
        imputed, features = previous.moments.imputed, missing.cells % len(scale)
        gains, offsets = previous.scaling.scale / scale, scaling.transform(previous.scaling.centre)
        estimates = imputed.take(missing.cells) * gains.take(features) + offsets.take(features)
        estimates = estimates.clip(-MAX_NORMAL_Z_SCORE, MAX_NORMAL_Z_SCORE) * previous.missing.mask.take(missing.cells)
        standardize_rows(values, scaling.centre, scale, imputed, n_threads)
        imputed.put(missing.cells, estimates)
        gains = np.minimum(gains, 1) * (missing.column_counts > 0)  # a larger gain would keep the outliers' variance
        uncertainty = previous.moments.uncertainty * gains[:, None] * gains
    moments = run_em(imputed, uncertainty, missing, n_threads, max_em_steps)
    extremes = np.where(is_observed, scaling.transform(np.array([summary.minimum, summary.maximum])), 0)
    return CleanData(scaling, missing, moments, compute_residual_variance(moments.covariance, len(values)), extremes)
