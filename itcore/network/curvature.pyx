"""The reduced Gauss-Newton matrix of complete rows; preconditioner.pyx derives it.

A unit is a hidden or an output unit. Per row, the block of units a and b is a scalar times the outer product of their
inputs. There are only three such outer products, two of them symmetric, so the sum over rows is a product of two
matrices: one with a row per pair of units, and one with a column per pair of inputs.
"""

import numpy as np

from libc.string cimport memset

from itcore.network.decoder cimport (Decoder, DecoderTiles, Shape, allocate_decoder_tiles, compute_jacobian, decode,
                                     factor_normal_matrix, get_decoder_scratch_size, solve_lower)
from itcore.layers cimport backward, scale_by_sigmoid_derivative
from itcore.parallel cimport Plan, run, take
from itcore.tiles cimport TILE, VECS, Matrix, at, copy, fill, load_rows, matrix_of, padded, product, transpose
from itcore.simd.vec cimport splat, vec

cdef enum:  # the layers of a pair of units, which is the sum of their indices in Job.n_layer_inputs
    HIDDEN_PAIR, MIXED_PAIR, OUTPUT_PAIR, N_PAIR_TYPES

cdef struct Job:
    Decoder decoder
    Matrix latent
    const float* unit_gram
    float prior
    Py_ssize_t n_units, n_anchored, n_sums
    Py_ssize_t n_layer_inputs[2]     # of the hidden and the output layer, with the bias
    Py_ssize_t widths[N_PAIR_TYPES]  # padded counts of input pairs


cdef void multiply_inputs(const Job* job, const DecoderTiles* tiles, int pair_type, Py_ssize_t n_rows, float* out,
                          float* scratch) noexcept nogil:
    """Write the outer product of two layers' inputs, row by row; only its upper triangle if it is symmetric."""
    cdef const float* first = tiles.features if pair_type == OUTPUT_PAIR else tiles.nodes
    cdef const float* second = tiles.nodes if pair_type == HIDDEN_PAIR else tiles.features
    cdef Py_ssize_t count = 0, i, j, v
    for i in range(job.n_layer_inputs[pair_type == OUTPUT_PAIR]):
        for j in range(0 if pair_type == MIXED_PAIR else i, job.n_layer_inputs[pair_type != HIDDEN_PAIR]):
            for v in range(VECS):
                at(scratch, count)[v] = at(first, i)[v] * at(second, j)[v]
            count += 1
    transpose(scratch, count, n_rows, out)


cdef void compute_eliminated(const Job* job, const DecoderTiles* tiles, Py_ssize_t n_rows, float* out) noexcept nogil:
    """Write each unit's delta for each column of the orthonormalised Jacobian, as (n_inputs, n_units) columns."""
    cdef const Decoder* decoder = &job.decoder
    cdef Py_ssize_t f = decoder.n_inputs, h = decoder.n_hidden, n = decoder.n_outputs, i
    compute_jacobian(decoder, tiles, NULL, n_rows)
    factor_normal_matrix(decoder, tiles, n_rows, job.prior, NULL)
    for i in range(n):
        solve_lower(tiles.cholesky, f, tiles.jacobian + i * TILE, n, n_rows)
    for i in range(f):
        if h:
            backward(decoder.output_layer, tiles.jacobian + i * n * TILE, out, n_rows)
            scale_by_sigmoid_derivative(out, tiles.features, h, n_rows)
        copy(tiles.jacobian + i * n * TILE, n, out + h * TILE)
        out += job.n_units * TILE


cdef inline void compute_coefficients(const Job* job, const float* derivatives, const float* eliminated,
                                      Py_ssize_t n_eliminated, Py_ssize_t unit, float* out) noexcept nogil:
    """Write the scalar of the pair (unit, other) to column `other` of `out`, for each other >= unit."""
    cdef Py_ssize_t n_units = job.n_units, other, i, v
    cdef vec sums[VECS]
    cdef vec dot_product
    for other in range(unit, n_units):
        dot_product = splat(job.unit_gram[unit * n_units + other])
        for v in range(VECS):
            sums[v] = dot_product * at(derivatives, unit)[v] * at(derivatives, other)[v]
        for i in range(n_eliminated):
            for v in range(VECS):
                sums[v] -= at(eliminated, i * n_units + unit)[v] * at(eliminated, i * n_units + other)[v]
        for v in range(VECS):
            at(out, other)[v] = sums[v]


