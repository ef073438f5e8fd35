import numpy as np

from itcore.linalg.missing_cells import MissingCells
from itcore.temporal.whitening import WhitenedModel

def compute_misfits(
    model: WhitenedModel,
    rows: np.ndarray,
    missing: MissingCells,
    is_contiguous: np.ndarray,
    estimates: np.ndarray,
    radius: int,
    misfits: np.ndarray,
) -> None: ...
