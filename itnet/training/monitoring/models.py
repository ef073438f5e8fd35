"""Fits the row model and the autoregression to a sample, whole or without the rows that validate them."""

import copy
import dataclasses
from functools import cached_property

import numpy as np

from itcore.monitoring.detector import Diagnostic
from itnet.runtime.monitoring import model as roles
from itnet.runtime.monitoring.model import DetectorModel, RowModel, SensorProfiles, Settings
from itnet.runtime.reducer import Reducer
from itnet.runtime.temporal.autoregression import Autoregression
from itnet.runtime.threads import map_in_threads
from itnet.training.imputation.cleaning import split_by_correlation
from itnet.training.monitoring.angles import unwrap_angles
from itnet.training.monitoring.calibration import Fold, create_initial_calibration, diagnose_folds
from itnet.training.monitoring.row_model import MIN_NOISE_VARIANCE, RowModelFitter
from itnet.training.monitoring.sample import Sample, thin_rows
from itnet.training.preprocessing.scaling import compute_extremes, compute_quantiles
from itnet.training.temporal.autoregression import fit_autoregression

MAX_SCALED = 1e4
# (start, stop) of each validated part, as fractions of the rows. Each is predicted from the rows before it.
FORWARD_FOLDS = (0.4, 0.6), (0.6, 0.8), (0.8, 1.0)
MIN_FORWARD_ROWS = 20  # per sensor; with fewer, an early part says little, and a fold trains on all other rows
LAGS = np.array([1, 2])
MIN_STEPS = 20
MAX_FOLD_STEPS = 2500  # rows for a fold's autoregression: about 20 for each coefficient of a sensor
MAX_SINGLE_GROUP_SIZE, MAX_GROUP_SIZE, MAX_CLUSTERING_ROWS = 64, 48, 400  # of the autoregression's sensors
WEIGHT_DECAYS = 1e-2, 1e-5, 1e-9
COMPARISON_ROWS = 500  # of each fold
COMPARISON_COLUMNS = 150  # sensors times folds: the errors are averaged over both, so wide data need fewer folds
MAX_LOG_RATIO = 0.7  # of one sensor's errors under two models, so that no one sensor decides
CURVATURE_PENALTY = 0.04  # the fraction of the validation error that a net must save, and more with less decay
LEAK_PENALTY = 0.5  # and for each hidden weight per row, since the hidden layer has seen the validation rows


