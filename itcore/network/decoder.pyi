import numpy as np

class Shape:
    n_inputs: int
    n_nodes: int
    n_hidden: int
    n_outputs: int
    n_weights: int
    is_linear: bool
    def __init__(
        self,
        n_inputs: int,
        n_hidden: int,
        n_outputs: int,
        sigmoid_inputs: bool = False,
        output_range: np.ndarray | None = None,
        circular: tuple[int, ...] = (),
    ) -> None: ...
