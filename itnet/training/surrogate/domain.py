"""Describe the region of the inputs that the runs cover."""

import numpy as np

from itcore.surrogate.covariance import compute_squared_distances
from itnet.runtime.surrogate.runs import Domain
from itnet.training.surrogate.gaussian_process import compute_level_spacing

MAX_DOMAIN_POINTS, MAX_DOMAIN_FEATURES = 500, 256
RADIUS_FACTOR = 1.5  # times the largest distance from a run to its nearest neighbour


def fit_domain(features: np.ndarray, groups: np.ndarray, failed_features: np.ndarray) -> Domain | None:
    """Distances are whitened, so that leaving the subspace of correlated inputs counts for much."""
    n_rows, n_features = features.shape
    if n_features > MAX_DOMAIN_FEATURES or len(np.unique(groups)) < 2:
        return None
    eigenvalues, eigenvectors = np.linalg.eigh(np.atleast_2d(np.cov(features.T)))
    # The shrinkage covers the sampling error of the small eigenvalues.
    whitening = eigenvectors / np.sqrt(np.maximum(eigenvalues, 0) + max(1e-3, 4 * (n_features / n_rows) ** 2))
    whitened = features @ whitening
    distances = np.where(groups[:, None] == groups, np.inf, compute_squared_distances(whitened, whitened))
    # On a grid, the centre of a cell can be further from every run than the runs are from each other.
    half_cell = compute_level_spacing(features) / 2 * np.linalg.norm(whitening, axis=1)
    radius = RADIUS_FACTOR * np.sqrt(max(distances.min(axis=1).max(), half_cell @ half_cell))
    is_failed = np.arange(n_rows + len(failed_features)) >= n_rows
    return Domain(np.vstack([features, failed_features]), is_failed, whitening, radius)
