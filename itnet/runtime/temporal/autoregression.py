"""Vector autoregressions, in scaled units."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from itcore.linalg.missing_cells import MissingCells
from itcore.temporal.smoother import smooth
from itcore.temporal.whitening import WhitenedModel
from itnet.runtime.frozen import Frozen
from itnet.runtime.temporal.segments import split_segments

MAX_LAG = 4096


class Autoregression(Frozen):
    """y[t] = intercept + sum_k coefficients[k] @ y[t - lags[k]] + e[t], where e[t] has the given precision matrix."""

    lags: np.ndarray  # (n_lags,), ascending
    coefficients: np.ndarray  # (n_lags, n_sensors, n_sensors)
    intercept: np.ndarray  # (n_sensors,)
    precision: np.ndarray  # (n_sensors, n_sensors)

    def validate(self) -> None:
        self.check_array("lags", None, kind="i")
        self.check_array("intercept", None)
        self.check_array("coefficients", len(self.lags), self.n_sensors, self.n_sensors)
        self.check_array("precision", self.n_sensors, self.n_sensors)
        self.check_condition(self.n_sensors, "intercept must not be empty")
        is_ascending = (np.diff(self.lags, prepend=0) > 0).all()
        self.check_condition(is_ascending and self.max_lag <= MAX_LAG, f"lags must ascend from 1 to at most {MAX_LAG}")
        try:
            np.linalg.cholesky(self.precision)
        except np.linalg.LinAlgError:
            self.check_condition(False, "precision must be positive definite")

    @property
    def n_sensors(self) -> int:
        return len(self.intercept)

    @property
    def max_lag(self) -> int:
        return int(self.lags.max(initial=0))


def whiten_models(models: Sequence[Autoregression]) -> WhitenedModel:
    """Compile nested models, in which model k has the first k lags."""
    coefficients, intercepts = [model.coefficients for model in models], [model.intercept for model in models]
    return WhitenedModel(models[-1].lags, coefficients, intercepts, [model.precision for model in models])


class TemporalGroup(Frozen):
    """The autoregressions of some columns. Model k has the first k lags, for rows with too short a past for more."""

    columns: np.ndarray
    models: tuple[Autoregression, ...]

    def validate(self) -> None:
        self.check_array("columns", None, kind="i")
        self.check_condition(self.models, "models must not be empty")
        lags = self.models[-1].lags
        for order, model in enumerate(self.models):
            is_nested = len(model.lags) == order and np.array_equal(model.lags, lags[:order])
            self.check_condition(is_nested, f"model {order} must have the first {order} lags of the last model")
            self.check_condition(model.n_sensors == len(self.columns), f"model {order} must have one sensor a column")

    @cached_property
    def compiled(self) -> WhitenedModel:
        return whiten_models(self.models)

    def smooth_cells(
        self, rows: np.ndarray, missing: MissingCells, is_contiguous: np.ndarray, n_threads: int
    ) -> np.ndarray:
        """Return the posterior means and variances, (2, n_cells). `rows` is float64, with only the group's columns."""
        results = np.empty((2, len(missing.cells)))
        segments = split_segments(missing, is_contiguous, self.models[-1].max_lag)
        smooth(self.compiled, rows, missing, segments, results[0], results[1], n_threads=n_threads)
        return results
