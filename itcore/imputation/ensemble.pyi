import numpy as np

from itcore.imputation.asinh import AsinhTransform
from itcore.imputation.mixture import StudentMixtures
from itcore.imputation.tail_model import CompiledTailModel
from itcore.preprocessing.outliers import OutlierDetector

class GroupEnsemble:
    def __init__(
        self,
        outlier_filter: OutlierDetector,
        mixtures: StudentMixtures,
        weights: np.ndarray,
        std_factors: np.ndarray,
        asinh: AsinhTransform | None = None,
        residuals: tuple[np.ndarray, np.ndarray] | None = None,
        tail_model: CompiledTailModel | None = None,
    ) -> None: ...
