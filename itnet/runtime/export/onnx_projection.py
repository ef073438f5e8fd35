"""The projection of a Reducer as an ONNX loop. It mirrors templates/reducer.c.jinja, on a batch of rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from itcore.network.projection import MAX_EVALUATIONS, MAX_SCALED_VALUE
from itnet.runtime.export.description import (
    ABSOLUTE_TOLERANCE,
    MAX_EXPONENT,
    RELATIVE_TOLERANCE,
    ReducerDescription,
)
from itnet.runtime.export.onnx_graph import Graph, Tensor, apply_layer, select_columns

INITIAL_LOSS = 1e300


class SearchState(NamedTuple):
    """Each field has a row per sample. The loop carries their concatenation."""

    latent: Tensor  # (batch, n_components)
    step: Tensor
    loss: Tensor  # this and the rest: (batch, 1)
    reduction: Tensor
    damping: Tensor
    step_scale: Tensor
    is_active: Tensor  # 1 or 0


def add_projection(model: ReducerDescription, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the latent variables and the reconstruction. Both are NaN for an invalid or underdetermined row."""
    is_infinite = inputs.apply("Abs") > np.finfo(float).max
    encoded = _encode_angles(model, is_infinite.select(0, inputs))
    scaled = (encoded - np.nan_to_num(model.centre)) / model.scale
    is_observed = ~scaled.apply("IsNaN") & model.non_constant
    targets, weights = is_observed.select(scaled, 0), is_observed.cast_to_float()
    n_invalid = is_infinite.cast_to_float().sum() + (targets.apply("Abs") > MAX_SCALED_VALUE).cast_to_float().sum()
    is_valid = (weights.sum() >= model.n_components) & (n_invalid < 1)
    latent = _add_search(model, is_valid.select(targets, 0), weights, is_valid)
    is_circular = np.isin(np.arange(model.n_components), model.circular)
    wrapped = select_columns(
        is_circular, lambda: latent - 2 * np.pi * (latent / (2 * np.pi) + 0.5).apply("Floor"), latent
    )
    outputs = _decode_angles(model, _decode_latent(model, latent)[0] * model.scale + model.centre)
    return is_valid.select(wrapped, np.nan), is_valid.select(outputs, np.nan)


def _add_search(model: ReducerDescription, targets: Tensor, weights: Tensor, is_valid: Tensor) -> Tensor:
    graph, outputs, n_components = targets.graph, model.codebook_outputs.T, model.n_components
    nearest = (weights @ outputs**2 - targets @ (2 * outputs)).apply("ArgMin", axis=1, keepdims=0)
    scalars = np.tile([INITIAL_LOSS, 0, 0, 1], (len(model.codebook), 1))
    initial_states = np.hstack([model.codebook, np.zeros_like(model.codebook), scalars])
    states = graph.add_constant(initial_states).take(nearest, axis=0).concatenate(is_valid.cast_to_float())

    body, width = Graph(graph), initial_states.shape[1] + 1
    body.add_input("evaluation", [], TensorProto.INT64)
    body.add_input("was_active", [], TensorProto.BOOL)
    old_states = body.add_input("old_states", ["batch", width])
    # Only the active rows are evaluated, so that a few slow ones do not cost a whole batch.
    rows = (old_states.take(width - 1) > 0).apply("NonZero").take(0, axis=0)
    active_states = old_states.take(rows, axis=0)
    fields = np.split(np.arange(width), [n_components, *range(2 * n_components, width)])
    state = _update_state(
        model,
        SearchState(*map(active_states.take, fields)),
        *(Tensor(body, outer.name).take(rows, axis=0) for outer in (targets, weights)),
    )
    new_states = old_states.apply("ScatterND", rows.expand_dims(1), Tensor.concatenate(*state))
    body.add_output("is_active", _has_positive_sum(state.is_active), [], TensorProto.BOOL)
    body.add_output("new_states", new_states, ["batch", width])

    is_active = _has_positive_sum(is_valid.cast_to_float())
    states = graph.add_node("Loop", np.int64(MAX_EVALUATIONS), is_active, states, body=body.build_proto("search"))
    return states.take(range(n_components))


def _has_positive_sum(values: Tensor) -> Tensor:
    return values.apply("ReduceSum", keepdims=0) > 0


def _update_state(model: ReducerDescription, state: SearchState, targets: Tensor, weights: Tensor) -> SearchState:
    """Evaluate the pending step. Accept it and compute the next one, or else backtrack."""
    trial = (state.latent + state.step).clip(*model.bounds)
    outputs, jacobian = _decode_latent(model, trial, with_jacobian=True)
    residuals = (outputs - targets) * weights
    trial_loss = (residuals * residuals).sum()
    is_accepted = trial_loss < state.loss
    curvature = (trial_loss - state.loss + 2 * state.reduction).apply("Max", 0.25 * state.reduction + 1e-30)
    minimizer = state.reduction / curvature
    step_scale = (is_accepted & (state.loss < INITIAL_LOSS)).select((state.step_scale * minimizer).clip(0.5, 2), 1)
    damping = is_accepted.select(0.25 * state.damping, 4 * state.damping + 0.01)
    step, reduction = _compute_step(model, jacobian * weights.expand_dims(1), residuals, trial, damping)
    length = (model.max_step_norm / ((step * step).sum() + 1e-30).apply("Sqrt")).apply("Min", step_scale)
    length = is_accepted.select(length, minimizer.clip(0.1, 1))
    loss, reduction = (
        is_accepted.select(trial_loss, state.loss),
        length * is_accepted.select(reduction, state.reduction),
    )
    return SearchState(
        latent=is_accepted.select(trial, state.latent),
        step=length * is_accepted.select(step, state.step),
        loss=loss,
        reduction=reduction,
        damping=damping,
        step_scale=step_scale,
        is_active=(reduction > RELATIVE_TOLERANCE * loss + ABSOLUTE_TOLERANCE).cast_to_float(),
    )


