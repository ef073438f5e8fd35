# Float64 arithmetic that is accurate to rounding, so that finite differences of a prediction are meaningful.

from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from itcore.simd.vec cimport DLANES, dsplat, dvec

cdef enum:
    MAX_EXPONENT = 80  # e to its negative is negligible, and products of a few such values are not subnormal
    STRIP_ROWS = 4
    STRIP_VECTORS = 2


cdef inline double compute_exp(double x) noexcept nogil:
    """Return e**x for |x| < 700. It has no branches, so loops over it are vectorized."""
    cdef double shift = 6755399441056767.0  # adding 1.5 * 2^52 rounds to an integer, and 1023 is the exponent's bias
    cdef double rounded = x * 1.4426950408889634 + shift, power = rounded - shift, scale
    cdef double r = (x - power * 0.693147180369123816490) - power * 1.90821492927058770002e-10, square = r * r
    cdef double even = 1.0 / 40320 + square * (1.0 / 3628800 + square * (1.0 / 479001600))
    cdef double odd = 1.0 / 5040 + square * (1.0 / 362880 + square * (1.0 / 39916800))
    cdef uint64_t bits
    even = 0.5 + square * (1.0 / 24 + square * (1.0 / 720 + square * even))
    odd = 1 + square * (1.0 / 6 + square * (1.0 / 120 + square * odd))
    memcpy(&bits, &rounded, 8)
    bits <<= 52
    memcpy(&scale, &bits, 8)
    return (1 + (r * odd + square * even)) * scale


cdef inline void clip_above(double* values, Py_ssize_t count, double limit) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        values[i] = values[i] if values[i] < limit else limit


cdef inline void activate_row(double* values, Py_ssize_t count, bint silu, double* scratch) noexcept nogil:
    """Replace each x by x * sigmoid(x) if `silu`, else by sigmoid(x). `scratch` holds `count` doubles."""
    cdef Py_ssize_t i
    for i in range(count):
        scratch[i] = -values[i] if values[i] < MAX_EXPONENT else -<double>MAX_EXPONENT
    clip_above(scratch, count, MAX_EXPONENT)
    if silu:
        for i in range(count):
            values[i] /= 1 + compute_exp(scratch[i])
    else:
        for i in range(count):
            values[i] = 1 / (1 + compute_exp(scratch[i]))


cdef inline void multiply_strip(double* c, Py_ssize_t c_step, const double* a, Py_ssize_t a_row, Py_ssize_t a_column,
                                const double* b, Py_ssize_t b_step, Py_ssize_t depth, const int n_rows,
                                const int n_vectors, double weight) noexcept nogil:
    """Add weight * A B to an (n_rows, n_vectors) block of C. If `weight` is 0, set the block to A B."""
    cdef dvec sums[STRIP_ROWS * STRIP_VECTORS]
    cdef Py_ssize_t row, k, v
    for v in range(n_rows * n_vectors):
        sums[v] = dsplat(0)
    for k in range(depth):
        for row in range(n_rows):
            for v in range(n_vectors):
                sums[row * n_vectors + v] += dsplat(a[row * a_row + k * a_column]) * (<const dvec*>(b + k * b_step))[v]
    for row in range(n_rows):
        for v in range(n_vectors):
            if weight:
                (<dvec*>(c + row * c_step))[v] += dsplat(weight) * sums[row * n_vectors + v]
            else:
                (<dvec*>(c + row * c_step))[v] = sums[row * n_vectors + v]


cdef inline Py_ssize_t pad_to_strips(Py_ssize_t count) noexcept nogil:
    return (count + STRIP_VECTORS * DLANES - 1) // (STRIP_VECTORS * DLANES) * STRIP_VECTORS * DLANES


cdef inline void multiply_matrices(double* c, Py_ssize_t c_step, const double* a, Py_ssize_t a_step, const double* b,
                                   Py_ssize_t n_rows, Py_ssize_t depth, Py_ssize_t width) noexcept nogil:
    """C = A B for A (n_rows, depth) and contiguous B (depth, width). `width` is padded to strips; sums run in order."""
    cdef Py_ssize_t n_blocked_rows = n_rows - n_rows % STRIP_ROWS, column = 0, strip, row
    while column < width:
        for strip in range(n_rows // STRIP_ROWS):
            row = strip * STRIP_ROWS
            multiply_strip(c + row * c_step + column, c_step, a + row * a_step, a_step, 1, b + column, width, depth,
                           STRIP_ROWS, STRIP_VECTORS, 0)
        column += STRIP_VECTORS * DLANES
    for row in range(n_blocked_rows, n_rows):
        column = 0
        while column + STRIP_ROWS * STRIP_VECTORS * DLANES <= width:
            multiply_strip(c + row * c_step + column, 0, a + row * a_step, 0, 1, b + column, width, depth, 1,
                           STRIP_ROWS * STRIP_VECTORS, 0)
            column += STRIP_ROWS * STRIP_VECTORS * DLANES
        while column < width:
            multiply_strip(c + row * c_step + column, 0, a + row * a_step, 0, 1, b + column, width, depth, 1,
                           STRIP_VECTORS, 0)
            column += STRIP_VECTORS * DLANES
