"""Two-dimensional sets like those in Figs. 1 and 3 of the output-rotation paper."""

import numpy as np


def rotation_sensitive(n_samples: int = 1000, *, random_state: int | np.random.Generator | None = 0) -> np.ndarray:
    """Points on a cross, (n_samples, 2). Rotated by 45 degrees, its arms reach the corners, where sigmoids saturate.

    Parameters
    ----------
    n_samples : int, default=1000
        The number of points.
    random_state : int, Generator or None, default=0
        Seeds the random draws.
    """
    rng = np.random.default_rng(random_state)
    points = rng.uniform(-0.04, 0.04, (n_samples, 2))
    points[np.arange(n_samples), rng.integers(2, size=n_samples)] = rng.uniform(-1, 1, n_samples)
    return points * (1, 0.85)  # unequal arms make them the principal axes


def rotation_insensitive(n_samples: int = 1000, *, random_state: int | np.random.Generator | None = 0) -> np.ndarray:
    """Points that fill an ellipse, (n_samples, 2). Range scaling makes it much the same shape at any angle.

    Parameters
    ----------
    n_samples : int, default=1000
        The number of points.
    random_state : int, Generator or None, default=0
        Seeds the random draws.
    """
    rng = np.random.default_rng(random_state)
    radius, angle = np.sqrt(rng.random(n_samples)), rng.uniform(0, 2 * np.pi, n_samples)
    return np.column_stack([radius * np.cos(angle), 0.85 * radius * np.sin(angle)])
