"""Tolerance to error (Eqs. 6-9 of the output-rotation paper), and rotations that lower it."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit
from scipy.stats import ortho_group

from itnet.runtime.surrogate.emulator import convert_to_2d
from itnet.runtime.surrogate.output_layer import OutputLayer
from itnet.runtime.table import Table, iter_row_blocks

NOISE_STD = 0.1
GENERATIONS, EVALUATION_ROWS = 400, 1000
N_RANDOM_ROTATIONS = 16
SENSITIVITY_THRESHOLD = 0.1


class Sensitivity(NamedTuple):
    """Tolerance to error under several rotations. `spread` is 1 - best / worst; `sensitive` is spread > 0.1."""

    sensitive: bool
    spread: float
    unrotated: float
    random: np.ndarray
    optimized: float


def tolerance_to_error(layer: Any, Y: Any, *, noise: Any = NOISE_STD, random_state: Any = 0) -> float:
    """The mean distance by which errors before the last sigmoids move the outputs (Eq. 8). Lower is better.

    Parameters
    ----------
    layer : fitted RotatedPCA, or a pair (M_L, b_L) of shapes (n_outputs, n_components) and (n_outputs,)
        The linear output layer.
    Y : array-like of shape (n_samples, n_outputs)
        Outputs, without missing values. A target beyond the sigmoid's range of 0 to 1 counts as its nearest end.
    noise : float, or array of shape (n_samples, n_components), default=0.1
        The standard deviation of Gaussian errors (Eq. 9), or the errors themselves.
    random_state : int, Generator or None, default=0
        Seeds the errors. Use the same seed for layers that you compare.

    Returns
    -------
    float
        In the outputs' units.
    """
    if isinstance(layer, tuple | list):
        (matrix, bias), table = (np.asarray(part, float) for part in layer), Table(convert_to_2d(Y))
    elif isinstance(model := getattr(layer, "model_", layer), OutputLayer):
        matrix, bias, table = model.matrix, model.bias, model.columns.read(convert_to_2d(Y))
    else:
        raise TypeError("layer must be a fitted RotatedPCA or a pair (M_L, b_L)")
    n_rows, n_outputs = table.values.shape
    if matrix.ndim != 2 or len(matrix) != n_outputs or bias.shape != (n_outputs,):
        raise ValueError(f"M_L {matrix.shape} and b_L {bias.shape} must each have a row for Y's {n_outputs} columns")
    shape = n_rows, matrix.shape[1]
    if np.shape(noise) not in ((), shape):
        raise ValueError(f"noise must be a number or have the shape {shape}, not {np.shape(noise)}")
    errors = np.asarray(noise) if np.ndim(noise) else np.random.default_rng(random_state).normal(0, noise, shape)
    inverse, total = np.linalg.pinv(matrix), 0.0
    for block in iter_row_blocks(n_rows, n_outputs):
        data = table.values[block] - bias
        for column in np.flatnonzero(~np.isfinite(data).all(axis=0))[:1]:
            raise ValueError(f"{table.describe_column(column)} of Y holds NaN or infinity")
        activations = expit(errors[block] + logit(np.clip(data @ inverse.T, 0, 1)))
        total += np.linalg.norm(activations @ matrix.T - data, axis=1).sum()
    return total / n_rows


def optimize_rotation(scores: np.ndarray, margin: float, rng: np.random.Generator) -> np.ndarray:
    """Minimise Eq. 8 over rotations of principal scores, by an evolution strategy.

    A generation pairs the axes at random and rotates each pair by a random angle. M_L has orthogonal columns, so a
    row's squared error is a sum over the axes, and each pair's mutation is accepted independently, on the same noise
    as its parent. One evaluation thus tests n_components / 2 mutations, whereas a general-purpose optimizer would
    search n_components**2 / 2 angles jointly.
    """
    n_components = scores.shape[1]
    rotation, axes = np.eye(n_components), _prepare_axes(scores, rng)
    for _ in range(GENERATIONS if n_components > 1 else 0):
        first, second = rng.permutation(n_components)[: n_components // 2 * 2].reshape(2, -1)
        angles = rng.uniform(-np.pi / 4, np.pi / 4, (len(first), 1)) * 10 ** rng.uniform(-1, 0)
        mutants, errors = _rotate_pairs(axes, first, second, angles), _draw_errors(axes, rng)
        before, after = (_compute_squared_errors(candidate, errors, margin) for candidate in (axes, mutants))
        # Rows are weighted by the derivative of Eq. 8's square root; by concavity this is a lower bound.
        improvements = (before - after) @ (before.sum(axis=0) + 1e-30) ** -0.5
        is_accepted = improvements[first] + improvements[second] > 0
        axes[first[is_accepted]], axes[second[is_accepted]] = mutants[first[is_accepted]], mutants[second[is_accepted]]
        rotation = _rotate_pairs(rotation, first, second, angles * is_accepted[:, None])
    return rotation


def compute_sensitivity(scores: np.ndarray, margin: float, rng: np.random.Generator) -> Sensitivity:
    """Eq. 8, less the truncation that no rotation changes, for no rotation, an optimised one and random ones."""
    n_components, magnitude = scores.shape[1], np.abs(scores).max() or 1.0
    rotations = [np.eye(n_components), optimize_rotation(scores, margin, rng)]
    rotations += [ortho_group.rvs(n_components, random_state=rng) for _ in range(N_RANDOM_ROTATIONS)]
    axes = _prepare_axes(scores, rng)
    errors = _draw_errors(axes, rng)
    values = magnitude * np.array(
        [np.sqrt(_compute_squared_errors(r @ axes, errors, margin).sum(axis=0)).mean() for r in rotations]
    )
    spread = float(1 - values.min() / values.max())
    return Sensitivity(spread > SENSITIVITY_THRESHOLD, spread, float(values[0]), values[2:], float(values[1]))


def _prepare_axes(scores: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return normalized float32 scores, (n_components, n_samples), shuffled and repeated up to EVALUATION_ROWS."""
    order = np.resize(rng.permutation(len(scores)), max(len(scores), EVALUATION_ROWS))
    return (scores[order].T / (np.abs(scores).max() or 1)).astype(np.float32, order="C")


def _draw_errors(axes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return NOISE_STD * rng.standard_normal((len(axes), EVALUATION_ROWS), np.float32)


def _rotate_pairs(rows: np.ndarray, first: np.ndarray, second: np.ndarray, angles: np.ndarray) -> np.ndarray:
    cos, sin, rotated = np.cos(angles).astype(rows.dtype), np.sin(angles).astype(rows.dtype), rows.copy()
    a, b = rows[first], rows[second]
    rotated[first], rotated[second] = cos * a - sin * b, sin * a + cos * b
    return rotated


def _compute_squared_errors(axes: np.ndarray, errors: np.ndarray, margin: float) -> np.ndarray:
    """Each axis's squared error in data units, for the first samples. All the samples set the range."""
    low, span = axes.min(axis=1, keepdims=True), np.ptp(axes, axis=1, keepdims=True) + 1e-12
    targets = margin + (1 - 2 * margin) * (axes[:, : errors.shape[1]] - low) / span
    perturbed = targets / (targets + (1 - targets) * np.exp(-errors))  # Eq. 7
    return ((perturbed - targets) * span / (1 - 2 * margin)) ** 2
