"""The steps around a network fit: encode angles before it, and add the noise model and bounds after it."""

import dataclasses
import tempfile
from typing import Any

import numpy as np

from itcore.imputation.columns import find_cells_outside, hash_rows, sample_columns
from itcore.preprocessing.sentinels import classify_sentinels
from itnet.runtime.angles import NO_ANGLES, Angles
from itnet.runtime.reducer import Reducer
from itnet.runtime.table import Columns, Table, iter_row_blocks
from itnet.training.cluster import compute_first_block, is_dask_collection
from itnet.training.imputation.noise_model import FitBudget, NoiseFit, fit_noise_model
from itnet.training.loop import Session
from itnet.training.network.dataset import TrainingData, is_memory_mapped, resolve_sensor_weights
from itnet.training.network.export import FitResult
from itnet.training.network.options import Options
from itnet.training.preprocessing.angles import parse_angles
from itnet.training.preprocessing.bounds import find_confirmed_limits, parse_bounds
from itnet.training.preprocessing.outliers import compute_thresholds

MAX_MAGNITUDE = 1e140  # so that variances stay finite
MAX_THRESHOLD_ROWS = 500


@dataclasses.dataclass
class _NamedArray:
    values: np.ndarray
    columns: tuple[str, ...] | None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.values


class FitPipeline:
    """Train a network on `X`, `options` and `previous`, with angles encoded, then call `complete_model`."""

    noise_fit: NoiseFit  # set by `complete_model`
    noise_rows: np.ndarray  # the indices in `X` of the rows of that fit, ascending

    def __init__(self, X: Any, options: Options, angles: Any, bounds: Any, previous: Reducer | None = None) -> None:
        self.X, self.options, self.previous, self.bounds = X, options, previous, bounds
        self.angles = NO_ANGLES
        self.columns: Columns | None = None
        self.user_bounds: dict[int, tuple[float, float]] = {}
        if angles is not None or not isinstance(bounds, str | None):
            self._parse_column_options(X, () if angles is None else angles)
        if previous is not None:
            if not np.array_equal(previous.angles.columns, self.angles.columns):
                raise ValueError(
                    f"warm_start needs the angles of the earlier fit, columns {previous.angles.columns.tolist()}; "
                    f"got {self.angles.columns.tolist()}"
                )
            if self.columns:
                previous.columns.check_same(self.columns, "warm_start")
            columns = self._encode_columns(previous.columns)
            self.previous = Reducer(columns, previous.scaling, previous.net, previous.explained_variance_ratio)

    def _parse_column_options(self, X: Any, angles: Any) -> None:
        if hasattr(X, "chunks") and is_dask_collection(X):
            X = X.rechunk({1: -1})
        table = Table(compute_first_block(X) if is_dask_collection(X) else X)
        columns = self.columns = table.columns
        self.angles = parse_angles(angles, columns, table.values)
        self.user_bounds = parse_bounds(self.bounds, columns, self.angles)
        if not len(self.angles):
            return
        self.X = _encode_rows(X, table, self.angles, self._encode_columns(columns).names)
        weights = resolve_sensor_weights(self.options.sensor_weights, columns)[
            self.angles.get_source_columns(columns.count)
        ]
        self.options = dataclasses.replace(self.options, sensor_weights=weights)

    def _encode_columns(self, columns: Columns) -> Columns:
        if not len(self.angles):
            return columns
        names = columns.names and (*columns.names, *(f"sine of {columns.names[k]}" for k in self.angles.columns))
        return Columns(columns.count + len(self.angles), names)

    def complete_model(
        self, fitted: FitResult, budget: FitBudget, session: Session, rng: np.random.Generator
    ) -> FitResult:
        """Return `fitted` with the noise model, the bounds and the user's columns."""
        reducer = fitted.reducer
        columns = self.columns or reducer.columns
        source_columns = self.angles.get_source_columns(columns.count)
        with session.phase("noise"):
            values, self.noise_rows = _sample_rows(fitted.data, budget.count_rows(len(source_columns)))
            self.noise_fit = fit_noise_model(
                values, reducer.net, reducer.scaling, source_columns, budget, rng, session.n_threads
            )
            noise, outlier_cells = self.noise_fit[:2]
            bounds = np.full((2, columns.count), [[-np.inf], [np.inf]])
            if self.bounds is not None:
                bounds = find_confirmed_limits(values, outlier_cells)[:, : columns.count]
                bounds[:, self.angles.columns] = [[-np.inf], [np.inf]]
            for column, interval in self.user_bounds.items():
                bounds[:, column] = interval
        outliers = fitted.outlier_cells
        if len(self.angles):
            outliers = np.unique(np.column_stack([outliers[:, 0], source_columns[outliers[:, 1]]]), axis=0)
        reducer = dataclasses.replace(reducer, columns=columns, angles=self.angles, noise=noise, bounds=bounds)
        return dataclasses.replace(fitted, reducer=reducer, outlier_cells=outliers)


