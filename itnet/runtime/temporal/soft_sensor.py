"""The temporal model of a rarely sampled column, such as a laboratory value."""

import numpy as np

from itcore.temporal.lagged import combine_lagged
from itnet.runtime.frozen import Frozen
from itnet.runtime.temporal.autoregression import MAX_LAG, TemporalGroup


class SoftSensor(Frozen):
    """y[t] = sum_k coefficients[k] x[t - lags[k], sources[k]] + r[t], in scaled units.

    `residual` is the autoregression of r, on the one column. It carries each reading's bias to the rows near it.
    """

    sources: np.ndarray
    lags: np.ndarray
    coefficients: np.ndarray
    residual: TemporalGroup

    def validate(self) -> None:
        self.check_array("sources", None, kind="i")
        self.check_array("lags", len(self.sources), kind="i")
        self.check_array("coefficients", len(self.sources))
        self.check_condition(((self.lags >= 0) & (self.lags <= MAX_LAG)).all(), f"lags must be from 0 to {MAX_LAG}")
        self.check_condition(len(self.residual.columns) == 1, "residual must have exactly one column")

    def compute_regression(self, filled_rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return the sum, as (n_rows, 1), for the last `len(positions)` of `filled_rows`."""
        terms = self.sources.astype(np.intp), self.lags.astype(np.intp), self.coefficients.astype(float)
        return combine_lagged(filled_rows, positions, *terms)[:, None]
