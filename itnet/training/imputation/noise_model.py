"""Fit the noise model by cross-validation over four folds of time blocks.

Base estimators fitted without a fold estimate masked cells in it, and their errors determine the stacking weights and
the standard deviations. The final model bags the folds' mixtures, and refits the other estimators on all rows.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from itcore.imputation.impute import ImputationKernel
from itnet.runtime.imputation.noise_model import NoiseModel
from itnet.runtime.network.net import Net
from itnet.runtime.scaling import Scaling
from itnet.training.imputation.cleaning import clean_data, describe_data, group_sensors
from itnet.training.imputation.mixtures import MixtureOptions
from itnet.training.imputation.network_residuals import NetworkResiduals
from itnet.training.imputation.sensor_group import GroupTrainer, OutOfFoldPredictions
from itnet.training.preprocessing.splits import BLOCKS_PER_FOLD, assign_block_folds

N_FOLDS = 4
MASKED_FRACTION = 0.2
MAX_NETWORK_SCALE = 1e5  # in standard deviations; a network scaled by a larger outlier cannot resolve the column
MIN_SAMPLE_ROWS = 2000
MIN_ROWS_FOR_VALIDATION = 12
MAX_REPEATS = 3  # of each row of a small fold, with different cells masked
FULL_VALIDATION_FEATURES, MIN_VALIDATION_FRACTION = 32, 0.6
ROWS_PER_COMPONENT = 32
ROWS_PER_EM_STEP = 4500  # with few rows, more steps overfit


class FitBudget(NamedTuple):
    max_rows: int
    max_cells: int
    max_validation_rows: int
    max_mixture_options: MixtureOptions
    max_mean_parameters: int  # components of all folds, times features
    min_block_rows: int = 1  # of a fold's time blocks, unless that leaves fewer than one block for each fold

    def assign_folds(self, n_rows: int) -> np.ndarray:
        blocks_per_fold = min(max(n_rows // (N_FOLDS * self.min_block_rows), 1), BLOCKS_PER_FOLD)
        return assign_block_folds(n_rows, N_FOLDS, N_FOLDS * blocks_per_fold)

    def count_rows(self, n_features: int) -> int:
        return min(self.max_rows, max(MIN_SAMPLE_ROWS, self.max_cells // n_features))

    def count_validation_rows(self, n_features: int) -> int:
        """Wide rows cost more, and add more to the statistics that are pooled over the features."""
        fraction = min(max(FULL_VALIDATION_FEATURES / n_features, MIN_VALIDATION_FRACTION), 1)
        return int(fraction * self.max_validation_rows)

    def select_mixture_options(self, n_rows: int, n_features: int) -> MixtureOptions:
        max_components, max_em_steps, n_final_em_steps = self.max_mixture_options
        component_budget = self.max_mean_parameters // (N_FOLDS * n_features)
        n_components = min(max_components, n_rows // ROWS_PER_COMPONENT, component_budget)
        n_em_steps = min(max_em_steps, 1 + n_rows // ROWS_PER_EM_STEP)
        return MixtureOptions(n_components if n_components > 1 else 0, n_em_steps, n_final_em_steps)


REDUCER_BUDGET = FitBudget(10_000, 1 << 20, 800, MixtureOptions(8, 0, 0), 1_800)
IMPUTER_BUDGET = FitBudget(20_000, 1 << 21, 2_400, MixtureOptions(24, 4, 1), 1_850)


class NoiseFit(NamedTuple):
    model: NoiseModel
    outlier_cells: np.ndarray  # flat indices
    folds: np.ndarray  # of each row
    build_fold_model: Callable[[int], NoiseModel]  # returns the model without one fold's rows


def fit_noise_model(
    values: np.ndarray,
    net: Net,
    net_scaling: Scaling,
    source_columns: np.ndarray,
    budget: FitBudget,
    rng: np.random.Generator,
    n_threads: int,
) -> NoiseFit:
    """`values` is in time order, with angles encoded. Columns with equal `source_columns` are masked together."""
    folds = budget.assign_folds(len(values))
    raw = describe_data(values)
    columns = np.flatnonzero(raw.summary.minimum < raw.summary.maximum)
    # A column that varies in the training data, but not in this sample, keeps the network's scale as its error.
    centre, scale = np.where(raw.summary.n_observed, raw.summary.minimum, net_scaling.centre), net_scaling.scale.copy()
    rmse = np.where(np.isnan(centre), np.nan, net.non_constant)
    if not len(columns):
        constant = NoiseModel(Scaling(centre, scale), columns, (), None, rmse * scale)
        return NoiseFit(constant, columns, folds, lambda _: constant)

    group_columns = group_sensors(values, columns)
    group_data, group_outliers = zip(*(clean_data(raw.select_columns(indices), n_threads) for indices in group_columns))
    outlier_cells = []
    for indices, data, outliers in zip(group_columns, group_data, group_outliers):
        centre[indices], scale[indices] = data.scaling.centre, data.scaling.scale
        outlier_cells.append(outliers.cells // len(indices) * len(scale) + indices[outliers.cells % len(indices)])
    columns, network = np.concatenate(group_columns), None
    if net.n_hidden or len(group_data) > 1:  # a linear network adds nothing to one Gaussian over all features
        scaling = Scaling(((net_scaling.centre - centre) / scale)[columns], (net_scaling.scale / scale)[columns])
        if max(scaling.scale.max(), np.abs(scaling.centre).max()) < MAX_NETWORK_SCALE:
            network = NetworkResiduals(net, columns, scaling, list(group_data), n_threads)
    options = budget.select_mixture_options(len(values), len(columns))
    trainers = [
        GroupTrainer(data, net, network.residuals[index] if network else None, options, n_threads)
        for index, data in enumerate(group_data)
    ]

    is_validated = len(values) >= MIN_ROWS_FOR_VALIDATION
    output_changes = network.refit_output_layer(folds) if network and is_validated else None
    if is_validated:
        _cross_validate(trainers, network, output_changes, folds, source_columns[columns], budget, rng, n_threads)
    groups, group_rmse = zip(*(trainer.fit_final(outliers) for trainer, outliers in zip(trainers, group_outliers)))
    rmse[columns] = np.concatenate(group_rmse)
    latent_model = network.latent_model if network and any(group.residuals is not None for group in groups) else None
    model = NoiseModel(Scaling(centre, scale), columns, groups, latent_model, rmse * scale)

    def build_fold_model(fold: int) -> NoiseModel:
        if not is_validated:
            return model
        fold_groups = tuple(trainer.build_fold_group(group, fold) for trainer, group in zip(trainers, groups))
        if latent_model is None or network is None or output_changes is None:
            return dataclasses.replace(model, sensor_groups=fold_groups)
        fold_network = network.change_output_layer(output_changes[fold])
        return dataclasses.replace(model, sensor_groups=fold_groups, latent_model=fold_network)

    return NoiseFit(model, np.concatenate(outlier_cells), folds, build_fold_model)


def _cross_validate(
    trainers: list[GroupTrainer],
    network: NetworkResiduals | None,
    output_changes: np.ndarray | None,
    folds: np.ndarray,
    source_columns: np.ndarray,
    budget: FitBudget,
    rng: np.random.Generator,
    n_threads: int,
) -> None:
    """Fit each fold's base estimators, and record each group's predictions of masked cells in the held-out rows."""
    n_features = len(source_columns)
    ones, unbounded = np.ones(n_features), np.full((2, n_features), [[-np.inf], [np.inf]])
    identity = np.arange(n_features), np.zeros(n_features), ones, unbounded, ones
    network_arguments = (network.projector, network.latent_model.prior) if network else ()
    boundaries = np.cumsum([0, *(trainer.n_features for trainer in trainers)])
    for fold, fold_rng in enumerate(rng.spawn(N_FOLDS)):
        train_rows, test_rows = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
        ensembles = [trainer.fit_fold(train_rows, test_rows, fold_rng) for trainer in trainers]
        n_rows = min(budget.count_validation_rows(n_features) // N_FOLDS, MAX_REPEATS * len(test_rows))
        rows = test_rows[np.arange(n_rows) * len(test_rows) // n_rows]
        X = np.hstack([trainer.data.moments.imputed[rows] for trainer in trainers])
        is_missing = np.hstack([trainer.data.missing.mask[rows] for trainer in trainers])
        draws = fold_rng.random((n_rows, source_columns.max() + 1), np.float32)
        cells = np.flatnonzero(is_missing | (draws < MASKED_FRACTION).take(source_columns, axis=1))
        targets = np.where(is_missing.take(cells), np.nan, X.take(cells))
        X.put(cells, np.nan)
        offsets = None if network is None or output_changes is None else network.features[rows] @ output_changes[fold]
        kernel = ImputationKernel(ensembles, *identity, *network_arguments)
        predictions, features = kernel.compute_base_predictions(X, offsets, n_threads), cells % n_features
        for trainer, start, stop in zip(trainers, boundaries, boundaries[1:]):
            own = np.flatnonzero((start <= features) & (features < stop) & ~np.isnan(targets))
            trainer.record_predictions(
                OutOfFoldPredictions(predictions.take(own, 0), targets[own], features[own] - start)
            )
