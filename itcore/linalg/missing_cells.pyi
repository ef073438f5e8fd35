import numpy as np

class MissingCells:
    mask: np.ndarray
    cells: np.ndarray
    offsets: np.ndarray
    columns: np.ndarray
    column_counts: np.ndarray
    def __init__(self, mask: np.ndarray) -> None: ...
    def update_estimates(
        self, imputed: np.ndarray, mean: np.ndarray, precision: np.ndarray, n_threads: int = 0
    ) -> tuple[np.ndarray, np.ndarray]: ...
