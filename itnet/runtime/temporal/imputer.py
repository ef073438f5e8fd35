"""The frozen model of TimeSeriesImputer, and its stream."""

import math
import zlib
from collections.abc import Mapping
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np

from itcore.temporal.constraints import Constraints
from itcore.temporal.gating import CONTEXT_ROWS
from itcore.temporal.spikes import scale_rows
from itnet.runtime import modelfile
from itnet.runtime.frozen import Frozen
from itnet.runtime.imputer import warn_about_empty_columns
from itnet.runtime.reducer import prepare_output
from itnet.runtime.table import Columns, Table, iter_row_blocks
from itnet.runtime.temporal.base_models import BaseModels, CausalState, CellTable
from itnet.runtime.temporal.gate import Gate
from itnet.runtime.temporal.levels import Levels
from itnet.runtime.temporal.series import Timing, find_contiguous, flatten_windows, read_timing
from itnet.runtime.times import read_times, to_seconds

BLOCK_CELLS, MIN_BLOCK_ROWS = 1 << 21, 8 * CONTEXT_ROWS


class TemporalImputer(Frozen):
    """The base models, and a gate that stacks their estimates for each mode. See `TimeSeriesImputer`.

    Examples
    --------
    >>> import itnet
    >>> X = itnet.datasets.simulate_plant(200)[["TI-101", "TI-102"]]
    >>> model = itnet.TimeSeriesImputer().fit(X).model_
    >>> X.iloc[100] = None
    >>> print(model.transform(X).notna().all(axis=None))
    True
    """

    base_models: BaseModels
    smoothing_gate: Gate
    causal_gate: Gate
    levels: tuple[Levels, ...]
    stated_bounds: np.ndarray  # (2, n_columns); unlike the inferred ones, they hold even next to a reading beyond them
    longest_step: float  # a longer step is a hole; infinite if the training data had no times
    counters: tuple[int, ...] = ()  # the columns that never decrease

    def validate(self) -> None:
        n_columns, n_sensors = self.columns.count, self.base_models.n_sensors
        has_all_biases = len(self.smoothing_gate.biases) == len(self.causal_gate.biases) == n_sensors
        self.check_condition(has_all_biases, f"each gate must have biases for {n_sensors} sensors")
        has_valid_columns = all(0 <= levels.column < n_columns for levels in self.levels)
        self.check_condition(has_valid_columns, f"the columns of levels must be below {n_columns}")
        self.check_condition(all(0 <= k < n_columns for k in self.counters), f"counters must be below {n_columns}")
        self.check_array("stated_bounds", 2, n_columns, finite=False)
        self.check_condition((self.stated_bounds[0] <= self.stated_bounds[1]).all(), "stated_bounds must be in order")
        self.check_condition(self.longest_step > 0, "longest_step must be positive")

    @property
    def columns(self) -> Columns:
        return self.base_models.reducer.columns

    def impute(
        self,
        X: Any,
        return_std: bool = False,
        n_threads: int = 0,
        *,
        times: Any = None,
        causal: bool = False,
        out: np.ndarray | None = None,
    ) -> Any:
        """Return the imputed `X`, and with `return_std` the standard deviations. See `TimeSeriesImputer.impute`."""
        X, in_window = flatten_windows(X, times)
        if in_window is not None and out is not None:
            raise ValueError("out is only supported for a 2-D X")
        table = self.columns.read(X)
        timing = self._read_timing(table, times, causal) if in_window is None else Timing(in_window)
        state = CausalState(self.base_models) if causal else None
        results = self.impute_table(table, timing, return_std, n_threads, state, out)
        if in_window is not None:
            results = [result.reshape((~in_window).sum(), -1, self.columns.count) for result in results]
        return tuple(results) if return_std else results[0]

    def transform(self, X: Any, n_threads: int = 0, *, times: Any = None) -> Any:
        """Return `X` with missing values imputed."""
        return self.impute(X, n_threads=n_threads, times=times)

    def stream(self, n_threads: int = 0, *, resume: modelfile.FilePath | None = None) -> ImputerStream:
        """Return an `ImputerStream`: new, or as its `save` left it in the file `resume`."""
        return ImputerStream(self, n_threads, resume)

    @cached_property
    def fingerprint(self) -> int:
        """A checksum that differs between fits. A saved stream resumes only on a model that has the same one."""
        arrays = *self._scaling_arrays, self.causal_gate.biases
        return zlib.crc32(np.concatenate(arrays, axis=None, dtype="<f8").tobytes())

    def _read_timing(self, table: Table, times: Any, causal: bool) -> Timing:
        longest_step = self.longest_step if causal or self.longest_step < np.inf else None
        return read_timing(table.times if times is None else times, len(table.values), longest_step)[0]

    def impute_table(
        self,
        table: Table,
        timing: Timing,
        return_std: bool,
        n_threads: int,
        state: CausalState | None,
        out: np.ndarray | None = None,
    ) -> list[Any]:
        """Return the imputed table and, if `return_std`, the standard deviations. A `state` makes them causal."""
        values, filled = table.values, prepare_output(table, out)
        std = np.zeros(filled.shape, filled.dtype) if return_std else None
        n_context_rows, (n_rows, n_columns) = 0 if state else CONTEXT_ROWS, values.shape
        # Earlier context is carried over instead of being read again, because `out` may be X itself.
        context = values[:0]
        for block in iter_row_blocks(n_rows, n_columns, max(BLOCK_CELLS, MIN_BLOCK_ROWS * n_columns)):
            n_earlier, extended = len(context), slice(block.start - len(context), block.stop + n_context_rows)
            readings = np.vstack([context, values[block.start : extended.stop]]) if n_earlier else values[extended]
            n_done = block.stop - extended.start
            context = readings[max(n_done - n_context_rows, 0) : n_done].copy()
            if not state and np.isfinite(values[block]).all():
                filled[block] = values[block]
                continue
            rows = self._scale_rows(readings, table)
            cells = self.base_models.describe_missing(rows, timing.get_block(extended), n_threads, state)
            filled[block] = values[block]
            if len(cells.rows):
                results = (self.causal_gate if state else self.smoothing_gate).stack_estimates(cells, n_threads)
                self._write_block(filled[block], None if std is None else std[block], n_earlier, cells, results)
        warn_about_empty_columns(table, filled, self._empty_columns)
        return [table.wrap_cells(result) for result in (filled, std) if result is not None]

    def _scale_rows(self, readings: np.ndarray, table: Table) -> np.ndarray:
        try:
            return scale_rows(self.base_models.reducer.angles.encode_angles(readings), *self._scaling_arrays)
        except OverflowError:
            table.check_magnitude()
            raise

    def _write_block(
        self, filled: np.ndarray, std: np.ndarray | None, first_row: int, cells: CellTable, results: np.ndarray
    ) -> None:
        angles = self.base_models.reducer.angles
        if not len(angles):
            self._constraints.write_estimates(filled, std, first_row, *cells, results)
            return
        encoded = angles.encode_angles(filled)
        encoded_std = np.zeros_like(encoded)
        self._constraints.write_estimates(encoded, encoded_std, first_row, *cells, results)
        np.copyto(filled, angles.decode_angles(encoded), where=np.isnan(filled))
        if std is not None:
            std[:] = angles.decode_std(encoded_std, encoded)

    @cached_property
    def _scaling_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        scaling = self.base_models.scaling
        return scaling.centre.astype(float), scaling.scale.astype(float)

    @cached_property
    def _constraints(self) -> Constraints:
        bounds = np.full((4, self.base_models.n_sensors), [[-np.inf], [np.inf]] * 2)  # the sines are unbounded
        bounds[:, : self.columns.count] = np.vstack([np.asarray(self.base_models.reducer.bounds), self.stated_bounds])
        levels = {levels.column: levels.values for levels in self.levels}
        return Constraints(np.vstack([*self._scaling_arrays, bounds]), levels, self.counters)

    @cached_property
    def _empty_columns(self) -> list[int]:
        return np.flatnonzero(np.isnan(self._scaling_arrays[0][: self.columns.count])).tolist()


