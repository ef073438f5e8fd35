"""Small simulated plants for the monitor's tests."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter


def simulate_process(rng, n_rows, persistence=0.97):
    """Return an AR(1) series of about unit variance."""
    return lfilter([np.sqrt(1 - persistence**2)], [1, -persistence], rng.normal(size=n_rows))


def simulate_sensors(n_rows, n_sensors=6, seed=0):
    """Return sensors s0, s1, ... near 50, with a deviation of 3 from two slow factors, and noise of 0.1."""
    rng, angles = np.random.default_rng([seed, 1]), np.linspace(0, 1.4, n_sensors)
    factors = np.column_stack([simulate_process(rng, n_rows), simulate_process(rng, n_rows)])
    values = 50 + 3 * factors @ [np.cos(angles), np.sin(angles)] + rng.normal(0, 0.1, (n_rows, n_sensors))
    return pd.DataFrame(values, pd.date_range("2025-01-01", periods=n_rows, freq="5min")).add_prefix("s")
