"""Distances and covariances between `rows` (n_rows, n_inputs) and `points` (n_points, n_inputs).

The kernels are Matern 5/2 and squared-exponential, for rows and points that are divided by their length scales.
"""

import numpy as np

from libc.string cimport memcpy

from itcore.simd.float64 cimport multiply_strip, pad_to_strips


cdef object transpose_points(points, Py_ssize_t n_inputs):
    """Return points.T, padded to whole strips with copies of the first point."""
    if not points.size or points.shape[1:] != (n_inputs,):
        raise ValueError(f"points have shape {points.shape}; expected at least one row of {n_inputs} inputs")
    transposed = np.empty((n_inputs, pad_to_strips(len(points))))
    transposed[:, :len(points)], transposed[:, len(points):] = points.T, points[:1].T
    return transposed


def compute_squared_distances(rows, points):
    """Return (n_rows, n_points)."""
    cdef const double[:, ::1] left = np.ascontiguousarray(rows, float), right = transpose_points(points, left.shape[1])
    cdef Py_ssize_t n_points = len(points), width = right.shape[1], row, strip
    result = np.empty((left.shape[0], n_points))
    cdef double[:, ::1] distances = result
    cdef double[::1] padded = np.empty(width)
    with nogil:
        for row in range(left.shape[0]):
            for strip in range(width // STRIP_COLUMNS):
                compute_strip_distances(&padded[strip * STRIP_COLUMNS], &left[row, 0], 1,
                                        &right[0, strip * STRIP_COLUMNS], width, left.shape[1], 1)
            memcpy(&distances[row, 0], &padded[0], n_points * sizeof(double))
    return result


def compute_covariance(rows, points, bint is_squared_exponential):
    """Return k(rows, points), (n_rows, n_points)."""
    result = compute_squared_distances(rows, points)
    cdef double[:, ::1] values = result
    cdef Py_ssize_t row
    with nogil:
        for row in range(values.shape[0]):
            apply_kernel(&values[row, 0], values.shape[1], is_squared_exponential, NULL)
    return result


def find_isolated_rows(rows, points, const double[::1] squared_radii not None):
    """Return whether each row has no point within its radius. A row's search ends at the first such point."""
    cdef const double[:, ::1] left = np.ascontiguousarray(rows, float), right = transpose_points(points, left.shape[1])
    if squared_radii.shape[0] != left.shape[0]:
        raise ValueError(f"squared_radii has length {squared_radii.shape[0]}; expected n_rows={left.shape[0]}")
    result = np.empty(left.shape[0], bool)
    cdef unsigned char[::1] is_isolated = result.view(np.uint8)
    cdef double distances[STRIP_COLUMNS]
    cdef Py_ssize_t row, column, j
    cdef bint is_near
    with nogil:
        for row in range(left.shape[0]):
            column, is_near = 0, False
            while column < right.shape[1] and not is_near:
                compute_strip_distances(distances, &left[row, 0], 1, &right[0, column], right.shape[1], left.shape[1],
                                        1)
                for j in range(STRIP_COLUMNS):
                    is_near |= distances[j] <= squared_radii[row]
                column += STRIP_COLUMNS
            is_isolated[row] = not is_near
    return result


cdef inline void add_squared_products(dvec* totals, const double[:, ::1] lower, Py_ssize_t first_row,
                                      const double* strip, const int n_rows) noexcept nogil:
    """Add the squares of n_rows rows of lower @ strip to `totals`. `strip` is (len(lower), STRIP_COLUMNS)."""
    cdef dvec products[STRIP_ROWS * STRIP_VECTORS]
    cdef Py_ssize_t v
    multiply_strip(<double*>products, STRIP_COLUMNS, &lower[first_row, 0], lower.shape[1], 1, strip, STRIP_COLUMNS,
                   first_row + n_rows, n_rows, STRIP_VECTORS, 0)
    for v in range(n_rows * STRIP_VECTORS):
        totals[v % STRIP_VECTORS] += products[v] * products[v]


def compute_explained_variance(rows, const double[:, ::1] points not None, const double[:, ::1] whitening not None,
                               bint is_squared_exponential):
    """Return |whitening @ k(points, row)|^2 for each row. `whitening` (n_points, n_points) is lower triangular."""
    cdef Py_ssize_t n_points = points.shape[0], n_inputs = points.shape[1], block, i
    if not 0 < n_points == whitening.shape[0] == whitening.shape[1] or not n_inputs or rows.shape[1:] != (n_inputs,):
        raise ValueError(f"rows {rows.shape}, points {np.shape(points)} and whitening {np.shape(whitening)} differ")
    padded = np.zeros((pad_to_strips(len(rows)), n_inputs))
    padded[:len(rows)] = rows
    cdef const double[:, :, ::1] strips = padded.reshape(-1, STRIP_COLUMNS, n_inputs).mT.copy()
    cdef double[:, ::1] covariance = np.empty((n_points, STRIP_COLUMNS))
    result = np.zeros(len(padded))
    cdef double[::1] variance = result
    cdef dvec* totals
    with nogil:
        for block in range(strips.shape[0]):
            for i in range(n_points):
                compute_strip_distances(&covariance[i, 0], &points[i, 0], 1, &strips[block, 0, 0], STRIP_COLUMNS,
                                        n_inputs, 1)
            apply_kernel(&covariance[0, 0], n_points * STRIP_COLUMNS, is_squared_exponential, NULL)
            totals = <dvec*>&variance[block * STRIP_COLUMNS]
            for i in range(n_points // STRIP_ROWS):
                add_squared_products(totals, whitening, i * STRIP_ROWS, &covariance[0, 0], STRIP_ROWS)
            for i in range(n_points - n_points % STRIP_ROWS, n_points):
                add_squared_products(totals, whitening, i, &covariance[0, 0], 1)
    return result[:len(rows)]
