from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import numpy as np

class Signature(IntEnum):
    SPIKE = 0
    OFFSET = 1
    RAMP = 2
    NOISE = 3
    N_SIGNATURES = 4

class SensorScan:
    def __init__(
        self,
        series: np.ndarray,
        own_lag_1: float,
        own_lag_2: float,
        decay_exponent: float,
        constants: Mapping[str, Any],
        uses_static_innovations: bool = False,
    ) -> None: ...
    def find_candidates(self, min_score: float) -> np.ndarray: ...

def transpose_diagnostics(diagnostics: np.ndarray, sensors: np.ndarray) -> np.ndarray: ...
def smooth_residuals(observed: np.ndarray, noise_variance: np.ndarray, persistence: float) -> np.ndarray: ...
