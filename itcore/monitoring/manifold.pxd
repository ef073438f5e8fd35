cimport cython

from itcore.linalg.sweep cimport Sweep


cdef enum Initialization:  # of the latent variables
    CURRENT
    ENCODER   # needs a plausible value for every sensor
    CODEBOOK


@cython.final
cdef class Manifold:
    cdef Sweep sweep
    cdef Py_ssize_t n_sensors, n_features, n_latent, n_vectors
    cdef Py_ssize_t sensor_width, feature_width, codebook_width
    cdef Py_ssize_t n_gram_updates  # toggles that `gram` and `codebook_costs` have taken in
    cdef Py_ssize_t n_codebook_updates

    # What `optimize_latent` finds, read as on a Sweep.
    cdef double* weighted_residual
    cdef double* diagonal
    cdef double distance

    cdef double* offset
    cdef double* input_weights   # (n_latent + 1, feature_width); the last row is the bias
    cdef double* encoder         # (n_latent, sensor_width)
    cdef double* encoder_bias
    cdef double* codebook        # (n_vectors, n_latent)
    cdef double* codebook_features  # (n_features, codebook_width)
    cdef double* initial_codebook_costs
    cdef double* codebook_costs
    cdef double* codebook_scratch
    cdef double* gram            # (n_features, feature_width): one of the next two
    cdef double* initial_gram
    cdef double* swept_gram
    cdef double* residual
    cdef double* latent          # n_latent, then a one for the bias
    cdef double* previous_latent
    cdef double* gradient
    cdef double* step
    cdef double* curvature       # (n_latent, n_latent), upper triangle
    cdef double* factor          # of the curvature: see itcore/linalg/cholesky.pxd
    cdef double* features
    cdef double* feature_gradient
    cdef double* jacobian        # (n_latent, feature_width)
    cdef double* scratch
    cdef float* sums
    cdef list arrays

    cdef void start_row(self, const double* row) noexcept nogil
    cdef void optimize_latent(self, Initialization initialization) noexcept nogil
    cdef bint is_nearly_linear(self, double reduction) noexcept nogil
    cdef void initialize_from_codebook(self) noexcept nogil
    cdef double compute_distance(self) noexcept nogil
    cdef double compute_step(self) noexcept nogil
    cdef void multiply_cross_block(self, const double* features) noexcept nogil
