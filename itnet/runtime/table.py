"""The input adapter: converts arrays, masked arrays and data frames to floats, and restores labels on results."""

import copy
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from itnet.runtime.frames import ColumnarFrame, XarrayFrame, check_one_time_column, is_columnar_frame, is_xarray
from itnet.runtime.frozen import Frozen

BLOCK_CELLS = 1 << 22
_FLOAT_DTYPES = (np.dtype(np.float64), np.dtype(np.float32))


class Table:
    """Input rows as a 2-D float32 or float64 array, with NaN for missing values. `values` may alias the input.

    A data frame's one datetime column is not among the values: see `times`. `frame` is the pandas DataFrame of the
    values, if the input was pandas or xarray. Passing the `expected` columns avoids converting its names one by one.
    """

    __slots__ = ("_container", "_time_column", "frame", "labels", "names", "order", "values")

    def __init__(self, X: Any, expected: Columns | None = None) -> None:
        self.frame: Any = None
        self.names: tuple[str, ...] | None = None
        self.labels: tuple[str, ...] | None = None  # as text, when some column labels are not strings
        self.order: list[int] | None = None  # the input index of each column, if Columns.read reordered them
        self._container: ColumnarFrame | XarrayFrame | None = None
        self._time_column: tuple[int, Any] | None = None  # the position and Series of a pandas datetime column
        if type(X) is not np.ndarray:
            X = self._read_container(X, expected)
        if X.ndim != 2:
            raise ValueError(
                f"Expected a 2D array with a row per sample, not the shape {X.shape}. "
                + ("Reshape your data: array.reshape(1, -1) is one row." if X.ndim < 2 else "Flatten each sample.")
            )
        if not X.size:
            axis, unit = ("columns", "feature") if len(X) else ("rows", "sample")
            raise ValueError(f"X has no {axis}: 0 {unit}(s) (shape={X.shape}) while a minimum of 1 is required.")
        self.values: np.ndarray = (
            X if X.dtype in _FLOAT_DTYPES and X.flags.aligned else _convert_to_float(X, self.names)
        )

    def _read_container(self, X: Any, expected: Columns | None) -> np.ndarray:
        pandas = sys.modules.get("pandas")
        if pandas and isinstance(X, pandas.DataFrame):
            return self._read_pandas(X, expected)
        if is_xarray(X):
            self._container = XarrayFrame.from_native(X)
            return self._read_pandas(self._container.to_pandas(), expected)
        if is_columnar_frame(X):
            self._container = ColumnarFrame.from_native(X)
            self.names = self._container.names
            return self._container.to_array()
        if hasattr(X, "divisions") and X.ndim == 2:  # a Dask DataFrame
            return self._read_pandas(X.compute(), expected)
        self.names, self.labels = _read_column_labels(X)
        return _convert_array(X)

    def _read_pandas(self, frame: Any, expected: Columns | None) -> np.ndarray:
        has_expected_names = bool(expected and expected.names and frame.columns.equals(expected.index))
        values = _convert_numeric_frame(frame)
        if values is None and not has_expected_names:
            positions = [position for position, dtype in enumerate(frame.dtypes) if _is_time_dtype(dtype)]
            check_one_time_column(["the index"] * _is_time_dtype(frame.index.dtype) + list(frame.columns[positions]))
            for position in positions:
                self._time_column = position, frame.iloc[:, position]
                frame = frame.iloc[:, np.arange(frame.shape[1]) != position]
                values = _convert_numeric_frame(frame)
        self.frame = frame
        self.names, self.labels = (
            (expected.names, None) if expected and has_expected_names else _read_column_labels(frame)
        )
        return _convert_mixed_frame(frame) if values is None else values

    @property
    def times(self) -> Any:
        """A data frame's datetime column or index, or None: a DatetimeIndex for pandas and xarray, else datetime64."""
        if isinstance(self._container, ColumnarFrame):
            return self._container.times
        if self.frame is None:
            return None
        times = self.frame.index if self._time_column is None else self._time_column[1]
        if not _is_time_dtype(times.dtype):
            return None
        pandas = sys.modules["pandas"]
        if isinstance(times.dtype, pandas.PeriodDtype):
            return pandas.PeriodIndex(times).to_timestamp()
        return times if isinstance(times, pandas.DatetimeIndex) else pandas.DatetimeIndex(times)

    def take_rows(self, rows: Any) -> Table:
        """Return the table of `rows`: a slice, indices or a mask."""
        table = copy.copy(self)
        table.values = self.values[rows]
        table.frame = None if self.frame is None else self.frame.iloc[rows]
        table._container = self._container and self._container.take_rows(rows)
        table._time_column = self._time_column and (self._time_column[0], self._time_column[1].iloc[rows])
        return table

    @property
    def columns(self) -> Columns:
        return Columns(self.values.shape[1], self.names, self.labels)

    def describe_column(self, column: Any) -> str:
        return describe_column(self.names or self.labels, column)

    def wrap_cells(self, cells: np.ndarray) -> Any:
        """Return an array with the shape of `values` in the input's type and column order.

        The input's datetime column is included, unless `cells` is a mask.
        """
        if self.order is not None:
            cells = cells[:, np.argsort(self.order)]
        if self._container is not None:
            return self._container.wrap_cells(cells)
        if self.frame is None:
            return cells
        result = self.wrap_rows(cells, self.frame.columns)
        if self._time_column is not None and cells.dtype != bool:
            position, column = self._time_column
            result.insert(position, column.name, column.array)
        return result

    def wrap_rows(self, values: np.ndarray, columns: Any = None) -> Any:
        """Return per-row results as a series or data frame of the input's library, on the input's index."""
        if self._container is not None:
            return self._container.wrap_rows(values, columns.names if isinstance(columns, Columns) else columns)
        if self.frame is None:
            return values
        pandas = sys.modules["pandas"]
        if values.ndim == 1:
            return pandas.Series(values, self.frame.index, copy=False)
        if isinstance(columns, Columns):
            columns = columns.index.copy(deep=True) if columns.names else None
        return pandas.DataFrame(values, self.frame.index, columns, copy=False)

    def check_magnitude(
        self, limit: float | np.ndarray = sys.float_info.max, centre: float | np.ndarray = 0.0, first_row: int = 0
    ) -> None:
        """Raise ValueError for the first value further than `limit` from `centre`. Slow: call after a kernel fails."""
        for block in iter_row_blocks(*self.values.shape):
            for row, column in np.argwhere(np.abs(self.values[block] - np.float64(centre)) > limit)[:1]:
                row += block.start
                row_label = first_row + row if self.frame is None else self.frame.index[row]
                value = self.values[row, column]
                cause = "infinity" if np.isinf(value) else f"{value:g}, which is out of range,"
                raise ValueError(f"{self.describe_column(column)} holds {cause} in row {row_label}; use NaN if missing")


