"""First-order solvers, for both papers' networks.

Each minimises the shards' loss plus sum(decay * weights**2).
"""

import numpy as np

from itcore.optimize.first_order import LbfgsSteps, RpropSteps, add_decay_gradient
from itnet.training.shards import Evaluation, FirstOrderShard


class Solver[ShardType]:
    """`step` runs one iteration and returns the loss; `error` is its squared-error term. `rows` is a shard or group."""

    name: str
    convergence_window = 50  # number of iterations over which convergence is tested
    default_max_iter = 5000
    has_converged = False  # set by a solver that has its own convergence test

    def __init__(self, rows: ShardType, weights: np.ndarray, decay: np.ndarray | None = None) -> None:
        self.rows = rows
        self.weights = np.array(weights, float)
        self.error = np.inf
        self.set_objective(decay)

    def set_objective(self, decay: np.ndarray | None) -> None:
        """Set the weight decay. Also call this when the shards' loss function changes."""
        self.decay, self.loss = decay, np.inf

    def add_weight_decay(self, weights: np.ndarray, evaluation: Evaluation) -> Evaluation:
        if self.decay is None:
            return evaluation
        error, loss, gradient = evaluation
        return error, loss + add_decay_gradient(weights, self.decay, gradient), gradient

    def step(self) -> float:
        raise NotImplementedError

    def finish_training(self) -> None:
        """Called once after the last step."""


class GradientDescent(Solver[FirstOrderShard]):
    """Steepest descent. The step is `rate * unit` times the gradient; `rate=None` adapts the learning rate."""

    name = "gradient"

    def __init__(
        self,
        rows: FirstOrderShard,
        weights: np.ndarray,
        decay: np.ndarray | None = None,
        *,
        unit: float,
        rate: float | None = None,
    ) -> None:
        super().__init__(rows, weights, decay)
        self.unit, self.rate, self.is_adaptive = unit, rate or 0.5, rate is None

    def step(self) -> float:
        self.error, loss, gradient = self.add_weight_decay(
            self.weights, self.rows.apply_gradient_step(self.weights, self.rate)
        )
        gradient *= self.rate * self.unit
        self.weights -= gradient
        if self.is_adaptive:
            self.rate *= 1.01 if loss < self.loss else 0.6 if loss > self.loss * (1 + 1e-6) else 1
        self.loss = loss
        return loss


class Rprop(Solver[FirstOrderShard]):
    """Resilient backpropagation: each parameter has its own step size, and only the gradient's sign is used."""

    name = "rprop"
    INITIAL_STEP_SIZE = 0.003

    def __init__(self, rows: FirstOrderShard, weights: np.ndarray, decay: np.ndarray | None = None) -> None:
        super().__init__(rows, weights, decay)
        self.steps = RpropSteps(len(weights), self.INITIAL_STEP_SIZE)

    def step(self) -> float:
        self.error, loss, gradient = self.add_weight_decay(self.weights, self.rows.apply_rprop_step(self.weights))
        self.steps.update_weights(self.weights, gradient)
        return loss


class Lbfgs(Solver[FirstOrderShard]):
    """L-BFGS with backtracking line search. It uses only dot products, so per-row vectors never leave their shards."""

    name = "lbfgs"
    MEMORY = 5  # number of stored correction pairs
    MAX_BACKTRACKS = 12
    BACKTRACK_FACTOR = 0.3

    def __init__(
        self, rows: FirstOrderShard, weights: np.ndarray, decay: np.ndarray | None = None, memory: int = MEMORY
    ) -> None:
        super().__init__(rows, weights, decay)
        self.steps = LbfgsSteps(len(weights), memory)

    def step(self) -> float:
        if self.loss == np.inf:
            self._restart_search()
        directional_derivative = min(self.steps.compute_direction(), 0)
        for _ in range(self.MAX_BACKTRACKS):
            if self._try_step(self.loss + 1e-4 * directional_derivative):
                return self.loss
            self.steps.shrink_step(self.BACKTRACK_FACTOR)
            directional_derivative *= self.BACKTRACK_FACTOR
        self._restart_search()
        return self.loss

    def _restart_search(self) -> None:
        self.steps.clear_history()
        self._try_step(np.inf)

    def _try_step(self, max_loss: float) -> bool:
        """Evaluate the planned step, and accept it if the loss is at most `max_loss`."""
        plan, weights = self.steps.plan, self.steps.compute_trial_weights(self.weights)
        error, loss, gradient, row_dot_products = self.rows.try_step(weights, plan)
        error, loss, gradient = self.add_weight_decay(weights, (error, loss, gradient))
        if loss <= max_loss:
            self.weights, self.error, self.loss = weights, error, loss
            self.steps.accept_step(gradient, row_dot_products)
        return loss <= max_loss
