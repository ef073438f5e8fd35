"""Backpropagation written out in NumPy, in place, on blocks that fit the cache."""

from collections.abc import Callable

import numpy as np

from bench.rivals.input_training import Parameters


def prepare_gradient(rows: np.ndarray, initial: Parameters) -> Callable[[], object]:
    x, V, b, W, c = initial
    block_rows = max(256, 100_000 // rows.shape[1])
    ones, input_gradient = np.ones(block_rows, np.float32), np.empty_like(x)

    def compute() -> object:
        totals = [0, 0, 0, 0]
        for first in range(0, len(rows), block_rows):
            block = slice(first, first + block_rows)
            hidden = x[block] @ -V
            hidden -= b
            np.exp(hidden, out=hidden)
            hidden += 1
            np.reciprocal(hidden, out=hidden)
            residual = hidden @ W
            residual += c
            residual -= rows[block]
            delta = residual @ W.T
            delta *= hidden
            delta *= 1 - hidden
            np.matmul(delta, V.T, out=input_gradient[block])
            summing = ones[: len(delta)]
            parts = x[block].T @ delta, summing @ delta, hidden.T @ residual, summing @ residual
            totals = [total + part for total, part in zip(totals, parts)]
        return input_gradient, totals

    return compute
