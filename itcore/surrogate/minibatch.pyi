from collections.abc import Sequence
from typing import Any

import numpy as np

def get_state_size(sizes: Sequence[int]) -> int: ...
def run_steps(
    network: Any,
    weights: np.ndarray,
    inputs: np.ndarray,
    targets: np.ndarray,
    batches: np.ndarray,
    learning_rates: np.ndarray,
    penalty: np.ndarray,
    rows_per_batch: float,
    state: np.ndarray,
    first_iteration: int,
    n_threads: int = 0,
) -> None: ...
