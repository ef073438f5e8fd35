cimport cython
from libc.math cimport fabs

from itcore.simd.vec cimport DLANES, dsplat, dvec


@cython.final
cdef class Precision:
    cdef readonly Py_ssize_t size
    cdef const double* matrix  # padded with zeros to whole vectors, in both directions
    cdef const double* triangle  # the lower one, in the order in which `multiply_symmetric` reads it
    cdef const double* diagonal
    cdef list arrays


@cython.final
cdef class Sweep:
    cdef Py_ssize_t width        # the variables, rounded up to whole vectors
    cdef Py_ssize_t count        # toggles since `start_row`
    cdef double distance
    cdef const double* matrix    # of the Precision
    cdef const double* triangle
    cdef const double* initial_diagonal
    cdef double* weighted_residual
    cdef double* diagonal
    cdef double* updates         # (count, width): the swept matrix is matrix - sum of weight * update update^T
    cdef double* weights
    cdef double* factors
    cdef list arrays

    cdef void start_row(self, const double* residual, Py_ssize_t n_sensors) noexcept nogil
    cdef void toggle_sensor(self, Py_ssize_t sensor) noexcept nogil


cdef double* allocate_matrix(list owner, Py_ssize_t rows, Py_ssize_t width, object values=*) except NULL


cdef inline Py_ssize_t get_padded_size(Py_ssize_t count) noexcept nogil:
    return (count + DLANES - 1) // DLANES * DLANES


cdef inline void compute_conditionals(const double* values, const double* weighted_residual, const double* diagonal,
                                      const double* swept_diagonal, Py_ssize_t n_sensors, float* means,
                                      float* variances) noexcept nogil:
    """Read a Sweep: each value's mean and variance given the others. The variance of a swept sensor is negated."""
    cdef Py_ssize_t j
    cdef double variance, own
    cdef bint is_swept
    for j in range(n_sensors):
        own, is_swept = diagonal[j], swept_diagonal[j] < 0
        variance = 1 / (own if own > 1e-9 else 1e-9)
        means[j] = <float>(values[j] - weighted_residual[j] * (1 if is_swept else variance))
        variances[j] = <float>(-fabs(own) if is_swept else variance)


# The widths below are whole vectors.

cdef inline void add_scaled(double* total, double factor, const double* a, Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(width // DLANES):
        (<dvec*>total)[i] = (<dvec*>total)[i] + factor * (<const dvec*>a)[i]


cdef inline void add_block_product(dvec* out, const dvec* start, const double* factors, const dvec* rows,
                                   Py_ssize_t at, Py_ssize_t count, Py_ssize_t stride, int block) noexcept nogil:
    # Two sets of sums, for even and odd rows, halve the chain of additions that each must wait for.
    cdef dvec even[6]
    cdef dvec odd[6]
    cdef Py_ssize_t i, k
    rows += at
    for i in range(block):
        even[i] = dsplat(0) if start == NULL else start[at + i]
        odd[i] = factors[0] * rows[i] if count % 2 else dsplat(0)
    for k in range(count % 2, count, 2):
        for i in range(block):
            even[i] = even[i] + factors[k] * rows[k * stride + i]
            odd[i] = odd[i] + factors[k + 1] * rows[(k + 1) * stride + i]
    for i in range(block):
        out[at + i] = even[i] + odd[i]


cdef inline void add_row_product(double* out, const double* start, const double* factors, const double* rows,
                                 Py_ssize_t count, Py_ssize_t stride, Py_ssize_t width) noexcept nogil:
    """out = start + factors @ rows"""
    cdef Py_ssize_t done = 0, left = width // DLANES
    stride //= DLANES
    while left - done >= 6:
        add_block_product(<dvec*>out, <const dvec*>start, factors, <const dvec*>rows, done, count, stride, 6)
        done += 6
    if left - done >= 3:
        add_block_product(<dvec*>out, <const dvec*>start, factors, <const dvec*>rows, done, count, stride, 3)
        done += 3
    if left - done == 2:
        add_block_product(<dvec*>out, <const dvec*>start, factors, <const dvec*>rows, done, count, stride, 2)
    elif left - done == 1:
        add_block_product(<dvec*>out, <const dvec*>start, factors, <const dvec*>rows, done, count, stride, 1)


cdef inline void multiply_rows(
    double* out, const double* factors, const double* rows, Py_ssize_t count, Py_ssize_t stride, Py_ssize_t width
) noexcept nogil:
    add_row_product(out, NULL, factors, rows, count, stride, width)
