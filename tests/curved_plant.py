"""A small nonlinear plant with one fault of each kind, for the monitor's tests."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter

N = 12
NAMES = [f"s{j}" for j in range(N)]
SMALL = {"n_components": 2, "n_hidden": 14}


def simulate_plant(row_count, seed=0, persistence=0.9):
    """Two autocorrelated states seen by twelve curved sensors, each with a deviation near 10 and noise of 0.2."""
    rng, mixing = np.random.default_rng(seed), np.random.default_rng(99).normal(size=(3, N))
    states = np.tanh(
        0.6 * lfilter([np.sqrt(1 - persistence**2)], [1, -persistence], rng.normal(size=(row_count, 2)), axis=0)
    )
    clean = np.tanh(2 * states @ mixing[:2] + 0.5 * mixing[2])
    return 100 + 18 * clean + 0.2 * rng.normal(size=clean.shape)


def create_frame(rows):
    return pd.DataFrame(rows, pd.date_range("2024-01-01", periods=len(rows), freq="min", tz="Europe/Oslo"), NAMES)


def add_faults(rows):
    rows = rows.copy()
    rows[100, 1] += 30
    rows[300:400, 2] -= 5
    rows[500:800, 3] += np.linspace(0, 12, 300)
    rows[900:910, 6] = np.nan
    rows[1000:1060, 7] = -9999
    rows[1300:, 4] = rows[1300, 4]
    rows[1500:1600, 5] += 8
    return rows


def summarize_events(events):
    return [(event.sensor, event.kind) for event in events]


EXPECTED_EVENTS = [(1, "spike"), (2, "bias"), (3, "drift"), (6, "missing"), (7, "frozen"), (4, "frozen"), (5, "bias")]
HEALTHY = simulate_plant(2000, seed=1)
DIRTY = add_faults(HEALTHY)
