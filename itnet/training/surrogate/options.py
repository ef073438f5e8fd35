"""The options of an emulator's fit, and the limits on its size."""

import dataclasses
import math
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np

from itcore.surrogate.perceptron import MAX_LAYERS
from itnet.runtime.table import Columns
from itnet.training.surrogate.output_pca import COMPONENT_LIMITS, get_sample_size

MAX_VALUES, MAX_DISTRIBUTED_VALUES = 10**11, 10**13
MAX_FEATURES, MAX_UNITS = 4096, 4096
MAX_PCA_CELLS = 1 << 28
MAX_ENCODED_CELLS = 1 << 31  # in one process
MAX_WEIGHTS = 1 << 27


@dataclasses.dataclass(frozen=True)
class SurrogateOptions:
    """Surrogate's parameters, with `log` as a flag for each output, and `output_weights` as an array or a rule."""

    log: np.ndarray
    n_hidden: Any
    n_components: Any
    rotation: Any
    solver: str
    loss: str
    output: str
    activation: str
    output_weights: Any
    penalty: Any
    n_nets: Any
    gaussian_process: bool
    max_iter: int | None
    tol: float | None
    checkpoint: Any
    transform_inputs: bool
    transform_outputs: bool
    non_negative: Any
    exclude_diverged: bool

    @property
    def allows_transforms(self) -> bool:
        """Whether the fit may change the objective, which an explicit solver, loss, output or penalty fixes."""
        return (self.solver, self.loss, self.output, self.penalty) == ("auto", "data", "linear", "auto")

    @property
    def has_default_nets(self) -> bool:
        """Whether no option describes the nets, so that the fit may leave them out."""
        is_automatic = isinstance(self.n_hidden, str) and self.n_nets == self.activation == "auto"
        return is_automatic and self.allows_transforms and self.max_iter is None and self.tol is None


def create_options(estimator: Any, outputs: Columns) -> SurrogateOptions:
    """Read the parameters of a Surrogate, and check those that its constraints cannot."""
    if not isinstance(estimator.n_hidden, str):
        sizes = np.atleast_1d(estimator.n_hidden)
        if len(sizes) >= MAX_LAYERS or not all(isinstance(n, Integral) and 0 < int(n) <= MAX_UNITS for n in sizes):
            raise ValueError(f"n_hidden={sizes}: expected under {MAX_LAYERS} integers from 1 to {MAX_UNITS}")
    parameters = {field.name: getattr(estimator, field.name) for field in dataclasses.fields(SurrogateOptions)}
    parameters["log"] = _resolve_log(estimator.log, outputs)
    parameters["output_weights"] = _resolve_output_weights(estimator.output_weights, outputs)
    return SurrogateOptions(**parameters)


def _resolve_log(log: Any, outputs: Columns) -> np.ndarray:
    flags = np.asarray(log)
    if flags.dtype != bool:
        return np.isin(np.arange(outputs.count), [outputs.get_index(key, "log") for key in log])
    if flags.shape not in ((), (outputs.count,)):
        raise ValueError(f"log has {flags.size} flags, but there are {outputs.count} outputs")
    return np.broadcast_to(flags, outputs.count)


def _resolve_output_weights(requested: Any, outputs: Columns) -> Any:
    if requested is None or isinstance(requested, str):
        return requested
    if hasattr(requested, "items"):
        weights = np.ones(outputs.count)
        for key, weight in requested.items():
            weights[outputs.get_index(key, "output_weights")] = weight
    else:
        weights = np.asarray(requested, float)
    if weights.shape != (outputs.count,) or not (np.isfinite(weights) & (weights > 0)).all():
        raise ValueError(f"output_weights must be {outputs.count} positive numbers, one for each output")
    return weights


def check_value_count(*shapes: tuple[Any, ...], is_distributed: bool = False) -> None:
    """Raise ValueError for too many values, before any is read. A shape with an unknown length does not count."""
    n_values = sum(math.prod(shape) for shape in shapes if all(isinstance(length, Integral) for length in shape))
    if n_values > (limit := MAX_DISTRIBUTED_VALUES if is_distributed else MAX_VALUES):
        raise ValueError(f"the data has {n_values:,} values; the limit is {limit:,}: fit a sample of the rows")


def check_pca_size(n_rows: int, n_outputs: int) -> None:
    if (n_pca_rows := min(n_rows, get_sample_size(n_outputs))) * n_outputs > MAX_PCA_CELLS:
        raise ValueError(
            f"the PCA of {n_pca_rows:,} runs of {n_outputs:,} outputs exceeds the limit of {MAX_PCA_CELLS:,} values: "
            "fit the outputs in several parts"
        )


def check_encoded_size(n_rows: int, n_columns: int) -> None:
    if n_rows * n_columns > MAX_ENCODED_CELLS:
        raise ValueError(
            f"{n_rows:,} runs of {n_columns:,} inputs and targets exceed the limit of {MAX_ENCODED_CELLS:,} "
            "values in one process: fit a sample, or use a Dask cluster"
        )


def check_data_size(n_rows: int, n_features: int, n_outputs: int) -> None:
    """Raise ValueError for data beyond the limits. `n_rows` is the row count of one process."""
    if n_features > MAX_FEATURES:
        raise ValueError(f"X has {n_features:,} inputs, counting each category; the limit is {MAX_FEATURES:,}")
    check_pca_size(n_rows, n_outputs)
    check_encoded_size(n_rows, n_features + min(n_outputs, COMPONENT_LIMITS[-1][0]))


def check_network_size(sizes: tuple[int, ...], n_nets: int) -> None:
    if (n_weights := n_nets * sum((inputs + 1) * units for inputs, units in pairwise(sizes))) > MAX_WEIGHTS:
        raise ValueError(f"n_hidden and n_nets give {n_weights:,} weights; the limit is {MAX_WEIGHTS:,}")
