"""Ridge regression."""

from typing import NamedTuple

import numpy as np

N_IMPUTATION_STEPS = 5
MIN_ROWS = 4  # for choosing a penalty
PENALTIES_PER_ROW = np.geomspace(1e-6, 1e3, 28)


class RidgeFit(NamedTuple):
    intercept: float
    coefficients: np.ndarray
    error_variance: float  # by generalized cross-validation


def solve_ridge(features: np.ndarray, targets: np.ndarray, penalty: np.ndarray | float) -> np.ndarray:
    """Return W (n_features, n_targets) that minimizes |features @ W - targets|² + penalty |W|².

    Missing targets (NaN) start at zero, and are then repeatedly replaced by their predictions.
    """
    operator = np.linalg.inv(features.T @ features + penalty * np.eye(features.shape[1])) @ features.T
    is_missing = np.isnan(targets)
    observed = np.where(is_missing, 0, targets)
    weights = operator @ observed
    for _ in range(N_IMPUTATION_STEPS if is_missing.any() else 0):
        weights = operator @ (observed + is_missing * (features @ weights))
    return weights


def fit_bayesian_ridge(features: np.ndarray, target: np.ndarray) -> RidgeFit:
    """Regress one standardized target on `features`, with the penalty that maximizes the marginal likelihood."""
    n_rows = len(target)
    if n_rows < MIN_ROWS:
        return RidgeFit(0.0, np.zeros(features.shape[1]), 1.0)
    X, y = features - features.mean(axis=0), target - target.mean()
    eigenvalues, eigenvectors = np.linalg.eigh(X.T @ X)
    projections = y @ X @ eigenvectors
    penalties = n_rows * PENALTIES_PER_ROW[:, None]
    inverses = 1 / (eigenvalues.clip(0) + penalties)
    losses = np.maximum(y @ y - inverses @ projections**2, 1e-12)
    deviances = (n_rows - 1) * np.log(losses) - np.log(penalties * inverses).sum(axis=1)
    residual_dof = n_rows - 1 - inverses @ eigenvalues  # the error variance needs more than 1
    best = np.argmin(np.where(residual_dof > 1, deviances, np.inf))
    coefficients = eigenvectors @ (inverses[best] * projections)
    variance = n_rows * np.sum((y - X @ coefficients) ** 2) / residual_dof[best] ** 2
    return RidgeFit(target.mean() - features.mean(axis=0) @ coefficients, coefficients, min(variance, 2 * y.var()))
