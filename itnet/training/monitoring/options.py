"""The user's choices for a monitor, checked against its columns."""

import dataclasses
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any

import numpy as np

from itnet.runtime.angles import NO_ANGLES
from itnet.runtime.monitoring.model import Settings
from itnet.runtime.table import Columns
from itnet.training.preprocessing.bounds import parse_bounds


@dataclasses.dataclass(frozen=True)
class MonitorOptions:
    """`itnet.SensorMonitor` documents these."""

    false_alarm_rate: float
    time_ordered: bool
    repair: str
    protected_columns: Any
    valid_ranges: Any
    max_faults: Any
    angles: Any
    stale_after: int

    def create_settings(self, columns: Columns) -> Settings:
        n_sensors = columns.count
        valid_ranges = np.full((2, n_sensors), [[-np.inf], [np.inf]])
        for key, pair in (self.valid_ranges or {}).items():
            for column in _match_columns(key, columns, "valid_ranges"):
                try:
                    [valid_ranges[:, column]] = parse_bounds({column: pair}, Columns(n_sensors), NO_ANGLES).values()
                except ValueError:
                    raise ValueError(f"valid_ranges[{key!r}] is {pair!r}; expected (low, high), in order") from None
        keys, is_protected = self.protected_columns, np.zeros(n_sensors, bool)
        for key in () if keys is None else [keys] if isinstance(keys, str | Integral) else keys:
            is_protected[_match_columns(key, columns, "protected_columns")] = True
        max_faults = int(np.clip(n_sensors // 3, 1, 4)) if self.max_faults == "auto" else self.max_faults
        limits = min(max_faults, n_sensors), int(self.stale_after), bool(self.time_ordered)
        return Settings(self.repair, is_protected, valid_ranges, *limits)


def _match_columns(key: Any, columns: Columns, parameter: str) -> list[int]:
    """Return the columns that a name, an index or a pattern such as "*_SP" means. A pattern ignores case."""
    names = columns.names or ()
    pattern = key.casefold() if isinstance(key, str) and key not in names else ""
    matches = [index for index, name in enumerate(names) if pattern and fnmatchcase(name.casefold(), pattern)]
    return matches or [columns.get_index(key, parameter)]