class ImputerStreamState(Frozen):
    """A saved `ImputerStream`. `arrays` is its `CausalState`, with `array_names` such as "filter0.history"."""

    fingerprint: int
    array_names: tuple[str, ...]
    arrays: tuple[np.ndarray, ...]
    latest_time: float

    def validate(self) -> None:
        self.check_condition(len(self.array_names) == len(self.arrays), "each array must have a name")


class ImputerStream:
    """Imputes rows as they arrive. It belongs to one thread at a time; a model can serve any number of streams.

    Examples
    --------
    >>> import itnet
    >>> X = itnet.datasets.simulate_plant(200)[["TI-101", "TI-102"]]
    >>> stream = itnet.TimeSeriesImputer().fit(X).stream()
    >>> stream.push({"TI-101": 240.0}).shape  # TI-102 is imputed
    (2,)
    """

    def __init__(self, model: TemporalImputer, n_threads: int = 0, resume: modelfile.FilePath | None = None) -> None:
        self.model, self._n_threads = model, n_threads
        self._state, self._latest_time = CausalState(model.base_models), np.nan
        if resume is not None:
            self._load_state(resume)

    def push(self, row: Any, time: Any = None, *, return_std: bool = False) -> Any:
        """Impute one row from its own readings and the earlier rows.

        Parameters
        ----------
        row : sequence of length n_features, Series or dict
            The readings, with NaN for a missing value. In a Series or dict, by column name, an absent column is
            missing.
        time : date or number, default=None
            The row's time. None takes the name of a Series if that is a date; a row without a time directly follows the
            previous one.
        return_std : bool, default=False
            Also return each estimate's standard deviation, which is 0 for an observed value. About 95% of true values
            lie within 1.96 of them.

        Returns
        -------
        filled : ndarray of shape (n_features,)
            The imputed row, in the model's column order.
        std : ndarray of shape (n_features,)
            Only with `return_std`. In the columns' units.
        """
        if time is None and isinstance(getattr(row, "name", None), date):
            time = row.name
        table = self.model.columns.read(self._order_row(row)[None])
        latest_time = np.nan if time is None else to_seconds(read_times([time], 1)[0])[0]
        step = latest_time - self._latest_time
        timing = Timing(np.array([math.isnan(step) or find_contiguous(step, self.model.longest_step)]))
        results = self.model.impute_table(table, timing, return_std, self._n_threads, self._state)
        self._latest_time = latest_time
        return (results[0][0], results[1][0]) if return_std else results[0][0]

    def save(self, path: modelfile.FilePath) -> None:
        """Write the stream's state, for `stream(resume=path)` on the same model.

        Parameters
        ----------
        path : str or path
            The file to write atomically.
        """
        arrays = self._state.get_arrays()
        contents = tuple(arrays), tuple(arrays.values()), float(self._latest_time)
        modelfile.write_model(path, ImputerStreamState(self.model.fingerprint, *contents))

    def _load_state(self, path: modelfile.FilePath) -> None:
        saved = modelfile.load(path)
        if not isinstance(saved, ImputerStreamState):
            raise modelfile.ModelFileError(
                f"{path} holds a {type(saved).__name__}, not the state of an imputer's stream"
            )
        if saved.fingerprint != self.model.fingerprint:
            raise modelfile.ModelFileError(f"{path} holds the stream of a different model")
        try:
            self._state.set_arrays(dict(zip(saved.array_names, saved.arrays)))
        except ValueError as error:
            raise modelfile.ModelFileError(f"{path} holds a damaged stream: {error}") from error
        self._latest_time = saved.latest_time

    def _order_row(self, row: Any) -> np.ndarray:
        columns = self.model.columns
        if columns.names and hasattr(row, "to_dict") and row.ndim == 1 and row.index.inferred_type == "string":
            row = row.to_dict()
        if isinstance(row, Mapping):
            keys = columns.names or range(columns.count)
            if unknown := row.keys() - keys:
                raise ValueError(f"the model was not fitted on these columns: {sorted(map(str, unknown))[:10]}")
            row = [row.get(key, np.nan) for key in keys]
        values = np.asanyarray(row)
        if values.ndim != 1:
            raise ValueError(f"row has shape {values.shape}; expected ({columns.count},)")
        return values
