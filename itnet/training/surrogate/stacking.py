"""Combine Gaussian processes and nets by their held-out errors, and drop the parts that do not pay for their time."""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from itcore.surrogate.covariance import compute_covariance
from itnet.runtime.surrogate.emulator import Emulator, KernelExpansion
from itnet.runtime.surrogate.output_layer import OutputLayer
from itnet.runtime.surrogate.transform import DataTransform
from itnet.training.surrogate.ensemble import split_layers
from itnet.training.surrogate.gaussian_process import Kernel, Posterior
from itnet.training.surrogate.output_weights import MAX_SEPARATE_OUTPUTS, MIN_RELATIVE_STD
from itnet.training.surrogate.processes import Band, list_posteriors

MIN_MEMBER_WEIGHT = 0.15
MAX_PRUNING_LOSS = 0.02  # the fraction by which removing members may raise the squared error
MAX_TRUNCATION_LOSS = 0.005  # the fraction by which dropping trailing components may raise the squared error
MAX_UNPRUNED_POINTS = 256  # over all processes; so few predict quickly, and their errors are too few to choose by
NETS = -1  # the member index of the nets; the others index the posteriors


class Stack(NamedTuple):
    """The weight of each member for each target, and the resulting held-out errors."""

    posteriors: list[Posterior]
    weights: dict[int, np.ndarray]  # member index -> (n_targets,)
    errors: np.ndarray  # (n_rows, n_targets)

    def truncate_targets(self, count: int) -> Stack:
        weights = {member: row[:count] for member, row in self.weights.items() if row[:count].any()}
        posteriors = [posterior.truncate_targets(count) for posterior in self.posteriors]
        return Stack(posteriors, weights, self.errors[:, :count])

    @property
    def main_kernel(self) -> Kernel | None:
        """The kernel of the process that accounts for most of the error."""
        target_losses = (self.errors**2).sum(axis=0)
        losses = {member: weights @ target_losses for member, weights in self.weights.items() if member != NETS}
        return self.posteriors[max(losses, key=losses.__getitem__)].kernel if losses else None


def compute_metrics(layer: OutputLayer) -> np.ndarray:
    """Return (n_metrics, n_targets): each row weights the targets' squared errors into an error that must stay low.

    For a few outputs these are the errors of each. For a field they are the total, and that of standardized outputs.
    """
    metrics = (layer.matrix / (np.abs(layer.matrix).max() or 1)) ** 2
    if len(metrics) > MAX_SEPARATE_OUTPUTS:
        variance = layer.variance @ layer.components**2
        inverse_variance = 1 / np.maximum(variance / (variance.max() or 1), MIN_RELATIVE_STD**2)
        metrics = np.array([metrics.sum(axis=0), inverse_variance @ metrics])
    return metrics[metrics.any(axis=1)] if metrics.any() else np.ones((1, metrics.shape[1]))


def select_stack(
    bands: list[Band],
    errors: dict[int, np.ndarray],
    row_weights: np.ndarray,
    layer: OutputLayer,
    net_discount: float = 0,
) -> Stack:
    """Weight the members in each band, and remove them one by one while the geometric mean of the metrics hardly rises.

    `errors` has the held-out errors, (n_rows, n_targets), of each candidate member, with the nets last. For the choice,
    the nets' squared error loses the fraction `net_discount` of the part that the processes do not share.
    """
    members, metrics = list(errors), compute_metrics(layer)
    weighted = np.stack([values.T for values in errors.values()], axis=1) * np.sqrt(row_weights)
    if NETS in errors:
        for band in bands:
            _discount_nets(weighted[band.targets], net_discount)
    target_grams = weighted @ weighted.mT
    band_grams = [target_grams[band.targets].sum(axis=0) for band in bands]

    def combine_members(indices: list[int]) -> tuple[float, np.ndarray]:
        """Return the log loss, and the weights (n_targets, n_members)."""
        weights = np.zeros((len(target_grams), len(members)))
        for band, gram in zip(bands, band_grams):
            weights[band.targets, indices] = _compute_member_weights(gram[np.ix_(indices, indices)])
        losses = metrics @ np.einsum("ti,tij,tj->t", weights, target_grams, weights)
        return np.log(np.maximum(losses, 1e-300)).mean(), weights

    initial_loss, weights = combine_members(list(range(len(members))))
    while len(active := np.flatnonzero(weights.any(axis=0)).tolist()) > 1:
        n_points = len(row_weights) * sum(members[index] != NETS for index in active)
        removable = [index for index in active if n_points > MAX_UNPRUNED_POINTS or members[index] == NETS]
        trials = [combine_members([other for other in active if other != index]) for index in removable]
        loss, pruned_weights = min(trials, key=lambda trial: trial[0], default=(np.inf, weights))
        if loss > initial_loss + MAX_PRUNING_LOSS:
            break
        weights = pruned_weights
    selected = {member: row for member, row in zip(members, weights.T) if row.any()}
    posteriors = list_posteriors(bands)
    return Stack(posteriors, selected, np.sum([row * errors[member] for member, row in selected.items()], axis=0))


