"""A trained input-training network, in scaled units."""

from functools import cached_property

import numpy as np

from itcore.layers import sigmoid_layer
from itcore.network.decoder import Shape
from itcore.network.float64 import Float64Projector
from itcore.network.projection import MAX_CODEBOOK_SIZE, TOLERANCE, Projector
from itnet.runtime.frozen import Frozen

N_OUTPUT_FOLDS = 7
BOUNDS_MARGIN = 0.5  # how far a projection may lie outside the codebook, as a fraction of its range


class Net(Frozen):
    """Latent variables -> sigmoid hidden units -> outputs (Eq. 12). With n_hidden=0 it is the linear network of Eq. 1.

    `weights` is flat: see `split_weights`. `codebook` holds latent vectors that cover the training data, from which
    projections start. `output_range` (2, n_outputs) holds the lower limit and the span of sigmoid outputs.
    `circular` lists the latent variables that are angles, in ascending order; see `compute_nodes`.
    """

    n_inputs: int
    n_hidden: int
    n_outputs: int
    weights: np.ndarray
    codebook: np.ndarray
    sigmoid_inputs: bool = False
    output_range: np.ndarray | None = None
    circular: tuple[int, ...] = ()

    def validate(self) -> None:
        sizes = f"n_inputs={self.n_inputs}, n_hidden={self.n_hidden}, n_outputs={self.n_outputs}"
        self.check_condition(self.n_inputs > 0 and self.n_hidden >= 0 and self.n_outputs > 0, f"{sizes} is invalid")
        self.check_array("weights", self.n_hidden * (self.n_nodes + 1) + self.n_outputs * (self.n_features + 1))
        self.check_array("codebook", None, self.n_inputs)
        size = len(self.codebook)
        self.check_condition(0 < size <= MAX_CODEBOOK_SIZE, f"codebook has {size} rows, not 1 to {MAX_CODEBOOK_SIZE}")
        if self.output_range is not None:
            self.check_array("output_range", 2, self.n_outputs)
        self.check_condition(all(type(index) is int for index in self.circular), "circular must hold indices")
        self.check_condition(not self.circular or self.shape, "circular is invalid")  # `Shape` checks it

    @property
    def n_nodes(self) -> int:
        """The number of inputs of the first layer: one per latent variable, and two per angle."""
        return self.n_inputs + len(self.circular)

    @cached_property
    def non_circular(self) -> np.ndarray:
        return np.delete(np.arange(self.n_inputs), self.circular)

    @property
    def n_features(self) -> int:
        """The number of inputs of the output layer."""
        return self.n_hidden or self.n_nodes

    def split_weights(self, weights: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return views of the hidden and the output layer in flat weights: a row per unit, with the bias last."""
        weights = self.weights if weights is None else weights
        split = self.n_hidden * (self.n_nodes + 1)
        return weights[:split].reshape(self.n_hidden, self.n_nodes + 1), weights[split:].reshape(self.n_outputs, -1)

    @cached_property
    def non_constant(self) -> np.ndarray:
        """A mask of the outputs that depend on the latent variables."""
        return np.count_nonzero(self.split_weights()[1][:, :-1], axis=1) > 0

    @cached_property
    def shape(self) -> Shape:
        output_range = None if self.output_range is None else self.output_range.astype(np.float32)
        return Shape(self.n_inputs, self.n_hidden, self.n_outputs, self.sigmoid_inputs, output_range, self.circular)

    @cached_property
    def output_folds(self) -> np.ndarray:
        """The fold index of each output. `compute_holdout_errors` masks the outputs of a fold together."""
        return np.random.default_rng(0).permutation(self.n_outputs) % N_OUTPUT_FOLDS

    @cached_property
    def compiled(self) -> Projector:
        return self.create_projector(np.zeros(self.n_outputs), np.ones(self.n_outputs))

    @cached_property
    def bounds(self) -> np.ndarray | None:
        """The limits (2, n_inputs) of a projection. Sigmoids saturate far from the data, where it could diverge."""
        if self.shape.is_linear:
            return None
        low, high = self.codebook.min(axis=0), self.codebook.max(axis=0)
        bounds = np.array([low - BOUNDS_MARGIN * (high - low), high + BOUNDS_MARGIN * (high - low)])
        bounds[:, self.circular] = [[-np.inf], [np.inf]]
        return bounds

    @cached_property
    def max_step_norm(self) -> float:
        return 1e15 if self.shape.is_linear else compute_max_step_norm(self.codebook)

    def create_projector(self, centre: np.ndarray, scale: np.ndarray) -> Projector:
        """Compile the network for unscaled rows: value = centre + scale * output."""
        codebook = self.codebook[:1] if self.shape.is_linear else self.codebook
        arguments = self.non_constant, self.max_step_norm, self.bounds
        return Projector(self.shape, self.weights, codebook, centre, scale, *arguments)

    def create_float64_projector(self, projector: Projector) -> Float64Projector:
        """Compile the network in float64, with the scaling of `projector`, whose results it refines."""
        arguments = self.non_constant, compute_max_step_norm(self.codebook), self.bounds
        return Float64Projector(projector, self.shape, self.weights.astype(float), self.output_range, *arguments)

    def project(self, X: np.ndarray, n_threads: int = 0, tolerance: float = TOLERANCE) -> np.ndarray:
        """Return each row's least-squares latent variables; NaN if it has fewer than n_inputs observed values."""
        return self.compiled.project(X, np.empty((len(X), self.n_inputs), X.dtype), n_threads, tolerance)

    def reconstruct(self, X: np.ndarray, n_threads: int = 0) -> np.ndarray:
        return self.decode(self.project(X, n_threads), n_threads)

    def compute_holdout_errors(self, X: np.ndarray, n_threads: int = 0) -> np.ndarray:
        """Return each cell's estimate minus its value, with the outputs of its fold masked."""
        return self.compiled.compute_holdout_errors(X, self.output_folds, np.empty(X.shape, X.dtype), n_threads)

    def decode(self, latent: np.ndarray, n_threads: int = 0) -> np.ndarray:
        return self.compiled.decode(latent, np.empty((len(latent), self.n_outputs), latent.dtype), n_threads)

    def jacobian(self, latent: np.ndarray, n_threads: int = 0) -> np.ndarray:
        return self.compiled.jacobian(latent, n_threads)

    def wrap_angles(self, latent: np.ndarray) -> np.ndarray:
        """Reduce the circular variables of `latent` to [-pi, pi] in place, and return it."""
        if self.circular:
            latent[:, self.circular] = (latent[:, self.circular] + np.pi) % (2 * np.pi) - np.pi
        return latent

    def compute_nodes(self, latent: np.ndarray, n_threads: int = 0) -> np.ndarray:
        """Return the first layer's inputs, float32. An angle is replaced by its cosine, and its sine is appended."""
        nodes = np.asarray(latent, np.float32)
        if self.sigmoid_inputs:
            return sigmoid_layer(nodes, np.eye(self.n_inputs, self.n_inputs + 1, dtype=np.float32), n_threads)
        if self.circular:
            angles = nodes[:, self.circular]
            nodes = np.hstack([nodes, np.sin(angles)])
            nodes[:, self.circular] = np.cos(angles)
        return nodes

    def compute_features(self, latent: np.ndarray, n_threads: int = 0, weights: np.ndarray | None = None) -> np.ndarray:
        """Return the output layer's inputs, float32 (n_samples, n_features), for `latent` (n_samples, n_inputs).

        They are the hidden activations, or the input nodes' if n_hidden is 0. `weights` overrides `self.weights`.
        """
        features = self.compute_nodes(latent, n_threads)
        if self.n_hidden:
            features = sigmoid_layer(features, self.split_weights(weights)[0].astype(np.float32), n_threads)
        return features


def compute_max_step_norm(latent: np.ndarray) -> float:
    """Return the limit on a Gauss-Newton step of one row: the RMS distance of `latent` from its mean."""
    return float(np.sqrt(np.ascontiguousarray(latent.T).var(axis=1).sum())) or 1.0
