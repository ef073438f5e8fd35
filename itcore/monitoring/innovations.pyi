from collections.abc import Sequence

import numpy as np

MIN_GROUP_SIZE: int

class LagGroup:
    def __init__(
        self, sensors: np.ndarray, coefficients: np.ndarray, intercept: np.ndarray, precision: np.ndarray
    ) -> None: ...

class Innovations:
    def __init__(self, groups: Sequence[LagGroup], n_sensors: int) -> None: ...

def split_autoregression(coefficients: np.ndarray, intercept: np.ndarray, precision: np.ndarray) -> list[LagGroup]: ...
