import numpy as np

KNOWN_CODES: tuple[float, ...]

def find_codes(readings: np.ndarray, scaled: np.ndarray) -> np.ndarray: ...
