"""Mean, covariance and precision estimates from scaled rows with missing values (NaN)."""

from typing import NamedTuple

import numpy as np

from itcore.linalg.missing_cells import MissingCells
from itcore.linalg.symmetric import JITTER, compute_scatter, invert_covariances
from itcore.linalg.symmetric import compute_residual_variance as compute_residual_variance
from itnet.training.linalg.regression import fit_bayesian_ridge

MAX_EM_STEPS = 30
EM_TOLERANCES = 0.04, 0.01  # on the relative change in a column's precision, and in its variance
EM_SHRINKAGE = 0.3
MIN_WARM_START_ROWS = 250
SPARSE_FRACTION = 0.3  # a column is sparse below this fraction of the largest count of observed values


class Moments(NamedTuple):
    mean: np.ndarray
    covariance: np.ndarray  # without shrinkage
    imputed: np.ndarray  # the rows, with conditional means for missing values
    uncertainty: np.ndarray  # mean conditional covariance of the missing values; included in `covariance`
    scatter: np.ndarray  # the sum of [x, 1]' [x, 1] over the rows that are included

    @property
    def n_rows(self) -> float:
        return self.scatter[-1, -1]

    def exclude_rows(self, rows: np.ndarray, n_threads: int = 0) -> Moments:
        """Return the moments without the `rows` (indices), and without repeating EM. `imputed` keeps all rows."""
        scatter = self.scatter - compute_scatter(self.imputed, rows, n_threads)
        return compute_moments(self.imputed, self.uncertainty, scatter)


def compute_moments(imputed: np.ndarray, uncertainty: np.ndarray, scatter: np.ndarray | None = None) -> Moments:
    """`scatter` is that of `imputed` by default."""
    if scatter is None:
        scatter = compute_scatter(np.ascontiguousarray(imputed, float))
    averages = scatter / scatter[-1, -1]
    mean = averages[-1, :-1]
    return Moments(mean, averages[:-1, :-1] - mean[:, None] * mean + uncertainty, imputed, uncertainty, scatter)


def invert_covariance(covariance: np.ndarray, ridge: np.ndarray | float = 0.0) -> tuple[np.ndarray, float]:
    """Return the inverse of `covariance + diag(ridge)`, and the log determinant of that inverse."""
    ridges = np.zeros((1, len(covariance))) + ridge
    precisions, log_determinants = invert_covariances(np.ascontiguousarray(covariance, float)[None], ridges)
    return precisions[0], float(log_determinants[0])


def compute_shrunk_precision(
    covariance: np.ndarray,
    n_rows: float,
    strength: float = 2.0,
    min_ridge: float = 0.0,
    residual_variance: np.ndarray | None = None,
) -> np.ndarray:
    """Invert with a ridge proportional to each column's residual variance, which preserves collinear columns."""
    if residual_variance is None:
        residual_variance = compute_residual_variance(covariance, n_rows)
    return invert_covariance(covariance, min_ridge + strength * len(covariance) / n_rows * residual_variance)[0]


def fit_gaussian(
    rows: np.ndarray, guess: np.ndarray | None = None, threads: int = 0, max_steps: int = MAX_EM_STEPS
) -> Moments:
    """Estimate the moments of centred rows by EM. An initial `guess` at the missing values saves iterations."""
    missing, imputed = MissingCells(np.isnan(rows)), np.array(rows, float, order="C")
    if guess is None:
        uncertainty = initialize_estimates(imputed, missing, threads)
    else:
        uncertainty = np.zeros((rows.shape[1],) * 2)
        imputed.put(missing.cells, np.nan_to_num(guess.take(missing.cells)))
    return run_em(imputed, uncertainty, missing, threads, max_steps)


def initialize_estimates(rows: np.ndarray, missing: MissingCells, n_threads: int) -> np.ndarray:
    """Overwrite the NaNs of centred `rows` with estimates from which EM converges fast. Return their uncertainty."""
    n_rows, n_columns = rows.shape
    uncertainty, is_dense = np.zeros((n_columns, n_columns)), ~find_sparse_columns(missing)
    if not is_dense.all():
        dense = fit_gaussian(rows.compress(is_dense, axis=1), threads=n_threads)
        rows.put(missing.cells, 0)
        rows[:, is_dense], uncertainty[np.ix_(is_dense, is_dense)] = dense.imputed, dense.uncertainty
    elif len(missing.cells) and n_rows - missing.column_counts.max() > 4 * max(MIN_WARM_START_ROWS, 4 * n_columns):
        sample = fit_gaussian(rows[::4], threads=n_threads)
        rows.put(missing.cells, 0)
        precision = compute_shrunk_precision(sample.covariance, sample.n_rows, EM_SHRINKAGE)
        uncertainty = missing.update_estimates(rows, sample.mean, precision, n_threads)[1] / n_rows
    else:
        rows.put(missing.cells, 0)
    return uncertainty


def run_em(
    imputed: np.ndarray, uncertainty: np.ndarray, missing: MissingCells, n_threads: int, max_steps: int = MAX_EM_STEPS
) -> Moments:
    """Estimate the moments of centred rows from initial estimates of their `missing` cells, and update those."""
    n_rows = len(imputed)
    if (is_sparse := find_sparse_columns(missing)).any():
        variances = _regress_sparse_columns(imputed, missing, is_sparse)
        uncertainty = uncertainty * np.outer(~is_sparse, ~is_sparse) + np.diag(variances)
    moments, previous = compute_moments(imputed, uncertainty, compute_scatter(imputed, None, n_threads)), np.inf
    for _ in range(max_steps if len(missing.cells) else 0):
        precision = compute_shrunk_precision(moments.covariance, n_rows, EM_SHRINKAGE)
        current = np.log([precision.diagonal(), moments.covariance.diagonal() + JITTER])
        if (np.abs(current - previous).max(axis=1) < EM_TOLERANCES).all():
            break
        change, covariance_sum = missing.update_estimates(imputed, moments.mean, precision, n_threads)
        moments, previous = compute_moments(imputed, covariance_sum / n_rows, moments.scatter + change), current
    return moments


def count_refit_steps(missing: MissingCells) -> int:
    """Return the EM steps needed after a small change. Each multiplies the error by about the missing fraction."""
    return 1 + 8 * len(missing.cells) // missing.mask.size


def find_sparse_columns(missing: MissingCells) -> np.ndarray:
    """Return a mask of the rarely observed columns, such as lab values."""
    n_observed = len(missing.mask) - missing.column_counts
    return n_observed < SPARSE_FRACTION * n_observed.max()


def _regress_sparse_columns(imputed: np.ndarray, missing: MissingCells, is_sparse: np.ndarray) -> np.ndarray:
    """Estimate the sparse columns from the others, for which EM would need hundreds of iterations.

    Return each column's mean variance of these estimates.
    """
    variances = np.zeros(len(is_sparse))
    for column in np.flatnonzero(is_sparse):
        is_missing, coefficients = missing.mask[:, column], np.zeros(len(is_sparse))
        observed = imputed.compress(~is_missing, axis=0)
        intercept, coefficients[~is_sparse], variance = fit_bayesian_ridge(observed[:, ~is_sparse], observed[:, column])
        np.copyto(imputed[:, column], intercept + imputed @ coefficients, where=is_missing)
        variances[column] = variance * missing.column_counts[column] / len(imputed)
    return variances
