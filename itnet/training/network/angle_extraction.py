"""Initial values of circular latent variables, from the circles in an embedding."""

import itertools

import numpy as np

N_ITERATIONS = 12
MAX_ROWS, MAX_AXES = 400, 8  # of the search


def extract_angles(axes: np.ndarray, n_inputs: int, circular: tuple[int, ...]) -> np.ndarray:
    """Return (n_samples, n_inputs) from the embedding `axes`: angles, and the principal axes of what they leave."""
    if not circular:
        return axes
    remainder = np.column_stack([axes, np.zeros((len(axes), max(0, n_inputs + 1 - axes.shape[1])))]).astype(float)
    remainder -= remainder.mean(axis=0)
    latent = np.empty((len(axes), n_inputs))
    for index in circular:
        latent[:, index] = angle = _find_angle(remainder)
        circle = np.column_stack([np.cos(angle), np.sin(angle), np.ones(len(angle))])
        remainder -= circle @ np.linalg.lstsq(circle, remainder)[0]
        remainder = remainder @ np.linalg.eigh(remainder.T @ remainder)[1][:, ::-1]
    latent[:, np.setdiff1d(np.arange(n_inputs), circular)] = remainder[:, : n_inputs - len(circular)]
    return latent


def _find_angle(axes: np.ndarray) -> np.ndarray:
    """Return the angle of each row in the plane where the rows are closest to a circle.

    From each pair of axes, the constant modulus algorithm alternates between normalising the rows' projections and
    regressing the result on the axes. The regression has an intercept, so unevenly filled circles are found too.
    """
    design = np.column_stack([axes[:, :MAX_AXES] / (axes[:, :MAX_AXES].std(axis=0) + 1e-30), np.ones(len(axes))])
    sample = design[:: -(-len(design) // MAX_ROWS)]
    first, second = np.transpose(list(itertools.combinations(range(design.shape[1] - 1), 2)))
    operator, points = np.linalg.pinv(sample), sample[:, first] + 1j * sample[:, second]
    for _ in range(N_ITERATIONS):
        on_circle = points / (np.abs(points) + 1e-30)
        planes = operator @ on_circle
        points = sample @ planes
    # The variance on the circle is in the denominator, because a constant fits one point of it exactly.
    errors = np.mean(np.abs(points - on_circle) ** 2, axis=0) / (points.real.var(0) * points.imag.var(0) + 1e-30)
    return np.angle(design @ planes[:, np.argmin(errors)])
