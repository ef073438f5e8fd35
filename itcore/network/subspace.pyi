import numpy as np

from itcore.network.decoder import Shape

def compress_targets(
    shape: Shape,
    weights: np.ndarray,
    basis: np.ndarray,
    n_rows: int,
    targets: np.ndarray,
    latent: np.ndarray,
    row_weights: np.ndarray | None = None,
    n_threads: int = 0,
) -> tuple[np.ndarray, float]: ...
