"""A distribution over an emulator's inputs, as a map from the unit cube."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy.stats import qmc

from itnet.runtime.surrogate.emulator import Emulator
from itnet.runtime.surrogate.inputs import format_category
from itnet.runtime.table import describe_column

type QuantileFunction = Callable[[np.ndarray], np.ndarray]


class InputSpace:
    """Independent inputs. By default each is uniform over its training range, or log-uniform if its runs were.

    `overrides` maps an input's name or index to a fixed value, a pair (low, high), a SciPy distribution, or a list
    of categories. `padding` widens each default range by that fraction at both ends, but not across 0.
    """

    def __init__(self, model: Emulator, overrides: Any, parameter: str, padding: float = 0.0) -> None:
        if not isinstance(overrides, Mapping | None):
            raise TypeError(f"{parameter} must be a dict by input name or index, not {type(overrides).__name__}")
        self.model, self.parameter = model, parameter
        by_index = {model.columns.get_index(key, parameter): value for key, value in (overrides or {}).items()}
        self.fixed_values = np.zeros(model.columns.count)
        self.quantile_functions: dict[int, QuantileFunction] = {}
        for index, labels in enumerate(model.categories):
            if labels:
                self._add_categories(index, labels, by_index.get(index, labels))
            elif index in by_index:
                self._add_override(index, by_index[index])
            else:
                self._add_range(index, model.low[index], model.high[index], padding)
        if not self.quantile_functions:
            raise ValueError(f"{parameter} leaves no input free to vary")

    @property
    def free_inputs(self) -> list[int]:
        return list(self.quantile_functions)

    def convert_points(self, unit_points: np.ndarray) -> np.ndarray:
        """Map (n_rows, n_free_inputs) points of the unit cube to rows of numbers and category codes."""
        X, columns = self.fixed_values[None].repeat(len(unit_points), axis=0), unit_points.clip(1e-12, 1 - 1e-12).T
        for (index, compute_quantiles), levels in zip(self.quantile_functions.items(), columns):
            X[:, index] = compute_quantiles(levels)
        return X

    def _describe_input(self, index: int) -> str:
        return f"{self.parameter} for {describe_column(self.model.columns.names, index)}"

    def _add_categories(self, index: int, labels: tuple[str, ...], requested: Any) -> None:
        requested = [format_category(label) for label in np.atleast_1d(np.array(requested, object))]
        if not requested or not set(requested) <= set(labels):
            raise ValueError(f"{self._describe_input(index)} is {requested}; its categories are {list(labels)}")
        codes = np.array([labels.index(label) for label in requested])
        self.fixed_values[index] = codes[0]
        if len(codes) > 1:
            self.quantile_functions[index] = lambda levels: codes[(levels * len(codes)).astype(int)]

    def _add_override(self, index: int, value: Any) -> None:
        if compute_quantiles := getattr(value, "ppf", None) or getattr(value, "icdf", None):
            self.quantile_functions[index] = compute_quantiles
            return
        try:
            low, high = np.broadcast_to(np.asarray(value, float), 2)
        except TypeError, ValueError:
            low = high = np.nan
        if not -np.inf < low <= high < np.inf:
            raise ValueError(
                f"{self._describe_input(index)} is {value!r}; expected a number, a pair (low, high) with low <= high, "
                "or a SciPy distribution"
            )
        self._add_range(index, low, high, 0)

    def _add_range(self, index: int, low: float, high: float, padding: float) -> None:
        self.fixed_values[index] = low
        if low == high:
            return
        if low > 0 and self.model.is_log_uniform is not None and self.model.is_log_uniform[index]:
            factor = (high / low) ** padding
            self.quantile_functions[index] = lambda levels: low / factor * (factor**2 * high / low) ** levels
            return
        margin = padding * (high - low)
        low, high = max(low - margin, 0 if low >= 0 else -np.inf), min(high + margin, 0 if high <= 0 else np.inf)
        self.quantile_functions[index] = lambda levels: low + (high - low) * levels


def draw_sobol_points(n_points: int, n_dimensions: int, rng: np.random.Generator) -> np.ndarray:
    """Return at least `n_points` scrambled Sobol points; their count is a power of 2."""
    return qmc.Sobol(n_dimensions, rng=rng).random_base2(int(np.ceil(np.log2(n_points))))
