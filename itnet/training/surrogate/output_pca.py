"""Fit an output layer: centre, PCA, rotation, scaling."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg.lapack import dgemqrt, dgeqrt
from scipy.stats import ortho_group
from sklearn.decomposition import PCA
from sklearn.utils.extmath import svd_flip

from itnet.runtime.surrogate.output_layer import OutputLayer, PcaProjector
from itnet.runtime.table import Columns, describe_column
from itnet.training.surrogate.tolerance import optimize_rotation

SAMPLE_CELLS = 1 << 24
# (maximum count, residual variance fraction): n_components="auto" takes the largest count that any pair requires.
COMPONENT_LIMITS = ((48, 1e-10), (128, 1e-5))
PRECISE_LIMITS = ((64, 1e-14), (128, 1e-5))  # n_components="precise", for Gaussian processes
MAX_GRAM_SIZE, QR_BLOCK_SIZE = 1500, 64
IMPUTATION_ROUNDS, IMPUTATION_ROWS = 20, 1500


class PrincipalAxes(NamedTuple):
    """The first fields of an OutputLayer."""

    mean: np.ndarray
    components: np.ndarray
    variance: np.ndarray
    noise_variance: float

    def compute_scores(self, Y: np.ndarray) -> np.ndarray:
        return PcaProjector(*self).compute_scores(Y)


def get_sample_size(n_outputs: int) -> int:
    """Return the maximum number of rows used for PCA."""
    return max(1024, SAMPLE_CELLS // n_outputs)


def sample_rows(Y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    size = get_sample_size(Y.shape[1])
    return Y if len(Y) <= size else Y[np.sort(rng.choice(len(Y), size, replace=False))]


def fit_output_layer(
    Y: np.ndarray, columns: Columns, n_components: Any, rotation: Any, margin: float | None, rng: np.random.Generator
) -> OutputLayer:
    """Targets span margin to 1 - margin. With margin=None they share one scale, and their variances sum to 1."""
    is_missing = np.isnan(Y)
    check_columns_observed(is_missing, columns)
    if is_missing.any():
        Y = Y[~is_missing.all(axis=1)]
    if len(Y) < 2:
        raise ValueError(f"principal components need 2 rows of outputs; got {len(Y)} sample(s)")
    if n_components in (None, "auto", "precise") and not isinstance(rotation, str | None):
        n_components = len(rotation)
    if n_components not in (None, "auto", "precise") and n_components > min(Y.shape):
        raise ValueError(f"n_components={n_components} is more than {len(Y)} rows of {Y.shape[1]} outputs allow")
    axes = _fit_incomplete_axes(Y, n_components, rng) if is_missing.any() else _fit_axes(Y, n_components)
    count = len(axes.components)
    scores = axes.compute_scores(Y) if margin is not None or rotation is not None else None
    matrix = np.eye(count) if scores is None else _create_rotation(rotation, scores, margin or 0.1, rng)
    inverse_scale = np.full(count, (axes.variance.sum() or 1) ** -0.5)
    layer = OutputLayer(columns, *axes, matrix, inverse_scale, np.zeros(count))
    return (
        layer if scores is None or margin is None else scale_to_range(layer, scores @ matrix.T * inverse_scale, margin)
    )


def scale_to_range(layer: OutputLayer, targets: np.ndarray, margin: float) -> OutputLayer:
    """Rescale `layer` so that its current `targets` span margin to 1 - margin."""
    low, high = ((extreme(targets, axis=0) - layer.offset) / layer.inverse_scale for extreme in (np.nanmin, np.nanmax))
    inverse_scale = (1 - 2 * margin) / np.maximum(high - low, 1e-9 * (high - low).max() or 1)
    return dataclasses.replace(layer, inverse_scale=inverse_scale, offset=0.5 - inverse_scale * (low + high) / 2)


def check_columns_observed(is_missing: np.ndarray, columns: Columns) -> None:
    for column in np.flatnonzero(is_missing.all(axis=0))[:1]:
        raise ValueError(f"{describe_column(columns.names, column)} of the outputs has no observed values")


def _fit_axes(Y: np.ndarray, n_components: Any, approximate: bool = False) -> PrincipalAxes:
    """Constant columns are excluded from the components, so they are reconstructed exactly."""
    limits = {"auto": COMPONENT_LIMITS, "precise": PRECISE_LIMITS}.get(n_components)
    is_non_constant = Y.min(axis=0) < Y.max(axis=0)
    mean = np.where(is_non_constant, Y.mean(axis=0, dtype=float), Y[0])
    n_requested = min(COMPONENT_LIMITS[-1][0], *Y.shape) if limits else n_components or min(Y.shape)
    components, variance, total = np.zeros((n_requested, len(mean))), np.zeros(n_requested), 0.0
    if n_computed := min(n_requested, is_non_constant.sum()):
        centred = Y - mean if is_non_constant.all() else Y[:, is_non_constant] - mean[is_non_constant]
        total = np.vdot(centred, centred) / (len(Y) - 1)
        axes, variance[:n_computed] = _decompose_rows(centred, n_computed, approximate)
        components[:n_computed, is_non_constant] = axes
    residual_variance = np.maximum(total - variance.cumsum(), 0)
    n_kept = n_requested
    if limits:
        n_kept = 0
        for max_count, fraction in limits:
            n_kept = max(
                n_kept, min(1 + np.count_nonzero(residual_variance > fraction * total), max_count, n_requested)
            )
    return PrincipalAxes(
        mean,
        components[:n_kept],
        variance[:n_kept],
        residual_variance[n_kept - 1] / max(is_non_constant.sum() - n_kept, 1),
    )


def _decompose_rows(centred: np.ndarray, count: int, approximate: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return `count` principal axes, and their variances. A wide matrix is first projected on its leading row space."""
    n_rows, n_columns = centred.shape
    if approximate and min(n_rows, n_columns) > 200 + 5 * count:
        solver = "randomized"
    elif n_rows < n_columns and n_rows <= MAX_GRAM_SIZE:
        eigenvectors = np.linalg.eigh(centred @ centred.T)[1][:, : -count - 1 : -1]
        # LAPACK's recursive QR is several times faster than scipy.linalg.qr on a tall matrix.
        reflectors = dgeqrt(min(count, QR_BLOCK_SIZE), (eigenvectors.T @ centred).T, overwrite_a=True)[:2]
        basis = dgemqrt(*reflectors, np.eye(n_columns, count, order="F"), overwrite_c=True)[0]
        axes, variance = _decompose_rows(centred @ basis, count, False)
        return svd_flip(None, axes @ basis.T, u_based_decision=False)[1], variance
    else:
        solver = "covariance_eigh" if n_columns <= min(n_rows, MAX_GRAM_SIZE) else "auto"
    pca = PCA(count, copy=False, svd_solver=solver, random_state=0).fit(centred)
    return pca.components_, pca.explained_variance_


