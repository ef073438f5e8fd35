import numpy as np

from itcore.linalg.missing_cells import MissingCells

def cluster_rows(
    points: np.ndarray, rows: np.ndarray, features: np.ndarray, centres: np.ndarray, n_threads: int = 0
) -> np.ndarray: ...
def assign_components(
    X: np.ndarray,
    rows: np.ndarray,
    means: np.ndarray,
    whitening: np.ndarray,
    log_scales: np.ndarray,
    n_threads: int = 0,
) -> tuple[np.ndarray, np.ndarray]: ...
def compute_component_moments(
    X: np.ndarray,
    missing: MissingCells,
    rows: np.ndarray,
    labels: np.ndarray,
    means: np.ndarray,
    precisions: np.ndarray | None = None,
    distances: np.ndarray | None = None,
    n_threads: int = 0,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]: ...
