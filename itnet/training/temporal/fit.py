"""Fitting of TimeSeriesImputer: the row model on all rows, then the temporal models and gates on windows of them."""

from dataclasses import replace
from typing import Any

import numpy as np

from itcore.linalg.missing_cells import MissingCells
from itcore.temporal.spikes import scale_rows
from itnet.runtime.reducer import Reducer
from itnet.runtime.scaling import Scaling
from itnet.runtime.table import Table
from itnet.runtime.temporal.autoregression import TemporalGroup
from itnet.runtime.temporal.base_models import BaseModels, fill_cells
from itnet.runtime.temporal.imputer import TemporalImputer
from itnet.runtime.temporal.levels import Levels
from itnet.runtime.temporal.segments import compute_positions
from itnet.runtime.temporal.series import Timing, flatten_windows, read_timing
from itnet.runtime.threads import map_in_threads
from itnet.training.cluster import is_dask_collection
from itnet.training.imputation.cleaning import split_by_correlation
from itnet.training.imputation.fit import TOLERANCE, fit_row_model
from itnet.training.imputation.noise_model import IMPUTER_BUDGET, N_FOLDS
from itnet.training.imputation.pipeline import FitPipeline
from itnet.training.loop import Session
from itnet.training.network.options import Options
from itnet.training.preprocessing.bounds import parse_bounds
from itnet.training.preprocessing.scaling import compute_extremes, fit_standard_scaling
from itnet.training.temporal.autoregression import cross_fit_autoregressions
from itnet.training.temporal.gate import fit_gate
from itnet.training.temporal.soft_sensor import fit_soft_sensors
from itnet.training.temporal.spikes import estimate_spike_limits, remove_spikes
from itnet.training.temporal.validation import evaluate_patterns
from itnet.training.temporal.windows import select_windows

MIN_ROWS, MAX_ROWS, MAX_COLUMNS = 10, 2 * 10**9, 5000
SAMPLE_CELLS, MIN_SAMPLE_ROWS = 1 << 22, 8192  # large, because soft sensors have few readings
MAX_REGRESSION_ROWS, WINDOW_ROWS = 20480, 2048
MAX_SINGLE_GROUP_SIZE, MAX_GROUP_SIZE, MAX_CLUSTERING_ROWS = 64, 48, 400
MIN_DENSE_FRACTION = 0.3  # a column with fewer readings, relative to the fullest column, gets a soft sensor
ROW_MODEL_BUDGET = IMPUTER_BUDGET._replace(min_block_rows=750)  # so that long gaps fit into a held-out block
MAX_EXCURSION = 300.0  # in the row model's standard deviations
MAX_LEVELS, MIN_READINGS_PER_LEVEL, MAX_UNSEEN_FRACTION = 256, 10, 0.01
MIN_COUNTER_STEPS = 20


def fit_temporal_imputer(
    X: Any, times: Any, lags: Any, angles: Any, bounds: Any, session: Session, rng: np.random.Generator
) -> TemporalImputer:
    X, in_window = flatten_windows(X, times)
    values, indices, timing, longest_step = _read_sample(X, times, in_window)
    is_contiguous = timing.is_contiguous
    if lags is not None and lags[-1] > (n_earlier_rows := np.median(compute_positions(is_contiguous))):
        raise ValueError(
            f"a lag of {lags[-1]} is too long: half of the rows have at most {n_earlier_rows:.0f} before them"
        )
    task = FitPipeline(X, Options("auto", "auto", tol=TOLERANCE), angles, bounds)
    reducer, noise_fit = fit_row_model(task, ROW_MODEL_BUDGET, session, rng), task.noise_fit
    folds = np.append(noise_fit.folds, N_FOLDS - 1)[np.searchsorted(task.noise_rows, indices)]
    with session.phase("temporal"):
        encoded = reducer.angles.encode_angles(values)
        scaling = _fit_scaling(encoded, is_contiguous, noise_fit.model.scaling)
        rows = scale_rows(encoded, scaling.centre, scaling.scale)
        models, fold_groups = _fit_base_models(reducer, scaling, rows, is_contiguous, folds, lags, session.n_threads)
    with session.phase("gate"):
        fold_models = [
            replace(models, reducer=replace(reducer, noise=noise_fit.build_fold_model(fold)), groups=groups)
            for fold, groups in enumerate(fold_groups)
        ]
        patterns = evaluate_patterns(models, fold_models, rows, timing, folds, rng, session.n_threads)
        smoothing_gate, causal_gate = map_in_threads(
            lambda task: fit_gate(task[0], models, rows, task[1]), list(zip(patterns, rng.spawn(2))), session.n_threads
        )
    limits = np.full((2, reducer.columns.count), [[-np.inf], [np.inf]])
    for column, interval in parse_bounds(bounds, reducer.columns, reducer.angles).items():
        limits[:, column] = interval
    readings = np.where(np.isnan(rows[:, : values.shape[1]]), np.nan, values).T  # without sentinel values
    linear_columns = np.setdiff1d(np.arange(len(readings)), reducer.angles.columns).tolist()
    series = {column: readings[column][~np.isnan(readings[column])] for column in linear_columns}
    counters = tuple(column for column, values in series.items() if _is_counter(values))
    return TemporalImputer(models, smoothing_gate, causal_gate, _find_levels(series), limits, longest_step, counters)


