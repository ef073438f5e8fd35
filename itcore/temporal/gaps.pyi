import numpy as np

from itcore.linalg.missing_cells import MissingCells

ROW_STD_FIELD: int

def create_gap_state(n_sensors: int) -> np.ndarray: ...
def describe_gaps(
    masked_rows: np.ndarray,
    missing: MissingCells,
    is_contiguous: np.ndarray,
    times: np.ndarray | None,
    temporal_results: np.ndarray,
    row_results: np.ndarray,
    ranges: np.ndarray,
    state: np.ndarray,
    causal: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]: ...
