"""The imputers in common use. Each is `fit(train) -> fill(rows)` on standardized columns."""

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.impute import IterativeImputer, KNNImputer


def standardize_inputs(fit):
    def fit_in_user_units(train, **options):
        centre, std = np.nanmean(train, axis=0), np.nanstd(train, axis=0)
        std[std == 0] = 1
        fill = fit((train - centre) / std, **options)
        return lambda rows: fill((rows - centre) / std) * std + centre

    return fit_in_user_units


def _compute_conditional_moments(rows, mean, precision):
    """The Gaussian conditional mean of the missing values, and the sum of their conditional covariances."""
    filled, covariance_sum = rows.copy(), np.zeros_like(precision)
    weighted_residuals = np.nan_to_num(rows - mean) @ precision
    for row, weighted_residual in zip(filled, weighted_residuals, strict=True):
        missing = np.flatnonzero(np.isnan(row))
        if len(missing):
            block = missing[:, None], missing
            covariance = np.linalg.inv(precision[block])
            row[missing] = mean[missing] - covariance @ weighted_residual[missing]
            covariance_sum[block] += covariance
    return filled, covariance_sum


@standardize_inputs
def fit_gaussian(train, ridge=1e-3):
    """The conditional mean of one Gaussian, fitted by EM if the training data has missing values."""
    filled, covariance_sum = np.nan_to_num(train), np.diag(np.isnan(train).sum(axis=0))
    for _ in range(20 if np.isnan(train).any() else 1):
        mean = filled.mean(axis=0)
        covariance = np.cov(filled.T, bias=True) + covariance_sum / len(train)
        precision = np.linalg.inv(covariance + ridge * np.eye(len(mean)))
        filled, covariance_sum = _compute_conditional_moments(train, mean, precision)
    return lambda rows: _compute_conditional_moments(rows, mean, precision)[0]


@standardize_inputs
def fit_knn(train, n_neighbors=5):
    return KNNImputer(n_neighbors=n_neighbors, weights="distance").fit(train).transform


@standardize_inputs
def fit_bayesian_ridge(train):
    # With its default tol it stops after one round on complete data, and then fills in one round too.
    return IterativeImputer(max_iter=5, tol=0, random_state=0).fit(train).transform


@standardize_inputs
def fit_extra_trees(train):
    n_jobs = -1 if train.size > 50_000 else 1  # on less, the threads cost more than they save
    forest = ExtraTreesRegressor(30, max_features=0.5, min_samples_leaf=2, n_jobs=n_jobs, random_state=0)
    return IterativeImputer(forest, max_iter=3, tol=0, random_state=0).fit(train).transform


@standardize_inputs
def fit_trimmed_scores(train, rank_fraction=0.5):
    """process-improve's trimmed score regression.

    Its public call completes one table, and would learn from the held-out rows. So it completes `train`, and
    the same estimation step is then applied to new rows.
    """
    from process_improve.multivariate import _impute as tsr

    rank = max(1, round(rank_fraction * train.shape[1]))
    completed = tsr.impute_low_rank(train, rank, max_iter=6).completed
    mean, covariance = completed.mean(axis=0), np.cov(completed.T)
    components = tsr._leading_components(completed - mean, rank)

    def fill(rows):
        rows = rows - mean
        for observed, pattern_rows in tsr._group_by_pattern(np.isnan(rows)):
            observed_values = rows[np.ix_(pattern_rows, observed)]
            rows[np.ix_(pattern_rows, ~observed)] = tsr._estimate_missing(
                observed_values, observed, components, covariance, "tsr"
            )
        return rows + mean

    return fill
