"""The first-order solvers on all rows of a network's training data."""

import numpy as np

from itcore.linalg.dense import invert_gram
from itcore.network.preconditioner import ROUNDING
from itnet.runtime.network.net import Net
from itnet.training.network.dataset import SUBSAMPLE_ROWS, TrainingData
from itnet.training.network.options import Options
from itnet.training.network.shard import NetworkRows, NetworkShard
from itnet.training.network.subsample import CandidateModel, compute_penalties
from itnet.training.network.subspace import Subspace, find_subspace
from itnet.training.solvers import GradientDescent, Lbfgs, Rprop, Solver

MAX_DISTANCE_RATIO = 1.1  # of all rows to the subsample; a larger one shows rare states outside its subspace


def create_first_order_solver(
    data: TrainingData, options: Options, candidate: CandidateModel, subsample: np.ndarray
) -> Solver:
    """Complete rows in memory are trained in the principal subspace of the scaled rows `subsample`."""
    shard, net = data.shards, candidate.net
    prior, decay = compute_penalties(net, candidate.noise_variance, options.regularization)
    shard.set_prior(prior)

    def create_solver(rows: NetworkRows, weights: np.ndarray) -> Solver:
        arguments = rows, weights, decay[: len(weights)] if options.regularization else None
        if options.solver == "rprop":
            return Rprop(*arguments)
        if options.solver == "lbfgs":
            rows.prepare_lbfgs(np.sqrt(data.n_rows))
            return Lbfgs(*arguments)
        rate = None if options.learning_rate == "auto" else options.learning_rate
        return GradientDescent(*arguments, unit=1 / (data.n_rows * _estimate_max_curvature(net)), rate=rate)

    if isinstance(shard, NetworkShard) and data.is_complete and not len(shard.masked_cells):
        subsample = np.where(data.non_constant, subsample, np.float32(0))
        if subspace := find_subspace(net, subsample, candidate.latent, 1.0):
            compressed, compressed_net = shard.compress_outputs(subspace)
            if compressed.error_offset < MAX_DISTANCE_RATIO * data.n_rows * subspace.measure_distance(subsample):
                return SubspaceSolver(create_solver(compressed, compressed_net.weights), subspace, shard, data.n_rows)
    return create_solver(shard, net.weights)


class SubspaceSolver(Solver):
    """Runs `solver` in `subspace`, and finishes with the least-squares output weights outside it."""

    def __init__(self, solver: Solver, subspace: Subspace, rows: NetworkShard, n_rows: int) -> None:
        self.solver, self.subspace, self.rows, self.n_rows, self.name = solver, subspace, rows, n_rows, solver.name
        self.correction = np.zeros(len(subspace.net.weights))

    @property
    def weights(self) -> np.ndarray:  # type: ignore[override]
        return self.subspace.expand_weights(self.solver.weights) + self.correction

    def step(self) -> float:
        return self.solver.step()

    def finish_training(self) -> None:
        net, weights = self.subspace.net, self.weights
        error, _, gradient = self.rows.evaluate(weights)
        gradient = self.subspace.remove_span(net.split_weights(gradient)[1])
        latent = self.rows.sample_latent(SUBSAMPLE_ROWS / self.n_rows, 0)[0]
        features = np.column_stack([net.compute_features(latent, 1, weights), np.ones(len(latent))])
        gram = features.T @ features * (self.n_rows / len(latent))
        decay = 0 if self.solver.decay is None else self.solver.decay[-len(gram) :]
        net.split_weights(self.correction)[1][:] = -gradient @ invert_gram(gram, decay + ROUNDING * gram.diagonal())
        self.error = self.rows.evaluate(self.weights)[0]
        if not self.error < error:  # the sample's Gram matrix was too far from that of all rows
            self.correction[:], self.error = 0, error


def _estimate_max_curvature(net: Net) -> float:
    """Estimate the largest eigenvalue of one row's Hessian in the weights."""
    output_weights = net.split_weights()[1][:, :-1]
    return 1 + net.n_features / 4 + (np.linalg.norm(output_weights, 2) ** 2 / 16 if net.n_hidden else 0)
