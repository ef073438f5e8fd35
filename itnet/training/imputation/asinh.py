"""Select each feature's asinh transform, which is linear near a centre and logarithmic far from it.

A centre at one end of the range removes skew, and one in the middle shortens both tails. Each feature starts with the
transform that makes its marginal most Gaussian, then takes the one under which the other features predict it best.
A feature that is predicted no better than with no transforms reverts to the identity, so linear balances stay exact.
"""

import numpy as np

from itcore.imputation.asinh import AsinhTransform, compute_asinh_candidates
from itcore.imputation.columns import standardize_rows
from itnet.training.imputation.cleaning import CleanData
from itnet.training.linalg.covariance import Moments, count_refit_steps, invert_covariance, run_em

CENTRE_QUANTILES = np.array([0.01, 0.5, 0.99])
WIDTHS = np.array([1.0, 2.0, 4.0])  # in standard deviations
MIN_LOG_LIKELIHOOD_GAIN = 0.05  # per observed value
N_ITERATIONS, RESET_ITERATIONS = 5, (2, 3)
RIDGE = 3e-3
MIN_ROWS, MAX_ROWS, ROWS_PER_FEATURE = 350, 700, 8  # of the sample


def fit_asinh_transform(data: CleanData, n_threads: int) -> tuple[np.ndarray | None, Moments]:
    """Return the parameters of an `AsinhTransform`, or None for the identity, and the transformed data's moments."""
    imputed = data.moments.imputed
    n_rows = min(max(ROWS_PER_FEATURE * imputed.shape[1], MIN_ROWS), MAX_ROWS)
    step = -(-len(imputed) // n_rows)
    sample = np.array(imputed[::step].T, np.float32, order="C")
    quantiles = np.sort(sample).T[(CENTRE_QUANTILES * sample.shape[1]).astype(int)].astype(float)
    centres = np.vstack([quantiles[0], quantiles.repeat(len(WIDTHS), axis=0)])
    widths = np.concatenate([[0], *[WIDTHS] * len(CENTRE_QUANTILES)])  # the first candidate is the identity
    candidates, log_derivatives = compute_asinh_candidates(sample.T, ~data.missing.mask[::step], centres, widths)
    selected = _select_candidates(candidates, log_derivatives - MIN_LOG_LIKELIHOOD_GAIN * (widths > 0))
    if not selected.any():
        return None, data.moments
    centre, width = centres[selected, np.arange(len(selected))], widths[selected]
    low, high = (data.extremes - centre) / np.where(selected, width, 1)
    parameters = np.column_stack([centre, width, low, high, np.ones_like(low), np.zeros_like(low)])
    transformed, mean, variance = AsinhTransform(parameters).transform(imputed, n_threads)
    mean, std = np.where(selected, mean, 0), np.where(selected, np.sqrt(variance).clip(1e-6), 1)
    standardize_rows(transformed, mean, std, transformed, n_threads)
    parameters[:, 4], parameters[:, 5] = 1 / std, -mean / std
    return parameters, run_em(
        transformed, data.moments.uncertainty, data.missing, n_threads, count_refit_steps(data.missing)
    )


def _select_candidates(candidates: np.ndarray, marginal_scores: np.ndarray) -> np.ndarray:
    """Return each feature's best index into the standardized `candidates` (n_features, n_transforms, n_samples)."""
    n_features, n_transforms, n_samples = candidates.shape
    features, series = np.arange(n_features), candidates.reshape(-1, n_samples)
    products = np.empty((n_features, n_features, n_transforms))  # of each selected candidate with all candidates

    def compute_scores(selected: np.ndarray, changed: np.ndarray) -> np.ndarray:
        """Return each candidate's log likelihood when regressed on the other features' `selected` candidates."""
        new_products = candidates[changed, selected[changed]] @ series.T / n_samples
        products[changed] = new_products.reshape(-1, n_features, n_transforms)
        precision = invert_covariance(products[:, features, selected], RIDGE)[0]
        weighted = (precision @ products.reshape(n_features, -1)).reshape(products.shape)
        variance = 1 - np.einsum("ijt,ijt->jt", products, weighted)
        variance += weighted[features, features] ** 2 / precision.diagonal()[:, None]
        return marginal_scores - np.log(np.maximum(variance, 0) + RIDGE) / 2

    selected, scored = marginal_scores.argmax(axis=1), np.full(n_features, -1)
    if not selected.any():
        return selected
    identity = candidates[:, 0]
    identity_variance = 1 / invert_covariance(identity @ identity.T / n_samples, RIDGE)[0].diagonal()
    identity_scores = marginal_scores[:, 0] - np.log(identity_variance) / 2
    for iteration in range(N_ITERATIONS):
        if len(changed := np.flatnonzero(selected != scored)):
            scores, scored = compute_scores(selected, changed), selected
        selected = scores.argmax(axis=1)
        if iteration in RESET_ITERATIONS:  # the features of a linear balance improve only if all revert together
            selected[scores.max(axis=1) <= identity_scores] = 0
    return selected


def compute_variance_inflation(
    parameters: np.ndarray | None, estimates: np.ndarray, features: np.ndarray
) -> np.ndarray | float:
    """Return the factor by which the inverse transform scales each cell's variance, up to a constant per feature."""
    if parameters is None:
        return 1.0
    centre, width, low, high = parameters.T[:4].take(features, axis=1)
    return 1 + ((estimates - centre) / np.where(width, width, np.inf)).clip(low, high) ** 2