def _compute_step(
    model: ReducerDescription, jacobian: Tensor, residuals: Tensor, latent: Tensor, damping: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the damped Gauss-Newton step and its predicted reduction, by Gauss-Jordan elimination."""
    n_components, (low, high) = model.n_components, model.bounds
    gradient = (jacobian @ residuals.expand_dims(2)).take(0, axis=2)
    is_free = (((latent > low) | (gradient < 0)) & ((latent < high) | (gradient > 0))).cast_to_float()
    jacobian, gradient = jacobian * is_free.expand_dims(2), gradient * is_free
    diagonal = (jacobian * jacobian).sum(axis=2)
    ridge, min_pivots = damping.expand_dims(2) * diagonal.sum() / n_components, 1e-6 * diagonal + 1e-18
    system = (jacobian @ jacobian.apply("Transpose", perm=[0, 2, 1])).concatenate(-gradient.expand_dims(2), axis=2)
    for index, is_pivot_row in enumerate(np.eye(n_components, dtype=bool)[:, :, None]):
        row = system.take([index])
        row /= (row.take([index], axis=2) + ridge).apply("Max", min_pivots.take([index]))
        system = system.graph.add_constant(is_pivot_row).select(row, system - system.take([index], axis=2) * row)
    step = system.take(n_components, axis=2)
    return step, -(step * gradient).sum()


def _decode_latent(model: ReducerDescription, latent: Tensor, with_jacobian: bool = False) -> tuple[Tensor, Tensor]:
    """Return the scaled outputs and, if `with_jacobian`, their derivatives: (batch, n_components, n_outputs)."""
    values, jacobian = latent, latent.graph.add_constant(np.eye(model.n_components))
    if model.circular:
        angles, sources = latent.take(model.circular), [*range(model.n_components), *model.circular]
        cosines, sines = angles.apply("Cos"), angles.apply("Sin")
        values = _insert_circle(latent, model.n_components, model.circular, cosines, sines)
        if with_jacobian:
            derivatives = _insert_circle(0 * latent + 1, model.n_components, model.circular, -sines, cosines)
            jacobian = derivatives.expand_dims(1) * np.eye(model.n_components)[:, sources]
    layers = [(None, model.sigmoid_inputs), (model.hidden_layer, model.hidden_layer is not None)]
    for layer, has_sigmoid in [*layers, (model.output_layer, model.output_range is not None)]:
        if layer is not None:
            values = apply_layer(values, layer)
            jacobian = jacobian @ layer[:, :-1].T if with_jacobian else jacobian
        if has_sigmoid:
            values = values.clip(-MAX_EXPONENT, MAX_EXPONENT).apply("Sigmoid")
            jacobian = jacobian * (values * (1 - values)).expand_dims(1) if with_jacobian else jacobian
    if model.output_range is None:
        return values, jacobian
    low, span = model.output_range
    return low + span * values, jacobian * span if with_jacobian else jacobian


def _encode_angles(model: ReducerDescription, inputs: Tensor) -> Tensor:
    angles, n_inputs = model.angles, len(model.input_names)
    if not len(angles):
        return inputs
    radians = inputs.take(angles.columns) * (2 * np.pi / angles.periods)
    return _insert_circle(inputs, n_inputs, angles.columns, radians.apply("Cos"), radians.apply("Sin"))


def _insert_circle(values: Tensor, n_columns: int, columns: Sequence[int], cosines: Tensor, sines: Tensor) -> Tensor:
    """Return `values` with `cosines` in its `columns`, followed by `sines`."""
    order = np.arange(n_columns + len(columns))
    order[list(columns)] = len(order) + np.arange(len(columns))
    return values.concatenate(sines, cosines).take(order)


def _decode_angles(model: ReducerDescription, encoded: Tensor) -> Tensor:
    angles, n_inputs = model.angles, len(model.input_names)
    if not len(angles):
        return encoded
    sine_columns = n_inputs + np.arange(len(angles))
    turns = _add_atan2(encoded.take(sine_columns), encoded.take(angles.columns)) / (2 * np.pi)
    decoded = (turns - (turns - angles.starts / angles.periods).apply("Floor")) * angles.periods
    order = np.arange(n_inputs)
    order[angles.columns] = sine_columns + len(angles)
    return encoded.concatenate(decoded).take(order)


def _add_atan2(y: Tensor, x: Tensor) -> Tensor:
    """Return the angle of (x, y) up to a turn. ONNX has no Atan2, and ONNX Runtime has only a float32 Atan."""
    x = (x.apply("Abs") < 1e-30).select(1e-30, x)
    angle = (y / x).apply("Cast", to=TensorProto.FLOAT).apply("Atan").cast_to_float() + (x < 0).select(np.pi, 0)
    sine, cosine = angle.apply("Sin"), angle.apply("Cos")
    return angle + (y * cosine - x * sine) / (x * cosine + y * sine)  # one Newton step restores float64 precision
