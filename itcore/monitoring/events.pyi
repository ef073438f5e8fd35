from enum import IntEnum
from typing import Any

class Cell(IntEnum):
    MISSING = 1
    FAULTY = 2
    CHANGED = 4
    INVALID = 8
    FROZEN = 16
    RARE_STATE = 32

class Reason(IntEnum):
    CONFIRMED = 0
    UNCONFIRMED = 1
    AMBIGUOUS = 2
    NO_REDUNDANCY = 3
    COINCIDENT = 4
    AT_REST = 5
    PROTECTED = 6
    UNMOVED = 7
    USUAL = 8
    GRADUAL = 9

class EventTracker:
    updates: list[tuple[Any, ...]]
    update_rows: list[int]
    def __init__(self, n_sensors: int) -> None: ...
    def reload_state(self) -> None: ...
    def list_open_events(self) -> list[tuple[Any, ...]]: ...
