"""Levenberg-Marquardt with each row's latent variables eliminated.

A row's latent variables affect only that row, as in bundle adjustment. With J = [Jw, Jx] for one row, the Schur
complement

    S = sum over rows of Jw' (I - Jx (Jx'Jx + prior)^-1 Jx') Jw

is the Gauss-Newton matrix of the weights when the latent variables are optimal. The shards multiply by S, with
missing values and row weights, and conjugate gradients solve the damped system. After each step the latent variables
and the output layer are fitted again, which takes about a quarter of the iterations that linear updates do.
"""

from typing import NamedTuple

import numpy as np

from itcore.linalg.dense import compute_orthonormal_basis, invert_gram
from itcore.network.preconditioner import ROUNDING, Preconditioner, limit_directions
from itnet.runtime.network.net import Net, compute_max_step_norm
from itnet.training.network.shard import NetworkRows, NetworkShard
from itnet.training.solvers import Solver

CURVATURE_ROWS = 512, 6000  # the limits on a sample of a fiftieth of the rows
MAX_TRIALS = 6
MAX_OMITTED_ENERGY = 2e-3  # of the Jacobians, outside the preconditioner's directions
EXTRA_DIRECTIONS = 2, 10  # the limits on those beyond one per input node
MANY_ROWS = 4800
INITIAL_DAMPING, MIN_DAMPING = 1e-3, 1e-7  # per row
MIN_RESTART_DAMPING = 1e-6  # other rows, or another loss, may not allow the steps that the previous solver took
INITIAL_GROWTH = 16.0


class Damping:
    """Nielsen's rule, driven by the ratio of the actual to the predicted reduction."""

    def __init__(self, value: float) -> None:
        self.value, self.growth = value, INITIAL_GROWTH

    def update(self, ratio: float) -> None:
        if ratio > 0:
            self.value, self.growth = self.value * max(0.2, 1 - (2 * min(ratio, 1) - 1) ** 3), INITIAL_GROWTH
        else:
            self.value, self.growth = self.value * self.growth, min(2 * self.growth, 64)
        self.value = min(max(self.value, MIN_DAMPING), 1e6)


class TrialPoint(NamedTuple):
    weights: np.ndarray
    gradient: np.ndarray
    gram: np.ndarray


class StepSummary(NamedTuple):
    step: np.ndarray
    predicted_reduction: float


