"""Changes of coordinates that preserve a network's manifold, and its codebook."""

import dataclasses

import numpy as np

from itcore.preprocessing.sampling import sample_farthest_points
from itnet.runtime.network.net import MAX_CODEBOOK_SIZE, Net
from itnet.runtime.scaling import Scaling

N_EXTREME_VECTORS = 96
N_TYPICAL_VECTORS = MAX_CODEBOOK_SIZE - N_EXTREME_VECTORS


def select_evenly(n_rows: int, max_rows: int) -> np.ndarray:
    """Return at most `max_rows` evenly spaced row indices."""
    return np.linspace(0, n_rows - 1, min(n_rows, max_rows)).astype(int)


def build_codebook(latent: np.ndarray, candidates: np.ndarray | None = None) -> np.ndarray:
    """Return evenly spaced rows of `latent`, then the farthest-point sample of `candidates` (default: `latent`)."""
    candidates = latent if candidates is None else candidates
    typical = select_evenly(len(latent), N_TYPICAL_VECTORS)
    extreme = sample_farthest_points(candidates, N_EXTREME_VECTORS)
    return np.concatenate([latent[typical], candidates[extreme]], dtype=np.float32)


def merge_codebook(codebook: np.ndarray, latent: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Return `codebook` with `fraction` of its typical vectors replaced by rows of `latent`, and covering both."""
    typical = get_typical_vectors(codebook)
    added = latent[select_evenly(len(latent), round(fraction * N_TYPICAL_VECTORS))]
    kept = rng.permutation(typical)[: N_TYPICAL_VECTORS - len(added)]
    return build_codebook(np.vstack([kept, added]), np.vstack([codebook, latent]))


def get_typical_vectors(codebook: np.ndarray) -> np.ndarray:
    return codebook[: max(len(codebook) - N_EXTREME_VECTORS, (len(codebook) + 1) // 2)]


def transform_latent(net: Net, transform: np.ndarray) -> Net:
    """Return the equivalent network for `transform @ [x, 1]`.

    Sigmoid inputs allow only signed permutations, and circular variables must be unchanged.
    """
    weights, matrix, offset = net.weights.copy(), np.eye(net.n_nodes), np.zeros(net.n_nodes)
    matrix[: net.n_inputs, : net.n_inputs], offset[: net.n_inputs] = transform[:, :-1], transform[:, -1]
    if net.sigmoid_inputs:
        offset = (matrix < 0).sum(axis=1)  # sigmoid(-x) = 1 - sigmoid(x)
    first_layer = net.split_weights(weights)[0 if net.n_hidden else 1]
    first_layer[:, :-1] = np.linalg.solve(matrix.T, first_layer[:, :-1].T).T
    first_layer[:, -1] -= first_layer[:, :-1] @ offset
    codebook = net.wrap_angles(net.codebook @ transform[:, :-1].T + transform[:, -1])
    return dataclasses.replace(net, weights=weights, codebook=codebook.astype(np.float32))


def compute_standardization(net: Net) -> np.ndarray:
    """Return the diagonal transform to latent variables of unit variance, as the priors assume."""
    std = net.codebook.std(axis=0)
    std[net.circular,] = 1
    return np.eye(net.n_inputs, net.n_inputs + 1) / np.where((std > 0) & (not net.sigmoid_inputs), std, 1)[:, None]


def rescale_outputs(net: Net, old: Scaling, new: Scaling, non_constant: np.ndarray) -> Net:
    """Return the equivalent network for the scaling `new`. Constant outputs become exactly zero."""
    weights = net.weights.copy()
    output_layer = net.split_weights(weights)[1]
    factor, offset = np.where(non_constant, [old.scale, np.nan_to_num(old.centre - new.centre)] / new.scale, 0)
    output_layer[~non_constant] = 0
    if net.output_range is not None:
        output_range = net.output_range * factor + [offset, 0 * offset]
        return dataclasses.replace(net, weights=weights, output_range=output_range)
    output_layer *= factor[:, None]
    output_layer[:, -1] += offset
    return dataclasses.replace(net, weights=weights)


def compute_canonical_transform(net: Net, moments: np.ndarray, latent: np.ndarray) -> np.ndarray:
    """Return the affine map to centred, uncorrelated, ordered components. Circular ones are unchanged.

    `moments` is the sum of [x, 1] [x, 1]' over the training data, and `latent` is a sample. A unit step along a
    component moves the scaled outputs by one unit on average, as in PCA, and raises the output that it moves most.
    """
    transform, free = np.eye(net.n_inputs, net.n_inputs + 1), net.non_circular
    if not len(free):
        return transform
    mean, covariance = _compute_covariance(moments)
    mean, covariance = mean[free], covariance[np.ix_(free, free)]
    jacobian = net.jacobian(latent.astype(float)).transpose(2, 0, 1)[free]
    metric = np.inner(*[jacobian.reshape(len(free), -1)] * 2) / len(latent)
    if net.sigmoid_inputs:
        variances = metric.diagonal() * covariance.diagonal()
        matrix, mean = np.eye(len(free)), 0 * mean
    else:
        root = np.linalg.cholesky(metric + (1e-9 * metric.trace() + 1e-30) * np.eye(len(free))).T
        variances, axes = np.linalg.eigh(root @ covariance @ root.T)
        matrix = axes.T @ root
    matrix = matrix[np.argsort(-variances, kind="stable")]
    mean_jacobian = np.linalg.solve(matrix.T, jacobian.mean(axis=1))
    matrix *= np.where(mean_jacobian[np.arange(len(free)), np.abs(mean_jacobian).argmax(axis=1)] < 0, -1, 1)[:, None]
    transform[np.ix_(free, [*free, -1])] = np.column_stack([matrix, -matrix @ mean])
    return transform


def compute_variance_fractions(net: Net, moments: np.ndarray, latent: np.ndarray, transform: np.ndarray) -> np.ndarray:
    """Return each new component's fraction of the outputs' variance, to first order. A circle's variance is 1."""
    matrix = transform[:, :-1]
    variances = np.maximum(np.diag(matrix @ _compute_covariance(moments)[1] @ matrix.T), 0)
    variances[net.circular,] = 1
    jacobian = net.jacobian(latent.astype(float)).transpose(2, 0, 1).reshape(net.n_inputs, -1)
    variances *= np.sum((np.linalg.inv(matrix.T) @ jacobian) ** 2, axis=1)
    return variances / (variances.sum() or 1)


def _compute_covariance(moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean = moments[-1, :-1] / moments[-1, -1]
    return mean, moments[:-1, :-1] / moments[-1, -1] - np.outer(mean, mean)
