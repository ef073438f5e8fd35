"""Write a model as an ONNX file, in float64 and with standard operators only."""

import json

import numpy as np
from onnx import helper

from itnet.runtime.atomic import replace_atomically
from itnet.runtime.export.description import MAX_EXPONENT, Description, EmulatorDescription, check_size
from itnet.runtime.export.onnx_graph import Graph, Tensor, apply_layer, select_columns
from itnet.runtime.export.onnx_projection import add_projection
from itnet.runtime.modelfile import FilePath
from itnet.runtime.surrogate.emulator import KernelExpansion

MAX_VALUES = 120_000_000  # a file is one Protocol Buffers message, of at most 2 GB
OPSET_VERSION = 18  # not the latest, since hosts often have an old runtime


def write_file(model: Description, path: FilePath) -> None:
    check_size(model, MAX_VALUES, "ONNX")
    graph, n_inputs = Graph(), len(model.input_names)
    inputs = graph.add_input("inputs", ["batch", n_inputs]).cast_to_float()
    metadata: dict[str, object] = {"input_names": model.input_names}
    if isinstance(model, EmulatorDescription):
        graph.add_output("outputs", _add_prediction(model, inputs), ["batch", len(model.output_names)])
        metadata |= {"output_names": model.output_names, "input_categories": model.categories}
        metadata |= dict(zip(["input_min", "input_max"], model.input_range.tolist()))
    else:
        latent, reconstruction = add_projection(model, inputs)
        graph.add_output("latent", latent, ["batch", model.n_components])
        graph.add_output("reconstruction", reconstruction, ["batch", n_inputs])
    proto = helper.make_model_gen_version(
        graph.build_proto("itnet"), opset_imports=[helper.make_opsetid("", OPSET_VERSION)], producer_name="itnet"
    )
    helper.set_model_props(proto, {key: json.dumps(value) for key, value in metadata.items()})
    with replace_atomically(path) as temporary:
        temporary.write_bytes(proto.SerializeToString())


def _add_prediction(model: EmulatorDescription, inputs: Tensor) -> Tensor:
    features, is_valid = _add_features(model, inputs)
    terms = [_add_expansion(expansion, features, model.n_components) for expansion in model.expansions]
    n_nets = len(model.layers[0]) if model.layers else 0
    terms += [_add_net(model, index, features) / n_nets for index in range(n_nets)]
    components = sum(terms[1:], terms[0]) if terms else features @ np.zeros((len(model.centre), model.n_components))
    linear, is_logarithmic = apply_layer(components, model.decoder), model.exponents == 0
    clipped = select_columns(model.floor == 0, lambda: linear.apply("Max", 0), linear)
    outputs = select_columns(model.exponents == 0.5, lambda: clipped * clipped, clipped)
    outputs = select_columns(is_logarithmic, lambda: (linear * is_logarithmic.astype(float)).apply("Exp"), outputs)
    return is_valid.select(outputs, np.nan)


def _add_features(model: EmulatorDescription, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scaled features, zero where invalid, and whether each row is valid, (batch, 1)."""
    is_indicator, is_logarithmic = model.category_codes >= 0, model.log_scale > 0
    values = inputs.take(model.sources) if is_indicator.any() else inputs
    encoded = select_columns(
        is_logarithmic, lambda: _add_asinh(values / np.where(is_logarithmic, model.log_scale, 1.0)), values
    )
    encoded = select_columns(
        is_indicator, lambda: values.apply("Equal", model.category_codes.astype(float)).cast_to_float(), encoded
    )
    features = (encoded - model.centre) * model.inverse_scale
    is_finite = features.apply("Abs") <= float(np.finfo(np.float32).max)
    is_valid = (~is_finite).cast_to_float().sum() < 1
    if is_indicator.any():
        n_known_categories = is_finite.select(encoded, 0) @ is_indicator[:, None].astype(float)
        is_valid &= n_known_categories >= sum(map(bool, model.categories))
    return is_finite.select(features, 0), is_valid


def _add_asinh(x: Tensor) -> Tensor:
    """ONNX Runtime has no float64 Asinh."""
    return x.apply("Sign") * (x.apply("Abs") + (x * x + 1).apply("Sqrt")).apply("Log")


def _add_net(model: EmulatorDescription, index: int, values: Tensor) -> Tensor:
    for layer in model.layers[:-1]:
        values = apply_layer(values, layer[index])
        gate = values.clip(-MAX_EXPONENT, MAX_EXPONENT).apply("Sigmoid")
        values = values * gate if model.silu else gate
    values = apply_layer(values, model.layers[-1][index])
    return values.clip(-MAX_EXPONENT, MAX_EXPONENT).apply("Sigmoid") if model.sigmoid_output else values


def _add_expansion(expansion: KernelExpansion, features: Tensor, n_components: int) -> Tensor:
    weights, points = expansion.inverse_length_scale.astype(float) ** 2, expansion.points.astype(float)
    cross_terms = (features * (2 * weights)) @ points.T
    squared_distances = (features * features) @ weights[:, None] - cross_terms + points**2 @ weights
    if expansion.is_squared_exponential:
        kernel = (-0.5 * squared_distances.clip(0, 2 * MAX_EXPONENT)).apply("Exp")
    else:
        distances = (5 * squared_distances).clip(0, MAX_EXPONENT**2).apply("Sqrt")
        kernel = (1 + distances + distances * distances / 3) * (-distances).apply("Exp")
    n_targets = expansion.coefficients.shape[1]
    return kernel @ expansion.coefficients @ np.eye(n_targets, n_components, expansion.first_target)
