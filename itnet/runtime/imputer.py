"""The frozen model of ITNetImputer."""

import warnings
from functools import cached_property
from typing import Any

import numpy as np

from itnet.runtime.frozen import Frozen
from itnet.runtime.reducer import Reducer, prepare_output
from itnet.runtime.table import Columns, Table


class Imputer(Frozen):
    """The frozen model of `ITNetImputer`: a reducer that also imputes rows with no observed values.

    Examples
    --------
    >>> import numpy as np
    >>> import itnet
    >>> model = itnet.ITNetImputer(1, 0).fit(np.outer(np.arange(50.0), [1, 2, 3])).model_
    >>> model.transform([[4, np.nan, 12]]).round()
    array([[ 4.,  8., 12.]])
    """

    reducer: Reducer

    def validate(self) -> None:
        self.check_condition(
            self.reducer.noise is not None and self.reducer.bounds is not None, "reducer must have noise and bounds"
        )

    @property
    def columns(self) -> Columns:
        return self.reducer.columns

    def impute(self, X: Any, return_std: bool = False, n_threads: int = 0, *, out: np.ndarray | None = None) -> Any:
        """Return the imputed `X`, and with `return_std` the standard deviations. See `ITNetImputer`."""
        table = self.columns.read(X)
        imputed = prepare_output(table, out)
        std = np.zeros(imputed.shape, imputed.dtype) if return_std else None
        n_empty_rows, row = self.reducer.fill(table, imputed, std, n_threads, guess=True)
        if n_empty_rows:
            label = row if table.frame is None else table.frame.index[row]
            message = f"{n_empty_rows} row(s) have no usable values and got typical ones; the first is row {label}"
            warnings.warn(message, UserWarning, stacklevel=2)
        warn_about_empty_columns(table, imputed, self._empty_columns)
        return table.wrap_cells(imputed) if std is None else (table.wrap_cells(imputed), table.wrap_cells(std))

    def transform(self, X: Any, n_threads: int = 0) -> Any:
        """Return `X` with missing values imputed."""
        return self.impute(X, n_threads=n_threads)

    @cached_property
    def _empty_columns(self) -> list[int]:
        return np.flatnonzero(np.isnan(self.reducer.scaling.centre[: self.columns.count])).tolist()


def warn_about_empty_columns(table: Table, imputed: np.ndarray, empty_columns: list[int]) -> None:
    if names := [table.describe_column(column) for column in empty_columns if np.isnan(imputed[:, column]).any()]:
        message = f"the training data had no values in {', '.join(names)}: missing values there stay NaN"
        warnings.warn(message, UserWarning, stacklevel=3)
