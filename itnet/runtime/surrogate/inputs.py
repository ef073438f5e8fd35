"""A simulator's inputs: categories are read as codes, and rows of numbers and codes are encoded as features."""

import sys
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
lazy import narwhals as nw

from itnet.runtime.frames import ColumnarFrame, is_columnar_frame
from itnet.runtime.frozen import Frozen
from itnet.runtime.table import Columns, Table, describe_column

type Categories = Sequence[Sequence[str]]  # the labels of each input; empty for a numeric input


class InputEncoding(Frozen):
    """A categorical input becomes one indicator per category, and an input x with a `log_scale` s, asinh(x / s).

    That is a logarithm for x >> s, and is defined for every x. A `log_scale` of 0 leaves the input unchanged.
    """

    categories: tuple[tuple[str, ...], ...]
    log_scale: np.ndarray

    def validate(self) -> None:
        self.check_array("log_scale", len(self.categories))
        self.check_condition((self.log_scale >= 0).all(), "log_scale must not be negative")

    @cached_property
    def is_categorical(self) -> np.ndarray:
        return np.array([bool(labels) for labels in self.categories])

    @cached_property
    def sources(self) -> np.ndarray:
        """The input index of each feature."""
        return np.repeat(np.arange(len(self.categories)), [len(labels) or 1 for labels in self.categories])

    @cached_property
    def _indicators(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The indices of the indicator features, and the code that each one tests."""
        codes = [code for labels in self.categories for code in range(len(labels))]
        return (np.flatnonzero(self.is_categorical[self.sources]), np.array(codes)) if codes else None

    @cached_property
    def _logarithms(self) -> tuple[np.ndarray, np.ndarray] | None:
        is_logarithmic = self.log_scale > 0
        return (is_logarithmic, np.where(is_logarithmic, self.log_scale, 1.0)) if is_logarithmic.any() else None

    def encode(self, X: np.ndarray) -> np.ndarray:
        """Return the features, (n_rows, n_features), of rows of numbers and category codes."""
        if self._logarithms:
            is_logarithmic, scale = self._logarithms
            X = X / scale
            np.arcsinh(X, out=X, where=is_logarithmic)
        return self.expand_categories(X)

    def expand_categories(self, X: np.ndarray) -> np.ndarray:
        """Return the features without their logarithms."""
        if self._indicators:
            indices, codes = self._indicators
            X = X[:, self.sources]
            X[:, indices] = X[:, indices] == codes
        return X

    def convert_jacobian(self, jacobian: np.ndarray, X: np.ndarray) -> np.ndarray:
        """Convert derivatives by features into derivatives by inputs, which are 0 for a categorical input."""
        if self._indicators:
            jacobian = jacobian[:, :, np.unique(self.sources, return_index=True)[1]] * ~self.is_categorical
        if self._logarithms:
            is_logarithmic, scale = self._logarithms
            jacobian /= np.where(is_logarithmic, np.hypot(X, scale), 1)[:, None, :]
        return jacobian

    def decode(self, X: np.ndarray) -> np.ndarray:
        """Replace category codes by labels. The result has dtype object if any input is categorical."""
        if not self._indicators:
            return X
        cells = X.astype(object)
        for column in np.flatnonzero(self.is_categorical):
            cells[..., column] = np.array(self.categories[column], object)[X[..., column].astype(int)]
        return cells


def format_category(cell: Any) -> str:
    """Return the label of a cell. The number 2.0 has the label of 2, as tables convert between them freely."""
    return str(int(cell)) if isinstance(cell, float | np.floating) and cell.is_integer() else str(cell)


class InputCells:
    """The columns of an array or data frame that may hold text."""

    def __init__(self, X: Any) -> None:
        pandas = sys.modules.get("pandas")
        self.is_pandas = pandas is not None and isinstance(X, pandas.DataFrame)
        self.is_columnar = is_columnar_frame(X)
        self.source: Any = X if self.is_pandas else ColumnarFrame.from_native(X).frame if self.is_columnar else None
        self.names: list[Any] | None = None if self.source is None else list(self.source.columns)
        if self.source is None:
            self.source = np.array(X, object)

    def get_dtype_names(self) -> list[str]:
        if self.names is None:
            return ["object"] * (self.source.shape[1] if self.source.ndim == 2 else 0)
        return [str(dtype).lower() for dtype in (self.source.dtypes if self.is_pandas else self.source.schema.values())]

    def get_column(self, index: int) -> list[Any]:
        if self.names is None:
            return self.source[:, index].tolist()
        return (self.source.iloc[:, index] if self.is_pandas else self.source[self.names[index]]).to_list()

    def replace_columns(self, columns: dict[int, np.ndarray]) -> Any:
        """Return a container of the input's kind, without modifying the input."""
        result = self.source.copy(deep=False) if self.is_pandas else self.source
        for index, values in columns.items():
            if self.names is None:
                result[:, index] = values
            elif self.is_pandas:
                result.isetitem(index, values)
            else:
                series = nw.Series.from_numpy(self.names[index], values, backend=result.implementation)
                result = result.with_columns(series)
        return result.to_native() if self.is_columnar else result


def replace_categories(X: Any, categories: Categories, names: Sequence[str] | None = None) -> Any:
    """Return a copy of X with codes for its categories. Columns are matched by `names` if X has names too."""
    cells, codes_by_index = InputCells(X), {}
    if cells.source.shape[1:] != (len(categories),):
        raise ValueError(f"X has shape {cells.source.shape}, but the model expects rows of {len(categories)} inputs")
    for column, labels in enumerate(categories):
        if not labels:
            continue
        index = cells.names.index(names[column]) if names and cells.names and names[column] in cells.names else column
        values = cells.get_column(index)
        codes_by_index[index] = _encode_categories(values, labels)
        for row in np.flatnonzero(codes_by_index[index] < 0)[:1]:
            cell = f"{describe_column(cells.names or names, index)} of X holds {values[row]!r} in row {row}"
            raise ValueError(f"{cell}: the categories of {describe_column(names, column)} are {list(labels)}")
    return cells.replace_columns(codes_by_index)


def _encode_categories(cells: list[Any], labels: Sequence[str]) -> np.ndarray:
    """Return the index of each cell's label, or -1. Each distinct cell is formatted once."""
    code_by_label = {label: code for code, label in enumerate(labels)}
    code_by_cell = {cell: code_by_label.get(format_category(cell), -1) for cell in set(cells)}
    return np.fromiter(map(code_by_cell.__getitem__, cells), float, len(cells))


def read_inputs(X: Any, categories: Categories, columns: Columns) -> Table:
    """Return X as numbers and category codes, in the order of `columns`."""
    return columns.read(replace_categories(X, categories, columns.names) if any(categories) else X)
