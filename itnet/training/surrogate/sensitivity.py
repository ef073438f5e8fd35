"""Sobol sensitivity indices of an emulator, by the estimators of Saltelli (first order) and Jansen (total order).

scipy.stats.sobol_indices holds inputs x outputs x samples values at once, which a field does not allow. Here they are
summed in blocks, over independently scrambled Sobol sequences whose scatter gives the sampling error.
"""

import dataclasses
from typing import Any

import numpy as np
from scipy.stats import t as student_t

from itnet.runtime.surrogate.emulator import Emulator
from itnet.runtime.surrogate.output_layer import iter_product_blocks
from itnet.runtime.table import Table
from itnet.runtime.threads import map_in_threads
from itnet.training.surrogate.input_space import InputSpace, draw_sobol_points
from itnet.training.surrogate.output_weights import find_varying_outputs

N_REPLICATES = 8
MAX_INDEX_CELLS = 1 << 24  # inputs x outputs


@dataclasses.dataclass(frozen=True)
class SobolIndices:
    """Fractions of the variance that are due to an input alone (first order), and with its interactions (total).

    If y was one-dimensional, the arrays have no outputs' axis. A constant output has zeros. An interval is the 95%
    interval of the sampling error, widened by the most that the held-out error can change the index.

    Attributes
    ----------
    first_order : ndarray of shape (n_outputs, n_inputs)
        The first-order indices.
    total_order : ndarray of shape (n_outputs, n_inputs)
        The total indices.
    first_order_interval : ndarray of shape (n_outputs, n_inputs, 2)
        The lower and upper limit of each first-order index.
    total_order_interval : ndarray of shape (n_outputs, n_inputs, 2)
        The same for the total indices.
    aggregated_first_order : ndarray of shape (n_inputs,)
        The mean over the outputs, weighted by their variance.
    aggregated_total_order : ndarray of shape (n_inputs,)
        The same for the total indices.
    aggregated_first_order_interval : ndarray of shape (n_inputs, 2)
        The limits of `aggregated_first_order`.
    aggregated_total_order_interval : ndarray of shape (n_inputs, 2)
        The limits of `aggregated_total_order`.
    input_names : tuple of str or None
        The names of the inputs.

    Examples
    --------
    >>> import numpy as np
    >>> import itnet
    >>> X = np.random.default_rng(0).random((20, 2))
    >>> y = 2 * X[:, 0] + X[:, 1]
    >>> surrogate = itnet.Surrogate().fit(X, y)
    >>> surrogate.compute_sobol_indices({0: (0.1, 0.9), 1: (0.1, 0.9)}).first_order.round(1)
    array([0.8, 0.2])
    """

    first_order: np.ndarray
    total_order: np.ndarray
    first_order_interval: np.ndarray
    total_order_interval: np.ndarray
    aggregated_first_order: np.ndarray
    aggregated_total_order: np.ndarray
    aggregated_first_order_interval: np.ndarray
    aggregated_total_order_interval: np.ndarray
    input_names: tuple[str, ...] | None


def compute_sobol_indices(
    model: Emulator, space: InputSpace, n_samples: int, rng: np.random.Generator, n_threads: int
) -> SobolIndices:
    n_inputs, n_outputs = model.columns.count, model.data_transform.layer.columns.count
    if n_inputs * n_outputs > MAX_INDEX_CELLS:
        raise ValueError(f"{n_inputs:,} inputs x {n_outputs:,} outputs exceed the limit of {MAX_INDEX_CELLS:,} indices")
    n_points = -(-n_samples // N_REPLICATES)
    replicates = map_in_threads(
        lambda rng: _estimate_variances(model, space, n_points, rng), rng.spawn(N_REPLICATES), n_threads
    )
    partial, total = map(np.array, zip(*replicates))  # (replicate, order, output, input), (replicate, output)
    errors = np.zeros(n_outputs) if model.validation is None else np.nan_to_num(model.validation.output_rmse) ** 2
    indices, intervals = _summarize_replicates(partial, total, errors)
    if model.is_1d_output:
        indices, intervals = indices[:, 0], intervals[:, 0]
    sums = partial.sum(axis=2, keepdims=True), total.sum(axis=1, keepdims=True), errors.sum(keepdims=True)
    aggregated, aggregated_intervals = (result[:, 0] for result in _summarize_replicates(*sums))
    fields: list[Any] = [*indices, *intervals, *aggregated, *aggregated_intervals, model.columns.names]
    return SobolIndices(*fields)


def _estimate_variances(
    model: Emulator, space: InputSpace, n_points: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the first-order and total variances, (2, n_outputs, n_inputs), and each output's variance."""
    n_outputs = model.data_transform.layer.columns.count
    points = draw_sobol_points(n_points, 2 * len(space.free_inputs), rng)
    first, second = map(space.convert_points, np.split(points, 2, axis=1))

    def predict_outputs(X: np.ndarray) -> np.ndarray:
        return model.predict_table(Table(X), 1)

    centre = predict_outputs(first[:128]).mean(axis=0)
    partial, moments = np.zeros((2, n_outputs, first.shape[1])), np.zeros((2, n_outputs))
    for block in iter_product_blocks(len(points), n_outputs, 1 << 17):
        base, other = predict_outputs(first[block]), predict_outputs(second[block]) - centre
        for values in (base - centre, other):
            moments += values.sum(axis=0), np.einsum("ij,ij->j", values, values)
        for index in space.free_inputs:
            mixed = first[block].copy()
            mixed[:, index] = second[block, index]
            change = predict_outputs(mixed)
            change -= base
            partial[:, :, index] += np.einsum("ij,ij->j", other, change), np.einsum("ij,ij->j", change, change) / 2
    mean, mean_square = moments / (2 * len(points))
    variance = np.maximum(mean_square - mean**2, 0)
    is_varying = find_varying_outputs(centre, centre + np.sqrt(variance) / 16, np.dtype(float))
    return partial * is_varying[:, None] / len(points), variance * is_varying


def _summarize_replicates(partial: np.ndarray, total: np.ndarray, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices, (2, n_outputs, n_inputs), and their intervals. `errors` are held-out mean squared errors."""
    variance = np.where(total.any(axis=0), total.mean(axis=0), np.inf)[:, None]
    indices = partial.mean(axis=0) / variance
    deviations = (partial - indices * total[:, None, :, None]) / variance
    half_width = student_t.ppf(0.975, len(partial) - 1) * deviations.std(axis=0, ddof=1) / np.sqrt(len(partial))
    # An index is the squared sine of an angle in function space, and a relative error e turns it by at most asin(e).
    signs, rotation = np.array([-1, 1]), np.arcsin(np.sqrt(np.minimum(errors[:, None] / variance, 1)))
    angles = np.arcsin(np.sqrt(np.clip(indices[..., None] + signs * half_width[..., None], 0, 1)))
    return np.clip(indices, 0, 1), np.sin(np.clip(angles + signs * rotation[..., None], 0, np.pi / 2)) ** 2
