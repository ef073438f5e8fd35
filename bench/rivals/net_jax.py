"""The IT-net in jitted JAX, with optax's Adam and L-BFGS."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bench.rivals.input_training import Parameters


def compute_loss(params: Parameters, rows: Any, unit: float = 1.0) -> Any:
    x, V, b, W, c = params
    return jnp.mean((jax.nn.sigmoid(unit * x @ V + b) @ W + c - rows) ** 2)


def prepare_gradient(rows: np.ndarray, initial: Parameters) -> Callable[[], object]:
    compute, arguments = jax.jit(jax.grad(compute_loss)), jax.device_put((initial, rows))
    return lambda: jax.block_until_ready(compute(*arguments))


def _run_steps(step: Callable[..., Any], carry: Any, rows: np.ndarray, latest: list[Parameters]) -> Iterator[float]:
    """Yield the RMSE after each chunk of steps, and store the current parameters in `latest`."""
    steps = max(1, 100_000 // len(rows))
    chunk = jax.jit(lambda carry, rows: jax.lax.scan(lambda c, _: step(c, rows), carry, length=steps))
    rows = jax.device_put(rows)
    carry = chunk(carry, rows)[0]  # the next call may compile again, for the carried state's types
    while True:
        carry, losses = chunk(carry, rows)
        latest[:] = carry[:1]
        yield float(jnp.sqrt(losses.min()))


def train_adam(rows: np.ndarray, initial: Parameters) -> Iterator[float]:
    optimizer = optax.adam(optax.exponential_decay(0.02, 10_000, 0.3))

    def step(carry: Any, rows: Any) -> Any:
        params, state = carry
        value, derivatives = jax.value_and_grad(compute_loss)(params, rows)
        updates, state = optimizer.update(derivatives, state)
        return (optax.apply_updates(params, updates), state), value

    return _run_steps(step, (initial, optimizer.init(initial)), rows, [])


def train_lbfgs(rows: np.ndarray, initial: Parameters, latest: list[Parameters] | None = None) -> Iterator[float]:
    """The inputs are rescaled to the weights' curvature."""
    optimizer, unit = optax.lbfgs(), len(rows) ** 0.5
    initial = jax.device_put(initial._replace(x=initial.x / unit))

    def step(carry: Any, rows: Any) -> Any:
        params, state = carry

        def objective(params: Parameters) -> Any:
            return compute_loss(params, rows, unit)

        value, derivatives = optax.value_and_grad_from_state(objective)(params, state=state)
        updates, state = optimizer.update(derivatives, state, params, value=value, grad=derivatives, value_fn=objective)
        return (optax.apply_updates(params, updates), state), value

    return _run_steps(step, (initial, optimizer.init(initial)), rows, [] if latest is None else latest)


def train_on_subsample(rows: np.ndarray, initial: Parameters) -> Iterator[float]:
    """L-BFGS on 2,000 rows for twice as long each round, then Gauss-Newton projection of all rows."""

    @jax.jit
    def project(params: Parameters, x: Any, rows: Any) -> Any:
        _, V, b, W, c = params
        for _ in range(4):
            hidden = jax.nn.sigmoid(x @ V + b)
            derivatives = (hidden * (1 - hidden))[:, None, :] * V
            normal = jnp.einsum("pih,pjh->pij", derivatives @ (W @ W.T), derivatives) + 1e-3 * jnp.eye(len(V))
            input_gradient = jnp.einsum("pih,ph->pi", derivatives, (hidden @ W + c - rows) @ W.T)
            x -= jnp.linalg.solve(normal, input_gradient[..., None])[..., 0]
        return x, compute_loss(params._replace(x=x), rows)

    latest: list[Parameters] = []
    fitting = train_lbfgs(rows[:2000], initial._replace(x=initial.x[:2000]), latest)
    x, rows, rounds = initial.x, jax.device_put(rows), 1
    while True:
        for _ in range(rounds):
            next(fitting)
        x, error = project(latest[0], x, rows)
        yield float(jnp.sqrt(error))
        rounds = min(2 * rounds, 64)
