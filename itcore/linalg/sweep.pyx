"""One row's Gaussian residual, with sensors excluded and included again one at a time.

For a residual r with precision P, the weighted residual is w = P r and the distance is r' P r. Excluding sensor j is
the symmetric sweep operator on pivot j, and including it is the inverse. Either is a rank-one update, so the swept
matrix is never formed. After any toggles:

    included sensor   diagonal > 0   its error against the others is w / diagonal, of variance 1 / diagonal
    excluded sensor   diagonal < 0   its error against the others is w, of variance -diagonal

All of it is in float64: excluding one of two collinear sensors cancels six digits.
"""

cimport cython
from libc.math cimport fabs
from libc.string cimport memcpy

from itcore.linalg.reductions cimport compute_padded_dot
from itcore.simd.memory cimport allocate_aligned, copy_aligned
from itcore.simd.vec cimport DLANES, dsplat, dvec

import numpy as np


cdef double* allocate_matrix(list owner, Py_ssize_t rows, Py_ssize_t width, object values=None) except NULL:
    """Return zeros that start on a cache line and live as long as `owner`, with `values` at the top left."""
    matrix = allocate_aligned((max(rows, 1), max(width, 1)), np.float64)
    cdef double[:, ::1] view = matrix
    owner.append(matrix)
    if values is not None:
        values = np.atleast_2d(values)
        matrix[:len(values), :values.shape[1]] = values
    return &view[0, 0]


cdef inline void multiply_symmetric(double* out, const double* vector, const double* triangle,
                                    Py_ssize_t width) noexcept nogil:
    """The cost is in fetching the matrix, so read only its lower triangle, as consecutive blocks of DLANES rows."""
    cdef Py_ssize_t strip, v, k, lane
    cdef const dvec* block = <const dvec*>triangle
    cdef dvec factors[8]
    cdef dvec across[8]
    cdef dvec down, entries
    for strip in range(width // DLANES):
        for k in range(DLANES):
            factors[k], across[k] = dsplat(vector[strip * DLANES + k]), dsplat(0)
        for v in range(strip):
            down = (<dvec*>out)[v]
            for k in range(DLANES):
                entries = block[k]
                down += factors[k] * entries
                across[k] += (<const dvec*>vector)[v] * entries
            (<dvec*>out)[v] = down
            block += DLANES
        down = dsplat(0)
        for k in range(DLANES):
            down += factors[k] * block[k]
        block += DLANES
        for lane in range(DLANES):
            for k in range(DLANES):
                (<double*>&entries)[k] = (<double*>&across[k])[lane]
            down += entries
        (<dvec*>out)[strip] = down


@cython.final
cdef class Precision:
    """A precision matrix, laid out for sweeps. It never changes, so all of a model's streams share it."""

    def __init__(self, matrix):
        self.size, self.arrays = len(matrix), []
        if np.shape(matrix) != (self.size, self.size):
            raise ValueError(f"a precision matrix must be square, not {np.shape(matrix)}")
        cdef Py_ssize_t width = get_padded_size(self.size), n_strips = width // DLANES
        self.matrix = allocate_matrix(self.arrays, width, width, matrix)
        blocks = self.arrays[0].reshape(n_strips, DLANES, n_strips, DLANES).swapaxes(1, 2)
        self.triangle = <double*>copy_aligned(self.arrays, blocks[np.tri(n_strips, dtype=bool)], np.float64)
        self.diagonal = allocate_matrix(self.arrays, 1, get_padded_size(self.size), np.diagonal(matrix))


@cython.final
cdef class Sweep:
    def __init__(self, Precision precision not None, Py_ssize_t n_sensors):
        """In one row, each of the first `n_sensors` variables may be excluded once and included again once."""
        self.width, self.arrays = get_padded_size(precision.size), [precision]
        self.matrix, self.triangle, self.initial_diagonal = precision.matrix, precision.triangle, precision.diagonal
        self.weighted_residual = allocate_matrix(self.arrays, 1, self.width)
        self.diagonal = allocate_matrix(self.arrays, 1, self.width)
        self.updates = allocate_matrix(self.arrays, 2 * n_sensors, self.width)
        self.weights = allocate_matrix(self.arrays, 1, 2 * n_sensors)
        self.factors = allocate_matrix(self.arrays, 1, 2 * n_sensors)

    cdef void start_row(self, const double* residual, Py_ssize_t n_sensors) noexcept nogil:
        """Start a row. `residual` covers the first `n_sensors` variables, and is padded with zeros."""
        cdef Py_ssize_t width = get_padded_size(n_sensors)
        multiply_symmetric(self.weighted_residual, residual, self.triangle, width)
        multiply_rows(self.weighted_residual + width, residual, self.matrix + width, n_sensors, self.width,
                      self.width - width)
        memcpy(self.diagonal, self.initial_diagonal, self.width * sizeof(double))
        self.distance = compute_padded_dot(residual, self.weighted_residual, width)
        self.count = 0

    cdef void toggle_sensor(self, Py_ssize_t sensor) noexcept nogil:
        """Exclude a sensor, or include it again."""
        cdef Py_ssize_t k, width = self.width
        cdef double* update = self.updates + self.count * width
        cdef double pivot = self.diagonal[sensor], weighted_residual = self.weighted_residual[sensor]
        cdef double weight = 1 / pivot
        cdef dvec* weighted_residuals = <dvec*>self.weighted_residual
        cdef dvec* diagonal = <dvec*>self.diagonal
        cdef dvec part
        for k in range(self.count):
            self.factors[k] = -self.weights[k] * self.updates[k * width + sensor]
        add_row_product(update, self.matrix + sensor * width, self.factors, self.updates, self.count, width, width)
        for k in range(width // DLANES):
            part = (<dvec*>update)[k]
            weighted_residuals[k] -= weight * weighted_residual * part
            diagonal[k] -= weight * part * part
        update[sensor] = pivot - 1 if pivot > 0 else pivot + 1
        self.weighted_residual[sensor] = weighted_residual * fabs(weight)
        self.diagonal[sensor] = -weight
        self.distance -= weight * weighted_residual * weighted_residual
        self.weights[self.count] = weight
        self.count += 1
