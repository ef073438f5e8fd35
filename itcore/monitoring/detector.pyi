from enum import IntEnum

import numpy as np

from itcore.monitoring.events import EventTracker
from itcore.monitoring.process import ProcessChart
from itcore.monitoring.repair import RepairRules

class Status(IntEnum):
    HEALTHY = 0
    SENSOR = 1
    PROCESS = 2
    STALE = 3
    EMPTY = 4

class Diagnostic(IntEnum):
    STATIC_RESIDUAL = 0
    STATIC_STD = 1
    INNOVATION = 2
    INNOVATION_STD = 3
    GAIN = 4
    LEVEL = 5
    JUMP = 6
    N_DIAGNOSTICS = 7

class Detector:
    rules: RepairRules
    tracker: EventTracker
    state: dict[str, np.ndarray]
    def __init__(
        self,
        rules: RepairRules,
        chart: ProcessChart,
        max_faults: int,
        stale_after: int,
        max_repeated_rows: int,
    ) -> None: ...
    def reset_state(self) -> None: ...
    def reload_state(self) -> None: ...
    def check_rows(
        self,
        X: np.ndarray,
        stamps: np.ndarray | None,
        values: np.ndarray | None,
        measures: np.ndarray | None,
        flags: np.ndarray,
        scores: np.ndarray,
        start: int,
        stop: int,
        diagnostics: np.ndarray | None = None,
        mask: np.ndarray | None = None,
    ) -> None: ...
