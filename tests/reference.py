"""Plain float64 NumPy versions of the network, for the kernels to be tested against."""

import numpy as np
from scipy.special import expit

from itnet.runtime.network.net import Net


def create_random_net(rng, n_inputs, n_hidden, n_outputs, sigmoid_inputs=False, sigmoid_outputs=False, circular=()):
    n_nodes = n_inputs + len(circular)
    weights = 0.8 * rng.standard_normal(n_hidden * (n_nodes + 1) + n_outputs * ((n_hidden or n_nodes) + 1))
    output_range = np.array([rng.standard_normal(n_outputs), 1 + rng.random(n_outputs)]) if sigmoid_outputs else None
    codebook = rng.standard_normal((64, n_inputs))
    return Net(n_inputs, n_hidden, n_outputs, weights, codebook, sigmoid_inputs, output_range, circular)


def decode(net, x, weights=None):
    hidden_layer, output_layer = net.split_weights(weights)
    activations = expit(x) if net.sigmoid_inputs else x
    if net.circular:
        is_circular = np.isin(np.arange(net.n_inputs), net.circular)
        activations = np.hstack([np.where(is_circular, np.cos(x), x), np.sin(x[:, is_circular])])
    if net.n_hidden:
        activations = expit(activations @ hidden_layer[:, :-1].T + hidden_layer[:, -1])
    sums = activations @ output_layer[:, :-1].T + output_layer[:, -1]
    return sums if net.output_range is None else net.output_range[0] + net.output_range[1] * expit(sums)


def compute_residuals(net, weights, x, targets, row_weights, prior):
    """The vector whose squared length is the training loss."""
    errors = np.nan_to_num(decode(net, x, weights) - targets)
    return (
        np.sqrt(row_weights)[:, None] * np.hstack([errors, np.sqrt(prior) * np.delete(x, net.circular, axis=1)])
    ).ravel()


def compute_numerical_jacobian(function, point, step=1e-6):
    """Central differences, with the point's axis last."""
    return np.stack([(function(point + d) - function(point - d)) / (2 * step) for d in step * np.eye(len(point))], -1)


def add_missing_values(values, fraction, seed=0):
    return np.where(np.random.default_rng(seed).random(values.shape) < fraction, np.nan, values)


def rms(values):
    return np.sqrt(np.nanmean(np.square(values)))
