"""Subsampling of a time series, in windows of consecutive rows."""

import numpy as np


def select_windows(n_available: int, n_rows: int, window_rows: int, phase: float = 0.5) -> np.ndarray:
    """Return the indices of about `n_rows` rows: in evenly spaced windows, or all rows, repeated, if they are few.

    `phase`, from 0 to 1, moves each window from the start to the end of its part of the series.
    """
    if n_rows >= n_available:
        return np.tile(np.arange(n_available), n_rows // n_available)
    n_windows = max(n_rows // window_rows, 1)
    spacing = n_available / n_windows
    starts = (np.arange(n_windows) * spacing + phase * (spacing - window_rows)).astype(np.intp)
    return (starts[:, None] + np.arange(window_rows)).ravel()
