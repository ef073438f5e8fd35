from collections.abc import Mapping
from typing import Any

import numpy as np

from itcore.monitoring.residuals import Residuals

class Isolator:
    def __init__(
        self,
        residuals: Residuals,
        thresholds: Mapping[str, Any],
        usual_distances: np.ndarray,
        max_suspects: int,
        constants: Mapping[str, Any],
    ) -> None: ...
