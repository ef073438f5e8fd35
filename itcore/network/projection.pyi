import numpy as np

from itcore.network.decoder import Shape

MAX_CODEBOOK_SIZE: int
MAX_SCALED_VALUE: float
TOLERANCE: float
MAX_EVALUATIONS: int
TRAINING_TOLERANCE: float

class Projector:
    def __init__(
        self,
        shape: Shape,
        weights: np.ndarray,
        codebook: np.ndarray,
        centre: np.ndarray,
        scale: np.ndarray,
        non_constant: np.ndarray,
        max_step_norm: float,
        bounds: np.ndarray | None = None,
    ) -> None: ...
    def project(self, X: np.ndarray, out: np.ndarray, n_threads: int = 0, tolerance: float = ...) -> np.ndarray: ...
    def decode(self, latent: np.ndarray, out: np.ndarray, n_threads: int = 0) -> np.ndarray: ...
    def jacobian(self, latent: np.ndarray, n_threads: int = 0) -> np.ndarray: ...
    def project_with_errors(
        self, X: np.ndarray, inverse_thresholds: np.ndarray, out: np.ndarray, n_threads: int = 0
    ) -> np.ndarray: ...
    def compute_holdout_errors(
        self, X: np.ndarray, folds: np.ndarray, out: np.ndarray, n_threads: int = 0, tolerance: float = ...
    ) -> np.ndarray: ...

def compute_pseudo_inverse(weights: np.ndarray) -> np.ndarray: ...
