import numpy as np

class Precision:
    size: int
    def __init__(self, matrix: np.ndarray) -> None: ...

class Sweep:
    def __init__(self, precision: Precision, n_sensors: int) -> None: ...
