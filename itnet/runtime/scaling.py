"""Conversion between data units and the scaled units of the networks."""

import numpy as np

from itnet.runtime.frozen import Frozen


class Scaling(Frozen):
    """scaled = (value - centre) / scale. A constant column has a scale of 1, and an empty one a centre of NaN."""

    centre: np.ndarray
    scale: np.ndarray

    def validate(self) -> None:
        self.check_array("centre", None, finite=False)
        self.check_array("scale", len(self.centre))
        self.check_condition((self.scale > 0).all(), "scale must be positive")
        self.check_condition(not np.isinf(self.centre).any(), "centre must not be infinite")

    def transform(self, values: np.ndarray) -> np.ndarray:
        return (values - self.centre) / self.scale

    def inverse_transform(self, scaled: np.ndarray) -> np.ndarray:
        return scaled * self.scale + self.centre
