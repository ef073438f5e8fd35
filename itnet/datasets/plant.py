"""A simulated plant whose sensors vary smoothly in time, for the tutorials."""

from typing import Any

import numpy as np
lazy import pandas
lazy from scipy.ndimage import gaussian_filter1d

_TYPICAL_READINGS = {"TI": 240.0, "PI": 12.0, "FI": 85.0}
_SENSORS_PER_KIND, _N_OPERATING_VARIABLES = 4, 3


def simulate_plant(n_samples: int = 4000, *, random_state: Any = 0) -> pandas.DataFrame:
    """Simulate 12 healthy sensors that three slowly varying operating variables drive. Needs pandas.

    Parameters
    ----------
    n_samples : int, default=4000
        The number of rows, one every ten minutes from 1 March 2024.
    random_state : int, Generator or None, default=0
        Seeds the operating variables and the noise. The plant is the same for every seed.

    Returns
    -------
    DataFrame of shape (n_samples, 12)
        Temperatures TI-101 to TI-104 in °C, pressures PI-101 to PI-104 in bar, and flows FI-101 to FI-104 in t/h.
    """
    tags = [f"{kind}-{101 + index}" for kind in _TYPICAL_READINGS for index in range(_SENSORS_PER_KIND)]
    loadings = np.random.default_rng(1).normal(size=(_N_OPERATING_VARIABLES, len(tags)))
    loadings *= 0.8 / np.linalg.norm(loadings, axis=0)
    rng, smoothing_rows = np.random.default_rng(random_state), 14
    state = gaussian_filter1d(rng.normal(size=(n_samples, len(loadings))), smoothing_rows, axis=0, mode="wrap")
    state *= np.sqrt(2 * np.sqrt(np.pi) * smoothing_rows)  # restores unit variance
    response = np.tanh(state @ loadings) + rng.normal(0, 0.015, (n_samples, len(tags)))
    readings = np.repeat(list(_TYPICAL_READINGS.values()), _SENSORS_PER_KIND) * (1 + 0.08 * response)
    times = pandas.date_range("2024-03-01", periods=n_samples, freq="10min", name="Time")
    return pandas.DataFrame(readings.round(3), times, tags)
