"""Single passes over the noise model's training matrix, (n_samples, n_features) in float64 with NaN if missing."""

import numpy as np

from libc.math cimport INFINITY, NAN
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from itcore.parallel cimport Plan, Task, run

cdef struct Job:
    Py_ssize_t n_features
    const double* X
    const double* first   # one parameter per feature
    const double* second
    void* out

cdef struct Levels:  # the two lowest distinct values of a column
    double lowest, lowest_count, next, next_count


cdef int run_job(Task task, const double[:, ::1] X, first, second, void* out, int n_threads) except -1:
    cdef const double[::1] a = np.ascontiguousarray(first, float), b = np.ascontiguousarray(second, float)
    if not a.shape[0] == b.shape[0] == X.shape[1]:
        raise ValueError(f"The parameters have lengths {a.shape[0]} and {b.shape[0]}; expected {X.shape[1]}.")
    cdef Job job = Job(X.shape[1], &X[0, 0], &a[0], &b[0], out)
    return run(task, &job, Plan(X.shape[0], 0, 0, 20 * X.shape[1] + 100, n_threads), NULL)


cdef void standardize_range(const void* context, Py_ssize_t start, Py_ssize_t stop, float* _scratch,
                            double* _sums) noexcept nogil:
    cdef Job job = (<const Job*>context)[0]
    cdef Py_ssize_t n = job.n_features, row, j
    for row in range(start, stop):
        for j in range(n):
            (<double*>job.out)[row * n + j] = (job.X[row * n + j] - job.first[j]) * job.second[j]


def standardize_rows(const double[:, ::1] X not None, centre, scale, double[:, ::1] out not None, int n_threads=0):
    """Write (X - centre) / scale to `out`, which may be X."""
    if out.shape[0] != X.shape[0] or out.shape[1] != X.shape[1]:
        raise ValueError(f"out has shape {np.shape(out)}; expected that of X, {np.shape(X)}.")
    if X.shape[0] and X.shape[1]:
        run_job(standardize_range, X, centre, 1 / scale, &out[0, 0], n_threads)


cdef void compare_range(const void* context, Py_ssize_t start, Py_ssize_t stop, float* _scratch,
                        double* _sums) noexcept nogil:
    cdef Job job = (<const Job*>context)[0]
    cdef Py_ssize_t n = job.n_features, row, j
    cdef int64_t count
    for row in range(start, stop):
        count = 0
        for j in range(n):
            count += <int64_t>(job.X[row * n + j] < job.first[j]) + <int64_t>(job.X[row * n + j] > job.second[j])
        for j in range(n if count else 0):
            (<char*>job.out)[row * n + j] = (job.X[row * n + j] < job.first[j]) | (job.X[row * n + j] > job.second[j])


def find_cells_outside(const double[:, ::1] X not None, low, high, int n_threads=0):
    """Return the ascending flat indices of the values below their column's `low` or above its `high`."""
    cdef unsigned char[::1] flags = np.zeros(X.shape[0] * X.shape[1], np.uint8)
    if flags.shape[0]:
        run_job(compare_range, X, low, high, &flags[0], n_threads)
    return flags.base.view(bool).nonzero()[0]


def sample_columns(const double[:, ::1] X not None, Py_ssize_t max_samples):
    """Divide the rows into up to `max_samples` blocks, and return each column's first observed value in each block."""
    cdef Py_ssize_t n_samples = min(max_samples, X.shape[0]), block, start, stop, row, j
    cdef double[:, ::1] sample = np.empty((n_samples, X.shape[1]))
    with nogil:
        for block in range(n_samples):
            start, stop = block * X.shape[0] // n_samples, (block + 1) * X.shape[0] // n_samples
            for j in range(X.shape[1]):
                row = start
                while X[row, j] != X[row, j] and row + 1 < stop:
                    row += 1
                sample[block, j] = X[row, j]
    return sample.base


def hash_rows(const double[:, ::1] X not None):
    """Return a 64-bit hash of each row's observed values, which is 0 for an empty row."""
    cdef uint64_t[::1] hashes = np.zeros(X.shape[0], np.uint64)
    cdef uint64_t total, bits
    cdef Py_ssize_t row, j
    with nogil:
        for row in range(X.shape[0]):
            total = 0
            for j in range(X.shape[1]):
                memcpy(&bits, &X[row, j], 8)
                bits = ((bits ^ bits >> 32) + 1) * (0x9E3779B97F4A7C15ULL * <uint64_t>(2 * j + 1))
                total += (bits ^ bits >> 29) & -<uint64_t>(X[row, j] == X[row, j])
            hashes[row] = total
    return hashes.base


cdef inline void count_level(Levels* levels, double value) noexcept nogil:
    if not value <= levels.next:
        return
    if value == levels.lowest:
        levels.lowest_count += 1
    elif value == levels.next:
        levels.next_count += 1
    elif value > levels.lowest:
        levels.next, levels.next_count = value, 1
    else:
        levels[0] = Levels(value, 1, levels.lowest, levels.lowest_count)


def count_extreme_levels(const double[:, :] X not None):
    """Return each column's extreme value, its count, and the count of the next distinct value.

    Each is (2, n_features), for the minimum and the maximum. An empty column has NaN and counts of 0.
    """
    cdef double[:, :, ::1] result = np.tile([INFINITY, 0.0], (X.shape[1], 2, 2))
    cdef Py_ssize_t row, j
    with nogil:
        for row in range(X.shape[0]):
            for j in range(X.shape[1]):
                count_level(<Levels*>&result[j, 0, 0], X[row, j])
                count_level(<Levels*>&result[j, 1, 0], -X[row, j])
    extremes, counts, _, next_counts = result.base.T
    return np.where(counts, extremes * [[1], [-1]], NAN), counts, next_counts
