"""Initial weights for given latent variables."""

import dataclasses

import numpy as np
from scipy.special import logit

from itnet.runtime.network.net import Net
from itnet.training.linalg.regression import solve_ridge
from itnet.training.network.reparameterization import build_codebook

N_PROBES = 256


def initialize_net(template: Net, X: np.ndarray, latent: np.ndarray, rng: np.random.Generator) -> Net:
    """Draw the hidden units, and fit the output layer to the scaled rows `X` by ridge regression."""
    hidden_layer = _draw_hidden_units(template, latent, template.n_hidden, template.n_nodes, rng)
    if template.output_range is not None:
        low, span = template.output_range
        X = logit(np.clip((X - low) / np.where(span > 0, span, np.nan), 0.02, 0.98))
    features = template.compute_features(latent, 1, np.append(hidden_layer, np.zeros(template.n_outputs)))
    features = np.column_stack([features, np.ones(len(X))])
    output_layer = solve_ridge(features, X, 1e-5 * len(X))
    return dataclasses.replace(
        template, weights=np.append(hidden_layer, output_layer.T), codebook=build_codebook(latent)
    )


def add_hidden_units(net: Net, n_hidden: int, latent: np.ndarray, rng: np.random.Generator) -> Net:
    """Return the same function with `n_hidden` units. The new ones, with no output weights yet, vary over `latent`."""
    n_new, (hidden_layer, output_layer) = n_hidden - net.n_hidden, net.split_weights()
    hidden_layer = np.vstack([hidden_layer, _draw_hidden_units(net, latent, n_new, 0, rng)])
    output_layer = np.insert(output_layer, np.full(n_new, net.n_hidden), 0, axis=1)
    return dataclasses.replace(net, n_hidden=n_hidden, weights=np.append(hidden_layer, output_layer))


def _draw_hidden_units(
    net: Net, latent: np.ndarray, n_units: int, n_aligned: int, rng: np.random.Generator
) -> np.ndarray:
    """Return units whose transitions are at evenly spread quantiles of `latent`; the first are along the axes."""
    nodes = net.compute_nodes(latent[:: max(1, len(latent) // N_PROBES)], 1)
    n_aligned = min(n_aligned, n_units)
    directions = rng.standard_normal((n_units, net.n_nodes))
    directions[:n_aligned] = np.eye(n_aligned, net.n_nodes)
    steepness = np.clip(0.35 * net.n_hidden ** (1 / net.n_inputs), 0.7, 1 + 3 / net.n_inputs**2)
    directions *= steepness / max(nodes.std(), 1e-3) / np.linalg.norm(directions, axis=1, keepdims=True)
    n_spread = n_units - n_aligned
    levels = np.append(np.full(n_aligned, 0.5), (rng.permutation(n_spread) + 0.5) / max(n_spread, 1))
    preactivations = np.sort(nodes @ directions.T, axis=0)
    return np.column_stack([directions, -preactivations[(levels * (len(nodes) - 1)).astype(int), np.arange(n_units)]])