cdef void accumulate_range(const void* context, Py_ssize_t start, Py_ssize_t stop, float* scratch,
                           double* total) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef Py_ssize_t h = job.decoder.n_hidden, n_units = job.n_units, n_rows, n_eliminated, unit, other, end, width, i
    cdef int pair_type
    cdef float* input_pairs[N_PAIR_TYPES]
    cdef float* block
    cdef DecoderTiles tiles = allocate_decoder_tiles(&job.decoder, &scratch)
    cdef float* derivatives = take(&scratch, n_units * TILE)
    cdef float* coefficients = take(&scratch, n_units * TILE)
    cdef float* eliminated = take(&scratch, job.decoder.n_inputs * n_units * TILE)
    cdef float* sums = take(&scratch, job.n_sums)
    memset(tiles.nodes, 0, <char*>scratch - <char*>tiles.nodes)  # unused lanes are multiplied too
    for pair_type in range(N_PAIR_TYPES):
        input_pairs[pair_type] = take(&scratch, job.widths[pair_type] * TILE)
    while start < stop:
        n_rows, block = min(TILE, stop - start), sums
        load_rows(&job.latent, start, n_rows, NULL, NULL, tiles.step, scratch)
        decode(&job.decoder, &tiles, tiles.step, n_rows)
        fill(derivatives, n_units, 1)
        scale_by_sigmoid_derivative(derivatives, tiles.features, h, n_rows)
        n_eliminated = job.decoder.n_inputs if start + n_rows > job.n_anchored else 0
        if n_eliminated:
            compute_eliminated(job, &tiles, n_rows, eliminated)
        for pair_type in range(N_PAIR_TYPES):
            multiply_inputs(job, &tiles, pair_type, n_rows, input_pairs[pair_type], scratch)
        for unit in range(n_units):
            compute_coefficients(job, derivatives, eliminated, n_eliminated, unit, coefficients)
            other = unit
            while other < n_units:
                pair_type, end = (unit >= h) + (other >= h), h if other < h else n_units
                width = job.widths[pair_type]
                product(block, width, coefficients + other * TILE, TILE, 1, input_pairs[pair_type], width, end - other,
                        n_rows, width, True)
                block, other = block + (end - other) * width, end
        start += TILE
    for i in range(job.n_sums):
        total[i] = sums[i]


cdef void unpack_blocks(const Job* job, const double* sums, double weight, double[:, ::1] matrix) noexcept nogil:
    cdef Py_ssize_t h = job.decoder.n_hidden, top = 0, left, height, width, unit, other, i, j
    cdef const double* source
    cdef int pair_type
    for unit in range(job.n_units):
        left, height = top, job.n_layer_inputs[unit >= h]
        for other in range(unit, job.n_units):
            source, pair_type, width = sums, (unit >= h) + (other >= h), job.n_layer_inputs[other >= h]
            for i in range(height):
                for j in range(0 if pair_type == MIXED_PAIR else i, width):
                    matrix[top + i, left + j] = weight * source[0]
                    if pair_type != MIXED_PAIR:
                        matrix[top + j, left + i] = weight * source[0]
                    source += 1
            sums, left = sums + job.widths[pair_type], left + width
        top += height


def compute_reduced_matrix(Shape shape not None, const float[::1] weights, const float[:, ::1] unit_gram not None,
                           latent, float prior, Py_ssize_t n_anchored, double row_weight, int n_threads=0):
    """Return the blocks on and above the diagonal of the matrix, (n_weights, n_weights), for linear outputs.

    It is summed over `latent` (n_samples, n_inputs). `unit_gram` (n_units, n_units) holds the dot products of the
    outputs' derivatives by the units' activations. The latent variables of the first `n_anchored` rows are fixed.
    """
    cdef Job job
    job.decoder, job.prior = shape.bind_decoder(weights), prior
    job.latent = matrix_of(latent, -1, shape.n_inputs, False)
    cdef Py_ssize_t h = shape.n_hidden, n = shape.n_outputs
    cdef Py_ssize_t n_nodes = shape.n_nodes + 1, n_features = job.decoder.output_layer.inputs + 1
    if np.shape(unit_gram) != (h + n, h + n):
        raise ValueError(f"unit_gram has shape {np.shape(unit_gram)}; expected {(h + n, h + n)}.")
    job.unit_gram, job.n_units, job.n_anchored = &unit_gram[0, 0], h + n, n_anchored
    job.n_layer_inputs[:] = [n_nodes, n_features]
    job.widths[:] = [padded(n_nodes * (n_nodes + 1) // 2), padded(n_nodes * n_features),
                     padded(n_features * (n_features + 1) // 2)]
    job.n_sums = h * (h + 1) // 2 * job.widths[0] + h * n * job.widths[1] + n * (n + 1) // 2 * job.widths[2]
    cdef Py_ssize_t scratch = get_decoder_scratch_size(&job.decoder) + job.n_sums
    scratch += ((2 + shape.n_inputs) * job.n_units + 2 * (job.widths[0] + job.widths[1] + job.widths[2])) * TILE
    cdef double[::1] total = np.empty(job.n_sums)
    run(accumulate_range, &job, Plan(job.latent.rows, scratch, job.n_sums, job.n_sums, n_threads), &total[0])
    matrix = np.zeros((shape.n_weights, shape.n_weights))
    unpack_blocks(&job, &total[0], row_weight, matrix)
    return matrix
