from libc.stdint cimport uint64_t

from itcore.layers cimport Layer
from itcore.simd.vec cimport splat, vec
from itcore.tiles cimport at

# Input node i is latent variable i, or its sigmoid, or its cosine if it is circular. The sines follow, in order.

cdef struct Decoder:
    Py_ssize_t n_inputs, n_hidden, n_outputs
    Layer hidden_layer   # has no units if n_hidden is 0; output_layer then reads the input nodes
    Layer output_layer
    bint sigmoid_inputs
    const float* low     # a sigmoid output is low + span * sigmoid; NULL for linear outputs
    const float* span
    uint64_t circular    # bit i is set if latent variable i is an angle

cdef struct DecoderTiles:  # the scratch tiles of one pass, with their column counts
    float* nodes           # n_nodes + 1: input activations, then ones
    float* features        # n_features + 1: the output layer's inputs, then ones
    float* output_sigmoid  # n_outputs; for sigmoid outputs only
    float* residuals       # n_outputs: the outputs, until compute_residuals subtracts the targets
    float* deltas          # n_features
    float* jacobian        # n_inputs * n_outputs, input-major
    float* cholesky        # n_inputs * n_inputs: the factor of each row's normal matrix
    float* neg_gradient    # n_nodes, of which n_inputs hold minus the gradient of half the loss
    float* step            # n_inputs


cdef class Shape:
    cdef readonly Py_ssize_t n_inputs, n_nodes, n_hidden, n_outputs, n_weights
    cdef Decoder decoder
    cdef const float[:, ::1] output_range
    cdef Decoder bind_decoder(self, const float[::1] weights) except *


cdef inline bint is_circular(const Decoder* decoder, Py_ssize_t i) noexcept nogil:
    return i < 64 and decoder.circular >> i & 1


cdef inline Py_ssize_t count_hidden_weights(const Decoder* decoder) noexcept nogil:
    return decoder.n_hidden * (decoder.hidden_layer.inputs + 1)


cdef inline vec get_prior(const Decoder* decoder, float prior, Py_ssize_t i) noexcept nogil:
    """Return the precision of latent variable i's Gaussian prior. An angle's prior is uniform."""
    return splat(0 if is_circular(decoder, i) else prior)


cdef inline vec compute_penalty(const Decoder* decoder, float prior, const float* x, Py_ssize_t v) noexcept nogil:
    cdef vec total = splat(0)
    cdef Py_ssize_t i
    for i in range(decoder.n_inputs):
        total += get_prior(decoder, prior, i) * at(x, i)[v] * at(x, i)[v]
    return total


cdef Decoder bind_weights(Decoder decoder, const float* weights) noexcept nogil
cdef Py_ssize_t get_decoder_scratch_size(const Decoder* decoder) noexcept nogil
cdef DecoderTiles allocate_decoder_tiles(const Decoder* decoder, float** scratch) noexcept nogil
cdef void decode(const Decoder* decoder, const DecoderTiles* tiles, const float* x, Py_ssize_t n_rows) noexcept nogil
cdef void compute_residuals(const Decoder* decoder, const DecoderTiles* tiles, const float* targets, Py_ssize_t n_rows,
                            vec* errors) noexcept nogil
cdef void multiply_output_derivative(const Decoder* decoder, const DecoderTiles* tiles, float* tile,
                                     Py_ssize_t n_rows) noexcept nogil
cdef void backpropagate_nodes(const Decoder* decoder, const DecoderTiles* tiles, float* gradients,
                              Py_ssize_t n_rows) noexcept nogil
cdef void zero_missing(const Decoder* decoder, const float* targets, float* tile, Py_ssize_t n_rows) noexcept nogil
cdef void compute_jacobian(const Decoder* decoder, const DecoderTiles* tiles, const float* targets,
                           Py_ssize_t n_rows) noexcept nogil
cdef void factor_normal_matrix(const Decoder* decoder, const DecoderTiles* tiles, Py_ssize_t n_rows, float prior,
                               const float* damping) noexcept nogil
cdef void solve_lower(const float* cholesky, Py_ssize_t order, float* tile, Py_ssize_t stride,
                      Py_ssize_t n_rows) noexcept nogil
cdef void solve_normal_equations(const float* cholesky, Py_ssize_t order, float* tile, Py_ssize_t n_rows) noexcept nogil