class Columns(Frozen):
    """The columns that a model was fitted on. `labels` replaces `names` if they were not all strings."""

    count: int
    names: tuple[str, ...] | None = None
    labels: tuple[str, ...] | None = None

    def validate(self) -> None:
        self.check_condition(self.count > 0, f"count must be positive, got {self.count}")
        for keys in (self.names, self.labels):
            is_valid = keys is None or len(set(keys)) == len(keys) == self.count
            self.check_condition(is_valid, f"names and labels must have count={self.count} unique entries")

    @cached_property
    def index(self) -> Any:
        """The names as a pandas Index. Used only for DataFrame input, so pandas is already imported."""
        return sys.modules["pandas"].Index(self.names)

    def check_same(self, other: Columns, parameter: str) -> None:
        pairs = (self.names, other.names), (self.labels, other.labels)
        if self.count != other.count or any(expected and actual and expected != actual for expected, actual in pairs):
            raise ValueError(f"{parameter} needs the columns of the earlier fit, in the same order")

    def get_index(self, key: Any, parameter: str) -> int:
        """Return the index of the column with label `key`, or else at position `key`. Errors name `parameter`."""
        if self.names and key in self.names:
            return self.names.index(key)
        if self.labels and str(key) in self.labels:
            return self.labels.index(str(key))
        if isinstance(key, int | np.integer) and not isinstance(key, bool) and -self.count <= key < self.count:
            return int(key) % self.count
        raise ValueError(f"{parameter} names {key!r}, which is neither a name nor an index of the {self.count} columns")

    def read(self, X: Any) -> Table:
        """Return `X` in this column order, matched by label if both have labels of one type, else by position."""
        table = Table(X, self)
        expected, actual = (self.names, table.names) if self.names else (self.labels, table.labels)
        if expected and actual and actual is not expected and actual != expected:
            index_by_name = {name: column for column, name in enumerate(actual)}
            missing, unknown = [name for name in expected if name not in index_by_name], sorted({*actual} - {*expected})
            details = [f"{kind}: {names[:10]}" for kind, names in [("missing", missing), ("unknown", unknown)] if names]
            if details:
                raise ValueError(f"the columns are not those that the model was fitted on ({'; '.join(details)})")
            table.order = [index_by_name[name] for name in expected]
            table.values, table.labels = table.values[:, table.order], self.labels
        if table.values.shape[1] != self.count:
            raise ValueError(f"X has {table.values.shape[1]} columns, but the model expects {self.count}")
        table.names = self.names or table.names
        return table


