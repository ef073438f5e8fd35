"""Mini-batch steps for a perceptron: Adam in the eigenbasis of each layer's curvature.

A layer's Gauss-Newton matrix is close to the Kronecker product of two small ones, the second moments of its deltas
and of its inputs. With their eigenvectors in the columns of L and R, the entries of L' G R, the rotated gradient,
are nearly independent, which is what Adam's step size for each entry assumes. So a step is

    W -= rate * L adam(L' G R) R'

The moments are running means, and one round of orthogonal iteration every few steps keeps L and R near their
eigenvectors. These are the ideas of the EKFAC and SOAP optimisers.

Threads divide the tiles of a batch, then the layers. One thread computes each sum, in a fixed order.
"""

import numpy as np

from libc.math cimport pow, sqrt
from libc.string cimport memcpy

from itcore.layers cimport Layer
from itcore.parallel cimport share_out, take
from itcore.simd.memory cimport allocate_aligned
from itcore.simd.vec cimport LANES, keep, less, splat, vabs, vec, vsqrt
from itcore.surrogate.perceptron cimport (LAYER_CAPACITY, Perceptron, get_layer_input, init_perceptron, init_workspace,
                                          run_backward_pass, run_forward_pass)
from itcore.tiles cimport TILE, at, padded, product, transpose

from itcore.parallel import default_threads

cdef enum:
    BASIS_UPDATE_INTERVAL = 8      # in steps
    WARMUP_STEPS = 20              # each of these steps updates the bases
    MAX_BASIS_SIZE = 400           # a larger dimension is not rotated: the cost is cubic
    MIN_WEIGHTS_PER_THREAD = 4000  # amortizes the two barriers of a step

cdef double MEAN_DECAY = 0.92, SQUARE_DECAY = 0.93
cdef float MOMENT_DECAY = 0.5
cdef float FLUSH_THRESHOLD = 1e-15  # smaller values are set to zero, because subnormal squares are slow

# The rows of every matrix here are padded to whole vectors.
cdef struct Basis:
    Py_ssize_t size  # zero for the identity
    float* moment
    float* vectors  # in columns
    float* transposed

cdef struct LayerState:
    Basis left, right
    float* mean
    float* square
    float* update  # the gradient, then the weight update
    float* scratch
    float* tile  # a transposed tile


cdef inline Py_ssize_t get_basis_size(Py_ssize_t size) noexcept:
    return size * padded(size) if size <= MAX_BASIS_SIZE else 0


cdef inline Py_ssize_t get_scratch_size(Py_ssize_t units, Py_ssize_t columns) noexcept:
    return max(get_basis_size(units), get_basis_size(columns), units * padded(columns))


cdef Basis allocate_basis(float** memory, Py_ssize_t size) noexcept:
    cdef Py_ssize_t n_floats = get_basis_size(size)
    cdef float* matrices = take(memory, 3 * n_floats)
    return Basis(size if n_floats else 0, matrices, matrices + n_floats, matrices + 2 * n_floats)


cdef void allocate_layer_state(LayerState* state, Py_ssize_t units, Py_ssize_t columns, float** memory) noexcept:
    state.left = allocate_basis(memory, units)
    state.right = allocate_basis(memory, columns)
    state.mean = take(memory, units * padded(columns))
    state.square = take(memory, units * padded(columns))
    state.update = take(memory, get_scratch_size(units, columns))
    state.scratch = take(memory, get_scratch_size(units, columns))
    state.tile = take(memory, padded(max(units, columns)) * TILE)


def get_state_size(sizes):
    """Return the number of floats that run_steps keeps between calls."""
    cdef Py_ssize_t units, columns, total = 0
    for index in range(len(sizes) - 1):
        units, columns = sizes[index + 1], sizes[index] + 1
        total += 3 * (get_basis_size(units) + get_basis_size(columns)) + padded(max(units, columns)) * TILE
        total += 2 * (units * padded(columns) + get_scratch_size(units, columns))
    return total


cdef inline vec flush_to_zero(vec a) noexcept nogil:
    return keep(~less(vabs(a), splat(FLUSH_THRESHOLD)), a)


cdef inline void multiply_matrices(float* c, const float* a, const float* b, Py_ssize_t height, Py_ssize_t inner_size,
                                   Py_ssize_t width) noexcept nogil:
    product(c, padded(width), a, padded(inner_size), 1, b, padded(width), height, inner_size, width, False)


cdef inline void add_tile_outer(float* sums, const float* a, Py_ssize_t height, const float* b, Py_ssize_t width,
                                bint accumulate, float* scratch) noexcept nogil:
    transpose(b, width, TILE, scratch)
    product(sums, padded(width), a, TILE, 1, scratch, padded(width), height, TILE, width, accumulate)


