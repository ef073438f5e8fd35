"""Lazy imputation of a time series in a Dask collection, with rows of the neighbouring blocks as context."""

from typing import Any

import numpy as np
lazy import dask
lazy import dask.array
lazy import dask.dataframe
lazy import pandas

from itcore.temporal.gating import CONTEXT_ROWS
from itnet.estimators.blockwise import create_example_row
from itnet.runtime.temporal.imputer import TemporalImputer


def impute_overlapping(model: TemporalImputer, X: Any, return_std: bool, causal: bool, n_threads: int) -> Any:
    """Return what `model.impute` does, as collections with the blocks of `X`.

    Dask's own `map_overlap` refuses a partition that is shorter than the overlap.
    """
    is_array = hasattr(X, "chunks")
    if is_array and X.ndim != 2:
        raise ValueError(f"X has shape {X.shape}; a Dask array must be (n_rows, n_features)")
    X = X.rechunk({1: -1}) if is_array else X
    example = np.zeros((1, X.shape[1]), X.dtype) if is_array else create_example_row(X)
    meta = model.impute(example)[:0]
    blocks, shared_model = (
        list(np.ravel(X.to_delayed()) if is_array else X.to_delayed()),
        dask.delayed(model, traverse=False),
    )
    tails = [None, *(dask.delayed(_slice_rows)(block, -CONTEXT_ROWS, None) for block in blocks)]
    heads = [*(None if causal else dask.delayed(_slice_rows)(block, 0, CONTEXT_ROWS) for block in blocks[1:]), None]
    results = [
        dask.delayed(_impute_block)(shared_model, parts, meta, return_std, causal, n_threads)
        for parts in zip(tails, blocks, heads)
    ]

    def collect_results(index: int) -> Any:
        if not is_array:
            divisions = X.divisions if X.known_divisions else None
            return dask.dataframe.from_delayed([result[index] for result in results], meta, divisions)
        shapes = [(n_rows, X.shape[1]) for n_rows in X.chunks[0]]
        arrays = [dask.array.from_delayed(result[index], shape, meta=meta) for result, shape in zip(results, shapes)]
        return dask.array.concatenate(arrays, allow_unknown_chunksizes=True)

    return (collect_results(0), collect_results(1)) if return_std else collect_results(0)


def _slice_rows(block: Any, start: int, stop: int | None) -> Any:
    return getattr(block, "iloc", block)[start:stop]


def _impute_block(
    model: TemporalImputer, parts: tuple[Any, Any, Any], meta: Any, return_std: bool, causal: bool, n_threads: int
) -> list[Any]:
    """`parts` holds the end of the previous block, the block, and the start of the next; None where there is none."""
    before, block, _ = parts
    if not len(block):
        return [meta, meta]
    concatenate = np.concatenate if isinstance(block, np.ndarray) else pandas.concat
    results = model.impute(
        concatenate([part for part in parts if part is not None]), return_std, n_threads, causal=causal
    )
    start = 0 if before is None else len(before)
    return [_slice_rows(result, start, start + len(block)) for result in (results if return_std else [results])]
