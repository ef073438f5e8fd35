from collections.abc import Sequence

import numpy as np

from itcore.imputation.ensemble import GroupEnsemble
from itcore.network.projection import Projector

class ImputationKernel:
    def __init__(
        self,
        groups: Sequence[GroupEnsemble],
        feature_columns: np.ndarray,
        centre: np.ndarray,
        scale: np.ndarray,
        bounds: np.ndarray,
        fallback_std: np.ndarray,
        projector: Projector | None = None,
        prior: np.ndarray | None = None,
    ) -> None: ...
    def impute_rows(
        self, X: np.ndarray, out: np.ndarray, std: np.ndarray | None, impute_empty_rows: bool, n_threads: int = 0
    ) -> np.ndarray | None: ...
    def compute_base_predictions(
        self, X: np.ndarray, network_offsets: np.ndarray | None = None, n_threads: int = 0
    ) -> np.ndarray: ...
