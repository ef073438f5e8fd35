# Squared distances, and the kernels as functions of one, which rounding can have made negative, infinite or NaN.
# Each step is a loop of its own, because the processor overlaps short dependency chains better than long ones.

from libc.math cimport fabs, sqrt

from itcore.simd.vec cimport DLANES, dsplat, dvec, less, splat, vabs, vec, vexp, vsqrt, where
from itcore.simd.float64 cimport MAX_EXPONENT, STRIP_ROWS, STRIP_VECTORS, clip_above, compute_exp

cdef enum:
    MAX_EXPONENT_FLOAT32 = 30
    STRIP_COLUMNS = STRIP_VECTORS * DLANES


cdef inline void compute_strip_distances(double* distances, const double* rows, Py_ssize_t input_step,
                                         const double* columns, Py_ssize_t stride, Py_ssize_t n_inputs,
                                         const int n_rows) noexcept nogil:
    """Set (n_rows, STRIP_COLUMNS) squared distances. Input k of row i is rows[k * input_step + i].

    `columns` is (n_inputs, STRIP_COLUMNS). Its rows, and those of `distances`, are `stride` apart.
    """
    cdef dvec sums[STRIP_ROWS * STRIP_VECTORS]
    cdef dvec difference
    cdef Py_ssize_t k, i, v
    for v in range(n_rows * STRIP_VECTORS):
        sums[v] = dsplat(0)
    for k in range(n_inputs):
        for i in range(n_rows):
            for v in range(STRIP_VECTORS):
                difference = dsplat(rows[k * input_step + i]) - (<const dvec*>(columns + k * stride))[v]
                sums[i * STRIP_VECTORS + v] += difference * difference
    for i in range(n_rows):
        for v in range(STRIP_VECTORS):
            (<dvec*>(distances + i * stride))[v] = sums[i * STRIP_VECTORS + v]


cdef inline void apply_kernel(double* values, Py_ssize_t count, bint is_squared_exponential,
                              double* derivatives) noexcept nogil:
    """Replace squared distances by the kernel k. Unless NULL, `derivatives` gets -2 dk / d(squared distance)."""
    cdef Py_ssize_t i
    cdef double distance, decay, limit = MAX_EXPONENT * MAX_EXPONENT / 5.0
    if is_squared_exponential:
        clip_above(values, count, 2 * MAX_EXPONENT)
        for i in range(count):
            values[i] = compute_exp(-0.5 * values[i])
        if derivatives:
            for i in range(count):
                derivatives[i] = values[i]
        return
    clip_above(values, count, limit)
    for i in range(count):
        values[i] = sqrt(5 * fabs(values[i]))
    if derivatives:
        for i in range(count):
            distance, decay = values[i], compute_exp(-values[i])
            derivatives[i] = 5.0 / 3 * (1 + distance) * decay
            values[i] = (1 + distance * (1 + distance * (1.0 / 3))) * decay
    else:
        for i in range(count):
            values[i] = (1 + values[i] * (1 + values[i] * (1.0 / 3))) * compute_exp(-values[i])


cdef inline void apply_kernel_float32(vec* values, Py_ssize_t count, bint is_squared_exponential) noexcept nogil:
    cdef Py_ssize_t i
    cdef vec value, limit = splat(MAX_EXPONENT_FLOAT32)
    for i in range(count):
        value = splat(0.5) * vabs(values[i]) if is_squared_exponential else vsqrt(splat(5) * vabs(values[i]))
        values[i] = where(less(value, limit), value, limit)
    if is_squared_exponential:
        for i in range(count):
            values[i] = vexp(-values[i])
    else:
        for i in range(count):
            values[i] = (splat(1) + values[i] * (splat(1) + values[i] * splat(1.0 / 3))) * vexp(-values[i])
