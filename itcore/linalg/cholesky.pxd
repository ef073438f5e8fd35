# Cholesky factorization A = U'U in float64. Matrices are row-major; only their upper triangles are used. The factor
# stores 1 / U[i, i] on its diagonal, so that a solve needs no division. From about 20 rows, `factorize_blocked` in
# itcore.linalg.dense is faster.

from libc.math cimport sqrt

from itcore.simd.vec cimport DLANES, dsplat, dvec


cdef inline double compute_dot(const double* a, const double* b, Py_ssize_t count) noexcept nogil:
    cdef dvec even = dsplat(0), odd = dsplat(0)
    cdef double total = 0
    cdef Py_ssize_t i
    for i in range(count - count % (2 * DLANES), count):
        total += a[i] * b[i]
    if count < 2 * DLANES:
        return total
    for i in range(count // (2 * DLANES)):
        even += (<const dvec*>a)[2 * i] * (<const dvec*>b)[2 * i]
        odd += (<const dvec*>a)[2 * i + 1] * (<const dvec*>b)[2 * i + 1]
    even += odd
    for i in range(DLANES):
        total += (<double*>&even)[i]
    return total


cdef inline void eliminate_rows(double* row, const double* multipliers, Py_ssize_t n_rows, Py_ssize_t row_step,
                                Py_ssize_t count) noexcept nogil:
    """From `count` values at `row`, subtract the `n_rows` rows above them, times the column above `multipliers`."""
    cdef Py_ssize_t k, j
    cdef double multiplier
    for k in range(-n_rows, 0):
        multiplier = multipliers[k * row_step]
        for j in range(count):
            row[j] -= multiplier * row[k * row_step + j]


cdef inline void scale_values(double* values, Py_ssize_t count, double multiplier) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(count):
        values[j] *= multiplier


cdef inline void factorize_cholesky(double* matrix, Py_ssize_t size, const double* reference) noexcept nogil:
    """Overwrite `matrix` (size, size) with its factor.

    Pivot i is at least 1e-15 * reference[i, i], which keeps the factor finite if rounding makes `matrix` indefinite.
    """
    cdef double* pivot
    cdef Py_ssize_t i
    for i in range(size):
        pivot = matrix + i * size + i
        eliminate_rows(pivot, pivot, i, size, size - i)
        pivot[0] = 1 / sqrt(max(pivot[0], 1e-15 * reference[i * size + i]))
        scale_values(pivot + 1, size - i - 1, pivot[0])


cdef inline void solve_cholesky(const double* factor, Py_ssize_t size, double* x) noexcept nogil:
    """Overwrite the right-hand side `x` (size,) with the solution. `factor` is (size, size)."""
    cdef Py_ssize_t i, j
    cdef const double* row
    cdef double value
    for i in range(size):
        row = factor + i * size
        x[i] = value = x[i] * row[i]
        for j in range(i + 1, size):
            x[j] -= value * row[j]
    for i in reversed(range(size)):
        row = factor + i * size
        x[i] = (x[i] - compute_dot(row + i + 1, x + i + 1, size - i - 1)) * row[i]
