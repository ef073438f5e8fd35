"""Fit the base estimators of one sensor group, and stack them on out-of-fold predictions."""

import dataclasses
from typing import NamedTuple

import numpy as np

from itcore.imputation.asinh import AsinhTransform
from itcore.imputation.ensemble import GroupEnsemble
from itcore.imputation.mixture import StudentMixtures
from itcore.imputation.stacking import stack_predictions
from itnet.runtime.imputation.base_estimators import N_LINEAR_ESTIMATORS, Gaussian, Mixtures, TailModel
from itnet.runtime.imputation.noise_model import SensorGroup
from itnet.runtime.network.net import Net
from itnet.training.imputation import stacking
from itnet.training.imputation.asinh import compute_variance_inflation, fit_asinh_transform
from itnet.training.imputation.cleaning import CleanData, Outliers, fit_outlier_filter
from itnet.training.imputation.mixtures import (
    TEMPERATURE,
    Components,
    MixtureOptions,
    assemble_mixtures,
    fit_mixture,
    refine_mixture,
    whiten_partially,
)
from itnet.training.imputation.tail_model import fit_tail_model
from itnet.training.linalg.covariance import (
    Moments,
    compute_residual_variance,
    compute_shrunk_precision,
    find_sparse_columns,
)

MIN_VALIDATION_CELLS = 12
MIN_OBSERVED_FOR_NETWORK = 200  # values of a sparse feature
COMPLEXITY_PENALTY = 8.0
UNVALIDATED_STD_FACTOR = 2.0
RESIDUAL_SHRINKAGE = 4.0
MIN_SCREENING_CELLS, MIN_SCREENING_IMPROVEMENT = 1000, 0.004


class OutOfFoldPredictions(NamedTuple):
    predictions: np.ndarray  # (n_cells, 2, MAX_ESTIMATORS): each base estimator's estimate and variance
    targets: np.ndarray  # (n_cells,)
    features: np.ndarray  # (n_cells,)


