import numpy as np

def compute_normal_equations(
    X: np.ndarray,
    centre: np.ndarray,
    inverse_scale: np.ndarray,
    latent: np.ndarray,
    row_weights: np.ndarray,
    n_threads: int = 0,
) -> tuple[np.ndarray, np.ndarray]: ...
