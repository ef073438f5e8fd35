import numpy as np

from itcore.network.decoder import Shape

ROUNDING: float

def limit_directions(shape: Shape, count: int) -> int: ...

class Preconditioner:
    def __init__(self, shape: Shape, directions: np.ndarray, output_gain: np.ndarray) -> None: ...
    def update_matrix(
        self,
        weights: np.ndarray,
        latent: np.ndarray,
        n_rows: float,
        prior: float,
        n_threads: int = 0,
        n_anchored: int = 0,
    ) -> None: ...
    def factorize(self, ridge: np.ndarray) -> None: ...
    def solve(self, vector: np.ndarray) -> np.ndarray: ...
