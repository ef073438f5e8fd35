from collections.abc import Mapping
from typing import Any

import numpy as np

from itcore.monitoring.isolation import Isolator
from itcore.monitoring.readings import ReadingChecker

class RepairRules:
    def __init__(self, checker: ReadingChecker, isolator: Isolator, policies: Mapping[str, Any]) -> None: ...
    def is_sensor_step(self, sensor: int, movement: float, change: float) -> bool: ...
    def limit_estimates(self, sensor: int, estimates: np.ndarray) -> np.ndarray: ...
