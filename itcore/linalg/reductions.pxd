# Float64 sums over whole vectors.

from itcore.simd.vec cimport DLANES, dsplat, dvec


cdef inline double sum_lanes(dvec vector) noexcept nogil:
    cdef double total = (<double*>&vector)[0]
    cdef Py_ssize_t lane
    for lane in range(1, DLANES):
        total += (<double*>&vector)[lane]
    return total


cdef inline double compute_padded_dot(const double* a, const double* b, Py_ssize_t count) noexcept nogil:
    """Return the dot product, with `count` rounded up to whole vectors."""
    cdef dvec sums = dsplat(0)
    cdef Py_ssize_t v
    for v in range((count + DLANES - 1) // DLANES):
        sums += (<const dvec*>a)[v] * (<const dvec*>b)[v]
    return sum_lanes(sums)
