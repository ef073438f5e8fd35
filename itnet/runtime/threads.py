"""Runs independent tasks, whose kernels release the GIL, on several threads."""

import contextvars
from collections.abc import Callable, Sequence
lazy from concurrent.futures import ThreadPoolExecutor

from itcore.parallel import default_threads

TASK_CELLS = 1 << 19  # of a table, per task; larger temporary arrays would need fresh memory pages


def map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T], n_threads: int) -> list[R]:
    """Return `function` of each item, in order. `n_threads=0` means all that the process may use."""
    n_threads = min(n_threads or default_threads(), len(items))
    if n_threads <= 1:
        return list(map(function, items))
    context = contextvars.copy_context()  # holds NumPy's floating-point error state
    with ThreadPoolExecutor(n_threads) as pool:
        return list(pool.map(lambda item: context.copy().run(function, item), items))
