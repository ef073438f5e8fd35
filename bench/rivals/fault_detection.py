"""The usual fault detectors, with optional lags and smoothing, and monitors that repair readings with them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from sklearn.neural_network import MLPRegressor

from bench.monitor_protocol import compute_run_lengths

LIMIT_QUANTILE = 0.99  # matches SensorMonitor's default false_alarm_rate


class CheckResult(NamedTuple):
    alarm: np.ndarray
    faulty: np.ndarray
    rectified: np.ndarray


def smooth_exponentially(values, rate, start=0.0):
    return lfilter([rate], [1, rate - 1], values - start, axis=0) + start


class Rival:
    """Standardizes, replaces missing values by the mean, and joins each row to `lags` earlier ones."""

    fit: Callable[[np.ndarray], None]
    compute_distance: Callable[[np.ndarray], np.ndarray]

    def __init__(self, train, lags=0):
        self.mean, deviation = np.nanmean(train, axis=0), np.nanstd(train, axis=0)
        self.scale, self.lags = np.where(deviation > 0, deviation, 1), lags
        self.fit(self.build_features(train))
        self.mean_distance = np.mean(self.compute_distance(self.build_features(train)))

    def build_features(self, X):
        rows = np.nan_to_num((X.astype(float) - self.mean) / self.scale)
        return np.hstack([rows[np.maximum(np.arange(len(rows)) - lag, 0)] for lag in range(self.lags + 1)])

    def score(self, X, rate=1.0):
        return smooth_exponentially(self.compute_distance(self.build_features(X)), rate, self.mean_distance)


class Quadratic(Rival):
    """Scores x'Mx."""

    matrix: np.ndarray

    def compute_distance(self, rows):
        return np.einsum("rj,rj->r", rows @ self.matrix, rows)


class Pca(Quadratic):
    """Q, with the components that hold `share` of the variance."""

    def __init__(self, train, lags=0, share=0.9):
        self.share = share
        super().__init__(train, lags)

    def fit(self, rows):
        variances, axes = np.linalg.eigh(rows.T @ rows)
        minor = axes[:, : max(2, np.searchsorted(np.cumsum(variances) / variances.sum(), 1 - self.share))]
        self.matrix = minor @ minor.T


class Mahalanobis(Quadratic):
    def __init__(self, train, lags=0, ridge=1e-5):
        self.ridge = ridge
        super().__init__(train, lags)

    def fit(self, rows):
        self.matrix = np.linalg.inv(rows.T @ rows / len(rows) + self.ridge * np.eye(rows.shape[1]))


class Autoencoder(Rival):
    """A tanh autoencoder whose bottleneck is half its input, scored by its squared error."""

    def fit(self, rows):
        n = rows.shape[1]
        self.net = MLPRegressor(
            hidden_layer_sizes=(n, n // 2, n), activation="tanh", alpha=0.1, max_iter=300, random_state=0
        )
        self.net.fit(rows, rows)

    def compute_distance(self, rows):
        return np.square(rows - self.net.predict(rows)).sum(axis=1)


def fill_missing(model, values):
    """Return `values` with each NaN replaced by its conditional mean under `model`, a Mahalanobis without lags."""
    rows, is_missing = model.build_features(values), np.isnan(values)
    for indices in pd.DataFrame(is_missing).groupby(list(range(values.shape[1]))).indices.values():
        mask = is_missing[indices[0]]
        gradients = rows[indices] @ model.matrix[:, mask]
        rows[np.ix_(indices, mask)] = -np.linalg.solve(model.matrix[np.ix_(mask, mask)], gradients.T).T
    return np.where(is_missing, rows * model.scale + model.mean, values)


class ReconstructionMonitor:
    """Flags the sensor with the largest reconstruction-based contribution (Alcala and Qin) in each alarmed row.

    The reading is replaced by its reconstruction only if that brings the row's score under the limit.
    """

    def __init__(self, detector_class, history):
        history = np.asarray(history)
        self.gaussian = Mahalanobis(history)
        history = fill_missing(self.gaussian, history[~np.isnan(history).all(axis=1)])
        self.detector = detector_class(history)
        self.limit = np.quantile(self.detector.score(history), LIMIT_QUANTILE)

    def check(self, X):
        values, detector = fill_missing(self.gaussian, np.asarray(X)), self.detector
        scores, gradients = detector.score(values), detector.build_features(values) @ detector.matrix
        errors = gradients / np.maximum(detector.matrix.diagonal(), 1e-12)
        contributions, alarm = errors * gradients, scores > self.limit
        faulty = alarm[:, None] & (np.arange(values.shape[1]) == contributions.argmax(axis=1, keepdims=True))
        is_repaired = faulty & (scores[:, None] - contributions <= self.limit)
        return CheckResult(alarm, faulty, np.where(is_repaired, values - errors * detector.scale, values))


class HampelMonitor:
    """A centred Hampel filter, and a flat-line rule that flags constant runs longer than any in the history.

    An outlier is replaced by its window's median, and a flat line by its conditional mean given the other sensors.
    A run at a rest value, the mode of a sensor in over a tenth of the history, is not a flat line.
    """

    def __init__(self, history, window_rows=21):
        history, self.window_rows = np.asarray(history), window_rows
        self.gaussian = Mahalanobis(history)
        self.max_run_length = np.apply_along_axis(compute_run_lengths, 0, history).max(axis=0)
        modes = pd.DataFrame(history).mode().to_numpy()[0]
        self.rest_values = np.where((history == modes).mean(axis=0) > 0.1, modes, np.nan)
        # The median absolute deviation of a quantised sensor is often zero, so the scale needs a lower bound.
        self.min_scale = np.nanmean(np.abs(history - self.compute_medians(history)), axis=0) + 1e-12
        self.limit = max(3, np.quantile(self.compute_z_scores(history).max(axis=1), LIMIT_QUANTILE))

    def compute_medians(self, values):
        return pd.DataFrame(values).rolling(self.window_rows, min_periods=1, center=True).median().to_numpy()

    def compute_z_scores(self, values):
        deviations = np.abs(values - self.compute_medians(values))
        return np.nan_to_num(deviations / np.fmax(1.4826 * self.compute_medians(deviations), self.min_scale))

    def check(self, X):
        values = np.asarray(X)
        is_outlier = self.compute_z_scores(values) > self.limit
        is_flat = np.apply_along_axis(compute_run_lengths, 0, values) > self.max_run_length
        is_flat &= values != self.rest_values
        filtered = np.where(is_outlier, self.compute_medians(values), values)
        rectified, faulty = fill_missing(self.gaussian, np.where(is_flat, np.nan, filtered)), is_outlier | is_flat
        return CheckResult(faulty.any(axis=1), faulty, rectified)
