"""Parsing of the `angles` parameter."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from itnet.runtime.angles import Angles
from itnet.runtime.table import Columns, describe_column

DEGREES_PER_TURN = 360.0


def parse_angles(angles: Any, columns: Columns, values: np.ndarray) -> Angles:
    """Parse a column, several columns (in degrees), or a mapping of columns to periods.

    An angle's range starts at -period / 2 if `values` suggests that it is signed, and otherwise at 0.
    """
    if not isinstance(angles, Mapping):
        angles = dict.fromkeys([angles] if isinstance(angles, str | Integral) else angles, DEGREES_PER_TURN)
    period_by_column = {columns.get_index(key, "angles"): period for key, period in angles.items()}
    for column, period in period_by_column.items():
        if not (isinstance(period, Real) and 0 < float(period) < np.inf):
            label = describe_column(columns.names, column)
            raise ValueError(f"angles gives {label} a full turn of {period!r}; expected a positive finite number")
    indices = np.array(sorted(period_by_column), np.int64)
    periods = np.array([period_by_column[column] for column in sorted(period_by_column)], float)
    observed = values[:, indices]
    is_signed = ((observed < 0) & (observed >= -periods / 2)).sum(axis=0) > (observed > periods / 2).sum(axis=0)
    return Angles(indices, periods, np.where(is_signed, -periods / 2, 0))
