"""Fused forward and backward passes of a multilayer perceptron: Eqs. 1-3 of the output-rotation paper.

network   has `sizes` (n_inputs, then the units of each layer), `silu`, `sigmoid_output`, `loss_weights` (n_targets,)
          and `decoder` (None, or a fixed layer of shape (n_targets, sizes[-1] + 1) after the last layer)
weights   the concatenated (n_units, n_inputs + 1) matrices of the layers; the last column is the bias
inputs    (n_tiles, n_inputs + 1, TILE); the last feature is 1
targets   (n_tiles, n_targets, TILE); NaN for a missing value or a padding row. An optional further column holds a
          positive weight for each row, padding included
"""

import numpy as np

from libc.string cimport memset

from itcore.layers cimport Layer, apply_sigmoid, backward, forward, scale_by_sigmoid_derivative
from itcore.parallel cimport Plan, run, take
from itcore.tiles cimport TILE, TILES_PER_SUM, VECS, add_outer, at, collect_outer, fill, outer_size, padded
from itcore.simd.vec cimport is_observed_mask, keep, lane_sum, splat, vec

MAX_LAYERS = LAYER_CAPACITY


cdef int init_perceptron(Perceptron* net, object network, const float[::1] weights, const float[:, :, ::1] inputs,
                         const float[:, :, ::1] targets) except -1:
    """Validate the shapes and initialize `net`, which borrows the arguments' memory."""
    cdef const float[::1] loss_weights = network.loss_weights
    cdef const float[:, ::1] decoder = network.decoder
    cdef Py_ssize_t index, units, offset = 0
    sizes = network.sizes
    net.n_layers, net.n_targets, net.n_tiles = len(sizes) - 1, loss_weights.shape[0], targets.shape[0]
    net.has_row_weights = targets.shape[1] == net.n_targets + 1
    if not 1 <= net.n_layers <= LAYER_CAPACITY or min(sizes) < 1:
        raise ValueError(f"sizes={sizes} must describe 1 to {LAYER_CAPACITY} non-empty layers")
    net.n_weights = sum([(sizes[index] + 1) * sizes[index + 1] for index in range(net.n_layers)])
    if weights.shape[0] != net.n_weights:
        raise ValueError(f"weights has length {weights.shape[0]}; expected {net.n_weights}")
    if not (inputs.shape[0] == net.n_tiles > 0 and inputs.shape[1] == sizes[0] + 1
            and inputs.shape[2] == targets.shape[2] == TILE
            and targets.shape[1] - net.has_row_weights == net.n_targets > 0):
        raise ValueError(f"the shapes of inputs, targets and loss_weights do not match sizes={sizes}")
    net.fixed_layer = Layer(NULL, 0, sizes[net.n_layers])
    if decoder is not None and decoder.shape[0] == net.n_targets and decoder.shape[1] == net.fixed_layer.inputs + 1:
        net.fixed_layer.weights, net.fixed_layer.units = &decoder[0, 0], net.n_targets
    elif decoder is not None or net.fixed_layer.inputs != net.n_targets:
        raise ValueError(f"sizes={sizes} and decoder do not produce n_targets={net.n_targets} outputs")
    net.silu, net.sigmoid_output, net.max_width = network.silu, network.sigmoid_output, max(sizes) + 1
    net.loss_weights, net.inputs, net.targets = &loss_weights[0], &inputs[0, 0, 0], &targets[0, 0, 0]
    net.scratch_offset = 0
    for index in range(net.n_layers):
        units = sizes[index + 1]
        net.layers[index] = Layer(&weights[offset], units, sizes[index])
        offset += units * (sizes[index] + 1)
        net.activation_offsets[index] = net.scratch_offset
        net.delta_offsets[index] = net.scratch_offset + (units + 1) * TILE
        net.scratch_offset += (2 * units + 1) * TILE
    net.workspace_size = net.scratch_offset + max(padded(net.max_width), net.fixed_layer.units) * TILE
    return 0


