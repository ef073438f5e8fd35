"""Scatter matrices and inverses of covariance matrices, in float64.

Inversion applies Goodnight's sweep operator to each index k of the correlation matrix M. With u equal to column k of M,
except that u[k] = M[k, k] - 1, a sweep is  M -= u u' / M[k, k]  followed by  M[k, k] -= 2,  and all sweeps leave -M⁻¹.
The rank-one updates are applied to M in blocks.
"""

import numpy as np

from libc.math cimport NAN, log, sqrt
from libc.string cimport memset

from itcore.parallel cimport Plan, run
from itcore.simd.float64 cimport multiply_strip
from itcore.tiles cimport TILE

cdef enum:
    SWEEPS_PER_UPDATE = 12

cdef struct ScatterJob:
    Py_ssize_t n_columns
    const double* X
    const Py_ssize_t* rows

cdef struct InversionJob:  # one tile of the parallel loop is one matrix
    Py_ssize_t size
    const double* covariances
    const double* ridges
    double* precisions
    double* log_determinants
    float* whitening  # may be NULL

JITTER = 1e-7  # added to scaled variances, so that duplicate and constant columns can be inverted
cdef double jitter = JITTER


cdef void add_lower_product(double* sums, const double* a, const double* b, Py_ssize_t depth,
                            Py_ssize_t width) noexcept nogil:
    """Add the lower triangle of A'B to `sums` (width, width), for panels (depth, width). The rest is undefined."""
    cdef Py_ssize_t strip, row, column
    for strip in range(width // STRIP_ROWS):
        row, column = strip * STRIP_ROWS, 0
        while column + DLANES < row + STRIP_ROWS:
            multiply_strip(sums + row * width + column, width, a + row, 1, width, b + column, width, depth, STRIP_ROWS,
                           2, 1)
            column += 2 * DLANES
        if column < row + STRIP_ROWS:
            multiply_strip(sums + row * width + column, width, a + row, 1, width, b + column, width, depth, STRIP_ROWS,
                           1, 1)


cdef void add_scatter(const void* context, Py_ssize_t start, Py_ssize_t stop, float* scratch,
                      double* sums) noexcept nogil:
    cdef const ScatterJob* job = <const ScatterJob*>context
    cdef double* panel = <double*>scratch
    while start < stop:
        load_panel(panel, job.X, job.n_columns, job.rows + start, min(TILE, stop - start))
        add_lower_product(sums, panel, panel, min(TILE, stop - start), get_panel_width(job.n_columns + 1))
        start += TILE


def compute_scatter(const double[:, ::1] X not None, rows=None, int n_threads=0):
    """Return the sum of [x, 1]' [x, 1] over the `rows` (indices; by default all) of X (n_samples, n_columns)."""
    cdef const Py_ssize_t[::1] indices = np.arange(X.shape[0]) if rows is None else rows
    cdef Py_ssize_t n = X.shape[1], width = get_panel_width(n + 1), i, j
    for i in range(indices.shape[0]):
        if not 0 <= indices[i] < X.shape[0]:
            raise IndexError(f"rows[{i}] is {indices[i]}; expected an index below n_samples={X.shape[0]}.")
    cdef double[:, ::1] sums = np.zeros((width, width))
    cdef ScatterJob job
    if indices.shape[0] and n:
        job = ScatterJob(n, &X[0, 0], &indices[0])
        run(add_scatter, &job, Plan(indices.shape[0], 2 * TILE * width, width * width, 3 * width * (width + 20),
                                    n_threads), &sums[0, 0])
    for i in range(n + 1):
        for j in range(i):
            sums[j, i] = sums[i, j]
    return sums.base[:n + 1, :n + 1]


cdef inline double load_sweep_column(const double* matrix, Py_ssize_t width, Py_ssize_t k, double* columns,
                                     double* multipliers, Py_ssize_t n_pending) noexcept nogil:
    """Append u and -u / pivot for index k to the pending updates of `matrix`. Return the pivot."""
    cdef double* column = columns + n_pending * width
    cdef Py_ssize_t j, update
    cdef dvec factor
    memcpy(column, matrix + k * width, k * sizeof(double))
    for j in range(k, width):
        column[j] = matrix[j * width + k]
    for update in range(n_pending):
        factor = dsplat(multipliers[update * width + k])
        for j in range(width // DLANES):
            (<dvec*>column)[j] += factor * (<dvec*>(columns + update * width))[j]
    cdef double pivot = column[k]
    column[k], factor = pivot - 1, dsplat(-1 / pivot)
    for j in range(width // DLANES):
        (<dvec*>(multipliers + n_pending * width))[j] = factor * (<dvec*>column)[j]
    return pivot


cdef double invert_covariance(const double* covariance, const double* ridge, Py_ssize_t n, double* precision,
                              float* whitening, float* scratch) noexcept nogil:
    """Return the log determinant of `precision`, or NaN if it is not positive definite."""
    cdef Py_ssize_t width = get_panel_width(n), n_pending = 0, i, j
    cdef double* matrix = take_doubles(&scratch, width * width)
    cdef double* columns = take_doubles(&scratch, SWEEPS_PER_UPDATE * width)
    cdef double* multipliers = take_doubles(&scratch, SWEEPS_PER_UPDATE * width)
    cdef double* inverse_std = take_doubles(&scratch, width)
    cdef double log_determinant = 0, pivot, factor
    memset(matrix, 0, width * width * sizeof(double))
    for i in range(n):
        inverse_std[i] = 1 / sqrt(covariance[i * n + i] * (1 + 1e-3 * jitter) + ridge[i] + jitter)
        for j in range(i):
            matrix[i * width + j] = covariance[i * n + j] * inverse_std[i] * inverse_std[j]
        matrix[i * width + i] = 1
    for i in range(n):
        pivot = load_sweep_column(matrix, width, i, columns, multipliers, n_pending)
        if not pivot > 0:
            return NAN
        log_determinant += log(inverse_std[i] * inverse_std[i] / pivot)
        if whitening:  # the column starts with the regression of variable i on the earlier ones
            factor = 1 / sqrt(pivot)
            for j in range(i):
                whitening[i * n + j] = <float>(-factor * columns[n_pending * width + j] * inverse_std[j])
            whitening[i * n + i] = <float>(factor * inverse_std[i])
        n_pending += 1
        if n_pending == SWEEPS_PER_UPDATE or i == n - 1:
            add_lower_product(matrix, multipliers, columns, n_pending, width)
            n_pending = 0
    for i in range(n):
        matrix[i * width + i] -= 2
        for j in range(i + 1):
            precision[i * n + j] = precision[j * n + i] = -matrix[i * width + j] * inverse_std[i] * inverse_std[j]
    return log_determinant


cdef void invert_range(const void* context, Py_ssize_t start, Py_ssize_t stop, float* scratch,
                       double* _sums) noexcept nogil:
    cdef const InversionJob* job = <const InversionJob*>context
    cdef Py_ssize_t n = job.size, k
    for k in range(start // TILE, stop // TILE):
        job.log_determinants[k] = invert_covariance(
            job.covariances + k * n * n, job.ridges + k * n, n, job.precisions + k * n * n,
            job.whitening + k * n * n if job.whitening else NULL, scratch)


cdef int run_inversions(const InversionJob* job, Py_ssize_t count, int n_threads) except -1:
    cdef Py_ssize_t width = get_panel_width(job.size), k
    run(invert_range, job, Plan(count * TILE, 2 * width * (width + 2 * SWEEPS_PER_UPDATE + 1), 0,
                                2.0 * width * width * (width + 100) / <double>TILE, n_threads), NULL)
    for k in range(count):
        if job.log_determinants[k] != job.log_determinants[k]:
            raise FloatingPointError("the covariance matrix of the sensors is not positive definite")
    return 0


def invert_covariances(
    const double[:, :, ::1] covariances not None,  # (count, n, n)
    const double[:, ::1] ridges not None,          # (count, n): added to the diagonals, with JITTER
    float[:, :, ::1] whitening=None,               # (count, n, n)
    int n_threads=0,
):
    """Return the precisions and their log determinants.

    If `whitening` is given, the lower triangle of each of its matrices W is set so that W'W is the precision.
    """
    cdef Py_ssize_t count = ridges.shape[0], n = ridges.shape[1]
    if not (count and n and covariances.shape[0] == count and covariances.shape[1] == covariances.shape[2] == n):
        raise ValueError(f"covariances has shape {np.shape(covariances)}; expected non-empty {(count, n, n)}.")
    if whitening is not None and not (whitening.shape[0] == count and whitening.shape[1] == whitening.shape[2] == n):
        raise ValueError(f"whitening has shape {np.shape(whitening)}; expected {(count, n, n)}.")
    cdef double[:, :, ::1] precisions = np.empty((count, n, n))
    cdef double[::1] log_determinants = np.empty(count)
    cdef InversionJob job = InversionJob(n, &covariances[0, 0, 0], &ridges[0, 0], &precisions[0, 0, 0],
                                         &log_determinants[0], NULL)
    if whitening is not None:
        job.whitening = &whitening[0, 0, 0]
    run_inversions(&job, count, n_threads)
    return precisions.base, log_determinants.base


def compute_residual_variance(covariance, double n_rows):
    """Return each column's error variance when regressed on the others, by generalized cross-validation."""
    cdef const double[:, ::1] matrix = np.ascontiguousarray(covariance, float)
    cdef Py_ssize_t n = matrix.shape[0], i, j
    if not 0 < n == matrix.shape[1]:
        raise ValueError(f"covariance has shape {np.shape(covariance)}; expected a non-empty square matrix.")
    cdef double[:, ::1] workspace = np.empty((n + 1, n))
    cdef double[::1] variances = np.zeros(n)
    cdef double* ridge = &workspace[0, 0]
    cdef double* precision = &workspace[1, 0]
    cdef double log_determinant, diagonal, n_parameters = n
    for i in range(n):
        ridge[i] = 0.01 * n / n_rows * matrix[i, i] + jitter
    cdef InversionJob job = InversionJob(n, &matrix[0, 0], ridge, precision, &log_determinant, NULL)
    run_inversions(&job, 1, 1)
    for i in range(n):
        n_parameters -= precision[i * n + i] * ridge[i]
        for j in range(n):
            variances[j] += precision[i * n + j] * precision[i * n + j] * ridge[i]
    for i in range(n):
        diagonal = precision[i * n + i]
        variances[i] = (diagonal - variances[i]) / (diagonal * max(1 - n_parameters / n_rows, 1e-3)) ** 2
        variances[i] = max(min(variances[i], matrix[i, i]), 0.0)
    return variances.base
