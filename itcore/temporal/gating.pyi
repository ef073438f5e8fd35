import numpy as np

N_ESTIMATES: int
N_FEATURES: int
CONTEXT_ROWS: int
NEAREST_READING: int

def compute_gate_inputs(fields: np.ndarray, n_cells: int) -> tuple[np.ndarray, np.ndarray]: ...
def stack_estimates(
    fields: np.ndarray,
    sensors: np.ndarray,
    feature_range: np.ndarray,
    hidden_weights: np.ndarray,
    output_weights: np.ndarray,
    biases: np.ndarray,
    n_threads: int = 0,
) -> np.ndarray: ...