cdef void orthonormalize_columns(Basis basis, float* matrix, float* projections) noexcept nogil:
    """Set `basis` to the columns of `matrix` after modified Gram-Schmidt."""
    cdef Py_ssize_t size = basis.size, stride = padded(size), i, j, start
    cdef float* column
    cdef float norm
    for j in range(size):
        column, norm = basis.transposed + j * stride, 0
        for i in range(size):
            column[i] = matrix[i * stride + j]
        start = j // LANES * LANES  # the columns before j are final and may be overwritten
        product(projections, stride, column, 0, 1, matrix + start, stride, 1, size, size - start, False)
        norm = <float>sqrt(projections[j - start]) + FLUSH_THRESHOLD
        for i in range(stride - start):
            projections[i] *= -1 / norm
        for i in range(size):
            column[i] *= 1 / norm
        product(matrix + start, stride, column, 1, 0, projections, stride, size, 1, size - start, True)
        for i in range(size):
            basis.vectors[i * stride + j] = column[i]


cdef void update_basis(Basis basis, const LayerState* state) noexcept nogil:
    """Run one orthogonal iteration. The moment is scaled and shifted, so that a singular one keeps full rank."""
    cdef Py_ssize_t stride = padded(basis.size), i
    cdef float trace = 1e-30
    for i in range(basis.size):
        trace += basis.moment[i * stride + i]
    multiply_matrices(state.update, basis.moment, basis.vectors, basis.size, basis.size, basis.size)
    for i in range(basis.size * stride // LANES):
        at(state.update, 0)[i] = flush_to_zero(at(state.update, 0)[i] * splat(1 / trace)
                                               + at(basis.vectors, 0)[i] * splat(1e-6))
        at(basis.moment, 0)[i] = flush_to_zero(at(basis.moment, 0)[i] * splat(MOMENT_DECAY))
    orthonormalize_columns(basis, state.update, state.scratch)


cdef void init_basis(Basis basis) noexcept:
    cdef Py_ssize_t i
    for i in range(basis.size):
        basis.vectors[i * padded(basis.size) + i] = basis.transposed[i * padded(basis.size) + i] = 1


cdef struct Step:
    const Perceptron* net
    const Py_ssize_t* tiles
    const LayerState* states
    float* workspace  # one for each tile of the batch
    const float* penalty
    Py_ssize_t n_tiles, iteration
    float learning_rate, row_weight


cdef void compute_adam_update(const LayerState* state, Py_ssize_t size, const Step* step) noexcept nogil:
    """Replace the gradient in state.update by the Adam update."""
    cdef float learning_rate = (step.learning_rate * sqrt(1 - pow(SQUARE_DECAY, step.iteration + 1))
                                / (1 - pow(MEAN_DECAY, step.iteration + 1)))
    cdef vec gradient, mean, square
    cdef Py_ssize_t v
    for v in range(size // LANES):
        gradient, mean, square = flush_to_zero(at(state.update, 0)[v]), at(state.mean, 0)[v], at(state.square, 0)[v]
        mean = flush_to_zero(mean + (gradient - mean) * splat(1 - MEAN_DECAY))
        square += (gradient * gradient + splat(1e-24) - square) * splat(1 - SQUARE_DECAY)
        at(state.mean, 0)[v], at(state.square, 0)[v] = mean, square
        at(state.update, 0)[v] = splat(learning_rate) * mean / vsqrt(square)


cdef void rotate_gradient(const LayerState* state, Py_ssize_t units, Py_ssize_t columns, bint inverse) noexcept nogil:
    """Replace G = state.update by L' G R, or by L G R' if `inverse`."""
    cdef size_t n_bytes = units * padded(columns) * sizeof(float)
    if state.left.size:
        multiply_matrices(state.scratch, state.left.vectors if inverse else state.left.transposed, state.update, units,
                          units, columns)
    else:
        memcpy(state.scratch, state.update, n_bytes)
    if state.right.size:
        multiply_matrices(state.update, state.scratch, state.right.transposed if inverse else state.right.vectors,
                          units, columns, columns)
    else:
        memcpy(state.update, state.scratch, n_bytes)


cdef void update_layer(const Step* step, Py_ssize_t index) noexcept nogil:
    cdef const LayerState* state = &step.states[index]
    cdef Layer layer = step.net.layers[index]
    cdef Py_ssize_t units = layer.units, columns = layer.inputs + 1, width = padded(columns), slot, i, j
    cdef float* weights = <float*>layer.weights
    cdef const float* penalty = step.penalty + (layer.weights - step.net.layers[0].weights)
    cdef const float* deltas
    cdef const float* source
    cdef float new_weight
    cdef bint updates_bases = step.iteration < WARMUP_STEPS or step.iteration % BASIS_UPDATE_INTERVAL == 0
    for slot in range(step.n_tiles):
        deltas = step.workspace + slot * step.net.workspace_size + step.net.delta_offsets[index]
        source = get_layer_input(step.net, index, step.tiles[slot], step.workspace + slot * step.net.workspace_size)
        add_tile_outer(state.update, deltas, units, source, columns, slot > 0, state.tile)
        if updates_bases:
            add_tile_outer(state.left.moment, deltas, state.left.size, deltas, state.left.size, True, state.tile)
            add_tile_outer(state.right.moment, source, state.right.size, source, state.right.size, True, state.tile)
    for i in range(units):
        for j in range(columns):
            state.update[i * width + j] = (state.update[i * width + j] * step.row_weight
                                           + penalty[i * columns + j] * weights[i * columns + j])
    rotate_gradient(state, units, columns, False)
    compute_adam_update(state, units * width, step)
    rotate_gradient(state, units, columns, True)
    for i in range(units):
        for j in range(columns):
            new_weight = weights[i * columns + j] - state.update[i * width + j]
            weights[i * columns + j] = 0 if new_weight * new_weight < FLUSH_THRESHOLD else new_weight
    if updates_bases:
        update_basis(state.left, state)
        update_basis(state.right, state)


cdef void backpropagate_tiles(const void* context, Py_ssize_t slot, Py_ssize_t n_threads) noexcept nogil:
    cdef const Step* step = <const Step*>context
    while slot < step.n_tiles:
        run_forward_pass(step.net, step.tiles[slot], step.workspace + slot * step.net.workspace_size)
        run_backward_pass(step.net, step.workspace + slot * step.net.workspace_size)
        slot += n_threads


cdef void update_layers(const void* context, Py_ssize_t index, Py_ssize_t n_threads) noexcept nogil:
    while index < (<const Step*>context).net.n_layers:
        update_layer(<const Step*>context, index)
        index += n_threads


def run_steps(network, float[::1] weights not None, const float[:, :, ::1] inputs not None,
              const float[:, :, ::1] targets not None, const Py_ssize_t[:, ::1] batches not None,
              const float[::1] learning_rates not None, const float[::1] penalty not None, double rows_per_batch,
              float[::1] state not None, Py_ssize_t first_iteration, int n_threads=0):
    """Update `weights` and `state` in place, by one step for each row of `batches`, (n_steps, tiles per batch).

    The objective is (mean loss per row + sum(penalty * weights**2)) / 2. At first_iteration=0, `state` must be
    get_state_size(sizes) zeros. The first four arguments are described in itcore.surrogate.perceptron.
    """
    cdef Perceptron net
    init_perceptron(&net, network, weights, inputs, targets)
    cdef Py_ssize_t n_steps = batches.shape[0], n_tiles = batches.shape[1], iteration, slot, index
    cdef Py_ssize_t state_size = get_state_size(network.sizes)
    if learning_rates.shape[0] != n_steps or penalty.shape[0] != net.n_weights or state.shape[0] != state_size:
        raise ValueError(f"expected {n_steps} learning_rates, {net.n_weights} penalty values and {state_size} states")
    if n_steps * n_tiles == 0 or not 0 <= np.min(batches) <= np.max(batches) < net.n_tiles:
        raise ValueError(f"batches must contain tile indices from 0 to {net.n_tiles - 1}")

    # The caller's state array has no alignment guarantee, so use an aligned copy.
    cdef float[::1] memory = allocate_aligned((state_size + n_tiles * net.workspace_size,), np.float32)
    cdef size_t state_bytes = state.shape[0] * sizeof(float)
    cdef float* workspace = &memory[0]
    cdef LayerState states[LAYER_CAPACITY]
    memcpy(workspace, &state[0], state_bytes)
    for index in range(net.n_layers):
        allocate_layer_state(&states[index], net.layers[index].units, net.layers[index].inputs + 1, &workspace)
        if first_iteration == 0:
            init_basis(states[index].left)
            init_basis(states[index].right)
    for slot in range(n_tiles):
        init_workspace(&net, workspace + slot * net.workspace_size)

    cdef Step step = Step(&net, NULL, &states[0], workspace, &penalty[0], n_tiles, 0, 0, 1 / rows_per_batch)
    cdef double cost = 2.0 * n_tiles * TILE * net.n_weights
    n_threads = max(1, min(n_threads or default_threads(), n_tiles, net.n_weights // MIN_WEIGHTS_PER_THREAD))
    with nogil:
        for iteration in range(n_steps):
            step.tiles, step.learning_rate = &batches[iteration, 0], learning_rates[iteration]
            step.iteration = first_iteration + iteration
            share_out(backpropagate_tiles, &step, n_threads, cost)
            share_out(update_layers, &step, n_threads, cost)
    memcpy(&state[0], &memory[0], state_bytes)