class GroupTrainer:
    """Call `fit_fold` and `record_predictions` for each fold, then `fit_final`.

    `residuals` holds the moments of the network's residuals, or is None if the network is not a base estimator.
    """

    def __init__(
        self, data: CleanData, net: Net, residuals: Moments | None, options: MixtureOptions, n_threads: int
    ) -> None:
        self.data, self.net, self.residuals, self.options, self.n_threads = data, net, residuals, options, n_threads
        self.n_features, self.outlier_filter = len(data.scaling.scale), fit_outlier_filter(data)
        self.asinh_parameters, self.moments = fit_asinh_transform(data, n_threads)
        self.asinh, self.residual_variance = None, data.residual_variance
        if self.asinh_parameters is not None:
            self.asinh = AsinhTransform(self.asinh_parameters)
            self.residual_variance = compute_residual_variance(self.moments.covariance, self.moments.n_rows)
        self.whitened = whiten_partially(self.moments) if options.n_components else None
        self.bagged_mixtures: list[Components] = []
        self.folds: list[OutOfFoldPredictions] = []
        self.fold_parameters: list[tuple[tuple[np.ndarray, ...], tuple[np.ndarray, np.ndarray] | None]] = []

    @property
    def n_mixture_estimators(self) -> int:
        return N_LINEAR_ESTIMATORS + (self.whitened is not None)

    @property
    def n_estimators(self) -> int:
        return self.n_mixture_estimators + (self.residuals is not None)

    def fit_fold(self, train_rows: np.ndarray, test_rows: np.ndarray, rng: np.random.Generator) -> GroupEnsemble:
        """Return the base estimators fitted on `train_rows`, and keep their mixture."""
        n_threads, mixtures, residuals = self.n_threads, [], None
        if self.whitened is not None:
            mixtures = [
                fit_mixture(self.moments, self.data.missing, self.whitened, train_rows, self.options, rng, n_threads)
            ]
        self.bagged_mixtures += mixtures
        if self.residuals is not None:
            residuals = self._fit_residual_gaussian(self.residuals.exclude_rows(test_rows, n_threads))
        moments = self.moments.exclude_rows(test_rows, n_threads)
        fields = assemble_mixtures(moments, self.residual_variance, mixtures, n_threads)
        self.fold_parameters.append((fields, residuals))
        compiled = StudentMixtures(*fields, self.n_mixture_estimators, TEMPERATURE)
        ones = np.ones((self.n_estimators, self.n_features))
        return GroupEnsemble(self.outlier_filter.compiled, compiled, ones, ones[0], self.asinh, residuals)

    def record_predictions(self, fold: OutOfFoldPredictions) -> None:
        """If the first fold shows clearly that mixtures do not help, the other folds fit none."""
        self.folds.append(fold)
        if len(self.folds) > 1 or self.whitened is None or len(fold.targets) < MIN_SCREENING_CELLS:
            return
        selected = stacking.fit_weights(self._compute_grams(fold), N_LINEAR_ESTIMATORS, MIN_SCREENING_IMPROVEMENT)[0]
        if N_LINEAR_ESTIMATORS not in selected:
            fold.predictions[:, :, N_LINEAR_ESTIMATORS] = fold.predictions[:, :, self.n_estimators - 1]
            self.whitened, self.bagged_mixtures = None, []

    def _compute_grams(self, cells: OutOfFoldPredictions) -> np.ndarray:
        grams = stacking.compute_error_grams(*cells, self.n_features, self.n_estimators)
        if self.residuals is not None:
            grams[:, -1, -1] *= self._compute_complexity_penalty()
        return grams

    def fit_final(self, outliers: Outliers) -> tuple[SensorGroup, np.ndarray]:
        """Return the group and each feature's replacement RMSE."""
        n_features = self.n_features
        if sum(len(fold.targets) for fold in self.folds) < MIN_VALIDATION_CELLS:
            weights, factors = np.ones((N_LINEAR_ESTIMATORS, n_features)), np.full(n_features, UNVALIDATED_STD_FACTOR)
            group = self._build_group(np.arange(N_LINEAR_ESTIMATORS), weights, factors, None)
            return group, np.full(n_features, np.nan)
        predictions, targets, features = cells = OutOfFoldPredictions(*map(np.concatenate, zip(*self.folds)))
        selected, weights = stacking.fit_weights(self._compute_grams(cells), N_LINEAR_ESTIMATORS)
        estimates, variances = stack_predictions(predictions, features, selected, weights)
        errors = estimates - targets
        factors = stacking.calibrate_std_factors(np.abs(errors) / np.sqrt(variances), features, n_features)
        group = self._build_group(selected, weights, factors, fit_tail_model(self.data, outliers, self.n_threads))
        inflation = compute_variance_inflation(self.asinh_parameters, predictions[:, 0, 0], features)
        return group, stacking.compute_replacement_rmse(errors, predictions[:, 1, 0] / inflation, features, n_features)

    def build_fold_group(self, final: SensorGroup, fold: int) -> SensorGroup:
        """Return the result of `fit_final` with the base estimators that were fitted without `fold`."""
        (means, precisions, log_scales, offsets), residuals = self.fold_parameters[fold]
        offsets = offsets[: final.mixtures.n_estimators + 1]
        used = slice(offsets[-1])
        mixtures = Mixtures(means[used], precisions[used], log_scales[used], offsets, TEMPERATURE)
        gaussian = None if final.residuals is None or residuals is None else Gaussian(*residuals)
        return dataclasses.replace(final, mixtures=mixtures, residuals=gaussian)

    def _compute_complexity_penalty(self) -> np.ndarray:
        """Return a factor for the network's squared error on each feature."""
        net, n_observed = self.net, self.moments.n_rows - self.data.missing.column_counts
        # The network's pooled accuracy does not carry over to a rarely observed feature.
        is_sparse = find_sparse_columns(self.data.missing) & (n_observed < MIN_OBSERVED_FOR_NETWORK)
        # The hidden layer was trained on the held-out rows too, which favours a large network on few rows.
        weights_per_value = net.split_weights()[0].size / (net.n_outputs * n_observed.mean())
        return np.where(is_sparse, 100, 1) * (1 + COMPLEXITY_PENALTY * weights_per_value)

    def _fit_residual_gaussian(self, moments: Moments) -> tuple[np.ndarray, np.ndarray]:
        """Residuals are orthogonal to the Jacobian and so nearly collinear: their own regressions give no ridge."""
        variance = np.minimum(self.data.residual_variance, moments.covariance.diagonal())
        return moments.mean, compute_shrunk_precision(
            moments.covariance, moments.n_rows, RESIDUAL_SHRINKAGE, residual_variance=variance
        )

    def _build_group(
        self, selected: np.ndarray, weights: np.ndarray, std_factors: np.ndarray, tail_model: TailModel | None
    ) -> SensorGroup:
        residuals = None
        if self.residuals is not None and self.n_estimators - 1 in selected:
            residuals = Gaussian(*self._fit_residual_gaussian(self.residuals))
        X, missing, n_steps = self.moments.imputed, self.data.missing, self.options.n_final_em_steps
        bagged = [
            refine_mixture(mixture, X, missing, np.arange(len(X)), n_steps, self.n_threads)
            for mixture in (self.bagged_mixtures if N_LINEAR_ESTIMATORS in selected else [])
        ]
        mixtures = Mixtures(
            *assemble_mixtures(self.moments, self.residual_variance, bagged, self.n_threads), TEMPERATURE
        )
        return SensorGroup(
            self.outlier_filter, self.asinh_parameters, mixtures, residuals, weights, std_factors, tail_model
        )