def impute_outputs(Y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return Y with rough estimates for its missing values, and zeros in a column that has no value."""
    is_missing = np.isnan(Y)
    if not is_missing.any():
        return Y
    Y = np.where(is_missing.all(axis=0), 0.0, Y)
    axes = _fit_incomplete_axes(Y, min(*Y.shape, 10), rng)
    imputed = np.clip(axes.compute_scores(Y) @ axes.components + axes.mean, np.nanmin(Y, axis=0), np.nanmax(Y, axis=0))
    return np.where(np.isnan(Y), imputed, Y)


def _fit_incomplete_axes(Y: np.ndarray, n_components: Any, rng: np.random.Generator) -> PrincipalAxes:
    """Alternate PCA and imputation. The rank grows each round, so that no component fits early imputation errors."""
    low, high, mean = np.nanmin(Y, axis=0), np.nanmax(Y, axis=0), np.nanmean(Y, axis=0, dtype=float)
    # Each row costs one solve per round, so sample. Including each column's extremes keeps it non-constant.
    is_sampled = rng.random(len(Y)) < max(IMPUTATION_ROWS, Y.shape[1]) / len(Y)
    is_sampled[np.nanargmin(Y, axis=0)] = is_sampled[np.nanargmax(Y, axis=0)] = True
    sample, max_count = Y[is_sampled], min(is_sampled.sum(), Y.shape[1], COMPONENT_LIMITS[0][0])
    imputed = np.where(np.isnan(sample), np.where(low < high, mean, low), sample)
    for count in np.geomspace(min(2, max_count), max_count, IMPUTATION_ROUNDS).round().astype(int):
        axes = _fit_axes(imputed, count, approximate=True)
        imputed = np.where(np.isnan(sample), axes.compute_scores(sample) @ axes.components + axes.mean, sample)
    return _fit_axes(np.concatenate([imputed, Y[~is_sampled & ~np.isnan(Y).any(axis=1)]]), n_components)


def _create_rotation(rotation: Any, scores: np.ndarray, margin: float, rng: np.random.Generator) -> np.ndarray:
    count = scores.shape[1]
    if rotation is None:
        return np.eye(count)
    if isinstance(rotation, str):
        return (
            ortho_group.rvs(count, random_state=rng) if rotation == "random" else optimize_rotation(scores, margin, rng)
        )
    matrix = np.asarray(rotation, float)
    if matrix.shape != (count, count):
        raise ValueError(f"rotation must be {count} x {count} for {count} components, not of shape {matrix.shape}")
    if not np.allclose(matrix @ matrix.T, np.eye(count), atol=1e-3):
        raise ValueError("rotation must be orthonormal: rotation @ rotation.T is not the identity")
    left, _, right = np.linalg.svd(matrix)  # the nearest orthonormal matrix, in case of rounding
    return left @ right
