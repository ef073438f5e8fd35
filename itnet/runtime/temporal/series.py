"""Input as one or more time series: which rows directly follow the row before them."""

from typing import Any, NamedTuple

import numpy as np

from itnet.runtime.times import estimate_longest_step, is_newest_first, read_times, to_seconds

# A few dropped rows are no hole: cutting the series there would cost a gap around them the readings at its ends.
DROPOUT_FACTOR = 5.0


class Timing(NamedTuple):
    is_contiguous: np.ndarray  # whether each row is linked to the row before it
    seconds: np.ndarray | None = None  # each row's time; None for evenly spaced rows

    def get_block(self, block: slice) -> Timing:
        return Timing(self.is_contiguous[block], None if self.seconds is None else self.seconds[block])

    def select_rows(self, indices: np.ndarray) -> Timing:
        is_contiguous = self.is_contiguous[indices] & (np.diff(indices, prepend=-2) == 1)
        return Timing(is_contiguous, None if self.seconds is None else self.seconds[indices])


def is_windows(X: Any) -> bool:
    if isinstance(X, list | tuple):
        return len(X) > 0 and np.ndim(X[0]) == 2
    return getattr(X, "ndim", 2) == 3


def flatten_windows(X: Any, times: Any) -> tuple[Any, np.ndarray | None]:
    """Return `X` as a table. For (n_windows, n_steps, n_features), also return is_contiguous, and otherwise None."""
    if not is_windows(X):
        return X, None
    if times is not None:
        raise ValueError("times does not apply to a 3-D X, whose windows are evenly spaced and independent")
    X = np.ma.stack(X) if isinstance(X, list | tuple) else np.asanyarray(X)
    n_windows, n_steps, n_features = X.shape
    return X.reshape(n_windows * n_steps, n_features), np.tile(np.arange(n_steps) > 0, n_windows)


def read_timing(times: Any, n_rows: int, longest_step: float | None = None) -> tuple[Timing, float]:
    """Also return the longest step that is not a hole, which is estimated by default. Most `times` must ascend."""
    if times is None:
        return Timing(np.append(False, np.ones(n_rows - 1, bool))), np.inf
    seconds = to_seconds(read_times(times, n_rows)[0])
    if n_rows > 1 and not np.ptp(seconds):
        raise ValueError(f"all {n_rows} times are equal; pass increasing times, or none for evenly spaced rows")
    if is_newest_first(seconds):
        raise ValueError("most times are earlier than the time before them; sort the rows, oldest first")
    steps = np.diff(seconds)
    longest_step = longest_step or DROPOUT_FACTOR * estimate_longest_step(steps)
    is_contiguous = np.append(False, find_contiguous(steps, longest_step))
    return Timing(is_contiguous, np.ascontiguousarray(seconds) if (steps != steps[:1]).any() else None), longest_step


def find_contiguous(steps: Any, longest_step: float) -> Any:
    return (steps >= 0) & (steps <= longest_step)
