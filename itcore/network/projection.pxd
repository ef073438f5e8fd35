from itcore.network.decoder cimport Decoder
from itcore.network.gauss_newton cimport SearchOptions

cdef enum OutputType:
    LATENT, OUTPUTS, JACOBIAN, LATENT_AND_ERRORS, HOLDOUT_ERRORS

cdef struct Manifold:
    Decoder whole
    Decoder compact               # `whole` in the span of its output weights, which suffices for a complete row
    const float* basis            # (compact.n_outputs, whole.n_outputs); NULL if there is no smaller span
    const float* codebook         # (codebook_size, n_inputs)
    const float* distance_terms   # a column per codebook vector: -2 times its compact outputs, then their squared norm
    const float* squared_outputs  # a column per codebook vector: its outputs, squared
    const float* non_constant     # (n_outputs,): 1 if the output depends on the latent variables
    Py_ssize_t codebook_size
    bint linear                   # if so, `basis` is the weights' pseudo-inverse, and a complete row needs no search
    SearchOptions options


cdef class Projector:
    cdef Manifold manifold
    cdef object arrays
    cdef const double[::1] centre, scale, inverse_scale, load_centre, jacobian_centre, jacobian_scale
    cdef object retain_array(self, array)
    cdef const float* retain_pointer(self, array) except NULL
    cdef object run_job(self, source, out, OutputType output_type, const float* per_output, int n_threads,
                        float tolerance=*)


cdef Py_ssize_t get_projection_scratch_size(const Manifold* manifold) noexcept nogil
cdef bint project_rows(const Manifold* manifold, const float* targets, Py_ssize_t n_rows, float* x,
                       float* scratch) noexcept nogil