class ModelFitter:
    def __init__(
        self, sample: Sample, profiles: SensorProfiles, settings: Settings, n_threads: int, replay: Sample | None = None
    ) -> None:
        """`replay` holds scaled rows that every autoregression also learns from."""
        self.replay = replay
        self.sample, self.profiles, self.settings, self.n_threads = sample, profiles, settings, n_threads
        directions = profiles.scaling.centre[profiles.angles.columns]
        unwrapped = unwrap_angles(sample.values, profiles.angles, profiles.angle_groups, directions)
        self.rows = np.clip(profiles.scaling.transform(unwrapped), -MAX_SCALED, MAX_SCALED)
        self.rows[:, profiles.has_role(roles.COUNTER, roles.EMPTY)] = 0
        self.linear_fitter = RowModelFitter(self.rows, n_threads)
        self.row_fitter, self.weight_decay = self.sharpest = self.linear_fitter, 0.0
        self.all_rows = np.ones(len(self.rows), bool)

    @cached_property
    def splits(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each fold's masks of training and of validation rows."""
        is_dense = ~self.sample.is_isolated
        position = (np.cumsum(is_dense) - 0.5) / is_dense.sum()
        is_forward = self.settings.time_ordered and is_dense.sum() >= MIN_FORWARD_ROWS * self.rows.shape[1]
        parts = FORWARD_FOLDS if is_forward else [(k / 5, (k + 1) / 5) for k in range(5)]
        splits = []
        for start, stop in parts:
            is_held_out = (start <= position) & (position < stop)
            splits.append((position < start if is_forward and start else ~is_held_out, is_held_out & is_dense))
        return splits

    @cached_property
    def has_memory(self) -> bool:
        """Whether a row says anything about the next: whether the lag-1 autocorrelations exceed chance."""
        rows, is_contiguous = np.nan_to_num(self.rows).clip(-3, 3), self.sample.is_contiguous[1:]
        rows = rows - rows.mean(axis=0)
        before, after = rows[:-1][is_contiguous], rows[1:][is_contiguous]
        correlations = (before * after).sum(axis=0) / (np.square(before).sum(axis=0) + 1e-9)
        return bool(np.mean(correlations**2) > 0.01 + 2 / max(len(before), 1))

    def select_curvature(self, reducer: Reducer) -> float:
        """Take as much of the net's curvature as pays on validation rows.

        Return the log ratio of the plane's median error to the net's, which faults in the rows do not affect.
        """
        if not reducer.net.n_hidden:
            return 0.0
        scaled = reducer.scaling.transform(reducer.angles.encode_angles(self.sample.values))
        latent = reducer.net.project(np.clip(scaled, -MAX_SCALED, MAX_SCALED), self.n_threads)
        curved = RowModelFitter(self.rows, self.n_threads, reducer.net, latent)
        candidates = [(self.linear_fitter, 0.0), *((curved, decay) for decay in WEIGHT_DECAYS)]
        errors = np.array(map_in_threads(lambda pair: self._compute_log_errors(*pair), candidates, self.n_threads))
        usual, tails = np.clip(errors - errors[0], -MAX_LOG_RATIO, MAX_LOG_RATIO).mean(axis=2).T
        penalties = CURVATURE_PENALTY * np.sqrt(np.arange(len(candidates)))
        penalties[1:] += LEAK_PENALTY * curved.input_weights.size / len(self.rows)
        self.row_fitter, self.weight_decay = candidates[np.argmin((usual + tails) / 2 + penalties)]
        self.sharpest = candidates[np.argmin(usual + penalties)]
        return float(usual[0] - usual.min())

    @property
    def is_nonlinear(self) -> bool:
        return self.row_fitter is not self.linear_fitter

    def copy_with_sharpest_model(self) -> ModelFitter:
        """Return a copy that uses the candidate with the smallest median error."""
        fitter = copy.copy(self)
        fitter.row_fitter, fitter.weight_decay = self.sharpest
        return fitter

    def _compute_log_errors(self, fitter: RowModelFitter, weight_decay: float) -> np.ndarray:
        """Return the logarithm of each sensor's median and large static residuals on validation rows."""
        settings, folds = dataclasses.replace(self.settings, time_ordered=False), []
        for is_training, is_validation in self.splits[-max(COMPARISON_COLUMNS // self.rows.shape[1], 1) :]:
            is_validation = is_validation & (
                np.cumsum(is_validation) % (1 + is_validation.sum() // COMPARISON_ROWS) == 0
            )
            model = self._assemble(
                fitter.fit(is_training, weight_decay), _create_white_noise(self.rows.shape[1]), settings
            )
            folds.append(Fold(model, self.sample.select_rows(is_validation)))
        residuals = diagnose_folds(folds, folds[0].model.calibration, Diagnostic.STATIC_RESIDUAL, 1)[0, :, :-1]
        return np.log(np.nan_to_num(compute_quantiles(np.abs(residuals), 0.5, 0.95)) + 1e-3)

    def fit_model(self) -> DetectorModel:
        """Return an uncalibrated model of all rows."""
        row_model = self.row_fitter.fit(self.all_rows, self.weight_decay)
        return self._assemble(row_model, self._autoregression, self.settings)

    def fit_folds(self, validation: Sample) -> list[Fold]:
        """`validation` has the fitter's rows, with fewer cells masked."""
        is_dense = ~self.sample.is_isolated

        def fit_fold(split: tuple[np.ndarray, np.ndarray]) -> Fold:
            row_model = self.row_fitter.fit(split[0], self.weight_decay)
            autoregression = self._fit_autoregression(thin_rows(split[0] & is_dense, MAX_FOLD_STEPS), 1)
            return Fold(self._assemble(row_model, autoregression, self.settings), validation.select_rows(split[1]))

        return map_in_threads(fit_fold, self.splits, self.n_threads)

    def _assemble(self, row_model: RowModel, autoregression: Autoregression, settings: Settings) -> DetectorModel:
        calibration = create_initial_calibration(self.rows.shape[1])
        return DetectorModel(self.profiles, row_model, autoregression, calibration, settings)

    @cached_property
    def _autoregression(self) -> Autoregression:
        return self._fit_autoregression(~self.sample.is_isolated, self.n_threads)

    @cached_property
    def _groups(self) -> list[np.ndarray]:
        """Sets of correlated sensors, each with its own autoregression, so that the cost is linear in their number."""
        if self.rows.shape[1] <= MAX_SINGLE_GROUP_SIZE:
            return [np.arange(self.rows.shape[1])]
        return split_by_correlation(self.rows[:: -(-len(self.rows) // MAX_CLUSTERING_ROWS)], MAX_GROUP_SIZE)

    def _fit_autoregression(self, is_selected: np.ndarray, n_threads: int) -> Autoregression:
        n_sensors = self.rows.shape[1]
        series = self.sample._replace(values=self.rows).select_rows(is_selected)
        if self.replay is not None and is_selected.any():
            series = series.append_rows(self.replay)
        rows, is_contiguous = series.values, series.is_contiguous
        if is_contiguous.sum() < MIN_STEPS or not self.has_memory:
            return _create_white_noise(n_sensors)
        lowest, highest = compute_extremes(rows)
        groups = [varying for group in self._groups if len(varying := group[highest[group] > lowest[group]])]

        def fit_group(group: np.ndarray) -> Autoregression:
            return fit_autoregression(rows[:, group], is_contiguous, LAGS, max(n_threads // len(groups), 1))

        coefficients, intercept = np.zeros((len(LAGS), n_sensors, n_sensors)), np.nan_to_num(highest)
        precision = np.eye(n_sensors) / MIN_NOISE_VARIANCE
        for group, part in zip(groups, map_in_threads(fit_group, groups, n_threads)):
            coefficients[:, *np.ix_(group, group)], intercept[group] = part.coefficients, part.intercept
            precision[np.ix_(group, group)] = part.precision
        return Autoregression(LAGS, coefficients, intercept, precision)


def _create_white_noise(n_sensors: int) -> Autoregression:
    return Autoregression(LAGS[:0], np.zeros((0, n_sensors, n_sensors)), np.zeros(n_sensors), np.eye(n_sensors))
