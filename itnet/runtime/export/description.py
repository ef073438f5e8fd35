"""A model as the float64 arrays that both export formats need. A layer has a row per unit, with the bias last."""

from dataclasses import dataclass

import numpy as np

from itnet.runtime.angles import Angles
from itnet.runtime.frozen import Frozen
from itnet.runtime.reducer import Reducer
from itnet.runtime.surrogate.emulator import Emulator, KernelExpansion
from itnet.runtime.table import Columns

# The projection is the search of itcore.network.gauss_newton, continued until it converges in float64.
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-12, 1e-16  # on the predicted reduction of the squared error
MAX_EXPONENT = 80.0  # exp(-80) is negligible, and clipping at it prevents overflow and subnormal numbers

_UNSUPPORTED_MODELS = {
    "Imputer": "an ITNetImputer cannot be exported: its estimates stack Gaussian and mixture models, which have no "
    "exported form. Export an ITNet, whose reconstruction also replaces missing values",
    "Monitor": "a SensorMonitor cannot be exported: it keeps state from row to row, and exported code has none. "
    "Export an ITNet, whose reconstruction replaces a dead sensor",
    "TemporalImputer": "a TimeSeriesImputer cannot be exported: it needs neighbouring rows, and exported code takes "
    "one row at a time. Export an ITNet, whose reconstruction also replaces missing values",
    "OutputLayer": "a RotatedPCA cannot be exported by itself: it is the output layer of a Surrogate, and is exported "
    "with it",
}


@dataclass(frozen=True)
class EmulatorDescription:
    """outputs = decoder(mean of nets + sum of expansions), then the floor and the inverse of the exponent."""

    input_names: list[str]
    output_names: list[str]
    categories: tuple[tuple[str, ...], ...]
    input_range: np.ndarray  # (2, n_inputs), in training
    sources: np.ndarray  # (n_features,), the input index of each feature
    category_codes: np.ndarray  # (n_features,), the code that an indicator tests, or -1
    log_scale: np.ndarray  # (n_features,), s for a feature asinh(x / s), or 0
    centre: np.ndarray  # (n_features,)
    inverse_scale: np.ndarray
    layers: list[np.ndarray]  # each (n_nets, n_units, n_layer_inputs + 1); empty without nets
    silu: bool
    sigmoid_output: bool
    expansions: tuple[KernelExpansion, ...]
    decoder: np.ndarray  # (n_outputs, n_components + 1)
    floor: np.ndarray  # (n_outputs,), 0 or -inf
    exponents: np.ndarray  # (n_outputs,), 1, 0.5 for a square root, or 0 for a logarithm

    @property
    def n_components(self) -> int:
        return self.decoder.shape[1] - 1

    def count_values(self) -> int:
        arrays = [array for expansion in self.expansions for array in (expansion.points, expansion.coefficients)]
        return sum(array.size for array in [self.decoder, *self.layers, *arrays])


@dataclass(frozen=True)
class ReducerDescription:
    """The network of a Reducer. Its outputs are the scaled columns, followed by the sines of the angle columns."""

    input_names: list[str]
    angles: Angles
    centre: np.ndarray  # (n_outputs,), NaN for an empty column
    scale: np.ndarray
    non_constant: np.ndarray
    is_linear: bool
    circular: tuple[int, ...]  # these latent variables enter as their cosines, and their sines follow the others
    sigmoid_inputs: bool
    hidden_layer: np.ndarray | None
    output_layer: np.ndarray
    output_range: np.ndarray | None  # (2, n_outputs), the lower limit and the span of sigmoid outputs
    codebook: np.ndarray  # (codebook_size, n_components), the initial points of the search
    codebook_outputs: np.ndarray  # (codebook_size, n_outputs)
    bounds: np.ndarray  # (2, n_components), infinite where the search has none
    max_step_norm: float

    @property
    def n_components(self) -> int:
        return self.codebook.shape[1]

    def count_values(self) -> int:
        return 2 * self.output_layer.size + self.codebook_outputs.size


type Description = EmulatorDescription | ReducerDescription


def describe_model(model: Frozen) -> Description:
    """Raise ValueError, with the reason, for a model that cannot be exported."""
    if isinstance(model, Emulator):
        return _describe_emulator(model)
    if isinstance(model, Reducer):
        return _describe_reducer(model)
    name = type(model).__name__
    raise ValueError(_UNSUPPORTED_MODELS.get(name, f"{name} is not a Surrogate, ITNet or MaskedPCA model"))


def check_size(description: Description, max_values: int, format_name: str) -> None:
    if (n_values := description.count_values()) > max_values:
        raise ValueError(f"the model has {n_values:,} values; the limit for {format_name} export is {max_values:,}")


def _describe_emulator(model: Emulator) -> EmulatorDescription:
    transform = model.data_transform
    encoding, layer = transform.input_encoding, transform.layer
    shapes = [(n_units, n_inputs + 1) for n_inputs, n_units in zip(model.sizes, model.sizes[1:])]
    flat_layers = np.split(model.nets.astype(float), np.cumsum(np.prod(shapes, axis=1))[:-1], axis=1)
    return EmulatorDescription(
        input_names=_get_column_names(model.columns, "x"),
        output_names=[model.output_name] if model.output_name else _get_column_names(layer.columns, "y"),
        categories=model.categories,
        input_range=np.array([model.low, model.high], float),
        sources=encoding.sources,
        category_codes=np.array([code for labels in model.categories for code in range(len(labels)) or [-1]]),
        log_scale=encoding.log_scale[encoding.sources],
        centre=transform.centre,
        inverse_scale=transform.inverse_scale,
        layers=[weights.reshape(-1, *shape) for weights, shape in zip(flat_layers, shapes) if len(model.nets)],
        silu=model.silu,
        sigmoid_output=model.sigmoid_output,
        expansions=model.expansions,
        decoder=np.column_stack([layer.matrix, layer.bias]) / transform.sqrt_output_weight[:, None],
        floor=transform.floor,
        exponents=transform.exponents,
    )


def _describe_reducer(model: Reducer) -> ReducerDescription:
    net = model.net
    hidden_layer, output_layer = net.split_weights(net.weights.astype(float))
    is_linear = net.shape.is_linear
    codebook = np.zeros((1, net.n_inputs)) if is_linear else net.codebook.astype(float)
    return ReducerDescription(
        input_names=_get_column_names(model.columns, "x"),
        angles=model.angles,
        centre=model.scaling.centre,
        scale=model.scaling.scale,
        non_constant=net.non_constant,
        is_linear=is_linear,
        circular=net.circular,
        sigmoid_inputs=net.sigmoid_inputs,
        hidden_layer=hidden_layer if net.n_hidden else None,
        output_layer=output_layer,
        output_range=None if net.output_range is None else net.output_range.astype(float),
        codebook=codebook,
        codebook_outputs=net.decode(codebook),
        bounds=np.outer([-np.inf, np.inf], np.ones(net.n_inputs)) if net.bounds is None else net.bounds.astype(float),
        max_step_norm=net.max_step_norm,
    )


def _get_column_names(columns: Columns, default_prefix: str) -> list[str]:
    return list(columns.names or columns.labels or (f"{default_prefix}{index}" for index in range(columns.count)))