def _read_sample(X: Any, times: Any, in_window: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, Timing, float]:
    """Return evenly spaced windows of `X` as one array, its indices, and the results of `read_timing`."""
    if not is_dask_collection(X):
        table = Table(X)
        values, own_times = table.values, table.times
    elif hasattr(X, "chunks"):
        values, own_times = X if np.isfinite(X.shape).all() else X.copy().compute_chunk_sizes(), None
    else:
        values, own_times = _split_dask_frame(X)
    times = own_times if times is None else times
    n_rows = len(values)
    if n_rows < MIN_ROWS:
        raise ValueError(f"X has {n_rows} sample(s), but a time series needs at least {MIN_ROWS} rows")
    if n_rows > MAX_ROWS or values.shape[1] > MAX_COLUMNS:
        raise ValueError(
            f"X has the shape {values.shape}, and the limits are {MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns: "
            "fit a part of its rows, or groups of its columns"
        )
    timing, longest_step = read_timing(times, n_rows) if in_window is None else (Timing(in_window), np.inf)
    indices = select_windows(n_rows, min(n_rows, max(SAMPLE_CELLS // values.shape[1], MIN_SAMPLE_ROWS)), WINDOW_ROWS)
    return Table(np.asarray(values[indices])).values, indices, timing.select_rows(indices), longest_step


def _split_dask_frame(X: Any) -> tuple[Any, Any]:
    """Return the readings as a Dask array with known chunks, and the times in memory, or None."""
    time_columns = [label for label, dtype in X.dtypes.items() if dtype.kind == "M"]
    times = X[time_columns[0]] if time_columns else X.index
    values = X.drop(columns=time_columns).astype(float).to_dask_array(lengths=True)
    return values, times.compute() if times.dtype.kind == "M" else None


def _fit_scaling(values: np.ndarray, is_contiguous: np.ndarray, row_scaling: Scaling) -> Scaling:
    """Standardize without spikes, but with lasting excursions such as shutdowns, which `row_scaling` may ignore."""
    rows = remove_spikes(scale_rows(values, row_scaling.centre, row_scaling.scale), is_contiguous)
    scaling = fit_standard_scaling(rows.clip(-MAX_EXCURSION, MAX_EXCURSION))
    return Scaling(row_scaling.inverse_transform(scaling.centre), row_scaling.scale * scaling.scale)


def _fit_base_models(
    reducer: Reducer,
    scaling: Scaling,
    rows: np.ndarray,
    is_contiguous: np.ndarray,
    folds: np.ndarray,
    lags: Any,
    n_threads: int,
) -> tuple[BaseModels, list[tuple[TemporalGroup, ...]]]:
    """Return the models, and their groups as fitted without each fold."""
    is_varying = np.less(*compute_extremes(rows))
    counts = np.where(is_varying, (~np.isnan(rows)).sum(axis=0), 0)
    is_dense = is_varying & (counts >= MIN_DENSE_FRACTION * counts.max())
    dense_columns, sparse_columns = np.flatnonzero(is_dense), np.flatnonzero(is_varying & ~is_dense)

    indices = select_windows(len(rows), min(len(rows), MAX_REGRESSION_ROWS), WINDOW_ROWS)
    sample, is_linked = rows[indices], Timing(is_contiguous).select_rows(indices).is_contiguous
    partition = _group_columns(sample, dense_columns)
    is_held_out = folds[indices] == np.arange(N_FOLDS)[:, None]
    n_group_threads = max(n_threads // max(len(partition), 1), 1)

    def fit_group(columns: np.ndarray) -> list[TemporalGroup]:
        fits = cross_fit_autoregressions(sample[:, columns], is_linked, is_held_out, lags, n_group_threads)
        return [TemporalGroup(columns, models) for models in fits]

    fits, spike_limits = map_in_threads(fit_group, partition, n_threads), estimate_spike_limits(rows)
    groups, *fold_groups = (tuple(fit[index] for fit in fits) for index in range(N_FOLDS + 1))
    cleaned = remove_spikes(rows, is_contiguous, spike_limits)
    models = BaseModels(reducer, scaling, spike_limits, np.nan_to_num(compute_extremes(cleaned)), groups, ())
    if not len(sparse_columns):
        return models, fold_groups
    missing = MissingCells(np.isnan(cleaned))
    filled = fill_cells(cleaned, missing, models.estimate_from_series(cleaned, missing, is_contiguous, n_threads)[0])
    soft_sensors = fit_soft_sensors(rows, filled, compute_positions(is_contiguous), sparse_columns, dense_columns)
    return replace(models, soft_sensors=soft_sensors), fold_groups


def _group_columns(rows: np.ndarray, columns: np.ndarray) -> list[np.ndarray]:
    """Partition many columns into groups of correlated ones, so that the cost is linear in their number."""
    if len(columns) <= MAX_SINGLE_GROUP_SIZE:
        return [columns] if len(columns) else []
    sample = rows[:: -(-len(rows) // MAX_CLUSTERING_ROWS), columns]
    return [columns[group] for group in split_by_correlation(sample, MAX_GROUP_SIZE)]


def _is_counter(readings: np.ndarray) -> bool:
    steps = np.diff(readings)
    return bool(np.count_nonzero(steps) >= MIN_COUNTER_STEPS and steps.min() >= 0)


def _find_levels(series: dict[int, np.ndarray]) -> tuple[Levels, ...]:
    """Find the columns with few distinct values. The fraction of values seen once estimates that of unseen ones."""
    found = []
    for column, readings in series.items():
        levels, counts = np.unique(readings, return_counts=True)
        has_few_levels = 2 <= len(levels) <= min(MAX_LEVELS, counts.sum() / MIN_READINGS_PER_LEVEL)
        if has_few_levels and (counts == 1).sum() <= MAX_UNSEEN_FRACTION * counts.sum():
            found.append(Levels(column, levels.astype(float)))
    return tuple(found)
