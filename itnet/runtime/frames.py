"""Adapters for labelled containers other than pandas. Their libraries are imported only when one is passed."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
lazy import narwhals as nw


def is_columnar_frame(X: Any) -> bool:
    """Return whether X is a Polars, pyarrow or similar table."""
    return hasattr(type(X), "schema")


def is_xarray(X: Any) -> bool:
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(X, xarray.DataArray | xarray.Dataset)


def check_one_time_column(names: Sequence[Any]) -> None:
    if len(names) > 1:
        raise ValueError(f"column {names[1]!r} holds times, as does {names[0]!r}: keep only one of them")


@dataclass(frozen=True)
class ColumnarFrame:
    """A narwhals DataFrame, the types of its sensor columns, and the name of its datetime column.

    Columns are converted together where possible, since each call to Polars costs about 0.1 ms.
    """

    frame: Any
    dtypes: dict[str, Any]
    time_name: str | None

    @classmethod
    def from_native(cls, X: Any) -> Self:
        pyarrow = sys.modules.get("pyarrow")
        frame = nw.from_native(pyarrow.table(X) if pyarrow and isinstance(X, pyarrow.RecordBatch) else X)
        frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
        schema = frame.schema
        time_names = [name for name, dtype in schema.items() if type(dtype) in (nw.Datetime, nw.Date)]
        check_one_time_column(time_names)
        # pyarrow stores a pandas index that has no name as a column.
        names = (name for name in schema if not (name in time_names or name.startswith("__index_level_")))
        return cls(frame, {name: schema[name] for name in names}, time_names[0] if time_names else None)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.dtypes)

    @property
    def times(self) -> np.ndarray | None:
        """The datetime column, in UTC if it has a time zone."""
        if self.time_name is None:
            return None
        column = self.frame[self.time_name]
        if getattr(column.dtype, "time_zone", None):
            column = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        return column.cast(nw.Datetime("us")).to_numpy()

    def to_array(self) -> np.ndarray:
        """Return the columns `names`, with NaN for null; float32 if all of them are."""
        if not self.dtypes:
            return np.empty((len(self.frame), 0))
        frame = self.frame[:, self.names]
        conversions = [self._convert_column(name) for name, dtype in self.dtypes.items() if not dtype.is_float()]
        return (frame.with_columns(conversions) if conversions else frame).to_numpy()

    def _convert_column(self, name: str) -> Any:
        dtype = self.dtypes[name]
        if dtype.is_numeric() or dtype == nw.Boolean:
            return nw.col(name).cast(nw.Float64)
        if self.frame[name].null_count() < len(self.frame):
            raise ValueError(f"column {name!r} holds text or other non-numeric values: its type is {dtype}")
        return nw.lit(None, nw.Float64).alias(name)

    def take_rows(self, rows: Any) -> Self:
        return replace(self, frame=self.frame[np.arange(len(self.frame))[rows]])

    def wrap_cells(self, cells: np.ndarray) -> Any:
        """Replace the columns `names`. A mask has only these columns."""
        frame = self._create_frame(cells, self.names)
        if cells.dtype != bool and frame.shape != self.frame.shape:
            frame = self.frame.with_columns(frame.iter_columns())
        return frame.to_native()

    def wrap_rows(self, values: np.ndarray, names: Sequence[str] | None) -> Any:
        if values.ndim == 1:
            return self._create_frame(values[:, None], [""])[""].to_native()
        return self._create_frame(values, names or [f"column_{index}" for index in range(values.shape[1])]).to_native()

    def _create_frame(self, values: np.ndarray, names: Sequence[str]) -> Any:
        frame = nw.from_dict(dict(zip(names, values.T.copy())), backend=self.frame.implementation)
        # These libraries mark a missing value as null, not NaN.
        incomplete = np.flatnonzero(np.isnan(values).any(axis=0)).tolist() if values.dtype.kind == "f" else []
        return frame.with_columns(nw.nth(incomplete).fill_nan(None)) if incomplete else frame


@dataclass(frozen=True)
class XarrayFrame:
    """A 2-D DataArray, or a Dataset of 1-D variables, and the dimension along which its rows run."""

    source: Any
    row_dimension: Any

    @classmethod
    def from_native(cls, X: Any) -> Self:
        dimensions, is_dataset = list(X.sizes), hasattr(X, "data_vars")
        if len(dimensions) != 2 - is_dataset:
            raise ValueError(f"expected a 2D DataArray or a Dataset of 1D variables, not the dimensions {dimensions}")

        def rank_as_rows(dimension: Any) -> int:
            index = X.indexes.get(dimension)
            return 0 if index is None else (index.dtype.kind == "M") - (index.inferred_type == "string")

        return cls(X, max(dimensions, key=rank_as_rows))

    def to_pandas(self) -> Any:
        if hasattr(self.source, "data_vars"):
            return self.source.reset_coords(drop=True).to_dataframe()
        return self.source.transpose(self.row_dimension, ...).to_pandas()

    def take_rows(self, rows: Any) -> Self:
        return replace(self, source=self.source.isel({self.row_dimension: rows}))

    def wrap_cells(self, cells: np.ndarray) -> Any:
        if hasattr(self.source, "data_vars"):
            return self.source.copy(data=dict(zip(self.source.data_vars, cells.T, strict=True)))
        return self.source.copy(data=cells if self.source.dims[0] == self.row_dimension else cells.T)

    def wrap_rows(self, values: np.ndarray, names: Sequence[str] | None) -> Any:
        coordinates = {name: item for name, item in self.source.coords.items() if item.dims == (self.row_dimension,)}
        coordinates |= {"column": list(names)} if names and values.ndim == 2 else {}
        return sys.modules["xarray"].DataArray(values, coordinates, (self.row_dimension, "column")[: values.ndim])
