"""Fits the monitor's row model to all of its training rows or to part of them."""

import numpy as np
from scipy.special import expit

from itcore.preprocessing.sampling import sample_farthest_points
from itnet.runtime.monitoring.model import RowModel
from itnet.runtime.network.net import Net
from itnet.training.linalg.covariance import (
    compute_moments,
    compute_residual_variance,
    compute_shrunk_precision,
    fit_gaussian,
)
from itnet.training.linalg.regression import solve_ridge
from itnet.training.network.reparameterization import transform_latent

MIN_NOISE_VARIANCE = 1e-5  # scaled: duplicate sensors need not stay exact duplicates
CODEBOOK_SIZE = 64
JACOBIAN_ROWS = 64


def fit_whitening(latent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the matrix for which `(latent - mean) @ matrix` has unit covariance."""
    moments = compute_moments(latent[~np.isnan(latent[:, 0])], np.zeros((latent.shape[1],) * 2))
    variances, axes = np.linalg.eigh(moments.covariance)
    return moments.mean, axes / np.sqrt(np.maximum(variances, 1e-9 * variances.max() + 1e-30))


def _regress_observed(features: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Regress each column on the features, over the rows in which it is observed."""
    is_missing, gram = np.isnan(rows), features.T @ features + 1e-6 * len(rows) * np.eye(features.shape[1])
    grams = np.array([gram - (omitted := features[column]).T @ omitted for column in is_missing.T])
    return np.linalg.solve(grams, (np.where(is_missing, 0, rows).T @ features)[..., None])[..., 0].T


class RowModelFitter:
    """Keeps a net's hidden layer and each row's latent variables, so that each fit is only linear algebra.

    Without a net, the model is a plain Gaussian.
    """

    def __init__(self, rows: np.ndarray, n_threads: int, net: Net | None = None, latent: np.ndarray | None = None):
        self.input_weights, self.codebook = np.zeros((1, 0)), np.zeros((0, 0))
        self.encoder = np.zeros((rows.shape[1] + 1, 0))
        self.features, manifold = np.ones((len(rows), 1)), np.zeros(rows.shape)
        if net is not None and latent is not None:
            mean, whitening = fit_whitening(latent)
            net = transform_latent(net, np.column_stack([whitening.T, -mean @ whitening]))
            latent = np.nan_to_num((latent - mean) @ whitening)
            self.input_weights = net.split_weights()[0].T.astype(float)
            self.codebook = net.codebook[sample_farthest_points(net.codebook, CODEBOOK_SIZE)].astype(float)
            hidden = expit(latent @ self.input_weights[:-1] + self.input_weights[-1])
            self.features = np.hstack([hidden, latent, self.features])
            # The net's own outputs will not do: it sees an angle as a cosine and a sine.
            manifold = self.features @ _regress_observed(self.features, rows)
        residuals = fit_gaussian(rows - manifold, threads=n_threads)
        self.rows, self.uncertainty = manifold + residuals.imputed, residuals.uncertainty
        if latent is not None:
            self.encoder = solve_ridge(np.column_stack([self.rows, np.ones(len(rows))]), latent, 1e-4 * len(rows))

    def fit(self, is_selected: np.ndarray, weight_decay: float = 0.0) -> RowModel:
        """`weight_decay` shrinks the sigmoid units' weights, and so the manifold towards a plane."""
        features, rows = self.features[is_selected], self.rows[is_selected]
        (n_rows, n_sensors), n_latent, n_hidden = rows.shape, self.codebook.shape[1], self.input_weights.shape[1]
        weights = solve_ridge(features, rows, np.repeat([weight_decay * n_rows, 1e-6], [n_hidden, n_latent + 1]))
        residuals = rows - features @ weights
        noise = residuals.T @ residuals / max(n_rows - features.shape[1], 1) + self.uncertainty

        # Least-squares residuals have nothing along the Jacobian: the variance there is the latent variables' own.
        hidden = features[:: 1 + n_rows // JACOBIAN_ROWS, :n_hidden]
        jacobian = ((hidden * (1 - hidden))[:, None] * self.input_weights[:-1]) @ weights[:n_hidden]
        jacobian = (jacobian + weights[n_hidden:-1]).reshape(-1, n_sensors)
        variance = compute_residual_variance(noise + jacobian.T @ jacobian / len(hidden), n_rows)
        precision = compute_shrunk_precision(noise, n_rows, min_ridge=MIN_NOISE_VARIANCE, residual_variance=variance)
        return RowModel(self.input_weights, weights, self.encoder, self.codebook, precision)