cdef void init_workspace(const Perceptron* net, float* workspace) noexcept nogil:
    """Set the constant activations that multiply the biases."""
    cdef Py_ssize_t index
    for index in range(net.n_layers):
        fill(workspace + net.activation_offsets[index] + net.layers[index].units * TILE, 1, 1)


cdef const float* get_layer_input(const Perceptron* net, Py_ssize_t layer, Py_ssize_t tile,
                                  const float* workspace) noexcept nogil:
    if layer == 0:
        return net.inputs + tile * (net.layers[0].inputs + 1) * TILE
    return workspace + net.activation_offsets[layer - 1]


cdef inline double compute_residuals(const Perceptron* net, Py_ssize_t tile, const float* outputs,
                                     float* errors) noexcept nogil:
    """Set `errors` to loss_weights * (outputs - targets), and return the weighted sum of squares."""
    cdef const float* targets = net.targets + tile * (net.n_targets + net.has_row_weights) * TILE
    cdef vec residual, weighted, squares, total = splat(0)
    cdef Py_ssize_t j, v
    for j in range(net.n_targets):
        squares = splat(0)
        for v in range(VECS):
            residual = keep(is_observed_mask(at(targets, j)[v]), at(outputs, j)[v] - at(targets, j)[v])
            weighted = residual * at(targets, net.n_targets)[v] if net.has_row_weights else residual
            at(errors, j)[v] = weighted * splat(net.loss_weights[j])
            squares += weighted * residual
        total += squares * splat(net.loss_weights[j])
    return lane_sum(total)


cdef double run_forward_pass(const Perceptron* net, Py_ssize_t tile, float* workspace) noexcept nogil:
    """Return the loss of a tile, and store the last layer's output errors in its deltas."""
    cdef Py_ssize_t last = net.n_layers - 1, index, v
    cdef float* values = NULL
    cdef double loss
    for index in range(net.n_layers):
        values = workspace + net.activation_offsets[index]
        forward(net.layers[index], get_layer_input(net, index, tile, workspace), values, TILE)
        if index < last and net.silu:  # the derivatives are stored in the deltas
            for v in range(net.layers[index].units * VECS):
                at(values, 0)[v] = apply_activation(at(values, 0)[v], True,
                                                    at(workspace + net.delta_offsets[index], 0) + v)
        elif index < last or net.sigmoid_output:
            apply_sigmoid(values, net.layers[index].units, TILE)
    if net.fixed_layer.units == 0:
        return compute_residuals(net, tile, values, workspace + net.delta_offsets[last])
    forward(net.fixed_layer, values, workspace + net.scratch_offset, TILE)
    loss = compute_residuals(net, tile, workspace + net.scratch_offset, workspace + net.scratch_offset)
    backward(net.fixed_layer, workspace + net.scratch_offset, workspace + net.delta_offsets[last], TILE)
    return loss


cdef void run_backward_pass(const Perceptron* net, float* workspace) noexcept nogil:
    """Compute every layer's deltas for loss / 2. Call run_forward_pass first."""
    cdef Py_ssize_t last = net.n_layers - 1, index, v
    cdef float* deltas
    if net.sigmoid_output:
        scale_by_sigmoid_derivative(workspace + net.delta_offsets[last], workspace + net.activation_offsets[last],
                                    net.layers[last].units, TILE)
    for index in range(last - 1, -1, -1):
        deltas = workspace + net.delta_offsets[index]
        backward(net.layers[index + 1], workspace + net.delta_offsets[index + 1],
                 workspace + net.scratch_offset if net.silu else deltas, TILE)
        if net.silu:
            for v in range(net.layers[index].units * VECS):
                at(deltas, 0)[v] *= at(workspace + net.scratch_offset, 0)[v]
        else:
            scale_by_sigmoid_derivative(deltas, workspace + net.activation_offsets[index], net.layers[index].units,
                                        TILE)


