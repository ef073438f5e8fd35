import numpy as np

class CompiledTailModel:
    def __init__(self, mean: np.ndarray, precision: np.ndarray, std: np.ndarray, windows: np.ndarray) -> None: ...
