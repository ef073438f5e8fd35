"""Choose the next runs: greedily, those that most reduce the emulator's expected squared error over the inputs."""

import numpy as np
from scipy.linalg.blas import dger

from itnet.runtime.surrogate.emulator import Emulator
from itnet.runtime.table import Table, iter_row_blocks
from itnet.training.surrogate.input_space import InputSpace, draw_sobol_points
from itnet.training.surrogate.output_weights import MAX_SEPARATE_OUTPUTS

MAX_SUGGESTED_RUNS = 1000
MIN_CANDIDATES = 1024


def suggest_runs(model: Emulator, space: InputSpace, n_runs: int, rng: np.random.Generator) -> np.ndarray:
    """Return rows of numbers and category codes, the most valuable first. None is nearest to a failed run."""
    error_model = model.get_error_model()
    if not len(error_model.points):
        raise ValueError("suggest_runs needs the training inputs, which gaussian_process=False leaves out")
    X = space.convert_points(draw_sobol_points(max(MIN_CANDIDATES, 2 * n_runs), len(space.free_inputs), rng))
    X = X[np.sort(np.unique(X, axis=0, return_index=True)[1])]
    if model.domain:
        X = X[~model.domain.find_failing_rows(model.data_transform.scale_inputs(X))]
    if len(X) < n_runs:
        raise ValueError(f"n_runs={n_runs}, but only {len(X)} distinct candidates lie away from the failed runs")
    features, outside_distance = model.locate_rows(X)
    covariance = error_model.compute_posterior_covariance(features)
    # The process gives the correlations; the held-out residuals say where, and in which units, its variance counts.
    importance = _compute_expected_losses(model, X) / error_model.compute_variance_factor(features, outside_distance)
    selected: list[int] = []
    for _ in range(n_runs):
        variance = np.maximum(covariance.diagonal(), 0) + error_model.noise_level
        gains = np.einsum("ij,ij,j->i", covariance, covariance, importance) / variance
        gains[selected] = -1
        selected.append(index := int(gains.argmax()))
        row = covariance[index].copy()
        covariance = dger(-1 / variance[index], row, row, a=covariance.T, overwrite_a=True).T
    return X[selected]


def _compute_expected_losses(model: Emulator, X: np.ndarray) -> np.ndarray:
    """Return each row's expected squared error. A few outputs, which may differ in units, count equally."""
    n_outputs, losses = model.data_transform.layer.columns.count, np.empty(len(X))
    for block in iter_row_blocks(len(X), n_outputs):
        outputs = model.predict_table(Table(X[block]), 1)
        std = model.compute_std(X[block], outputs)
        if n_outputs <= MAX_SEPARATE_OUTPUTS:  # one block holds every row
            std /= np.where(np.ptp(outputs, axis=0) > 0, outputs.std(axis=0), np.inf)
        losses[block] = (std**2).sum(axis=1)
    return losses / losses.max() if losses.any() else np.ones(len(X))
