import numpy as np

from itcore.linalg.sweep import Precision

def create_joint_precision(precision: np.ndarray, output_weights: np.ndarray) -> Precision: ...

class Manifold:
    def __init__(
        self,
        joint: Precision,
        input_weights: np.ndarray,
        output_weights: np.ndarray,
        encoder: np.ndarray,
        codebook: np.ndarray,
    ) -> None: ...