def describe_column(names: Sequence[Any] | None, column: int) -> str:
    return f"column {column}" if names is None else f"column {names[column]!r}"


def iter_row_blocks(n_rows: int, n_columns: int, cells: int = BLOCK_CELLS) -> Iterator[slice]:
    """Yield row slices of about `cells` values each, to bound the size of temporary arrays."""
    block_rows = max(1, cells // n_columns)
    return (slice(start, min(start + block_rows, n_rows)) for start in range(0, n_rows, block_rows))


def _read_column_labels(X: Any) -> tuple[tuple[str, ...] | None, tuple[str, ...] | None]:
    """Return (names, None) if all column labels are strings, and otherwise (None, labels converted to strings)."""
    labels = getattr(X, "columns", None)
    if labels is None:
        return None, None
    labels = tuple(np.asarray(labels, object).tolist() if getattr(labels, "nlevels", 0) == 1 else labels)
    are_strings = all(issubclass(kind, str) for kind in set(map(type, labels)))
    labels = labels if are_strings else tuple(map(str, labels))
    if len(set(labels)) < len(labels):
        raise ValueError(f"duplicate column names: {[name for name, count in Counter(labels).items() if count > 1]}")
    return (labels, None) if are_strings else (None, labels)


def _convert_array(X: Any) -> np.ndarray:
    if hasattr(X, "toarray"):
        raise TypeError("sparse input is not supported, since a zero may be observed or missing: pass X.toarray()")
    if isinstance(X, list | tuple) and any(hasattr(row, "filled") for row in X):
        X = np.ma.array(X)
    if hasattr(X, "filled") and hasattr(X, "mask"):
        return (X if X.dtype.kind in "fc" else X.astype(float if X.dtype.kind in "biu" else object)).filled(np.nan)
    return np.asarray(X)


def _is_time_dtype(dtype: Any) -> bool:
    return dtype.kind == "M" or isinstance(dtype, sys.modules["pandas"].PeriodDtype)


def _convert_numeric_frame(frame: Any) -> np.ndarray | None:
    """Return the values of a pandas DataFrame whose columns all have NumPy number types, and otherwise None."""
    if len(frame) < 16 and (values := frame.to_numpy()).dtype in _FLOAT_DTYPES:
        return values  # for a few rows, faster than inspecting the column dtypes
    if all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in set(frame.dtypes.to_numpy())):
        return frame.to_numpy()
    return None


def _convert_mixed_frame(frame: Any) -> np.ndarray:
    values = np.empty(frame.shape, order="F")
    for k, (_, column) in enumerate(frame.items()):
        label = describe_column(frame.columns, k)
        if column.dtype.kind in "Mm":
            raise ValueError(f"{label} holds times, not numbers: make it the index")
        is_numeric = column.dtype.kind in "biuf"
        cells = column.to_numpy(float, na_value=np.nan) if is_numeric else column.to_numpy(object)
        values[:, k] = cells if is_numeric else _convert_column(cells, label)
    return values


def _convert_to_float(X: np.ndarray, names: tuple[str, ...] | None) -> np.ndarray:
    if X.dtype.kind in "biuf":
        return X.astype(float)
    if X.dtype.kind not in "OUST":
        raise ValueError("Complex data not supported" if X.dtype.kind == "c" else f"X has non-numeric dtype {X.dtype}")
    return np.column_stack([_convert_column(cells, describe_column(names, k)) for k, cells in enumerate(X.T)])


def _convert_column(cells: np.ndarray, label: str) -> np.ndarray:
    if pandas := sys.modules.get("pandas"):
        cells = np.where(pandas.isna(cells), np.nan, cells.astype(object))
    try:
        return cells.astype(float)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{label} holds text or other non-numeric values: {error}") from None
