"""Dense layers: Eqs. 12-15 of the input-training paper, on tiles for other kernels and on arrays for users.

The array functions take float32 of any strides, with a row per sample, and return new arrays.
"""

import numpy as np

from libc.string cimport memset

from itcore.parallel cimport Plan, run, take
from itcore.tiles cimport (TILE, TILES_PER_SUM, Matrix, add_outer, affine, at, collect_outer, fill, load_rows,
                           matrix_of, outer_size, product, store_rows, vectors)
from itcore.simd.vec cimport LANES, sigmoid, splat


cdef void forward(Layer layer, const float* source, float* out, Py_ssize_t rows) noexcept nogil:
    affine(out, layer.weights, source, layer.units, layer.inputs, rows)


cdef void forward_tangent(Layer layer, const float* change, float* out, Py_ssize_t rows, bint add) noexcept nogil:
    """Multiply a change in the inputs by the layer's Jacobian: `forward` without the bias."""
    product(out, TILE, layer.weights, layer.inputs + 1, 1, change, TILE, layer.units, layer.inputs, rows, add)


cdef void backward(Layer layer, const float* deltas, float* out, Py_ssize_t rows) noexcept nogil:
    """Backpropagate the deltas of a layer's units to its inputs."""
    product(out, TILE, layer.weights, 1, layer.inputs + 1, deltas, TILE, layer.inputs, layer.units, rows, False)


cdef void apply_sigmoid(float* tile, Py_ssize_t columns, Py_ssize_t rows) noexcept nogil:
    cdef Py_ssize_t k, v
    for v in range(vectors(rows)):
        for k in range(columns):
            at(tile, k)[v] = sigmoid(at(tile, k)[v])


cdef void scale_by_sigmoid_derivative(float* tile, const float* activations, Py_ssize_t columns,
                                      Py_ssize_t rows) noexcept nogil:
    cdef Py_ssize_t k, v
    for v in range(vectors(rows)):
        for k in range(columns):
            at(tile, k)[v] *= at(activations, k)[v] * (splat(1) - at(activations, k)[v])


cdef enum Operation:
    ACTIVATIONS, HIDDEN_DELTAS, INPUT_DELTAS, WEIGHT_GRADIENT


cdef struct Job:
    Operation operation
    Layer layer
    Matrix input_side, unit_side  # (n_rows, inputs) and (n_rows, units); an operation reads one or both
    Matrix out


cdef void process_range(const void* context, Py_ssize_t first, Py_ssize_t last, float* scratch,
                        double* total) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef Py_ssize_t units = job.layer.units, inputs = job.layer.inputs, rows
    cdef float* input_side = take(&scratch, (inputs + 1) * TILE)
    cdef float* unit_side = take(&scratch, units * TILE)
    cdef float* input_deltas = take(&scratch, inputs * TILE)
    cdef float* sums = take(&scratch, outer_size(units, inputs + 1))
    fill(input_side + inputs * TILE, 1, 1)
    if job.operation == WEIGHT_GRADIENT:
        memset(sums, 0, outer_size(units, inputs + 1) * sizeof(float))
    while first < last:
        rows = min(TILE, last - first)
        if job.operation != INPUT_DELTAS:
            load_rows(&job.input_side, first, rows, NULL, NULL, input_side, scratch)
        if job.operation != ACTIVATIONS:
            load_rows(&job.unit_side, first, rows, NULL, NULL, unit_side, scratch)
        if job.operation == ACTIVATIONS:
            forward(job.layer, input_side, unit_side, rows)
            apply_sigmoid(unit_side, units, rows)
            store_rows(unit_side, NULL, NULL, &job.out, first, rows, scratch)
        elif job.operation == WEIGHT_GRADIENT:
            add_outer(unit_side, units, input_side, inputs + 1, rows, sums, scratch)
            if first // TILE % TILES_PER_SUM == 0 or first + rows == last:
                collect_outer(sums, units, inputs + 1, total)
        else:
            backward(job.layer, unit_side, input_deltas, rows)
            if job.operation == HIDDEN_DELTAS:
                scale_by_sigmoid_derivative(input_deltas, input_side, inputs, rows)
            store_rows(input_deltas, NULL, NULL, &job.out, first, rows, scratch)
        first += TILE


cdef object run_layer(Operation operation, const float[:, ::1] weights, input_side, unit_side, int threads):
    cdef Py_ssize_t units = weights.shape[0], inputs = weights.shape[1] - 1
    cdef Py_ssize_t rows = len(unit_side if input_side is None else input_side)
    if units < 1 or inputs < 1:
        raise ValueError(f"weights has shape {(units, inputs + 1)}; expected at least one unit, one input and the bias")
    cdef Job job
    job.operation, job.layer = operation, Layer(&weights[0, 0], units, inputs)
    if input_side is not None:
        job.input_side = matrix_of(input_side, rows, inputs, False)
    if unit_side is not None:
        job.unit_side = matrix_of(unit_side, rows, units, False)
    cdef Plan plan = Plan(rows, 0, 0, units * inputs, threads)
    plan.scratch = (3 * inputs + 2 * units + 2 + LANES) * TILE + outer_size(units, inputs + 1)
    cdef double[:, ::1] total
    if operation == WEIGHT_GRADIENT:
        total = out = np.empty((units, inputs + 1))
        plan.sums = out.size
        run(process_range, &job, plan, &total[0, 0])
    else:
        out = np.empty((rows, units if operation == ACTIVATIONS else inputs), np.float32)
        job.out = matrix_of(out, -1, -1, True)
        run(process_range, &job, plan, NULL)
    return out


def sigmoid_layer(const float[:, :] inputs not None, const float[:, ::1] weights not None, int threads=0):
    """The activations sigmoid(b + V x) of Eq. 12.

    inputs (rows, f); weights (h, f + 1), the bias last. Returns (rows, h).
    """
    return run_layer(ACTIVATIONS, weights, inputs, None, threads)


def backprop_deltas(const float[:, :] errors not None, const float[:, ::1] weights not None,
                    const float[:, :] activations not None, int threads=0):
    """The deltas of a sigmoid layer (Eq. 14), from the errors or deltas of the layer above it.

    errors (rows, n); weights of the layer above (n, h + 1); activations (rows, h). Returns (rows, h).
    """
    return run_layer(HIDDEN_DELTAS, weights, activations, errors, threads)


def input_gradient(const float[:, :] deltas not None, const float[:, ::1] weights not None, int threads=0):
    """Each sample's gradient for its own inputs (Eq. 13).

    deltas (rows, h); weights (h, f + 1). Returns (rows, f).
    """
    return run_layer(INPUT_DELTAS, weights, None, deltas, threads)


def weight_gradient(const float[:, :] deltas not None, const float[:, :] inputs not None, int threads=0):
    """The gradient for a layer's weights and bias, summed over the samples (Eq. 15).

    deltas (rows, h); inputs (rows, f). Returns (h, f + 1) in float64.
    """
    unused_weights = np.empty((deltas.shape[1], inputs.shape[1] + 1), np.float32)
    return run_layer(WEIGHT_GRADIENT, unused_weights, inputs, deltas, threads)
