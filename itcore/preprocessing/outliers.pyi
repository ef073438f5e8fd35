import numpy as np

MAX_NORMAL_Z_SCORE: float

class OutlierDetector:
    def __init__(self, mean: np.ndarray, precision: np.ndarray, threshold: float, extremes: np.ndarray) -> None: ...
    def find_outliers(
        self, rows: np.ndarray, centre: np.ndarray, scale: np.ndarray, threads: int = 0
    ) -> np.ndarray: ...
