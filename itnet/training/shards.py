"""The interface between solvers and rows.

A shard owns some rows and all their per-row state, and the size of its results is independent of its row count.
Results are additive across shards: numbers and arrays are summed, lists concatenated, and tuples added item by item.
A group of shards therefore has the methods of one shard, and one solver serves arrays, memory maps and clusters.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

type Evaluation = tuple[float, float, np.ndarray]  # squared error, loss with per-row penalties, gradient of loss / 2
type Plan = tuple[np.ndarray, int, int]  # describes an L-BFGS step: see itcore.optimize.first_order
type CallLog = dict[str, tuple[Any, ...]]  # the latest arguments of each method, in call order


class FirstOrderShard(Protocol):
    """What the first-order solvers call. A subclass with no per-row parameters implements only `evaluate`."""

    def evaluate(self, weights: np.ndarray, /) -> Evaluation:
        raise NotImplementedError

    def apply_gradient_step(self, weights: np.ndarray, rate: float, /) -> Evaluation:
        """Evaluate, and update the per-row parameters by gradient descent with learning rate `rate`."""
        return self.evaluate(weights)

    def apply_rprop_step(self, weights: np.ndarray, /) -> Evaluation:
        """Evaluate, and update the per-row parameters by RPROP."""
        return self.evaluate(weights)

    def try_step(self, weights: np.ndarray, plan: Plan, /) -> tuple[float, float, np.ndarray, np.ndarray | None]:
        """Apply `plan` to the per-row parameters. Return the evaluation and their terms of the L-BFGS dot products."""
        return *self.evaluate(weights), None


class Shard(FirstOrderShard):
    """Base class of shards that a cluster can rebuild."""

    SETUP_METHODS: tuple[str, ...] = ()  # the methods to replay, in order, on a rebuilt shard

    def restore(self, calls: CallLog) -> None:
        """Recover the state of a lost shard by replaying its calls."""
        for method in self.SETUP_METHODS:
            if method in calls:
                getattr(self, method)(*calls[method])


def sum_results(results: Iterable[Any]) -> Any:
    return functools.reduce(_add_pair, results)


def _add_pair(total: Any, result: Any) -> Any:
    if isinstance(total, tuple):
        return tuple(map(_add_pair, total, result))
    return None if total is None else total + result


class ShardGroup:
    """Shards in this process. A method call runs on each shard and returns the sum of the results."""

    def __init__(self, shards: Sequence[Any]) -> None:
        self.shards = shards

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_"):
            raise AttributeError(method)
        return lambda *arguments: sum_results(getattr(shard, method)(*arguments) for shard in self.shards)
