"""A group of shards on the workers of a Dask cluster.

Each worker keeps its shards in a `_ShardCache`, and each method call is one task per worker. When a worker is lost,
Dask reruns its task elsewhere, with recomputed blocks and an empty cache. That task returns None, and is resubmitted
with the call log from which the shards are rebuilt.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
lazy import dask.array
lazy import pandas as pd
lazy from distributed import default_client, get_worker

from itnet.runtime.frames import is_xarray
from itnet.runtime.table import Table
from itnet.training.shards import CallLog, sum_results

type ShardFactory = Callable[..., Any]  # (one Table per collection, first row index, n_threads) -> shard
type Block = tuple[Any, ...]  # the same rows of each collection


def is_dask_collection(X: Any) -> bool:
    # xarray implements the protocol even when its data is in memory.
    return hasattr(X, "__dask_graph__") and not is_xarray(X)


def compute_first_block(X: Any) -> Any:
    """Return the first block of a Dask collection that has rows, with all columns."""
    for delayed_block in _split_blocks(X):
        if len(block := delayed_block.compute()):
            return block
    raise ValueError("X has no rows")


def can_distribute(X: Any) -> bool:
    """Return whether X is a Dask collection and a distributed client exists."""
    try:
        return is_dask_collection(X) and bool(default_client())
    except ValueError:
        return False


class _ShardCache:
    def __init__(self) -> None:
        self.shards: list[Any] = []
        self.next_call_index = -1  # -1 while the shards are absent or inconsistent

    def __reduce__(self) -> tuple[Any, ...]:
        return _ShardCache, ()  # shards are rebuilt, never transferred


@dataclass
class _Assignment:
    """The blocks of one worker."""

    worker: str
    cache: Any  # a future of a _ShardCache
    blocks: list[Block] = field(default_factory=list)
    first_rows: list[int] = field(default_factory=list)


class _Request:
    """One method call. Not a tuple or dataclass, which Dask would traverse in search of futures."""

    def __init__(self, call_index: int, method: str, arguments: tuple[Any, ...], rebuild_arguments: Any) -> None:
        self.call_index, self.method, self.arguments = call_index, method, arguments
        self.rebuild_arguments = rebuild_arguments


class Cluster:
    """`collections` are Dask arrays, DataFrames or Series with the same rows. `head` has the first row of each."""

    def __init__(self, collections: Sequence[Any]) -> None:
        self._client = client = default_client()
        self._call_log: CallLog = {}
        self._call_count, self._lock = 0, threading.Lock()
        blocks, row_counts = _align_blocks(client, collections)
        self.n_rows = sum(row_counts)
        if not self.n_rows:
            raise ValueError("X has no rows")
        self._assignments = self._assign_blocks(blocks, row_counts)
        self.head: list[Table] = client.submit(_read_first_row, *self._assignments[0].blocks[0]).result()

    def make_shards(self, factory: ShardFactory, merge: Callable[[list[Any]], list[Any]] = list) -> Cluster:
        """Set how a worker builds a shard from each block, and how it merges them. Call before any shard method."""
        self._factory, self._merge = factory, merge
        return self

    def _assign_blocks(self, blocks: list[Block], row_counts: list[int]) -> list[_Assignment]:
        """Balance the rows over the workers, transferring as few blocks as possible."""
        workers, first_row = sorted(self._client.nthreads()), 0
        assignments = {worker: _Assignment(worker, self._submit_task(worker, _ShardCache)) for worker in workers}
        locations, loads = self._client.who_has([block[0] for block in blocks]), dict.fromkeys(workers, 0)
        for block, row_count in zip(blocks, row_counts):
            underloaded = {worker for worker in workers if loads[worker] + row_count / 2 <= self.n_rows / len(workers)}
            worker = min(underloaded & set(locations.get(block[0].key, ())) or workers, key=loads.__getitem__)
            if row_count:
                assignments[worker].blocks.append(block)
                assignments[worker].first_rows.append(first_row)
            first_row += row_count
            loads[worker] += row_count
        return [assignment for assignment in assignments.values() if assignment.blocks]

    def _submit_task(self, worker: str, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._client.submit(function, *arguments, workers=[worker], allow_other_workers=True, pure=False)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_"):
            raise AttributeError(method)
        return lambda *arguments: self._call_method(method, arguments)

    def _call_method(self, method: str, arguments: tuple[Any, ...]) -> Any:
        def submit_request(assignment: _Assignment, rebuild: bool) -> Any:
            rebuild_arguments = (self._factory, self._merge, assignment.first_rows, self._call_log) if rebuild else None
            request = _Request(self._call_count, method, arguments, rebuild_arguments)
            return self._submit_task(assignment.worker, _handle_request, assignment.cache, assignment.blocks, request)

        with self._lock:
            futures = [submit_request(assignment, rebuild=not self._call_log) for assignment in self._assignments]
            results = []
            for assignment, response in zip(self._assignments, self._client.gather(futures)):
                assignment.worker, result = response or submit_request(assignment, rebuild=True).result()
                results.append(result)
            self._call_log.pop(method, None)
            self._call_log[method] = arguments
            self._call_count += 1
        return sum_results(results)


def _handle_request(cache: _ShardCache, blocks: list[Block], request: _Request) -> tuple[str, Any] | None:
    """On a worker, return its address and the sum of its shards' results, or None if they must be rebuilt."""
    worker = get_worker()
    if cache.next_call_index != request.call_index:
        if request.rebuild_arguments is None:
            return None
        factory, merge, first_rows, call_log = request.rebuild_arguments
        n_threads = worker.state.nthreads
        cache.shards = merge(
            [factory(*map(_to_table, block), row, n_threads) for block, row in zip(blocks, first_rows)]
        )
        for shard in cache.shards:
            shard.restore(call_log)
    cache.next_call_index = -1
    result = sum_results(getattr(shard, request.method)(*request.arguments) for shard in cache.shards)
    cache.next_call_index = request.call_index + 1
    return worker.address, result


