from collections.abc import Iterable

import numpy as np

class Constraints:
    def __init__(self, parameters: np.ndarray, levels: dict[int, np.ndarray], counters: Iterable[int]) -> None: ...
    def write_estimates(
        self,
        filled: np.ndarray,
        std: np.ndarray | None,
        first_row: int,
        rows: np.ndarray,
        sensors: np.ndarray,
        fields: np.ndarray,
        results: np.ndarray,
    ) -> None: ...
