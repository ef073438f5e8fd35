from typing import Any

import numpy as np

MAX_LAYERS: int

def compute_gradient(
    network: Any, weights: np.ndarray, inputs: np.ndarray, targets: np.ndarray, n_threads: int = 0
) -> tuple[float, np.ndarray]: ...
def compute_errors(
    network: Any, weights: np.ndarray, inputs: np.ndarray, targets: np.ndarray, n_threads: int = 0
) -> tuple[float, np.ndarray]: ...
