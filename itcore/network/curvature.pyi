import numpy as np

from itcore.network.decoder import Shape

def compute_reduced_matrix(
    shape: Shape,
    weights: np.ndarray,
    unit_gram: np.ndarray,
    latent: np.ndarray,
    prior: float,
    n_anchored: int,
    row_weight: float,
    n_threads: int = 0,
) -> np.ndarray: ...
