"""Column statistics and standardization. Missing values (NaN) are ignored."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from itcore.preprocessing.sampling import compute_column_statistics
from itnet.runtime.scaling import Scaling


class ColumnSummary(NamedTuple):
    """Each field is (n_columns,). An empty column has a `mean` and `std` of NaN."""

    n_observed: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    minimum: np.ndarray
    maximum: np.ndarray


def merge_column_statistics(shard_statistics: Sequence[np.ndarray], shift: np.ndarray) -> ColumnSummary:
    """Combine the shards' results of `compute_column_statistics(values, shift)`."""
    stacked = np.array(shard_statistics)
    n_observed, total, total_of_squares = stacked[:, :3].sum(axis=0)
    with np.errstate(all="ignore"):
        offset = total / n_observed
        std = np.sqrt(np.maximum(total_of_squares / n_observed - offset**2, 0))
    return ColumnSummary(n_observed, shift + offset, std, stacked[:, 3].min(axis=0), stacked[:, 4].max(axis=0))


def summarize_columns(values: np.ndarray) -> ColumnSummary:
    """Summarize a float32 or float64 matrix. The second pass is about the mean, which avoids cancellation."""
    n_observed, total = compute_column_statistics(values, np.zeros(values.shape[1]))[:2]
    shift = total / np.maximum(n_observed, 1)
    return merge_column_statistics([compute_column_statistics(values, shift)], shift)


def compute_extremes(values: np.ndarray) -> np.ndarray:
    """Return the columns' minima and maxima, (2, n_columns); NaN if empty. It is several times faster than np.fmin."""
    statistics = compute_column_statistics(values, np.zeros(values.shape[1]))
    return np.where(statistics[0] > 0, statistics[3:], np.nan)


def fit_standard_scaling(values: np.ndarray) -> Scaling:
    """Return the scaling to zero mean and unit variance. Constant and empty columns have a scale of 1."""
    summary = summarize_columns(values)
    return Scaling(np.nan_to_num(summary.mean), np.where(summary.std > 0, summary.std, 1))


def compute_quantiles(values: np.ndarray, *levels: float) -> np.ndarray:
    """Return nearest-rank quantiles, (n_levels, n_columns), without np.nanquantile's Python loop over columns."""
    ordered = np.sort(np.array(values.T, order="C"), axis=1)
    last_index = np.maximum((~np.isnan(ordered)).sum(axis=1) - 1, 0)
    ranks = np.rint(np.outer(levels, last_index)).astype(int)
    return ordered[np.arange(len(ordered)), ranks].astype(float)
