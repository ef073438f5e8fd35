"""Fits of a subsample, which determine the initialization, the noise variance and the outlier thresholds."""

import copy
import dataclasses
import itertools
from dataclasses import dataclass

import numpy as np

from itcore.linalg.dense import invert_gram
from itnet.runtime.network.net import Net
from itnet.runtime.scaling import Scaling
from itnet.training.loop import Session
from itnet.training.network.dataset import TrainingData
from itnet.training.network.embedding import (
    FEW_NEIGHBOURS,
    MANY_NEIGHBOURS,
    MAX_GRAPH_INPUTS,
    Embedder,
    standardize_latent,
)
from itnet.training.network.initialization import initialize_net
from itnet.training.network.marquardt import INITIAL_DAMPING, LevenbergMarquardt
from itnet.training.network.options import Options
from itnet.training.network.reparameterization import build_codebook
from itnet.training.network.shard import NetworkShard, create_sample_shard
from itnet.training.network.subspace import Subspace, find_subspace
from itnet.training.preprocessing import outliers
from itnet.training.solvers import Lbfgs

COARSE_TOLERANCE, COARSE_ITERATIONS = 0.05, 15
PROBE_ITERATIONS, MAX_PROBE_RATIO = 2, 1.4
MAX_MASKING_ROUNDS = 4
PRETRAINING_ITERATIONS = 200
MIN_COARSE_ROWS, VALUES_PER_WEIGHT = 480, 40
COARSE_PROJECTION_TOLERANCE = 1e-2
# A graph embedding is tried if PCA's is folded, and trained if it is less so; see `Embedder.measure_folding`.
MIN_FOLDING, MAX_FOLDING_RATIO = 3.0, 0.8
# Precisions of the Gaussian priors. HIDDEN_PRECISION applies once per output, since every output can use a steep
# hidden unit to fit its noise.
LATENT_PRECISION, WEIGHT_PRECISION, HIDDEN_PRECISION = 1.0, 0.3, 0.7


@dataclass
class CandidateModel:
    """A network and the subsample's latent variables. `untrained` is the same candidate before training."""

    initialization: str
    net: Net
    latent: np.ndarray
    noise_variance: float = 1e-2
    damping: float = INITIAL_DAMPING
    untrained: CandidateModel | None = None


def select_better(first: CandidateModel, second: CandidateModel) -> CandidateModel:
    """Return `first`, unless `second` has a clearly lower noise variance."""
    return second if second.noise_variance < 0.98 * first.noise_variance else first


def compute_penalties(net: Net, noise_variance: float, strength: float) -> tuple[float, np.ndarray]:
    """Return the latent prior and the weight decay. Both scale with the noise, so clean data is barely penalised."""
    decay = np.full(len(net.weights), strength * WEIGHT_PRECISION * noise_variance)
    hidden_layer, output_layer = net.split_weights(decay)
    hidden_layer[:, :-1], output_layer[:, -1] = strength * HIDDEN_PRECISION * noise_variance * net.n_outputs, 0
    return strength * LATENT_PRECISION * noise_variance, decay


