import numpy as np

def find_neighbours(
    queries: np.ndarray, references: np.ndarray, n_neighbours: int, n_threads: int = 0
) -> tuple[np.ndarray, np.ndarray]: ...
