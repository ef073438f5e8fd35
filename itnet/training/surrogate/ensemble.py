"""The default solver of Surrogate: mini-batch training of several nets, regularized by validation errors."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from itnet.runtime.threads import map_in_threads
from itnet.training.shards import sum_results
from itnet.training.solvers import Solver
from itnet.training.surrogate.shard import Folds, NetworkSpec, SurrogateShard

STEPS_PER_ROUND = 50
WARMUP_FRACTION, DECAY_FRACTION = 0.03, 0.65  # of all steps; the learning rate is constant in between
BASE_LEARNING_RATE, BASE_LAYER_SIZE = 0.04, 31  # wider nets take smaller steps
MIN_TRIAL_STEPS, MAX_TRIAL_LOSS_RATIO = 150, 30.0**2  # a net this far behind the rival model does not catch up
PRIOR_PRECISION, WIDE_PRIOR_PRECISION = 6.0, 4.0  # of the Gaussian prior on the weights
MIN_WIDE_LAYER_SIZE = 64  # of the first layer
INPUT_PRIOR_FACTOR = 5.0  # multiplies it in the first layer
CHECKPOINT_ATTRIBUTES = {
    "weights": "weights",
    "best": "best_weights",
    "best_loss": "best_loss",
    "done": "n_steps",
    "errors": "errors",
    "first_errors": "initial_errors",
    "best_errors": "best_errors",
}


def split_layers(weights: np.ndarray, sizes: tuple[int, ...]) -> list[np.ndarray]:
    """Return a view of each layer's (n_units, n_inputs + 1) matrix."""
    ends = np.cumsum([units * (inputs + 1) for inputs, units in pairwise(sizes)])
    return [part.reshape(units, -1) for part, units in zip(np.split(weights, ends), sizes[1:])]


def initialize_weights(network: NetworkSpec, rng: np.random.Generator) -> np.ndarray:
    """Draw weights that give pre-activations of about unit variance, and initial predictions near the mean."""
    layers = [rng.normal(0, inputs**-0.5, (units, inputs + 1)) for inputs, units in pairwise(network.sizes)]
    for layer in layers:
        layer[:, -1] = 0
    layers[0] *= 0.5 if network.silu else 1
    layers[-1] *= 0.01 if network.silu else 0.1
    return np.concatenate([layer.ravel() for layer in layers])


def create_weight_mask(sizes: tuple[int, ...]) -> np.ndarray:
    """Return 1 for each weight and 0 for each bias."""
    return np.concatenate([np.tile(np.arange(inputs + 1) < inputs, units) for inputs, units in pairwise(sizes)]) * 1.0


