"""Assignment of rows to cross-validation folds."""

import numpy as np

BLOCKS_PER_FOLD = 3


def assign_block_folds(n_rows: int, n_folds: int, n_blocks: int | None = None) -> np.ndarray:
    """Return each row's fold. Blocks of consecutive rows go to the folds in turn, as neighbouring rows correlate."""
    n_blocks = min(n_blocks or n_folds * BLOCKS_PER_FOLD, n_rows)
    return np.arange(n_rows) * n_blocks // n_rows % n_folds


def assign_interleaved_folds(row_indices: np.ndarray, n_folds: int, max_rows: int) -> np.ndarray:
    """Return the fold of each of these shuffled rows, or -1 (never held out) for indices from `max_rows` on."""
    return np.where(row_indices < max_rows, row_indices % n_folds, -1)


def sample_strata(first_row: int, n_rows: int, fraction: float, seed: int) -> np.ndarray:
    """Draw one row from each run of 1 / `fraction` rows of a table, and return those in a block, relative to it.

    The sample covers a time series evenly, and does not depend on how the table is divided into blocks.
    """
    if fraction >= 1:
        return np.arange(n_rows)
    first, last = max(0, int(first_row * fraction) - 1), int((first_row + n_rows) * fraction) + 2
    bounds = np.ceil(np.arange(first, last + 1) / fraction - 1e-6)
    offsets = np.random.Generator(np.random.PCG64(seed).advance(first)).random(last - first)
    indices = (bounds[:-1] + np.floor(offsets * np.diff(bounds))).astype(np.intp) - first_row
    return indices[(indices >= 0) & (indices < n_rows)]
