"""Lower and upper bounds of columns: saturation limits found in the data, and the `bounds` parameter."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from itcore.imputation.columns import count_extreme_levels
from itnet.runtime.angles import Angles
from itnet.runtime.table import Columns, describe_column

MIN_SATURATED_ROWS = 4
MIN_SATURATED_FRACTION = 0.02  # of the rows, for a limit that an outlier violates
UNBOUNDED = np.array([[-np.inf], [np.inf]])


def find_saturation_limits(values: np.ndarray) -> np.ndarray:
    """Return (2, n_columns): each minimum and maximum at which values accumulate, and infinity elsewhere."""
    return _find_limits(values)[0]


def find_confirmed_limits(values: np.ndarray, outlier_cells: np.ndarray) -> np.ndarray:
    """Return the saturation limits without the outliers, except the rarely reached ones that an outlier violates.

    The `outlier_cells` (flat indices) of `values` are overwritten with NaN.
    """
    outliers, columns = values.take(outlier_cells), outlier_cells % values.shape[1]
    values.put(outlier_cells, np.nan)
    limits, counts = _find_limits(values)
    is_violated = np.zeros(limits.shape, bool)
    is_violated[0, columns[outliers < limits[0, columns]]] = True
    is_violated[1, columns[outliers > limits[1, columns]]] = True
    return np.where(is_violated & (counts < MIN_SATURATED_FRACTION * len(values)), UNBOUNDED, limits)


def _find_limits(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the saturation limits, and the number of values at each column's extremes."""
    extremes, counts, next_counts = count_extreme_levels(np.asarray(values, float))
    # A coarsely quantized sensor also repeats its extreme, but less often than the next level.
    is_limit = (counts >= MIN_SATURATED_ROWS) & ((2 * counts >= next_counts) | (extremes == 0))
    return np.where(is_limit, extremes, UNBOUNDED), counts


def parse_bounds(bounds: Any, columns: Columns, angles: Angles) -> dict[int, tuple[float, float]]:
    """Parse a mapping of columns to (low, high), or one such pair of numbers or arrays. None means unbounded."""
    if bounds is None or isinstance(bounds, str):
        return {}
    if isinstance(bounds, Mapping):
        pairs = {columns.get_index(key, "bounds"): pair for key, pair in bounds.items()}
        for column in set(pairs) & set(angles.columns):
            raise ValueError(f"{describe_column(columns.names, column)} is an angle, and cannot have bounds")
    else:
        try:
            lows, highs = (_broadcast_limits(limits, columns) for limits in bounds)
        except ValueError as error:
            raise ValueError(
                f"bounds must be a dict of columns, or a pair (low, high) of numbers or of {columns.count} numbers each"
            ) from error
        pairs = {column: pair for column, pair in enumerate(zip(lows, highs)) if column not in angles.columns}
    return {column: _parse_interval(pair, describe_column(columns.names, column)) for column, pair in pairs.items()}


def _broadcast_limits(limits: Any, columns: Columns) -> Any:
    if not hasattr(limits, "items"):
        return np.broadcast_to(np.array(limits, object), columns.count)
    limit_by_column = {columns.get_index(key, "bounds"): limit for key, limit in limits.items()}
    return [limit_by_column.get(column) for column in range(columns.count)]


def _parse_interval(pair: Any, label: str) -> tuple[float, float]:
    try:
        low, high = pair
        low, high = -np.inf if low is None else float(low), np.inf if high is None else float(high)
    except TypeError, ValueError:
        raise ValueError(f"the bounds of {label} must be a pair (low, high), not {pair!r}") from None
    if not (low <= high and low < np.inf and high > -np.inf):
        raise ValueError(f"the bounds of {label}, {low} to {high}, contain no finite value; expected low <= high")
    return low, high
