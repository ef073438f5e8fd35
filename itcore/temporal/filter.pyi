import numpy as np

from itcore.temporal.whitening import WhitenedModel

class Filter:
    def __init__(self, model: WhitenedModel) -> None: ...
    def push(self, rows: np.ndarray, is_contiguous: np.ndarray) -> np.ndarray: ...
    def get_state(self) -> dict[str, np.ndarray]: ...
    def set_state(
        self,
        n_rows: np.ndarray,
        cells: np.ndarray,
        information: np.ndarray,
        history: np.ndarray,
        last_readings: np.ndarray,
    ) -> None: ...
