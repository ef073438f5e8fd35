from collections.abc import Mapping
from typing import Any

import numpy as np

from itcore.monitoring.residuals import Residuals

N_DISTANCES: int

class ProcessChart:
    def __init__(
        self, residuals: Residuals, thresholds: np.ndarray, is_time_ordered: bool, constants: Mapping[str, Any]
    ) -> None: ...
