from collections.abc import Sequence

import numpy as np

DAMPING: float

class WhitenedModel:
    def __init__(
        self,
        lags: np.ndarray,
        coefficients: Sequence[np.ndarray],
        intercepts: Sequence[np.ndarray],
        precisions: Sequence[np.ndarray],
    ) -> None: ...
