"""Simulated time series with gaps."""

import numpy as np
from scipy.signal import lfilter


def draw_drivers(n_rows, n_drivers, seed=0, memory=0.95):
    drivers = lfilter([1], [1, -memory], np.random.default_rng(seed).standard_normal((n_rows, n_drivers)), axis=0)
    return drivers / drivers.std(axis=0)


def hide_runs(values, length, whole_rows=False, seed=1):
    n_rows, n_columns = values.shape
    is_hidden = np.random.default_rng(seed).random((-(-n_rows // length), 1 if whole_rows else n_columns)) < 0.1
    return np.where(is_hidden.repeat(length, axis=0)[:n_rows], np.nan, values)


def compute_error(estimates, truth, masked):
    return np.abs(np.asarray(estimates) - truth)[np.isnan(masked)].mean()