def _encode_rows(X: Any, first_rows: Table, angles: Angles, names: tuple[str, ...] | None) -> Any:
    """Return X with angles encoded: in a temporary file for a memory map, and lazily for a Dask collection."""
    if is_memory_mapped(values := first_rows.values) and not is_dask_collection(X):
        with tempfile.TemporaryFile() as file:
            for block in iter_row_blocks(*values.shape):
                file.write(angles.encode_angles(values[block]).tobytes())
            file.flush()
            return _NamedArray(np.memmap(file, values.dtype, "r").reshape(len(values), -1), names)
    if not is_dask_collection(X):
        return _NamedArray(angles.encode_angles(first_rows.values), names)

    def encode_block(block: Any) -> Any:
        table = Table(block) if len(block) else None
        return meta[:0] if table is None else table.wrap_rows(angles.encode_angles(table.values), names)

    meta = first_rows.wrap_rows(angles.encode_angles(first_rows.values), names)[:0].copy()
    if hasattr(X, "chunks"):
        return X.map_blocks(encode_block, chunks=(X.chunks[0], meta.shape[1]), meta=meta)
    return X.map_partitions(encode_block, meta=meta)


def _sample_rows(data: TrainingData, max_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return rows in time order, drawn in proportion to their sample weights, and their indices.

    Cells that were masked for the network are included, except for sentinel values: the noise model can fit extreme
    values that the network cannot.
    """
    sample = data.draw_sample(max_rows, raw=True)
    values, weights = np.clip(sample.values, -MAX_MAGNITUDE, MAX_MAGNITUDE, dtype=float, order="C"), sample.weights
    _mask_sentinels(values)
    rows = _find_unique_rows(values)
    if len(rows) and np.ptp(weights := weights[rows]):
        n_rows = min(max_rows, 2 * len(rows))
        rows = rows[np.searchsorted(np.cumsum(weights), (np.arange(n_rows) + 0.5) * weights.sum() / n_rows)]
    elif len(rows) == len(values):
        return values, sample.row_indices
    return values[rows], sample.row_indices[rows]


def _mask_sentinels(values: np.ndarray) -> None:
    thresholds = compute_thresholds(sample_columns(values, MAX_THRESHOLD_ROWS))
    if len(cells := find_cells_outside(values, thresholds.low, thresholds.high, 1)):
        values.put(cells[classify_sentinels(cells // values.shape[1], values.take(cells))], np.nan)


def _find_unique_rows(values: np.ndarray) -> np.ndarray:
    """Drop empty rows, and duplicates, which would leak across folds, unless coarse quantisation explains them."""
    hashes = hash_rows(values)
    non_empty = np.flatnonzero(hashes)
    if np.diff(np.sort(hashes[non_empty])).all():
        return non_empty
    rows = non_empty[np.sort(np.unique(hashes[non_empty], return_index=True)[1])]
    level_counts = np.count_nonzero(np.diff(np.sort(values[rows].T.copy())) > 0, axis=1)
    return rows if np.count_nonzero(level_counts >= max(len(rows) / 2, 20)) > 1 else non_empty
