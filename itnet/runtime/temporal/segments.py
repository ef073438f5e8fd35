"""Division of rows into contiguous series, and of series into overlapping segments that are solved independently."""

import numpy as np

from itcore.linalg.missing_cells import MissingCells

SEGMENT_ROWS, OVERLAP_ROWS = 4096, 256
MAX_SEGMENT_COST = 1 << 20  # the sum over rows of the squared count of missing cells; 32 bytes of memory each


def compute_positions(is_contiguous: np.ndarray, first_position: int = 0) -> np.ndarray:
    """Return the number of earlier rows in each row's series. `first_position` applies if row 0 is contiguous."""
    indices = np.arange(len(is_contiguous))
    return indices - np.maximum.accumulate(np.where(is_contiguous, -first_position, indices))


def split_segments(missing: MissingCells, is_contiguous: np.ndarray, max_lag: int) -> np.ndarray:
    """Return the segments that `itcore.temporal.smoother.smooth` takes. They are shorter where more is missing."""
    n_rows, overlap = len(is_contiguous), max(OVERLAP_ROWS, max_lag)
    row_costs = np.diff(missing.offsets) ** 2
    row_costs = row_costs.clip(MAX_SEGMENT_COST // SEGMENT_ROWS, max(MAX_SEGMENT_COST // overlap, 1))
    positions = compute_positions(is_contiguous)
    series_starts = np.arange(n_rows) - positions
    costs = np.cumsum(row_costs) - row_costs
    is_start = (positions == 0) | (np.diff((costs - costs[series_starts]) // MAX_SEGMENT_COST, prepend=0) > 0)
    starts = np.flatnonzero(is_start)
    stops = np.append(starts[1:], n_rows)
    series_stops = np.searchsorted(series_starts, starts, side="right")
    outer_starts, outer_stops = (
        np.maximum(starts - overlap, series_starts[starts]),
        np.minimum(stops + overlap, series_stops),
    )
    return np.column_stack([outer_starts, outer_stops, starts, stops])
