"""Forward evaluation of a sensor monitor: fit on the first half of a record, and check the second half.

The second half is checked unchanged, and again with injected faults whose true values are known. The monitor's
defaults were chosen with these six records, Tennessee Eastman, SKAB and BATADAL in view, so none is a held-out test.
"""

from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bench.time_series_protocols import load_record
from itnet import SensorMonitor

FAULT_KINDS = ("zero", "frozen", "bias", "drift", "noise", "spike")
ROWS_PER_FAULT = 200
MAX_TEST_ROWS = 20_000
MAX_CELL_ERROR = 5  # in standard deviations, so that zeros in a column of low variance do not dominate the sum
MIN_RECALL_ERROR = 0.5  # in standard deviations
MIN_FROZEN_ROWS = 12
SCORE_TITLES = ("error left", "recall", "overwritten, %", "alarms, %")


class Split(NamedTuple):
    history: pd.DataFrame
    test: pd.DataFrame
    is_scored: np.ndarray  # the cells of `test` that have a known true value
    is_row_scored: np.ndarray


def load_array(directory: Path, name: str, key: str) -> np.ndarray:
    with np.load(directory / f"sensors/{name}.npz") as file:
        return file[key]


@cache
def load_split(directory: Path, name: str, max_history_rows: int = 10**9, max_test_rows: int = MAX_TEST_ROWS) -> Split:
    """Return the rows before and after the record's midpoint, in the columns that vary and are mostly observed."""
    frame = load_record(directory, name)
    if name == "met_mast":
        frame = frame.mask(load_array(directory, name, "labels") > 0).filter(regex="^(?!Dir)")
    if name == "batadal":
        frame = frame[load_array(directory, name, "split") == "train"]
    midpoint = len(frame) // 2
    history, test = frame.iloc[:midpoint].tail(max_history_rows), frame.iloc[midpoint:].head(max_test_rows)
    columns = frame.columns[(history.count() > len(history) / 2) & (history.std() > 0)]
    history, test = history[columns], test[columns]
    is_frozen = np.column_stack([_find_frozen_runs(history[column], test[column]) for column in columns])
    is_scored = test.notna().to_numpy() & ~is_frozen
    return Split(history, test, is_scored, is_scored.any(axis=1) & ~is_frozen.any(axis=1))


def compute_run_lengths(values: np.ndarray) -> np.ndarray:
    """Return, for each element of a vector, the length of the run of equal values that contains it."""
    lengths = np.diff(np.flatnonzero(np.diff(values, prepend=np.nan, append=np.nan)))
    return np.repeat(lengths, lengths)


def _find_frozen_runs(history: pd.Series, test: pd.Series) -> np.ndarray:
    """Return a mask of probable real freezes: runs over three times as long as any in `history` at the same value."""
    longest = pd.Series(compute_run_lengths(history.to_numpy()), history.to_numpy()).groupby(level=0).max()
    lengths = compute_run_lengths(test.to_numpy())
    return (lengths >= MIN_FROZEN_ROWS) & (lengths > 3 * test.map(longest).fillna(0).to_numpy())


def inject_faults(split: Split, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the test rows with one fault per ROWS_PER_FAULT, and each cell's index in FAULT_KINDS, or -1."""
    rng, values, std = np.random.default_rng(seed), split.test.to_numpy(copy=True), split.history.std().to_numpy()
    kind_indices, continuous_columns = np.full(values.shape, -1), np.flatnonzero(split.history.nunique() > 20)
    for index in range(len(values) // ROWS_PER_FAULT):
        kind_index, column = (seed + index) % len(FAULT_KINDS), rng.choice(continuous_columns)
        length = rng.integers(*(1, 4) if FAULT_KINDS[kind_index] == "spike" else (30, 120))
        start = index * ROWS_PER_FAULT + rng.integers(20, 60)
        readings, signed_std = values[start : start + length, column], rng.choice([-1, 1]) * std[column]
        noise = rng.standard_normal(length)  # drawn for every kind, so that later draws do not depend on the kind
        match FAULT_KINDS[kind_index]:
            case "zero":
                readings *= 0
            case "frozen":
                readings[~np.isnan(readings)] = readings[0]
            case "bias":
                readings += 2 * signed_std
            case "drift":
                readings += np.linspace(3 / length, 3, length) * signed_std
            case "noise":
                readings += noise * signed_std
            case "spike":
                readings += 5 * signed_std
        kind_indices[start : start + length, column] = kind_index
    return pd.DataFrame(values, split.test.index, split.test.columns), kind_indices


def compute_scores(check: Callable[[pd.DataFrame], Any], split: Split, seeds: Iterable[int]) -> np.ndarray:
    """Return the SCORE_TITLES, averaged over `seeds`. The result of `check` has `alarm`, `faulty` and `rectified`."""
    truth, mean, std = split.test.to_numpy(), split.history.mean().to_numpy(), split.history.std().to_numpy()

    def compute_errors(values: Any) -> np.ndarray:
        return np.minimum(np.abs(np.asarray(values, float) - truth) / std, MAX_CELL_ERROR)

    fault_scores = []
    for seed in seeds:
        corrupted, kind_indices = inject_faults(split, seed)
        result, is_scored = check(corrupted), split.is_scored & corrupted.notna().to_numpy()
        before = compute_errors(corrupted)
        after = compute_errors(np.where(np.isnan(result.rectified), mean, result.rectified))
        is_detectable = (kind_indices >= 0) & (before > MIN_RECALL_ERROR)
        recalls = pd.Series(np.asarray(result.faulty)[is_detectable]).groupby(kind_indices[is_detectable]).mean()
        fault_scores.append([after[is_scored].sum() / before[is_scored].sum(), recalls.mean()])
    control = check(split.test)
    overwrite_rate = (np.asarray(control.rectified, float) != truth)[split.is_scored].mean()
    alarm_rate = np.asarray(control.alarm)[split.is_row_scored].mean()
    return np.array([*np.mean(fault_scores, axis=0), 100 * overwrite_rate, 100 * alarm_rate])


def format_scores(scores: np.ndarray) -> dict[str, float]:
    return dict(zip(SCORE_TITLES, np.round(scores, 3), strict=True))


@cache
def fit_default_monitor(directory: Path, name: str) -> SensorMonitor:
    return SensorMonitor().fit(load_split(directory, name).history)


def find_repaired_cells(directory: Path, name: str, random_state: int = 0, order_seed: int | None = None) -> np.ndarray:
    """Return a mask of the readings repaired with hindsight. `order_seed` permutes the columns for fit and check."""
    split = load_split(directory, name)
    columns, corrupted = split.history.columns, inject_faults(split, 0)[0]
    order = columns if order_seed is None else np.random.default_rng(order_seed).permutation(columns)
    if random_state == 0 and order_seed is None:
        monitor = fit_default_monitor(directory, name)
    else:
        monitor = SensorMonitor(random_state=random_state).fit(split.history[order])
    return (monitor.check(corrupted[order], hindsight=True).changed[columns] & corrupted.notna()).to_numpy()