def _discount_nets(errors: np.ndarray, discount: float) -> None:
    """Scale, in place, the part of the last member's errors that is orthogonal to the other members' errors.

    `errors` is (n_targets, n_members, n_rows).
    """
    gram = (errors @ errors.mT).sum(axis=0)
    shared = np.linalg.lstsq(gram[:-1, :-1], gram[:-1, -1])[0] @ errors[:, :-1]
    errors[:, -1] = shared + np.sqrt(1 - discount) * (errors[:, -1] - shared)


def _compute_member_weights(gram: np.ndarray) -> np.ndarray:
    """Average the least-squares weights, which have high variance, and weights that fall with each member's error."""
    losses = gram.diagonal()
    if len(gram) == 1 or losses.min() <= 0:
        return np.eye(len(gram))[losses.argmin()]
    norms = np.sqrt(losses / losses.min())
    factor = np.linalg.cholesky(gram / np.outer(norms, norms) / losses.min() + 1e-6 * np.eye(len(gram)))
    least_squares = nnls(factor.T, np.linalg.solve(factor, 1 / norms))[0] / norms
    weights = least_squares / least_squares.sum() + norms**-4 / (norms**-4).sum()
    weights[weights < min(2 * MIN_MEMBER_WEIGHT, weights.max())] = 0
    return weights / weights.sum()


def predict_posterior(posterior: Posterior, points: np.ndarray, rows: np.ndarray) -> np.ndarray:
    scale = posterior.kernel.inverse_length_scale
    covariance = compute_covariance(rows * scale, points * scale, posterior.kernel.is_squared_exponential)
    return covariance @ posterior.coefficients


def apply_stack(model: Emulator, stack: Stack, points: np.ndarray) -> Emulator:
    """Return `model` with its nets weighted, and with the processes at `points` as expansions."""
    offset, expansions = model.data_transform.layer.offset, []
    for member, weights in stack.weights.items():
        if member != NETS:
            (kernel, coefficients, *_), indices = stack.posteriors[member], np.flatnonzero(weights)
            coefficients = (coefficients * weights)[:, indices[0] : indices[-1] + 1]
            shape = kernel.is_squared_exponential, kernel.inverse_length_scale
            expansions.append(KernelExpansion(indices[0], *shape, points, coefficients))
    net_weights = stack.weights.get(NETS, np.zeros(len(offset)))
    # Without weight, one net remains if the targets have an offset, which its biases hold.
    nets = model.nets[: len(model.nets) if net_weights.any() else int(offset.any())].copy()
    for net in nets:
        last_layer = split_layers(net, model.sizes)[-1]
        last_layer *= net_weights[:, None]
        last_layer[:, -1] += (1 - net_weights) * offset
    return dataclasses.replace(model, nets=nets, expansions=tuple(expansions))


def count_useful_targets(targets: np.ndarray, errors: np.ndarray, layer: OutputLayer) -> int:
    """Return how many leading targets must be predicted; predicting 0 for the others hardly raises any metric."""
    metrics = compute_metrics(layer)
    increases = np.cumsum((metrics * (targets**2 - errors**2).sum(axis=0))[:, ::-1], axis=1)
    limits = MAX_TRUNCATION_LOSS * metrics @ (errors**2).sum(axis=0)
    is_needed = (increases > limits[:, None]).any(axis=0)
    return max(1, int(np.logical_or.accumulate(is_needed).sum()))


def truncate_transform(transform: DataTransform, count: int) -> DataTransform:
    """Keep the first `count` components of an output layer that has no rotation."""
    layer = transform.layer
    residual_variance = (
        layer.noise_variance * (layer.columns.count - len(layer.variance)) + layer.variance[count:].sum()
    )
    layer = dataclasses.replace(
        layer,
        **{name: getattr(layer, name)[:count] for name in ("components", "variance", "inverse_scale", "offset")},
        rotation=np.eye(count),
        noise_variance=residual_variance / max(layer.columns.count - count, 1),
    )
    return dataclasses.replace(transform, layer=layer)


def truncate_model(model: Emulator, count: int) -> Emulator:
    sizes, n_dropped = (*model.sizes[:-1], count), model.sizes[-1] - count
    if not n_dropped:
        return model
    expansions = tuple(
        dataclasses.replace(expansion, coefficients=expansion.coefficients[:, : count - expansion.first_target])
        for expansion in model.expansions
        if expansion.first_target < count
    )
    transform = truncate_transform(model.data_transform, count)
    nets = model.nets[:, : -n_dropped * (sizes[-2] + 1)]
    return dataclasses.replace(model, data_transform=transform, sizes=sizes, nets=nets, expansions=expansions)
