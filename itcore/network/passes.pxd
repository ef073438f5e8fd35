from itcore.layers cimport Layer
from itcore.network.decoder cimport Decoder
from itcore.network.gauss_newton cimport SearchOptions
from itcore.optimize.first_order cimport LineSearchStep

cdef enum PassType:
    LBFGS          # try an L-BFGS step; `state` holds the last accepted latent variables, then their part of the basis
    DESCENT        # move the latent variables down their gradient
    RPROP          # move them by RPROP; `state` holds their step sizes and previous gradients
    OPTIMIZE       # optimise them into `state`, and compute the gradient with them eliminated
    SCHUR_PRODUCT  # multiply `direction` by the Gauss-Newton matrix with them eliminated


cdef struct Span:
    const float* basis  # (n_outputs, decoder.n_outputs), orthonormal; NULL if no tile is compressed
    Decoder decoder     # Job.decoder in the span
    Decoder direction   # Job.direction in the span
    Layer off_span      # the rest of Job.direction's output layer


cdef struct Job:
    PassType pass_type
    Decoder decoder
    Decoder direction  # for OPTIMIZE, the last accepted network
    Span span
    const float* targets
    const float* row_weights
    float* latent
    float* state
    Py_ssize_t n_anchored
    float rate  # the learning rate; for LBFGS, latent_scale
    LineSearchStep trial
    SearchOptions options


cdef inline Py_ssize_t count_extra_sums(const Job* job) noexcept nogil:
    cdef Py_ssize_t width = job.decoder.output_layer.inputs + 1
    if job.pass_type == LBFGS:
        return 3 * (2 * job.trial.memory + 1)
    return 2 * width * width if job.pass_type >= OPTIMIZE else 0


cdef Py_ssize_t get_pass_scratch_size(const Job* job) noexcept nogil
cdef void train_range(const void* context, Py_ssize_t start, Py_ssize_t stop, float* scratch,
                      double* total) noexcept nogil
