"""Training in the principal subspace of the outputs.

A network's outputs span at most n_hidden + 1 directions, and at the optimum these are close to the leading principal
axes. With its output weights restricted to those axes, the loss of complete rows is that of the rows' coordinates
plus a constant, so each pass works on a few outputs only.
"""

import dataclasses
from dataclasses import dataclass

import numpy as np

from itcore.linalg.dense import compute_orthonormal_basis
from itnet.runtime.network.net import Net

MIN_COMPRESSION = 1.5  # outputs per direction
MIN_OBSERVED_FRACTION = 0.9  # missing values keep the network's estimate from the start of the training
N_POWER_ITERATIONS = 2


@dataclass(frozen=True)
class Subspace:
    """`basis` (n_outputs, n_directions) is orthonormal. `net` is the network with all outputs."""

    basis: np.ndarray
    net: Net

    def compress_net(self) -> Net:
        hidden_layer, output_layer = self.net.split_weights()
        weights = np.append(hidden_layer, self.basis.T @ output_layer)
        return dataclasses.replace(self.net, n_outputs=self.basis.shape[1], weights=weights)

    def expand_weights(self, weights: np.ndarray) -> np.ndarray:
        """Return the weights of `net` that correspond to the compressed network's `weights`."""
        split = self.net.split_weights()[0].size
        return np.append(weights[:split], self.basis @ weights[split:].reshape(self.basis.shape[1], -1))

    def measure_distance(self, rows: np.ndarray) -> float:
        """Return the mean squared distance of complete rows from the subspace."""
        return float(np.sum((rows - rows @ self.basis @ self.basis.T) ** 2) / len(rows))

    def remove_span(self, output_layer: np.ndarray) -> np.ndarray:
        return output_layer - self.basis @ (self.basis.T @ output_layer)


def find_subspace(net: Net, rows: np.ndarray, latent: np.ndarray, observed_fraction: float) -> Subspace | None:
    """Return the principal subspace of scaled `rows`, or None if training in it would be no faster or inaccurate."""
    is_applicable = net.n_hidden and net.output_range is None and observed_fraction >= MIN_OBSERVED_FRACTION
    if not is_applicable or min(net.n_outputs, len(rows)) < MIN_COMPRESSION * (net.n_hidden + 1):
        return None
    output_layer = net.split_weights()[1].astype(np.float32)
    if (is_missing := np.isnan(rows)).any():
        rows = np.where(
            is_missing, net.compute_features(latent, 1) @ output_layer[:, :-1].T + output_layer[:, -1], rows
        )
    # The noise completes the span where a unit has no output weights yet.
    basis = compute_orthonormal_basis(
        output_layer + 1e-6 * np.random.default_rng(0).standard_normal(output_layer.shape)
    )
    for _ in range(N_POWER_ITERATIONS):
        basis = compute_orthonormal_basis((rows.T @ (rows @ basis.astype(np.float32))).astype(float))
    return Subspace(basis, net)
