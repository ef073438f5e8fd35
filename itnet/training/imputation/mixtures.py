"""Fit the noise model's mixtures: global Gaussians for the linear estimators, and local ones by clustering and EM."""

from typing import NamedTuple

import numpy as np

from itcore.imputation.mixture_em import assign_components, cluster_rows, compute_component_moments
from itcore.linalg.missing_cells import MissingCells
from itcore.linalg.symmetric import invert_covariances
from itnet.training.linalg.covariance import Moments, compute_residual_variance

LINEAR_SHRINKAGES = (0.5, 20.0)  # one for each linear estimator
BROAD_RIDGES = (2e-3, 0.1)
BROAD_WEIGHT = 0.003
COMPONENT_SHRINKAGE = 0.1
PRIOR_ROWS_PER_FEATURE = 0.3  # the weight of the pooled covariance in each component's
WHITENING_RIDGE = 0.03
TEMPERATURE = 2.0  # fitted densities are overconfident about which component a row belongs to


class MixtureOptions(NamedTuple):
    n_components: int  # of each fold's mixture; 0 for none
    n_em_steps: int  # on the fold's training rows
    n_final_em_steps: int  # on all rows, after validation


class Components(NamedTuple):
    means: np.ndarray
    precisions: np.ndarray
    log_scales: np.ndarray
    whitening: np.ndarray  # float32 and lower triangular: W'W is the precision


def _create_components(
    weights: np.ndarray, means: np.ndarray, covariances: np.ndarray, ridges: np.ndarray, n_threads: int
) -> Components:
    whitening = np.zeros(covariances.shape, np.float32)
    precisions, log_determinants = invert_covariances(covariances, ridges, whitening, n_threads)
    return Components(means, precisions, np.log(weights) + log_determinants / 2, whitening)


def assemble_mixtures(
    moments: Moments, residual_variance: np.ndarray, bagged: list[Components], n_threads: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the fields of `Mixtures`: the shared broad components, the linear estimators and the `bagged` mixtures.

    The broad components dominate when a row violates a relation that was exact in the training data.
    """
    ridges = [np.full_like(residual_variance, ridge) for ridge in BROAD_RIDGES]
    ridges += [strength * len(moments.mean) / moments.n_rows * residual_variance for strength in LINEAR_SHRINKAGES]
    weights = np.array([BROAD_WEIGHT] * len(BROAD_RIDGES) + [1] * len(LINEAR_SHRINKAGES))
    means, covariances = np.array([moments.mean] * len(weights)), np.array([moments.covariance] * len(weights))
    parts = [_create_components(weights, means, covariances, np.array(ridges), n_threads), *bagged]
    sizes = [len(BROAD_RIDGES), *[1] * len(LINEAR_SHRINKAGES), *(len(mixture.means) for mixture in bagged)]
    means, precisions, log_scales = map(np.concatenate, zip(*(part[:3] for part in parts)))
    return means, precisions, log_scales, np.cumsum(sizes)


def whiten_partially(moments: Moments) -> np.ndarray:
    """Multiply the rows by covariance^(-1/4), so that a factor common to many features does not dominate k-means."""
    variances, axes = np.linalg.eigh(moments.covariance)
    whitening = axes * (variances + WHITENING_RIDGE) ** -0.25 @ axes.T
    whitened = moments.imputed.astype(np.float32) @ whitening.astype(np.float32)
    return whitened.clip(-4, 4, out=whitened)


def fit_mixture(
    moments: Moments,
    missing: MissingCells,
    whitened: np.ndarray,
    rows: np.ndarray,
    options: MixtureOptions,
    rng: np.random.Generator,
    n_threads: int,
) -> Components:
    """Cluster the `rows` of `whitened` on a random half of the features, then run classification EM on them."""
    X, n_features = moments.imputed, len(moments.mean)
    features = rng.permutation(n_features)[: max((n_features + 1) // 2, 3)]
    centres = whitened[rng.choice(rows, options.n_components, replace=False)].take(features, axis=1)
    labels = cluster_rows(whitened, rows, features, centres, n_threads)
    means = np.zeros((len(centres), n_features))
    sizes, means, scatters = compute_component_moments(X, missing, rows, labels, means, n_threads=n_threads)
    if len(missing.cells):
        scatters += sizes[:, None, None] * moments.uncertainty
    return refine_mixture(
        _shrink_components(sizes, means, scatters, n_threads), X, missing, rows, options.n_em_steps, n_threads
    )


def refine_mixture(
    mixture: Components, X: np.ndarray, missing: MissingCells, rows: np.ndarray, n_steps: int, n_threads: int
) -> Components:
    """Run classification EM on the `rows` of X, which has estimates in its missing cells."""
    for _ in range(n_steps):
        means, precisions, log_scales, whitening = mixture
        labels, distances = assign_components(X, rows, means, whitening, log_scales, n_threads)
        updated = compute_component_moments(X, missing, rows, labels, means, precisions, distances, n_threads)
        mixture = _shrink_components(*updated, n_threads)
    return mixture


def _shrink_components(sizes: np.ndarray, means: np.ndarray, scatters: np.ndarray, n_threads: int) -> Components:
    """Shrink each covariance toward the pooled one, and drop components of a single row."""
    if sizes.min() < 2:
        keep = sizes >= min(2, sizes.max())
        sizes, means, scatters = sizes[keep], means[keep], scatters[keep]
    n_rows, n_features = sizes.sum(), means.shape[1]
    pooled, n_prior_rows = scatters.sum(axis=0) / n_rows, PRIOR_ROWS_PER_FEATURE * n_features
    ridge = COMPONENT_SHRINKAGE * n_features * compute_residual_variance(pooled, n_rows)
    factors = 1 / (sizes + n_prior_rows)[:, None]
    scatters += n_prior_rows * pooled
    scatters *= factors[..., None]
    return _create_components(sizes / n_rows, means, scatters, ridge * factors, n_threads)
