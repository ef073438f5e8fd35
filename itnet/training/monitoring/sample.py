"""A bounded, time-ordered sample of a monitor's training data."""

from typing import Any, NamedTuple

import numpy as np
lazy import pandas

from itnet.runtime.monitoring.model import MAX_SENSORS
from itnet.runtime.table import Columns, Table
from itnet.runtime.times import estimate_longest_step, read_times, to_seconds
from itnet.training.cluster import is_dask_collection

MAX_INPUT_ROWS = 10**9  # in memory or in a memory map; their times and flags are read in full
MAX_PROFILE_ROWS, MAX_PROFILE_CELLS = 60_000, 15_000_000
MIN_SORTED_FRACTION = 0.6  # of the time steps, in one direction
N_SEGMENTS = 60  # of consecutive rows, spread over the training data
N_ISOLATED_ROWS = 4000
THINNED_RUN_ROWS = 100


class Sample(NamedTuple):
    values: np.ndarray
    is_contiguous: np.ndarray  # the row directly follows the one before
    is_isolated: np.ndarray  # the row was drawn singly: it shows an operating state, and is never validated

    def select_rows(self, rows: np.ndarray) -> Sample:
        """Return the rows of a boolean mask."""
        return Sample(self.values[rows], (self.is_contiguous & np.roll(rows, 1))[rows], self.is_isolated[rows])

    def subsample(self, max_rows: int) -> Sample:
        """Return a float64 copy. Beyond `max_rows`: segments that show the dynamics, and rows that show each state."""
        is_selected, is_isolated = np.ones(len(self.values), bool), self.is_isolated.copy()
        dense = np.flatnonzero(~is_isolated)
        if len(dense) > max_rows:
            length = max_rows // N_SEGMENTS
            is_selected[:] = False
            is_selected[dense[_spread_indices(len(dense) - length, N_SEGMENTS)[:, None] + np.arange(length)]] = True
            is_isolated[_spread_indices(len(is_isolated), 0 if is_isolated.any() else N_ISOLATED_ROWS)] = True
            is_selected, is_isolated = is_selected | is_isolated, is_isolated & ~is_selected
        sample = self._replace(is_isolated=is_isolated).select_rows(is_selected)
        return sample._replace(values=np.ascontiguousarray(sample.values, float))

    def append_rows(self, other: Sample) -> Sample:
        return Sample(*map(np.concatenate, zip(self, other)))

    def mask_cells(self, cells: np.ndarray) -> Sample:
        return self._replace(values=np.where(cells, np.nan, self.values))

    def create_stamps(self) -> np.ndarray:
        return np.column_stack([np.arange(len(self.values)), self.is_contiguous])


def thin_rows(is_selected: np.ndarray, max_rows: int) -> np.ndarray:
    """Return a mask of about `max_rows` of the selected rows, in evenly spaced runs of THINNED_RUN_ROWS."""
    runs, fraction = (np.cumsum(is_selected) - 1) // THINNED_RUN_ROWS, min(max_rows / max(is_selected.sum(), 1), 1)
    return is_selected & (np.floor((runs + 1) * fraction) > np.floor(runs * fraction))


def _spread_indices(n_rows: int, count: int) -> np.ndarray:
    """Return an index from each of `count` equal parts, at offsets that no daily or weekly cycle keeps step with."""
    parts = np.arange(count)
    return ((parts + parts * 0.6180339887 % 1) * (n_rows / max(count, 1))).astype(int)


def read_sample(X: Any, times: Any, is_time_ordered: bool) -> tuple[Sample, Columns, float]:
    """Return a bounded sample of `X`, oldest row first, its columns, and the longest time step that is not a hole."""
    is_truncated = None
    if is_dask_collection(X):
        if times is not None:
            raise ValueError("times cannot be passed with a Dask collection: give the DataFrame a DatetimeIndex")
        _check_size(0, len(X.columns) if hasattr(X, "columns") else X.shape[-1])
        X, is_truncated = _read_partitions(X)
    table = Table(X)
    values, longest_step = table.values, np.inf
    _check_size(*values.shape)
    is_contiguous = np.full(len(values), is_time_ordered)
    if is_truncated is not None:
        is_contiguous &= ~np.roll(is_truncated, 1)
    times = table.times if times is None else times
    if times is not None and is_time_ordered:
        seconds = to_seconds(read_times(times, len(values))[0])
        if np.mean(np.diff(seconds) < 0) > MIN_SORTED_FRACTION:
            values, seconds, is_contiguous = values[::-1], seconds[::-1], np.roll(is_contiguous[::-1], 1)
        steps = np.diff(seconds)
        if np.mean(steps < 0) > 1 - MIN_SORTED_FRACTION:
            raise ValueError("the rows are not in time order: sort them, oldest first, or pass time_ordered=False")
        longest_step = estimate_longest_step(steps)
        is_contiguous[1:] &= (steps >= 0) & (steps <= longest_step)
    max_rows = min(MAX_PROFILE_ROWS, MAX_PROFILE_CELLS // max(values.shape[1], 1))
    sample = Sample(values, is_contiguous, np.zeros(len(values), bool)).subsample(max_rows)
    if np.isinf(sample.values).any():
        table.check_magnitude()
    return sample, table.columns, longest_step


def _check_size(n_rows: int, n_sensors: int) -> None:
    if n_sensors > MAX_SENSORS:
        raise ValueError(f"X has {n_sensors} columns, and a monitor's limit is {MAX_SENSORS}: split the plant up")
    if n_rows > MAX_INPUT_ROWS:
        raise ValueError(f"X has {n_rows:,} rows, and a monitor's limit is {MAX_INPUT_ROWS:,}: fit a part of them")


def _read_partitions(X: Any) -> tuple[Any, np.ndarray]:
    """Return the first rows of partitions spread over a Dask collection, and the mask of the rows that end a part."""
    X = X.rechunk({1: -1}) if hasattr(X, "chunks") else X
    indices = np.unique(np.linspace(0, X.npartitions - 1, N_SEGMENTS).astype(int)).tolist()
    max_rows, parts, is_truncated = MAX_PROFILE_ROWS // len(indices), [], []
    for index in indices:
        block = X.partitions[index : index + 1].compute()
        parts.append(block.iloc[:max_rows].copy() if hasattr(block, "iloc") else block[:max_rows].copy())
        is_cut = len(block) > max_rows or index + 1 not in indices
        is_truncated.append(is_cut & (np.arange(len(parts[-1])) == len(parts[-1]) - 1))
    joined = np.concatenate(parts) if hasattr(X, "chunks") else pandas.concat(parts)
    return joined, np.concatenate(is_truncated)
