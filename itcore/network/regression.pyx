"""Float64 sums for regressing each column of a table with missing values on the rows' latent variables."""

import numpy as np

from libc.math cimport isnan

from itcore.parallel cimport Plan, run
from itcore.tiles cimport Matrix, matrix_of


cdef struct Job:
    Matrix X, latent
    const double* centre
    const double* inverse_scale
    const double* row_weights


cdef inline double get_value(const Matrix* matrix, Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    cdef const char* address = matrix.data + row * matrix.row_step + column * matrix.column_step
    return (<const double*>address)[0] if matrix.is_double else (<const float*>address)[0]


cdef inline void add_scaled(double* total, const double* vector, double factor, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(size):
        total[i] += factor * vector[i]


cdef void accumulate_sums(const void* context, Py_ssize_t start, Py_ssize_t stop, float* scratch,
                          double* total) noexcept nogil:
    """`total` holds the Gram matrix of all rows, that of each column's missing rows, then the right-hand sides."""
    cdef const Job* job = <const Job*>context
    cdef Py_ssize_t k = job.latent.columns + 1, n_columns = job.X.columns, row, i, j
    cdef double* design = <double*>scratch
    cdef double* outer = design + k
    cdef double* right_sides = total + (n_columns + 1) * k * k
    cdef double value, weight
    design[k - 1] = 1
    for row in range(start, stop):
        weight = job.row_weights[row]
        if weight == 0:
            continue
        for i in range(k - 1):
            design[i] = get_value(&job.latent, row, i)
        for i in range(k):
            for j in range(k):
                outer[i * k + j] = weight * design[i] * design[j]
        add_scaled(total, outer, 1, k * k)
        for j in range(n_columns):
            value = (get_value(&job.X, row, j) - job.centre[j]) * job.inverse_scale[j]
            if isnan(value):
                add_scaled(total + (j + 1) * k * k, outer, 1, k * k)
            else:
                add_scaled(right_sides + j * k, design, weight * value, k)


def compute_normal_equations(
    X,                                         # (n_samples, n_columns), NaN if missing
    const double[::1] centre not None,         # (n_columns,)
    const double[::1] inverse_scale not None,  # (n_columns,)
    latent,                                    # (n_samples, k - 1)
    const double[::1] row_weights not None,    # (n_samples,)
    int n_threads=0,
):
    """Return each scaled column's weighted normal equations on [latent, 1], over the rows where it is observed.

    They are the Gram matrices (n_columns, k, k) and the right-hand sides (n_columns, k).
    """
    cdef Py_ssize_t n_rows = row_weights.shape[0], n_columns = centre.shape[0]
    if inverse_scale.shape[0] != n_columns:
        raise ValueError(f"inverse_scale has length {inverse_scale.shape[0]}; expected n_columns={n_columns}.")
    cdef Py_ssize_t k = latent.shape[1] + 1
    cdef Job job
    job.X, job.latent = matrix_of(X, n_rows, n_columns, False), matrix_of(latent, n_rows, k - 1, False)
    job.centre, job.inverse_scale, job.row_weights = &centre[0], &inverse_scale[0], &row_weights[0]
    sums = np.empty((n_columns + 1) * k * k + n_columns * k)
    cdef double[::1] total = sums
    run(accumulate_sums, &job, Plan(n_rows, 2 * (k + k * k), sums.size, 8.0 * k * (n_columns + k), n_threads),
        &total[0])
    grams, right_sides = np.split(sums, [(n_columns + 1) * k * k])
    grams = grams.reshape(-1, k, k)
    return grams[0] - grams[1:], right_sides.reshape(-1, k)
