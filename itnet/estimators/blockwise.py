"""Lazy, block-by-block inference on Dask collections."""

import copy
import functools
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from itnet.training.cluster import is_dask_collection


def blockwise[Method: Callable[..., Any]](method: Method) -> Method:
    """Decorate an estimator method that treats rows independently, so that it accepts a Dask array or DataFrame."""

    @functools.wraps(method)
    def dispatch_method(self: Any, X: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_dask_collection(X):
            return method(self, X, *args, **kwargs)
        estimator = copy.copy(self)  # workers need the model, not the per-row training results
        for name in ("embedding_", "wild_cells_", "callback"):
            vars(estimator).pop(name, None)
        method_name = method.__name__

        def apply_method(block: Any) -> Any:
            return getattr(estimator, method_name)(block, *args, **kwargs)

        if hasattr(X, "chunks"):
            X = X.rechunk({1: -1})
            example = apply_method(np.zeros((1, X.shape[1]), X.dtype))
        else:
            example = apply_method(create_example_row(X))
        if isinstance(example, tuple):
            return tuple(_map_blocks(X, apply_method, part[:0], index) for index, part in enumerate(example))
        return _map_blocks(X, apply_method, example[:0])

    return cast(Method, dispatch_method)


def create_example_row(X: Any) -> Any:
    """Return one row with the columns, types and index type of a Dask DataFrame."""
    row = X._meta_nonempty.iloc[:1].copy()
    for label, dtype in row.dtypes.items():
        if dtype.kind in "OU" and not hasattr(dtype, "freq"):  # Dask's example text is not a number
            row[label] = 0.0
    return row


def _map_blocks(X: Any, function: Callable[[Any], Any], meta: Any, index: int | None = None) -> Any:
    """Map `function`, or item `index` of the tuple it returns, over X. `meta` is the result for zero rows."""

    def compute_block(block: Any) -> Any:
        if not len(block):
            return meta
        return function(block) if index is None else function(block)[index]

    if hasattr(X, "chunks"):
        chunks = (X.chunks[0], *meta.shape[1:])
        return X.map_blocks(compute_block, chunks=chunks, drop_axis=1 if meta.ndim == 1 else None, meta=meta)
    return X.map_partitions(compute_block, meta=meta)
