from collections.abc import Mapping
from typing import Any

class ReadingChecker:
    def __init__(self, profiles: Mapping[str, Any], min_quantum: float, is_time_ordered: bool) -> None: ...
