import numpy as np

from itcore.network.decoder import Shape

class TrainingKernel:
    prior: float
    n_anchored: int
    error_offset: float
    def __init__(
        self,
        shape: Shape,
        n_rows: int,
        targets: np.ndarray,
        latent: np.ndarray,
        row_weights: np.ndarray | None = None,
        prior: float = 0,
        n_threads: int = 0,
        error_offset: float = 0,
    ) -> None: ...
    def compress_outputs(self, compressed_shape: Shape, weights: np.ndarray, basis: np.ndarray) -> TrainingKernel: ...
    def try_step(
        self, weights: np.ndarray, plan: tuple[np.ndarray, int, int], state: np.ndarray, latent_scale: float
    ) -> tuple[float, float, np.ndarray, np.ndarray]: ...
    def apply_gradient_step(self, weights: np.ndarray, rate: float) -> tuple[float, float, np.ndarray]: ...
    def apply_rprop_step(self, weights: np.ndarray, state: np.ndarray) -> tuple[float, float, np.ndarray]: ...
    def optimize_latent(
        self,
        weights: np.ndarray,
        optimized: np.ndarray,
        max_evaluations: int,
        max_step_norm: float,
        accepted_weights: np.ndarray | None = None,
    ) -> tuple[float, float, np.ndarray, np.ndarray]: ...
    def apply_schur_complement(self, weights: np.ndarray, direction: np.ndarray) -> np.ndarray: ...