class SubsampleTrainer:
    """Trains candidates on `rows` (n_samples, n_outputs), scaled float32, with `weights` (n_samples,)."""

    def __init__(
        self,
        rows: np.ndarray,
        weights: np.ndarray,
        data: TrainingData,
        options: Options,
        session: Session,
        rng: np.random.Generator,
    ) -> None:
        self.rows, self.weights = rows, weights / weights.mean()
        self.data, self.options, self.session, self.rng = data, options, session, rng
        self.identity_scaling = Scaling(np.zeros(rows.shape[1]), np.ones(rows.shape[1]))
        self.has_bounds = data.non_constant & np.isfinite(data.outlier_bounds.high)
        self.suspects = np.empty(0, np.intp)
        self.anchors: np.ndarray | None = None  # see `NetworkShard`
        self._mask_cells(self.suspects)

    def mask_suspects(self) -> None:
        """Mask the likely outliers until `mask_outliers` has a network to test them against.

        That test projects with the suspects masked. The network may have fitted a few undetected spikes, and a
        row that is projected with a similar spike would land on that part of the manifold and appear normal.
        """
        self.suspects = outliers.find_frequent_spikes(self.rows, self.has_bounds)
        if len(self.suspects):
            self._mask_cells(self.suspects)

    def _mask_cells(self, cells: np.ndarray) -> None:
        rows = outliers.mask_cells(self.rows.copy(), np.arange(len(self.rows)), cells) if len(cells) else self.rows
        self.masked_cells, self.masked_rows = cells, rows
        self.embedder = Embedder(rows, self.options.circular_components, self.data.seed, self.session.n_threads)
        self.embedded_indices = np.arange(len(rows))
        self.shard = create_sample_shard(rows, self.weights, self.identity_scaling, self.session.n_threads)
        self.observed_fraction = self.weights @ ~np.isnan(rows) / len(rows)
        self.n_observed = max(1.0, len(rows) * self.observed_fraction[self.data.non_constant].sum())

    def select_rows(self, indices: np.ndarray) -> SubsampleTrainer:
        """Return a trainer of some rows, which still takes its initial latent variables from the embedding of all."""
        trainer = SubsampleTrainer(
            self.masked_rows[indices], self.weights[indices], self.data, self.options, self.session, self.rng
        )
        trainer.embedder, trainer.embedded_indices = self.embedder, self.embedded_indices[indices]
        return trainer

    def fork(self, seed: tuple[int, ...], session: Session) -> SubsampleTrainer:
        """Return a trainer of the same rows that can run beside this one."""
        trainer = copy.copy(self)
        trainer.rng, trainer.session = np.random.default_rng(seed), session
        trainer.shard = create_sample_shard(self.masked_rows, self.weights, self.identity_scaling, session.n_threads)
        return trainer

    def count_coarse_rows(self, n_inputs: int, n_hidden: int) -> int:
        """Return how many rows determine the weights well enough for coarse training."""
        n_observed = self.n_observed / len(self.rows)
        n_weights = n_hidden * (n_inputs + 1) + (n_hidden + 1) * self.data.non_constant.sum()
        return int(max(MIN_COARSE_ROWS, VALUES_PER_WEIGHT * n_weights / max(n_observed - n_inputs, 0.5)))

    def adapt_candidate(self, candidate: CandidateModel, max_iter: int = PROBE_ITERATIONS) -> CandidateModel:
        """Train a candidate of other rows on this trainer's, so that the new rows do not appear to be outliers."""
        latent = candidate.net.project(self.masked_rows, self.session.n_threads, COARSE_PROJECTION_TOLERANCE)
        return self.train(dataclasses.replace(candidate, latent=np.nan_to_num(latent)), max_iter=max_iter)

    def create_candidate(self, initialization: str, latent: np.ndarray, n_hidden: int) -> CandidateModel:
        """Return an untrained candidate with the given latent variables."""
        (_, n_inputs), n_outputs, options = latent.shape, self.rows.shape[1], self.options
        output_range, circular = None, options.circular_components
        if options.output_activation == "sigmoid":  # the data spans the sigmoid's central 80%
            minimum, maximum = self.data.extremes
            output_range = np.array([minimum - (maximum - minimum) / 8, 1.25 * (maximum - minimum)])
        n_nodes, sigmoid_inputs = n_inputs + len(circular), options.input_activation == "sigmoid"
        weights = np.zeros(n_hidden * (n_nodes + 1) + n_outputs * ((n_hidden or n_nodes) + 1))
        template = Net(n_inputs, n_hidden, n_outputs, weights, latent[:1], sigmoid_inputs, output_range, circular)
        latent = standardize_latent(latent, circular)
        candidate = CandidateModel(initialization, initialize_net(template, self.masked_rows, latent, self.rng), latent)
        return self._pretrain_weights(candidate) if initialization == "graph" else candidate

    def initialize_candidate(self, n_inputs: int, n_hidden: int, init: str | np.ndarray) -> CandidateModel:
        """Return an untrained candidate for the method or array `init`; "auto" means PCA."""
        if not isinstance(init, str):
            return self.create_candidate("given", init[self.embedded_indices], n_hidden)
        method = "pca" if init == "auto" else init
        return self.create_candidate(
            method, self.embedder.embed_rows(method, n_inputs, self.rng)[self.embedded_indices], n_hidden
        )

    def train_best_initialization(
        self, n_inputs: int, n_hidden: int, init: str | np.ndarray, tol: float = COARSE_TOLERANCE
    ) -> CandidateModel:
        """Train coarsely from each initialization that `init` allows, and return the best candidate."""
        may_use_graph = n_hidden and n_inputs <= MAX_GRAPH_INPUTS and len(self.rows) >= outliers.MIN_ROWS
        if not (isinstance(init, str) and init == "auto" and may_use_graph):
            return self.train(self.initialize_candidate(n_inputs, n_hidden, init), tol)
        embedder, latent = self.embedder, self.embedder.embed_rows("pca", n_inputs, self.rng)
        best = self.train(self.create_candidate("pca", latent[self.embedded_indices], n_hidden), tol)
        pca_folding, pca_variance = embedder.measure_folding(latent), best.noise_variance
        for n_neighbours in (MANY_NEIGHBOURS, FEW_NEIGHBOURS) if pca_folding > MIN_FOLDING else ():
            latent = embedder.embed_rows("graph", n_inputs, self.rng, n_neighbours)
            if (folding := embedder.measure_folding(latent)) < MAX_FOLDING_RATIO * pca_folding:
                untrained = self.create_candidate("graph", latent[self.embedded_indices], n_hidden)
                best = self._try_challenger(best, untrained, tol, is_unfolded=folding < MIN_FOLDING)
            # Only on a thin, curled manifold may many neighbours have bridged adjacent turns.
            if best.noise_variance > max(0.5 * pca_variance, 0.03):
                break
        return best

    def _try_challenger(
        self, best: CandidateModel, untrained: CandidateModel, tol: float, is_unfolded: bool
    ) -> CandidateModel:
        """Return the better candidate. An unfolded one wins unless clearly worse, since more units can improve it."""
        if is_unfolded:
            challenger = self.train(untrained, tol)
            return challenger if challenger.noise_variance < MAX_PROBE_RATIO * best.noise_variance else best
        challenger = self.train(untrained, max_iter=PROBE_ITERATIONS)
        if challenger.noise_variance > MAX_PROBE_RATIO * best.noise_variance:
            return best
        return select_better(best, self.train(challenger, tol))

    def train(
        self, candidate: CandidateModel, tol: float = COARSE_TOLERANCE, max_iter: int | None = COARSE_ITERATIONS
    ) -> CandidateModel:
        shard, net, subspace = self._load_candidate(candidate)
        n_rows, n_threads = len(self.rows), self.session.n_threads
        observed_fraction = np.ones(net.n_outputs) if subspace else self.observed_fraction
        solver = LevenbergMarquardt(shard, net, n_rows, observed_fraction, n_threads, candidate.damping, tol)
        solver.stop_on_small_reduction = max_iter is None
        assumed_variance, strength = candidate.noise_variance, self.options.regularization
        solver.set_penalties(*compute_penalties(candidate.net, assumed_variance, strength))

        steps = itertools.count(1)

        def update_penalties() -> None:
            nonlocal assumed_variance
            # The residual of the first steps is not noise, and must not raise the penalties.
            max_ratio = 3 if next(steps) > 2 else np.inf
            variance = self._estimate_noise_variance(solver) if strength else assumed_variance
            if not 1 / 3 < variance / assumed_variance < max_ratio:
                assumed_variance = variance
                solver.set_penalties(*compute_penalties(candidate.net, assumed_variance, strength))

        self.session.fit_subsample(solver, self.n_observed, max_iter, tol, update_penalties)
        latent = self.shard.unpack_latent()
        weights = subspace.expand_weights(solver.weights) if subspace else solver.weights
        net = dataclasses.replace(candidate.net, weights=weights, codebook=build_codebook(latent))
        noise_variance, untrained = self._estimate_noise_variance(solver), candidate.untrained or candidate
        return CandidateModel(candidate.initialization, net, latent, noise_variance, solver.damping.value, untrained)

    def _load_candidate(self, candidate: CandidateModel) -> tuple[NetworkShard, Net, Subspace | None]:
        """Return the shard and the network to train: those of the principal subspace, if there is one."""
        self.shard.anchors = self.anchors
        self.shard.set_latent(candidate.net, candidate.latent, np.arange(len(self.rows)))
        if len(self.suspects):  # the subspace would impute them from the network, and so confirm its errors
            return self.shard, candidate.net, None
        observed_fraction = self.observed_fraction[self.data.non_constant].mean()
        subspace = find_subspace(candidate.net, self.masked_rows, candidate.latent, observed_fraction)
        return (*self.shard.compress_outputs(subspace), subspace) if subspace else (self.shard, candidate.net, None)

    def _pretrain_weights(self, candidate: CandidateModel) -> CandidateModel:
        """Fit the weights with the latent variables fixed; a poor network would fragment a good embedding."""
        shard, net, subspace = self._load_candidate(candidate)
        shard.set_prior(0)
        shard.prepare_lbfgs(0.0)
        iterations = min(PRETRAINING_ITERATIONS, 50 * PRETRAINING_ITERATIONS // net.n_outputs + 1)
        weights = self.session.fit_subsample(Lbfgs(shard, net.weights), self.n_observed, iterations, 0.02).weights
        net = dataclasses.replace(candidate.net, weights=subspace.expand_weights(weights) if subspace else weights)
        return dataclasses.replace(candidate, net=net)

    def _estimate_noise_variance(self, solver: LevenbergMarquardt) -> float:
        """Return the squared error per degree of freedom, so that an overfitted network is penalised more."""
        gram, ridge = solver.gram, solver.net.split_weights(solver.decay)[1][0] + 1e-6 * len(self.rows)
        weights_per_output = np.vdot(invert_gram(gram, ridge), gram)
        n_parameters = len(self.rows) * solver.net.n_inputs + self.data.non_constant.sum() * weights_per_output
        return max(solver.error / max(self.n_observed - n_parameters, 0.1 * self.n_observed), 1e-12)

    def mask_outliers(self, candidate: CandidateModel) -> tuple[CandidateModel, np.ndarray]:
        """Alternate between masking outliers and training. Also return the residual threshold of each column."""
        n_threads = self.session.n_threads
        for _ in range(MAX_MASKING_ROUNDS):
            residuals = candidate.net.decode(candidate.latent, n_threads) - self.rows
            thresholds = outliers.compute_residual_limits(residuals, self.data.scaled_std)
            thresholds[~self.has_bounds] = np.inf
            projection = outliers.project_robustly(
                self.rows, self.suspects, candidate.net, self.identity_scaling, thresholds, n_threads
            )
            expected = candidate.noise_variance * self.n_observed
            if np.array_equal(projection.outlier_cells, self.masked_cells):
                break
            self._mask_cells(projection.outlier_cells)
            if projection.errors @ self.weights > 0.7 * expected:
                break
            candidate = self.train(dataclasses.replace(candidate, latent=np.nan_to_num(projection.latent)))
        return candidate, thresholds
