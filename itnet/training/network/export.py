"""Conversion of trained shards to the frozen model, for ITNet and MaskedPCA."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from itcore.network.projection import TRAINING_TOLERANCE
from itnet.runtime.network.net import Net
from itnet.runtime.reducer import Reducer
from itnet.runtime.scaling import Scaling
from itnet.training.network.dataset import TrainingData, quantize_rows
from itnet.training.network.reparameterization import (
    N_EXTREME_VECTORS,
    build_codebook,
    compute_canonical_transform,
    compute_variance_fractions,
    rescale_outputs,
    transform_latent,
)
from itnet.training.network.shard import Sample

LATENT_SAMPLE_ROWS = 1000
MAX_DOWNWEIGHTED_LEVERAGE = 0.25  # in total; one component has a leverage of 1


@dataclass
class FitResult:
    """The model, and what it does not store: the trained latent variables, outlier positions and sizes tried."""

    reducer: Reducer
    embedding: np.ndarray | None  # None if the rows are on a cluster
    outlier_cells: np.ndarray
    data: TrainingData
    size_curve: np.ndarray = dataclasses.field(default_factory=lambda: np.empty((0, 3)))


def export_model(data: TrainingData, net: Net, error: float, transform: np.ndarray | None = None) -> FitResult:
    """Build the frozen model, and release the shards' latent variables. `error` is the final squared error.

    `transform` maps the latent variables to the components; by default, to the canonical ones.
    """
    shards = data.shards
    latent_sample = np.concatenate(shards.sample_latent(LATENT_SAMPLE_ROWS / data.n_rows, 0))
    moments, extreme = shards.compute_latent_moments(N_EXTREME_VECTORS)
    if not moments[-1, -1]:
        raise ValueError(f"no row has n_components={net.n_inputs} or more observed values")
    probes = latent_sample[:: max(1, len(latent_sample) // 250)]
    # Return to the requested scaling, if it is within the working range of float32.
    common_scale = data.common_scale if 1e-2 < data.common_scale < 1e6 else 1
    scale = data.scaling.scale * _compute_scale_factors(data, net, probes) / common_scale
    scaling = Scaling(data.scaling.centre, np.where(data.non_constant, scale, data.scaling.scale))
    net = dataclasses.replace(net, codebook=build_codebook(latent_sample, np.concatenate(extreme)))
    net = rescale_outputs(net, data.scaling, scaling, data.non_constant)
    if transform is None:
        transform = compute_canonical_transform(net, moments, probes)
        if net.n_hidden:  # on noisy data, the output of `transform` differs from the trained latent variables
            moments = moments + _compute_moment_correction(data, scaling, net, transform)
            transform = compute_canonical_transform(net, moments, probes)
    fractions = compute_variance_fractions(net, moments, probes, transform)
    explained = max(0.0, 1 - error / (data.n_rows * data.observed_fraction @ data.scaled_std**2))
    reducer = Reducer(
        data.columns, scaling, transform_latent(net, transform), explained * fractions, n_samples_seen=data.n_rows
    )

    outlier_cells = np.concatenate(shards.get_outlier_cells())
    if data.table is None:
        return FitResult(reducer, None, outlier_cells[np.argsort(outlier_cells[:, 0], kind="stable")], data)
    embedding = net.wrap_angles(np.concatenate(shards.export_latent(transform)))
    if data.row_map is not None:
        embedding = np.where(data.row_map[:, None] < 0, np.float32("nan"), embedding[data.row_map])
        is_outlier = np.zeros((len(data.row_map) + 1, net.n_outputs), bool)
        is_outlier[tuple(outlier_cells.T)] = True
        outlier_cells = np.argwhere(is_outlier[data.row_map])
    return FitResult(reducer, embedding, outlier_cells, data)


def _compute_moment_correction(data: TrainingData, scaling: Scaling, net: Net, transform: np.ndarray) -> np.ndarray:
    """Estimate the latent moments of the projected rows minus those of the trained latent variables."""
    sample, trained = (
        Sample.concatenate(data.shards.draw_sample(*data.sampling)),
        np.concatenate(data.shards.sample_latent(*data.sampling)),
    )
    projected = transform_latent(net, transform).project(
        quantize_rows(scaling.transform(sample.values)), data.n_threads, TRAINING_TOLERANCE
    )
    projected = np.linalg.solve(transform[:, :-1], (projected - transform[:, -1]).T).T
    is_projected = ~np.isnan(projected[:, 0])
    weights = sample.weights[is_projected, None] * data.n_rows / sample.weights.sum()
    after, before = (np.column_stack([latent[is_projected], np.ones(len(weights))]) for latent in (projected, trained))
    return after.T @ (weights * after) - before.T @ (weights * before)


def _compute_scale_factors(data: TrainingData, net: Net, latent: np.ndarray) -> np.ndarray:
    """Return factors for the scales that downweight the sensors with far more outliers than the rest.

    Such a sensor is likely to bias later projections. It gets its standard deviation including outliers, provided
    that its leverage is low enough for the other sensors to determine the latent variables.
    """
    relative_inflation = data.std_inflation / np.median(data.std_inflation[data.non_constant])
    inflated, factors = np.flatnonzero(relative_inflation > 2), np.ones(len(relative_inflation))
    if len(inflated):
        leverage = (np.linalg.qr(net.jacobian(latent.astype(float)))[0][:, inflated] ** 2).sum(axis=2).mean(axis=0)
        order = np.argsort(leverage)
        downweighted = inflated[order][np.cumsum(leverage[order]) < MAX_DOWNWEIGHTED_LEVERAGE]
        factors[downweighted] = relative_inflation[downweighted]
    return factors