class EnsembleSolver(Solver):
    """`weights` is (n_nets, n_weights). Net i is trained without the rows of `folds[i]` and validated on them.

    An iteration runs STEPS_PER_ROUND steps on every shard and averages the shards' weights. It returns the best
    validation loss so far, that of `best_weights`, so the session's convergence test implements early stopping.

    With penalty=None the objective assumes Gaussian noise and a Gaussian prior on the weights. The noise variance is
    estimated from validation errors, so overfitting increases the penalty. `rival_loss`, the validation loss of another
    model, bounds that estimate, and ends training that cannot compete. `n_threads` nets train at a time.

    `validation_parts` replace the validation rows by the geometric mean over several shards.
    """

    name = "minibatch"

    def __init__(
        self,
        rows: SurrogateShard,
        n_rows: int,
        network: NetworkSpec,
        folds: Folds,
        n_rounds: int,
        penalty: float | None,
        n_threads: int,
        rng: np.random.Generator,
        rival_loss: float = np.inf,
        validation_parts: Sequence[SurrogateShard] = (),
    ) -> None:
        super().__init__(rows, np.array([initialize_weights(network, rng) for _ in folds]))
        self.n_rows, self.network, self.folds = n_rows, network, folds
        self.penalty, self.n_threads, self.rival_loss = penalty, n_threads, rival_loss
        self.validation_parts = validation_parts or [rows]
        self.best_weights, self.best_loss, self.n_steps = self.weights, np.inf, 0
        self.errors = self.initial_errors = self.best_errors = self._compute_validation_loss()[1]
        self.default_max_iter, self.convergence_window = n_rounds, max(10, n_rounds // 2)
        progress = (np.arange(n_rounds * STEPS_PER_ROUND) + 0.5) / (n_rounds * STEPS_PER_ROUND)
        peak_rate = BASE_LEARNING_RATE * min(1, BASE_LAYER_SIZE / max(network.sizes[1:])) ** 0.85
        ramp = np.minimum(progress / WARMUP_FRACTION, (1 - progress) / DECAY_FRACTION)
        self.learning_rates = peak_rate * np.minimum(1, ramp)
        self.weight_mask = create_weight_mask(network.sizes)

    def step(self) -> float:
        loss = self._run_round(self.learning_rates[self.n_steps : self.n_steps + STEPS_PER_ROUND])
        self.has_converged = self.n_steps >= MIN_TRIAL_STEPS and loss > MAX_TRIAL_LOSS_RATIO * self.rival_loss
        return loss

    def get_state(self) -> dict[str, Any]:
        return {key: getattr(self, attribute) for key, attribute in CHECKPOINT_ATTRIBUTES.items()}

    def set_state(self, state: dict[str, Any]) -> None:
        vars(self).update({attribute: state[key] for key, attribute in CHECKPOINT_ATTRIBUTES.items()})

    def anneal_learning_rate(self) -> None:
        """After an early stop, decay the learning rate to zero to remove mini-batch noise."""
        n_annealing_steps = max(1, self.default_max_iter // 10) * STEPS_PER_ROUND
        schedule = np.linspace(self.learning_rates[self.n_steps - 1], 0, n_annealing_steps)
        for rates in schedule.reshape(-1, STEPS_PER_ROUND):
            self._run_round(rates)

    def _run_round(self, rates: np.ndarray) -> float:
        def train_net(net: int) -> np.ndarray:
            weights, decay = self.weights[net], self._compute_weight_decay(self.weights[net])
            n_rows, weighted_sum = self.rows.train_net(
                net, self.folds[net], weights, rates.astype(np.float32), decay, self.n_steps
            )
            return weighted_sum / n_rows

        self.weights = np.array(map_in_threads(train_net, range(len(self.folds)), self.n_threads))
        self.n_steps += len(rates)
        if not np.isfinite(self.weights).all():
            return np.nan
        loss, self.errors = self._compute_validation_loss()
        if loss < self.best_loss:
            self.best_weights, self.best_loss, self.best_errors = self.weights, loss, self.errors
        return self.best_loss

    def prune_output_units(self, variance: np.ndarray) -> np.ndarray:
        """Return best_weights with zeros for each last-layer unit whose validation error did not decrease.

        A unit is kept if the validation rows contain little of its target's `variance`: it may model a rare event.
        """
        is_represented = self.initial_errors * variance.sum() > 0.5 * variance
        weights = self.best_weights.copy()
        for net in weights:
            split_layers(net, self.network.sizes)[-1][is_represented & (self.best_errors >= self.initial_errors)] = 0
        return weights

    def _compute_validation_loss(self) -> tuple[float, np.ndarray]:
        """Return the mean validation loss and the contribution of each last-layer unit."""
        loss_weights, decoder = self.network.loss_weights, self.network.decoder
        if decoder is not None:
            loss_weights = loss_weights @ decoder[:, :-1] ** 2 + 1e-30
        nets = [(fold, weights) for fold, weights in zip(self.folds, self.weights) if fold is not None]
        sums = [sum_results(part.compute_validation_errors(*net) for net in nets) for part in self.validation_parts]
        means = np.array([np.append(loss, squares / loss_weights) / n_rows for n_rows, loss, squares in sums])
        result = np.prod(means ** (1 / len(means)), axis=0)
        return float(result[0]), result[1:]

    def _compute_weight_decay(self, weights: np.ndarray) -> np.ndarray:
        if self.penalty is not None:
            return (self.penalty * self.weight_mask).astype(np.float32)
        # The error-weighted mean of the units' error variances.
        noise_variance = self.errors @ self.errors / max(self.errors.sum(), 1e-300)
        noise_variance *= min(1, self.rival_loss / max(self.errors.sum(), 1e-300))
        # Untrained nets have large errors, so the penalty ramps up over the first third of the steps.
        precision = PRIOR_PRECISION if self.network.sizes[1] < MIN_WIDE_LAYER_SIZE else WIDE_PRIOR_PRECISION
        strength = precision * noise_variance / self.n_rows * min(1, 3 * self.n_steps / len(self.learning_rates))
        decay = (strength * self.weight_mask).astype(np.float32)
        # Inputs with small weights get a larger penalty, which prunes irrelevant inputs.
        input_norms = np.sqrt((split_layers(weights, self.network.sizes)[0][:, :-1] ** 2).sum(axis=0) + 1e-6)
        split_layers(decay, self.network.sizes)[0][:, :-1] *= INPUT_PRIOR_FACTOR * input_norms.mean() / input_norms
        return decay
