from collections.abc import Sequence
from typing import Any

import numpy as np

class Predictor:
    def __init__(
        self,
        sizes: Sequence[int],
        silu: bool,
        sigmoid_output: bool,
        nets: np.ndarray,
        expansions: Sequence[Any],
        centre: np.ndarray,
        inverse_scale: np.ndarray,
        decoder: np.ndarray,
        scale: np.ndarray,
        offset: np.ndarray,
        floor: np.ndarray,
        power: np.ndarray,
        log_scale: np.ndarray | None = None,
        max_round_off: float = 0,
    ) -> None: ...
    def predict(
        self, inputs: np.ndarray, dtype: type, n_threads: int = 0, use_float32: bool = False
    ) -> tuple[np.ndarray, int]: ...
    def compute_jacobian(self, inputs: np.ndarray, dtype: type, n_threads: int = 0) -> tuple[np.ndarray, int]: ...
