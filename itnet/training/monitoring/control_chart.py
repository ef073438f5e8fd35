"""Limits for the SPE and T² control charts."""

import numpy as np
from scipy.special import chdtri

from itnet.runtime.monitoring.control_chart import ControlChart
from itnet.runtime.reducer import Reducer
from itnet.training.linalg.regression import solve_ridge
from itnet.training.monitoring.row_model import fit_whitening

N_FOLDS = 5
MAX_ROWS = 5000


def fit_control_chart(values: np.ndarray, reducer: Reducer, false_alarm_rate: float, n_threads: int) -> ControlChart:
    """Set the limits from each fold's rows, under an output layer and a covariance that were fitted without them."""
    net, values = reducer.net, values[:: 1 + len(values) // MAX_ROWS]
    rows = np.clip(reducer.scaling.transform(reducer.angles.encode_angles(values)), -1e4, 1e4)
    latent = net.project(rows, n_threads)
    rows, latent = rows[~np.isnan(latent[:, 0])], latent[~np.isnan(latent[:, 0])]
    features = np.column_stack([net.compute_features(latent), np.ones(len(rows))])
    is_observed, residuals = rows == rows, np.nan_to_num(rows - net.decode(latent, n_threads))
    spe, t2 = np.empty((2, len(rows)))
    for fold in np.array_split(np.arange(len(rows)), N_FOLDS):
        correction = solve_ridge(np.delete(features, fold, axis=0), np.delete(residuals, fold, axis=0), 1e-3)
        spe[fold] = np.square((residuals[fold] - features[fold] @ correction) * is_observed[fold]).sum(axis=1)
        mean, whitening = fit_whitening(np.delete(latent, fold, axis=0))
        t2[fold] = np.square((latent[fold] - mean) @ whitening).sum(axis=1)

    # Box's scaled chi-square, whose degrees of freedom follow the number of readings beyond the components.
    fractions = np.maximum(np.arange(net.n_outputs + 1) - net.n_inputs, 1) / max(net.n_outputs - net.n_inputs, 1)
    counts = is_observed.sum(axis=1)
    complete_spe = spe / fractions[counts]
    freedom = np.clip(2 * complete_spe.mean() ** 2 / (complete_spe.var() + 1e-30), 1, net.n_outputs)
    quantiles = chdtri(freedom * fractions, false_alarm_rate)
    spe_limits = quantiles * np.quantile(spe / quantiles[counts], 1 - false_alarm_rate)
    return ControlChart(reducer, *fit_whitening(latent), spe_limits, float(np.quantile(t2, 1 - false_alarm_rate)))
