"""Data of any size for timing."""

import numpy as np
from numpy.typing import ArrayLike

from itnet.datasets import air_heater


def generate_plant_data(rows: int, sensors: int = 44, variables: int = 3, gaps: float = 0.0) -> np.ndarray:
    """The air heater for 44 sensors and three variables, and otherwise a random smooth manifold with 2% noise."""
    rng = np.random.default_rng(0)
    if (sensors, variables) == (44, 3):
        values = air_heater(rows)
    else:
        features = np.tanh(rng.uniform(-1, 1, (rows, variables)) @ rng.standard_normal((variables, 4 * variables)))
        values = features @ rng.standard_normal((4 * variables, sensors)) / np.sqrt(variables)
        values += 0.02 * rng.standard_normal(values.shape, np.float32)
    if gaps:
        values[rng.random(values.shape, np.float32) < gaps] = np.nan
    return values


def generate_time_series(rows: int, sensors: int) -> np.ndarray:
    """A random smooth manifold with 2% noise, whose three variables are sums of slow sinusoids."""
    rng = np.random.default_rng(0)
    weights, loadings = rng.standard_normal((3, 12)), rng.standard_normal((12, sensors)) / np.sqrt(3)
    latent = sum(np.sin(np.outer(np.arange(rows), rng.uniform(0.01, 0.2, 3))) for _ in range(3)) / 2
    values = np.tanh(latent @ weights) @ loadings
    values += 0.02 * rng.standard_normal(values.shape, np.float32)
    return values


def standardize_columns(values: np.ndarray) -> np.ndarray:
    return ((values - values.mean(axis=0)) / values.std(axis=0)).astype(np.float32)


def compute_rms(values: ArrayLike) -> float:
    return float(np.sqrt(np.nanmean(np.square(values, dtype=float))))
