"""Dense float64 linear algebra without the GIL. Only a product's left factor may be a transposed view."""

import numpy as np

from libc.math cimport sqrt
from libc.string cimport memcpy, memset

from itcore.linalg.cholesky cimport compute_dot, eliminate_rows, scale_values, solve_cholesky
from itcore.simd.float64 cimport STRIP_ROWS, STRIP_VECTORS, multiply_strip
from itcore.simd.vec cimport DLANES


cdef inline void multiply_columns(Block c, double weight, Block a, Block b, Py_ssize_t column,
                                  const int n_vectors) noexcept nogil:
    cdef Py_ssize_t row = 0
    while row + STRIP_ROWS <= c.n_rows:
        multiply_strip(get_row(c, row) + column, c.row_step, get_row(a, row), a.row_step, a.column_step,
                       b.data + column, b.row_step, b.n_rows, STRIP_ROWS, n_vectors, weight)
        row += STRIP_ROWS
    for row in range(row, c.n_rows):
        multiply_strip(get_row(c, row) + column, 0, get_row(a, row), 0, a.column_step, b.data + column, b.row_step,
                       b.n_rows, 1, n_vectors, weight)


cdef void add_product(Block c, double weight, Block a, Block b) noexcept nogil:
    """C += weight * A B. A `weight` of 0 sets C = A B."""
    cdef Py_ssize_t column = 0, row, k
    cdef double total
    while column + STRIP_VECTORS * DLANES <= c.n_columns:
        multiply_columns(c, weight, a, b, column, STRIP_VECTORS)
        column += STRIP_VECTORS * DLANES
    if column + DLANES <= c.n_columns:
        multiply_columns(c, weight, a, b, column, 1)
        column += DLANES
    for column in range(column, c.n_columns):
        for row in range(c.n_rows):
            total = 0
            for k in range(b.n_rows):
                total += get_row(a, row)[k * a.column_step] * get_row(b, k)[column]
            get_row(c, row)[column] = get_row(c, row)[column] + weight * total if weight else total


cdef void set_product(Block c, Block a, Block b) noexcept nogil:
    add_product(c, 0, a, b)


cdef bint factorize_blocked(Block matrix) noexcept nogil:
    """Overwrite [A B] with [U X], where A = U'U is square and U'X = B. Return whether A is positive definite.

    U is stored as in cholesky.pxd, and has a non-finite diagonal on failure. Entries just below it are overwritten too.
    """
    cdef Py_ssize_t step = matrix.row_step, first = 0, height, start, width, i
    cdef double* row
    cdef double multiplier
    cdef bint is_definite = True
    while first < matrix.n_rows:
        height, start = min(<Py_ssize_t>STRIP_ROWS, matrix.n_rows - first), first - first % (STRIP_VECTORS * DLANES)
        width = matrix.n_columns - start  # from a whole strip, so that strips do not straddle cache lines
        add_product(view_block(get_row(matrix, first) + start, height, width, step), -1,
                    transpose_block(view_block(matrix.data + first, first, height, step)),
                    view_block(matrix.data + start, first, width, step))
        for i in range(first, first + height):
            row = get_row(matrix, i)
            eliminate_rows(row + start, row + i, i - first, step, width)
            is_definite &= row[i] > 0
            multiplier = 1 / sqrt(row[i])
            scale_values(row + start, width, multiplier)
            row[i] = multiplier
        first += height
    return is_definite


cdef void invert_factor(Block factor, double* inverse) noexcept nogil:
    """Set the lower triangular `inverse` to that of U'. It has the layout of `factor`, whose size is whole strips."""
    cdef Py_ssize_t step = factor.row_step, first, column, i
    cdef double* row
    for i in range(factor.n_rows):
        memset(inverse + i * step, 0, factor.n_rows * sizeof(double))
        inverse[i * step + i] = 1
    for i in range(factor.n_rows):
        first, column, row = i - i % STRIP_ROWS, 0, inverse + i * step
        while i == first and column < first:  # the rows above `column` are zero there
            multiply_strip(row + column, step, get_row(factor, column) + first, 1, step,
                           inverse + column * step + column, step, first - column, STRIP_ROWS, STRIP_VECTORS, -1)
            column += STRIP_VECTORS * DLANES
        eliminate_rows(row, get_row(factor, i) + i, i - first, step, first + STRIP_ROWS)
        scale_values(row, first + STRIP_ROWS, get_row(factor, i)[i])


cdef bint invert_regularized(Block inverse, Block matrix, const double* ridge, double* scratch) noexcept nogil:
    """Invert matrix + diag(ridge) from its upper triangle, if it is positive definite. `scratch` holds one matrix."""
    cdef Py_ssize_t size = matrix.n_rows, i
    cdef Block factor = view_matrix(scratch, size, size)
    for i in range(size):
        memcpy(get_row(factor, i), get_row(matrix, i), size * sizeof(double))
        get_row(factor, i)[i] += ridge[i]
    if not factorize_blocked(factor):
        return False
    for i in range(size):
        memset(get_row(inverse, i), 0, size * sizeof(double))
        get_row(inverse, i)[i] = 1
        solve_cholesky(scratch, size, get_row(inverse, i))
    return True


def invert_gram(const double[:, ::1] gram not None, const double[::1] ridge not None):
    """Return the inverse of gram + diag(ridge); zeros if that is not positive definite."""
    cdef Py_ssize_t size = ridge.shape[0]
    if not 0 < size == gram.shape[0] == gram.shape[1]:
        raise ValueError(f"gram has shape {np.shape(gram)}; expected ({size}, {size}).")
    result = np.zeros((2, size, size))
    cdef double[:, :, ::1] matrices = result
    invert_regularized(view_matrix(&matrices[0, 0, 0], size, size), view_matrix(&gram[0, 0], size, size), &ridge[0],
                       &matrices[1, 0, 0])
    return result[0]


def compute_orthonormal_basis(const double[:, :] matrix not None):
    """Return Q (n_rows, n_columns) of the QR factorization, by Gram-Schmidt. A dependent column gives zeros."""
    result = np.array(matrix.T, order="C")
    cdef double[:, ::1] vectors = result
    cdef Py_ssize_t size = vectors.shape[1], i, j, k, _repeat
    cdef double* vector
    cdef double squared_norm, remainder, multiplier
    with nogil:
        for i in range(vectors.shape[0] if size else 0):
            vector = &vectors[i, 0]
            squared_norm = compute_dot(vector, vector, size)
            for _repeat in range(2):  # the second pass removes the rounding errors of the first
                for j in range(i):
                    multiplier = compute_dot(vector, &vectors[j, 0], size)
                    for k in range(size):
                        vector[k] -= multiplier * vectors[j, k]
            remainder = compute_dot(vector, vector, size)
            scale_values(vector, size, 1 / sqrt(remainder) if remainder > 1e-24 * squared_norm else 0)
    return result.T
