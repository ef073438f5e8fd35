"""Full-batch RPROP on a two-layer sigmoid net, in float32. Each function returns one that runs an epoch."""

import numpy as np


def _initialize_weights(inputs, targets, hidden):
    rng = np.random.default_rng(0)
    shapes = [(inputs.shape[1], hidden), (hidden,), (hidden, targets.shape[1]), (targets.shape[1],)]
    return [rng.normal(0, 0.1, shape).astype(np.float32) for shape in shapes]


def _apply_rprop(xp, weights, gradient, previous_gradient, step):
    agreement = gradient * previous_gradient
    step = xp.clip(step * xp.where(agreement > 0, 1.2, xp.where(agreement < 0, 0.5, 1.0)), 1e-6, 1.0)
    gradient = xp.where(agreement < 0, 0, gradient)
    return weights - xp.sign(gradient) * step, gradient, step


def prepare_numpy_epoch(inputs, targets, hidden, block=1000):
    """Hand-written backprop, in place, on blocks of rows that stay in cache."""
    state = [(w, np.zeros_like(w), np.full_like(w, 0.003)) for w in _initialize_weights(inputs, targets, hidden)]
    ones = np.ones(block, np.float32)

    def apply_layer(x, weights, bias):
        total = x @ -weights
        total -= bias
        np.exp(total, out=total)
        total += 1
        return np.reciprocal(total, out=total)

    def run_epoch():
        w1, b1, w2, b2 = (part[0] for part in state)
        sums = [np.zeros_like(part[0]) for part in state]
        for first in range(0, len(inputs), block):
            x = inputs[first : first + block]
            activations = apply_layer(x, w1, b1)
            out = apply_layer(activations, w2, b2)
            output_delta = out - targets[first : first + block]
            output_delta *= out
            output_delta *= np.subtract(1, out, out=out)
            hidden_delta = output_delta @ w2.T
            hidden_delta *= activations
            hidden_delta *= 1 - activations
            for total, part in zip(
                sums,
                (
                    x.T @ hidden_delta,
                    ones[: len(x)] @ hidden_delta,
                    activations.T @ output_delta,
                    ones[: len(x)] @ output_delta,
                ),
            ):
                total += part
        for index, ((weights, previous_gradient, step), gradient) in enumerate(zip(state, sums)):
            state[index] = tuple(
                a.astype(np.float32) for a in _apply_rprop(np, weights, gradient, previous_gradient, step)
            )

    return run_epoch


def prepare_pytorch_epoch(inputs, targets, hidden):
    """Hand-written backprop with fused operators, which is faster than autograd, and torch.optim.Rprop."""
    import torch

    w1, b1, w2, b2 = weights = [torch.tensor(w) for w in _initialize_weights(inputs, targets, hidden)]
    x, t, optimizer = torch.tensor(inputs), torch.tensor(targets), torch.optim.Rprop(weights, 0.003, foreach=True)
    activations, hidden_delta, out, output_delta = (
        torch.empty(len(x), width) for width in (hidden, hidden, len(b2), len(b2))
    )
    sigmoid_backward = torch.ops.aten.sigmoid_backward.grad_input

    def run_epoch():
        torch.addmm(b1, x, w1, out=activations).sigmoid_()
        torch.addmm(b2, activations, w2, out=out).sigmoid_()
        sigmoid_backward(torch.sub(out, t, out=output_delta), out, grad_input=output_delta)
        sigmoid_backward(torch.mm(output_delta, w2.T, out=hidden_delta), activations, grad_input=hidden_delta)
        w1.grad, b1.grad, w2.grad, b2.grad = (
            x.T @ hidden_delta,
            hidden_delta.sum(0),
            activations.T @ output_delta,
            output_delta.sum(0),
        )
        optimizer.step()

    return run_epoch


def prepare_jax_epoch(inputs, targets, hidden):
    """One jitted function for the gradient and the update, compiled before it is timed."""
    import jax
    import jax.numpy as jnp

    def compute_loss(weights, x, t):
        w1, b1, w2, b2 = weights
        return jnp.sum((jax.nn.sigmoid(jax.nn.sigmoid(x @ w1 + b1) @ w2 + b2) - t) ** 2)

    @jax.jit
    def update(state, x, t):
        gradients = jax.grad(compute_loss)([part[0] for part in state], x, t)
        return [
            _apply_rprop(jnp, w, gradient, previous_gradient, step)
            for (w, previous_gradient, step), gradient in zip(state, gradients)
        ]

    state = [(w, np.zeros_like(w), np.full_like(w, 0.003)) for w in _initialize_weights(inputs, targets, hidden)]
    x, t = jnp.asarray(inputs), jnp.asarray(targets)

    def run_epoch():
        state[:] = jax.block_until_ready(update(state, x, t))

    run_epoch()
    run_epoch()
    return run_epoch
