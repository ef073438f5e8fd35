"""Rivals for filling gaps in time series."""

import numpy as np
import pandas as pd
lazy from statsmodels.tsa.statespace.kalman_smoother import SMOOTHER_STATE, KalmanSmoother

from itcore.linalg.missing_cells import MissingCells
from itnet.runtime.temporal.autoregression import Autoregression, TemporalGroup
from itnet.runtime.temporal.base_models import fill_cells
from itnet.training.temporal.autoregression import fit_nested_autoregressions


def interpolate_linearly(values: np.ndarray) -> np.ndarray:
    return pd.DataFrame(values).interpolate(limit_direction="both").to_numpy()


def fill_by_autoregression(values: np.ndarray) -> np.ndarray:
    """The posterior mean under our linear vector autoregression alone, fitted on `values`."""
    mean, std, is_contiguous = np.nanmean(values, axis=0), np.nanstd(values, axis=0), np.arange(len(values)) > 0
    rows = np.ascontiguousarray((values - mean) / std, float)
    group = TemporalGroup(np.arange(len(mean)), fit_nested_autoregressions(rows, is_contiguous))
    missing = MissingCells(np.isnan(rows))
    return mean + std * fill_cells(rows, missing, group.smooth_cells(rows, missing, is_contiguous, 0)[0])


def smooth_with_statsmodels(model: Autoregression, rows: np.ndarray) -> np.ndarray:
    """Run the Kalman smoother on the companion form of `model`, asking only for the smoothed state."""
    n, n_states = model.n_sensors, model.n_sensors * model.max_lag
    transition = np.eye(n_states, k=-n)
    for lag, coefficients in zip(model.lags, model.coefficients):
        transition[:n, (lag - 1) * n : lag * n] = coefficients
    smoother = KalmanSmoother(n, n_states, n, smoother_output=SMOOTHER_STATE)
    smoother.bind(np.ascontiguousarray(rows, float))
    smoother["design"], smoother["selection"] = np.eye(n, n_states), np.eye(n_states, n)
    smoother["transition"], smoother["state_cov"] = transition, np.linalg.inv(model.precision)
    smoother["state_intercept"] = np.pad(model.intercept, (0, n_states - n))
    smoother.initialize_known(np.zeros(n_states), np.eye(n_states))
    return smoother.smooth().smoothed_state[:n].T
