"""The options of a network fit; `itnet.ITNet` documents them."""

from dataclasses import dataclass
from typing import Any

MAX_COMPONENTS = 64
MAX_HIDDEN = 512
MAX_HIDDEN_WEIGHTS = 4096  # Levenberg-Marquardt factors a dense matrix of this order


@dataclass(frozen=True)
class Options:
    n_components: Any = 3
    n_hidden: Any = "auto"
    solver: str = "auto"
    max_iter: int | None = None
    tol: float = 5e-3
    learning_rate: Any = "auto"
    init: Any = "auto"
    n_init: int = 1
    regularization: float = 1.0
    robust: bool = True
    scaling: str | None = "standard"
    sensor_weights: Any = None
    input_activation: str = "linear"
    output_activation: str = "linear"
    circular_components: tuple[int, ...] = ()
    checkpoint: Any = None


def check_components(n_components: int, n_rows: int, n_non_constant: int, n_columns: int) -> None:
    if n_components > n_non_constant:
        limit = f"n_features={n_columns}" + (f", of which {n_non_constant} vary" if n_non_constant < n_columns else "")
        raise ValueError(f"n_components={n_components} is more than the data allows ({limit})")
    if n_components >= n_rows:
        raise ValueError(f"n_components={n_components} is more than the data allows (n_samples={n_rows})")