cdef inline Py_ssize_t get_accumulator_size(const Perceptron* net) noexcept nogil:
    cdef Py_ssize_t index, size = 0
    for index in range(net.n_layers):
        size += outer_size(net.layers[index].units, net.layers[index].inputs + 1)
    return size


cdef void accumulate_gradient(const void* context, Py_ssize_t start, Py_ssize_t stop, float* scratch,
                              double* total) noexcept nogil:
    cdef const Perceptron* net = <const Perceptron*>context
    cdef float* workspace = take(&scratch, net.workspace_size)
    cdef float* accumulator
    cdef Layer layer
    cdef Py_ssize_t tile, index
    init_workspace(net, workspace)
    memset(scratch, 0, get_accumulator_size(net) * sizeof(float))
    for tile in range(start // TILE, stop // TILE):
        total[net.n_weights] += run_forward_pass(net, tile, workspace)
        run_backward_pass(net, workspace)
        accumulator = scratch
        for index in range(net.n_layers):
            layer = net.layers[index]
            add_outer(workspace + net.delta_offsets[index], layer.units, get_layer_input(net, index, tile, workspace),
                      layer.inputs + 1, TILE,
                      accumulator, workspace + net.scratch_offset)
            if (tile + 1 - start // TILE) % TILES_PER_SUM == 0 or tile + 1 == stop // TILE:
                collect_outer(accumulator, layer.units, layer.inputs + 1,
                              total + (layer.weights - net.layers[0].weights))
            accumulator += outer_size(layer.units, layer.inputs + 1)


def compute_gradient(network, const float[::1] weights not None, const float[:, :, ::1] inputs not None,
                     const float[:, :, ::1] targets not None, int n_threads=0):
    """Return the loss (the weighted sum of squared errors) and the gradient of loss / 2, (n_weights,)."""
    cdef Perceptron net
    init_perceptron(&net, network, weights, inputs, targets)
    sums = np.empty(net.n_weights + 1)
    cdef double[::1] total = sums
    # Understate the cost per row to get fewer ranges: each range clears and reduces a full gradient.
    cdef Py_ssize_t scratch_size = net.workspace_size + get_accumulator_size(&net)
    cdef Plan plan = Plan(net.n_tiles * TILE, scratch_size, len(sums), net.n_weights / 3.0, n_threads)
    run(accumulate_gradient, &net, plan, &total[0])
    return total[net.n_weights], sums[:net.n_weights]


cdef void accumulate_errors(const void* context, Py_ssize_t start, Py_ssize_t stop, float* workspace,
                            double* total) noexcept nogil:
    cdef const Perceptron* net = <const Perceptron*>context
    cdef const float* errors = workspace + net.delta_offsets[net.n_layers - 1]
    cdef Py_ssize_t tile, unit, v
    cdef vec square, squares
    cdef const float* row_weights
    init_workspace(net, workspace)
    for tile in range(start // TILE, stop // TILE):
        row_weights = net.targets + (tile * (net.n_targets + net.has_row_weights) + net.n_targets) * TILE
        total[0] += run_forward_pass(net, tile, workspace)
        for unit in range(net.fixed_layer.inputs):
            squares = splat(0)
            for v in range(VECS):
                square = at(errors, unit)[v] * at(errors, unit)[v]
                squares += square / at(row_weights, 0)[v] if net.has_row_weights else square
            total[1 + unit] += lane_sum(squares)


def compute_errors(network, const float[::1] weights not None, const float[:, :, ::1] inputs not None,
                   const float[:, :, ::1] targets not None, int n_threads=0):
    """Return the loss and the sum of squared backpropagated errors of each last-layer unit, (sizes[-1],)."""
    cdef Perceptron net
    init_perceptron(&net, network, weights, inputs, targets)
    sums = np.empty(net.fixed_layer.inputs + 1)
    cdef double[::1] total = sums
    run(accumulate_errors, &net, Plan(net.n_tiles * TILE, net.workspace_size, len(sums), net.n_weights, n_threads),
        &total[0])
    return total[0], sums[1:]
