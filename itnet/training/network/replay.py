"""Synthetic rows that stand in for the rows that a model was trained on, so that an update does not forget them."""

from typing import NamedTuple

import numpy as np

from itcore.linalg.dense import compute_orthonormal_basis
from itcore.preprocessing.neighbours import find_neighbours
from itnet.runtime.imputation.base_estimators import Gaussian
from itnet.runtime.network.net import MAX_CODEBOOK_SIZE, Net
from itnet.runtime.reducer import Reducer
from itnet.training.network.reparameterization import get_typical_vectors

MIN_ROWS, AMPLE_ROWS = 2 * MAX_CODEBOOK_SIZE, 1500
N_NEIGHBOURS = 4


class ReplayRows(NamedTuple):
    rows: np.ndarray  # in the user's units
    latent: np.ndarray
    weight: float  # of each row, relative to a new one
    n_represented: int  # rows of the earlier training data


def generate_replay_rows(model: Reducer, n_new_rows: int, rng: np.random.Generator) -> ReplayRows:
    """Return points of the manifold plus residuals, which come in opposite pairs and so do not move the manifold.

    A long history counts as much as the new rows, or as AMPLE_ROWS, so that a new operating range is learned at once.
    """
    n_represented = model.n_samples_seen or max(AMPLE_ROWS, n_new_rows)
    total_weight = min(n_represented, max(AMPLE_ROWS, n_new_rows))
    latent = _sample_latent(model.net, max(MIN_ROWS, total_weight) // 2, rng)
    centres = model.net.decode(latent) * model.scaling.scale + model.scaling.centre
    residuals = _sample_residuals(model, len(latent), rng)
    if model.residual_rms is not None:  # the noise model is slightly too wide, which would compound over updates
        residuals *= model.residual_rms / np.maximum(np.sqrt(np.mean(residuals**2, axis=0)), 1e-300)
    rows = model.angles.decode_angles(
        np.stack([centres + residuals, centres - residuals], axis=1).reshape(2 * len(latent), -1)
    )
    if model.bounds is not None:
        rows = rows.clip(*model.bounds)
    return ReplayRows(rows, latent.repeat(2, axis=0), min(1.0, total_weight / MIN_ROWS), n_represented)


def _sample_latent(net: Net, n_rows: int, rng: np.random.Generator) -> np.ndarray:
    """Return the codebook, and random points between its typical vectors and their neighbours."""
    codebook, nodes = net.codebook, net.compute_nodes(net.codebook)
    n_typical = len(get_typical_vectors(codebook))
    neighbours = find_neighbours(nodes[:n_typical], nodes, min(N_NEIGHBOURS + 1, len(nodes)), 1)[0]
    origins = np.arange(n_rows - len(codebook)) % n_typical
    steps = codebook[neighbours[origins, rng.integers(neighbours.shape[1], size=len(origins))]] - codebook[origins]
    between = codebook[origins] + rng.random((len(origins), 1), np.float32) * net.wrap_angles(steps)
    return rng.permutation(np.vstack([codebook, net.wrap_angles(between)]))


def _sample_residuals(model: Reducer, n_rows: int, rng: np.random.Generator) -> np.ndarray:
    """Draw from the noise model's Gaussian of the residuals or, if it has none, project draws from that of the rows."""
    noise, start = model.noise, 0
    residuals = np.zeros((n_rows, model.net.n_outputs))
    if noise is None:
        return residuals
    is_residual = np.zeros(model.net.n_outputs, bool)
    rows = residuals + noise.scaling.centre
    for group in noise.sensor_groups:
        columns, start = noise.non_constant_columns[start : start + len(group)], start + len(group)
        residuals[:, columns] = _sample_gaussian(group.residuals or group.outlier_filter.gaussian, n_rows, rng)
        is_residual[columns] = group.residuals is not None
    residuals *= noise.scaling.scale
    if not is_residual[noise.non_constant_columns].all():
        scaled = model.scaling.transform(np.where(is_residual, np.nan, rows + residuals))
        projected = np.nan_to_num(scaled - model.net.reconstruct(scaled)) * model.scaling.scale
        residuals = np.where(is_residual, residuals, projected)
    return residuals


def _sample_gaussian(gaussian: Gaussian, n_rows: int, rng: np.random.Generator) -> np.ndarray:
    """The draws have exactly the covariance, so that repeated updates do not let it drift."""
    draws = compute_orthonormal_basis(rng.standard_normal((n_rows, len(gaussian.mean)))) * np.sqrt(n_rows)
    precisions, axes = np.linalg.eigh(gaussian.precision)
    return draws @ (axes / np.sqrt(np.maximum(precisions, 1e-6))).T
