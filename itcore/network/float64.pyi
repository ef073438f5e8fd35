import numpy as np

from itcore.network.decoder import Shape
from itcore.network.projection import Projector

class Float64Projector:
    def __init__(
        self,
        projector: Projector,
        shape: Shape,
        weights: np.ndarray,
        output_range: np.ndarray | None,
        non_constant: np.ndarray,
        step_unit: float,
        bounds: np.ndarray | None = None,
    ) -> None: ...
    def project(self, X: np.ndarray, out: np.ndarray, n_threads: int = 0) -> np.ndarray: ...
    def decode(self, latent: np.ndarray, out: np.ndarray, n_threads: int = 0) -> np.ndarray: ...
