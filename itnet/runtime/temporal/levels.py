"""The values that a quantised or on/off signal takes."""

import numpy as np

from itnet.runtime.frozen import Frozen


class Levels(Frozen):
    """The distinct values of one column, ascending, in the user's units."""

    column: int
    values: np.ndarray

    def validate(self) -> None:
        self.check_array("values", None)
        is_ascending = len(self.values) > 1 and (np.diff(self.values) > 0).all()
        self.check_condition(is_ascending, "values must hold two or more ascending levels")