def _split_blocks(collection: Any) -> list[Any]:
    """Return a collection as delayed blocks of whole rows."""
    if not is_dask_collection(collection):
        collection = dask.array.from_array(_to_table(collection).values)
    if _is_frame(collection):
        return list(collection.to_delayed())
    return list((collection.rechunk({1: -1}) if collection.ndim == 2 else collection).to_delayed().ravel())


def _align_blocks(client: Any, collections: Sequence[Any]) -> tuple[list[Block], list[int]]:
    """Return futures of the blocks, all split where those of the first collection are, and their row counts.

    Partitions are compared only after computing them: Dask merges those of a Parquet data set according to the
    columns that are selected, and an array made from a DataFrame has unknown chunk sizes.
    """
    futures = [client.compute(_split_blocks(collection)) for collection in collections]
    row_counts = client.gather([[client.submit(len, block) for block in blocks] for blocks in futures])
    for index, counts in enumerate(row_counts):
        if sum(counts) != sum(row_counts[0]):
            raise ValueError(f"X has {sum(row_counts[0])} rows, but y has {sum(counts)}")
        if counts != row_counts[0]:
            futures[index] = _repartition_blocks(client, futures[index], counts, row_counts[0])
    return list(zip(*futures, strict=True)), row_counts[0]


def _repartition_blocks(client: Any, blocks: list[Any], row_counts: list[int], new_counts: list[int]) -> list[Any]:
    bounds = list(pairwise(accumulate(row_counts, initial=0)))
    new_blocks = []
    for start, stop in pairwise(accumulate(new_counts, initial=0)):
        overlapping = [index for index, (first, end) in enumerate(bounds) if first < stop and start < end] or [0]
        offset = bounds[overlapping[0]][0]
        parts = [blocks[index] for index in overlapping]
        new_blocks.append(client.submit(_concatenate_rows, start - offset, stop - offset, *parts))
    return new_blocks


def _concatenate_rows(start: int, stop: int, *blocks: Any) -> Any:
    """Return the rows `start` to `stop` of the concatenation of `blocks`."""
    if isinstance(blocks[0], np.ndarray):
        return (blocks[0] if len(blocks) == 1 else np.concatenate(blocks))[start:stop]
    return pd.concat(blocks).iloc[start:stop]


def _is_frame(collection: Any) -> bool:
    return hasattr(collection, "divisions")


def _to_table(block: Any) -> Table:
    if getattr(block, "ndim", 2) == 1:
        block = block.to_frame() if hasattr(block, "to_frame") else block[:, None]
    return Table(block)


def _read_first_row(*blocks: Any) -> list[Table]:
    return [_to_table(block[:1].copy()) for block in blocks]
