import numpy as np

DEGREES_OF_FREEDOM: int

class StudentMixtures:
    def __init__(
        self,
        means: np.ndarray,
        precisions: np.ndarray,
        log_scales: np.ndarray,
        offsets: np.ndarray,
        n_estimators: int = 1,
        temperature: float = 1,
    ) -> None: ...
