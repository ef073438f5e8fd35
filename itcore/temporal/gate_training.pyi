import numpy as np

class GateTrainer:
    parameters: np.ndarray
    def __init__(
        self, table: np.ndarray, sensors: np.ndarray, n_sensors: int, n_hidden: int, quantile: float
    ) -> None: ...
    def run_steps(
        self, batches: np.ndarray, rates: np.ndarray, barriers: np.ndarray, bias_decay: float
    ) -> np.ndarray: ...
