# Cholesky factorization M = L D L' of a symmetric matrix whose nonzeros lie in an envelope around the diagonal.
#
# Column i stores rows i .. i + heights[i] - 1 from values[offsets[i]], followed by DLANES zeros, so that loops run on
# whole vectors. i + heights[i] must not decrease with i: L then has no nonzero outside the envelope.

from itcore.linalg.reductions cimport compute_padded_dot, sum_lanes
from itcore.simd.vec cimport DLANES, dsplat, dvec

cdef struct Envelope:
    Py_ssize_t size
    Py_ssize_t* heights
    Py_ssize_t* offsets
    double* values


cdef inline double* get_column(const Envelope* matrix, Py_ssize_t column) noexcept nogil:
    return matrix.values + matrix.offsets[column]


cdef inline void eliminate_columns(Envelope* matrix, Py_ssize_t first, Py_ssize_t last,
                                   double min_pivot) noexcept nogil:
    """Overwrite columns first .. last - 1 with L, and their diagonal with 1 / D.

    The later columns then hold the Schur complement.
    """
    cdef Py_ssize_t i, k, v, height
    cdef double* column
    cdef double inverse
    for i in range(first, last):
        column, height = get_column(matrix, i), matrix.heights[i]
        inverse = 1 / max(column[0], min_pivot)
        # Vectors are the outer loop: a few long loops are predicted better than many short ones.
        for v in range((height + DLANES - 2) // DLANES):
            for k in range(1, height - v * DLANES):
                (<dvec*>get_column(matrix, i + k))[v] -= dsplat(column[k] * inverse) * (<dvec*>(column + k))[v]
        column[0] = inverse
        for k in range(1, height):
            column[k] *= inverse


cdef inline double solve_factorized(const Envelope* factor, double* x) noexcept nogil:
    """Overwrite x with M^-1 x, and return the largest term of the sum x' M^-1 x.

    x needs DLANES finite values after its end.
    """
    cdef Py_ssize_t i, k
    cdef const double* column
    cdef double value, largest = 0
    # Scalar loops: a vector load that overlaps the previous iteration's store would stall.
    for i in range(factor.size):
        column, value = get_column(factor, i), x[i]
        for k in range(1, factor.heights[i]):
            x[i + k] -= column[k] * value
        x[i] = value * column[0]
        largest = max(largest, value * x[i])
    for i in range(factor.size - 1, -1, -1):
        column = get_column(factor, i)
        if factor.heights[i] > 1:
            x[i] -= column[1] * x[i + 1] + compute_padded_dot(column + 2, x + i + 2, factor.heights[i] - 2)
    return largest


cdef inline void invert_factorized(Envelope* factor, Py_ssize_t first, double* scratch) noexcept nogil:
    """Overwrite the columns from `first` with those entries of M^-1 that lie in the envelope (Takahashi's recurrence).

    `scratch` holds (DLANES + 1) * (the largest height + DLANES) doubles.
    """
    cdef Py_ssize_t i, k, v, height, n_vectors
    cdef double* column
    cdef dvec* row_products
    cdef dvec sums, entries, factors
    cdef double diagonal, value
    for i in range(factor.size - 1, first - 1, -1):
        column, height = get_column(factor, i), factor.heights[i]
        n_vectors = (height + DLANES - 1) // DLANES
        row_products = <dvec*>scratch + n_vectors
        for k in range(1, height):
            row_products[k] = dsplat(0)
        # A symmetric product from the lower triangle. Indices are those of `column`, so a vector that starts above the
        # diagonal of a later column reads the zeros that end the column before it.
        for v in range(n_vectors):
            sums, factors = dsplat(0), (<dvec*>column)[v]
            for k in range(1, min(height, (v + 1) * DLANES)):
                entries = (<dvec*>(get_column(factor, i + k) - k))[v]
                sums += dsplat(column[k]) * entries
                row_products[k] += factors * entries
            (<dvec*>scratch)[v] = sums
        diagonal = column[0]
        for k in range(1, height):
            value = scratch[k] + sum_lanes(row_products[k]) - column[k] * get_column(factor, i + k)[0]
            diagonal += column[k] * value
            column[k] = -value
        column[0] = diagonal
