import numpy as np

from itcore.linalg.missing_cells import MissingCells
from itcore.temporal.whitening import WhitenedModel

def smooth(
    model: WhitenedModel,
    rows: np.ndarray,
    missing: MissingCells,
    segments: np.ndarray,
    estimates: np.ndarray,
    variances: np.ndarray | None = None,
    noise: np.ndarray | None = None,
    tolerance: float = 0.01,
    n_threads: int = 0,
) -> int: ...
