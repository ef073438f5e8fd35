from itcore.layers cimport Layer
from itcore.simd.vec cimport sigmoid, splat, vec

cdef enum:
    LAYER_CAPACITY = 32

cdef struct Perceptron:  # borrows its arrays; the offsets index a workspace of workspace_size floats
    Py_ssize_t n_layers, n_weights, n_targets, n_tiles, max_width, workspace_size
    Layer layers[LAYER_CAPACITY]
    Py_ssize_t activation_offsets[LAYER_CAPACITY]
    Py_ssize_t delta_offsets[LAYER_CAPACITY]
    Py_ssize_t scratch_offset
    Layer fixed_layer  # the decoder; units == 0 if there is none
    bint silu, sigmoid_output
    bint has_row_weights  # in a column after the targets
    const float* loss_weights
    const float* inputs
    const float* targets

cdef int init_perceptron(Perceptron* net, object network, const float[::1] weights, const float[:, :, ::1] inputs,
                         const float[:, :, ::1] targets) except -1
cdef void init_workspace(const Perceptron* net, float* workspace) noexcept nogil
cdef double run_forward_pass(const Perceptron* net, Py_ssize_t tile, float* workspace) noexcept nogil
cdef void run_backward_pass(const Perceptron* net, float* workspace) noexcept nogil
cdef const float* get_layer_input(const Perceptron* net, Py_ssize_t layer, Py_ssize_t tile,
                                  const float* workspace) noexcept nogil


cdef inline vec apply_activation(vec x, bint silu, vec* derivative) noexcept nogil:
    """Return x * sigmoid(x) if `silu`, else sigmoid(x), and store its derivative."""
    cdef vec gate = sigmoid(x), value = x * gate if silu else gate
    derivative[0] = value * (splat(1) - gate) + (gate if silu else splat(0))
    return value