class LevenbergMarquardt(Solver):
    """`n_rows` is the total row weight, and `observed_fraction` (n_outputs,) the part of it that is not missing.

    A step whose predicted reduction is small relative to `tol` times the loss is not evaluated.
    """

    rows: NetworkRows
    name = "lm"
    convergence_window = 2
    default_max_iter = 200
    stop_on_small_reduction = False  # for a start from a trained network, which is past the initial plateau
    cg_tolerance, max_cg_iterations = 0.3, 10

    def __init__(
        self,
        rows: NetworkRows,
        net: Net,
        n_rows: float,
        observed_fraction: np.ndarray,
        n_threads: int = 0,
        damping: float = INITIAL_DAMPING,
        tol: float = 0.0,
    ) -> None:
        self.rows, self.net, self.n_rows, self.n_threads = rows, net, n_rows, n_threads
        self.weights, self.damping = np.array(net.weights, float), Damping(max(damping, MIN_RESTART_DAMPING))
        self.anchored_fraction = rows.anchored_fraction if isinstance(rows, NetworkShard) else 0.0
        self.min_relative_reduction = max(tol / 4, 1e-6)
        self.output_gain = np.sqrt(np.maximum(observed_fraction, 0.2))[:, None]
        if net.output_range is not None:  # times a sigmoid's maximum derivative
            self.output_gain *= np.where(net.output_range[1] > 0, net.output_range[1] / 4, 1.0)[:, None]
        self.set_penalties(0.0, np.zeros(len(self.weights)))
        self.preconditioner = Preconditioner(net.shape, self._compute_leading_directions(), self.output_gain[:, 0])

    def _compute_leading_directions(self) -> np.ndarray:
        """Return an orthonormal basis of the output directions that nearly span the Jacobians."""
        net, (hidden_layer, output_layer) = self.net, self.net.split_weights()
        linear = output_layer[:, :-1] * self.output_gain
        basis = compute_orthonormal_basis(linear)
        triangle, tangent_gram = basis.T @ linear, np.eye(net.n_features)
        if net.n_hidden:
            features = net.compute_features(net.codebook, 1)
            derivatives = features * (1 - features)
            tangent_gram = (derivatives.T @ derivatives) * (hidden_layer[:, :-1] @ hidden_layer[:, :-1].T)
        energies, axes = np.linalg.eigh(triangle @ tangent_gram @ triangle.T)
        count = np.count_nonzero(np.cumsum(energies) > MAX_OMITTED_ENERGY * energies.sum())
        count = min(net.n_nodes + np.clip(count - net.n_nodes, *EXTRA_DIRECTIONS), net.n_outputs, net.n_features)
        return basis @ axes[:, : -limit_directions(net.shape, count) - 1 : -1]

    def set_penalties(self, prior: float, decay: np.ndarray) -> None:
        """`decay` may be that of a network with more outputs; every output unit has the same."""
        self.prior, self.loss, self.has_converged = prior, np.inf, False
        self.decay: np.ndarray = decay[: len(self.weights)]
        self.rows.set_prior(prior)

    def step(self) -> float:
        latent = np.concatenate(self.rows.sample_latent(np.clip(self.n_rows / 50, *CURVATURE_ROWS) / self.n_rows, 0))
        max_step_norm = compute_max_step_norm(latent)
        if self.loss == np.inf:
            self.evaluate_trial(self.weights, max_step_norm)
        n_anchored = int(self.anchored_fraction * len(latent))
        self.preconditioner.update_matrix(self.weights, latent, self.n_rows, self.prior, self.n_threads, n_anchored)
        old_loss, has_rejection = self.loss, False
        for _ in range(MAX_TRIALS):
            step, predicted_reduction = self.compute_step()
            if not predicted_reduction > self.min_relative_reduction * self.loss:
                self.has_converged = has_rejection or self.damping.value == MIN_DAMPING
                if self.has_converged:
                    break
                self.damping.value = max(self.damping.value / 30, MIN_DAMPING)  # it may be what limits the step
                continue
            trial = self.evaluate_trial(self.weights + step, max_step_norm)
            self.refit_output_layer(trial, predicted_reduction, max_step_norm)
            self.damping.update((old_loss - self.loss) / predicted_reduction)
            if self.loss < old_loss:
                break
            has_rejection = True
        # A step after a rejection is short, so its reduction says little; on many rows, another is not worth its cost.
        if self.stop_on_small_reduction and (not has_rejection or self.n_rows > MANY_ROWS):
            self.has_converged = old_loss - self.loss < 3 * self.min_relative_reduction * self.loss
        return self.loss

    def evaluate_trial(self, weights: np.ndarray, max_step_norm: float) -> TrialPoint:
        """Optimise the latent variables for `weights`, and accept both if the loss is lower."""
        error, loss, gradient, gram = self.rows.optimize_latent(weights, max_step_norm)
        error, loss, gradient = self.add_weight_decay(weights, (error, loss, gradient))
        if loss < self.loss:
            self.rows.accept_latent()
            self.weights, self.error, self.loss, self.gradient, self.gram = weights, error, loss, gradient, gram
        return TrialPoint(weights, gradient, gram)

    def refit_output_layer(self, point: TrialPoint, predicted_reduction: float, max_step_norm: float) -> None:
        """Try the least-squares output layer: exact for complete rows, and approximate with missing values."""
        ridge = self.net.split_weights(self.decay)[1][0] + self.damping.value * self.n_rows * 0.1
        gradient = self.net.split_weights(point.gradient)[1]
        step = gradient @ invert_gram(point.gram, ridge + ROUNDING * point.gram.diagonal()) / self.output_gain**2
        if np.vdot(step, gradient) > 0.1 * predicted_reduction:
            weights = point.weights.copy()
            self.net.split_weights(weights)[1][:] -= step
            self.evaluate_trial(weights, max_step_norm)

    def compute_step(self) -> StepSummary:
        """Solve (S + diag(decay) + damping I) step = -gradient by preconditioned conjugate gradients."""
        damping, preconditioner = self.damping.value * self.n_rows, self.preconditioner
        ridge = self.decay + damping
        preconditioner.factorize(ridge)
        step, residual = np.zeros(len(ridge)), -self.gradient
        direction = preconditioner.solve(residual)
        residual_norm = residual @ direction
        reduction = 0.0
        for _ in range(self.max_cg_iterations):
            if not residual_norm > 0:
                break
            product = self.rows.apply_schur_complement(self.weights, direction) + ridge * direction
            step_length = residual_norm / (direction @ product)
            if not step_length > 0:
                break
            step += step_length * direction
            reduction += step_length * residual_norm
            residual = residual - step_length * product
            preconditioned = preconditioner.solve(residual)
            residual_norm, previous_norm = residual @ preconditioned, residual_norm
            if step_length * residual_norm <= self.cg_tolerance * max(
                reduction, self.min_relative_reduction * self.loss
            ):
                break
            direction = preconditioned + residual_norm / previous_norm * direction
        return StepSummary(step, float(reduction + damping * (step @ step)))


class ConvergedSolver(Solver):
    """Reports `error` as the only iteration, for weights that Levenberg-Marquardt has already fitted on a sample."""

    name, has_converged = LevenbergMarquardt.name, True

    def __init__(self, rows: NetworkRows, weights: np.ndarray, error: float) -> None:
        super().__init__(rows, weights)
        self.error = error

    def step(self) -> float:
        return self.error
