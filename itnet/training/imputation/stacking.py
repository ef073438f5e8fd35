"""Stacking weights, calibration factors and errors, from out-of-fold predictions.

Arrays hold one entry per masked cell, and `features` gives each cell's feature index.
"""

import numpy as np

from itcore.imputation.stacking import minimize_on_simplex, sum_error_products

N_PRIOR_CELLS = 150  # the weight of the statistics pooled over all features in each feature's
MIN_WEIGHT = 0.002  # lets an estimator dominate where the others have large variances
MIN_IMPROVEMENT = 0.01  # the relative reduction in squared error required of an optional estimator
COVERAGE, NORMAL_QUANTILE = 0.95, 1.96
MIN_Z_SCORE = 0.02  # keeps exact estimates from calibrating the standard deviation to zero


def compute_error_grams(
    predictions: np.ndarray, targets: np.ndarray, features: np.ndarray, n_features: int, n_estimators: int
) -> np.ndarray:
    """Return each feature's G, such that w'Gw is the relative squared error of stacking with the weights w."""
    grams, mse = sum_error_products(predictions, targets, features, n_features, n_estimators)
    pooling_weights = np.minimum(mse, mse.mean())  # near-exact features are uninformative about the others
    pooled = grams.T @ pooling_weights / (pooling_weights @ np.bincount(features, minlength=n_features))
    return grams + N_PRIOR_CELLS * (pooled + 1e-6 * np.eye(n_estimators))


def fit_weights(
    grams: np.ndarray, n_required: int, min_improvement: float = MIN_IMPROVEMENT
) -> tuple[np.ndarray, np.ndarray]:
    """Return the selected estimators, which include the first `n_required`, and weights (n_selected, n_features)."""
    selected = np.arange(grams.shape[-1])
    weights, min_losses = minimize_on_simplex(grams, selected)
    for estimator in selected[n_required:]:
        subset = selected[selected != estimator]
        subset_weights, losses = minimize_on_simplex(grams, subset)
        if np.mean(losses / min_losses) < 1 + min_improvement:
            selected, weights = subset, subset_weights
    return selected, np.maximum(weights.T, MIN_WEIGHT)


def calibrate_std_factors(z_scores: np.ndarray, features: np.ndarray, n_features: int) -> np.ndarray:
    """Return each feature's factor on std that brings 95% of its `z_scores`, |error| / std, below 1.96."""
    counts = np.bincount(features, minlength=n_features)
    per_feature = np.log(np.maximum(compute_feature_quantiles(z_scores, features, n_features, COVERAGE), MIN_Z_SCORE))
    rank = int(COVERAGE * len(z_scores))
    pooled = np.log(max(np.partition(z_scores, rank)[rank], MIN_Z_SCORE))
    return np.exp((counts * per_feature + N_PRIOR_CELLS * pooled) / (counts + N_PRIOR_CELLS)) / NORMAL_QUANTILE


def compute_replacement_rmse(
    errors: np.ndarray, linear_variances: np.ndarray, features: np.ndarray, n_features: int
) -> np.ndarray:
    """Return each feature's RMSE over the cells whose best predictors were not masked too, or NaN if it has none."""
    included = linear_variances <= 2 * compute_feature_quantiles(linear_variances, features, n_features, 0.5)[features]
    counts = np.bincount(features, included, n_features)
    return np.sqrt(np.bincount(features, included * errors**2, n_features) / np.where(counts, counts, np.nan))


def compute_feature_quantiles(values: np.ndarray, features: np.ndarray, n_features: int, level: float) -> np.ndarray:
    """Return quantiles of non-negative `values`, rounded to float32. They are undefined for a feature with no cells."""
    keys = np.sort(features << 32 | values.astype(np.float32).view(np.uint32))  # by feature, then by value
    counts = np.bincount(features, minlength=n_features)
    selected = keys.take(np.cumsum(counts) - counts + (level * counts).astype(int), mode="clip")
    return selected.astype(np.uint32).view(np.float32).astype(float)
