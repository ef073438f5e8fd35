import numpy as np

def combine_lagged(
    rows: np.ndarray, positions: np.ndarray, sources: np.ndarray, lags: np.ndarray, coefficients: np.ndarray
) -> np.ndarray: ...
