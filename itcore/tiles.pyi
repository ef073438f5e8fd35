import numpy as np

TILE_ROWS: int
VECTOR_LANES: int

def allocate(rows: int, columns: int) -> np.ndarray: ...
def pack(
    array: np.ndarray,
    centre: np.ndarray | None = None,
    gain: np.ndarray | None = None,
    padding: float = ...,
    threads: int = 0,
    quantize: bool = False,
) -> np.ndarray: ...
def unpack(tiles: np.ndarray, rows: int) -> np.ndarray: ...
