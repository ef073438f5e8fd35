"""Principal component scores of incomplete rows: the posterior mean of probabilistic PCA, in float64.

The loadings are whitened, so that a complete row's normal matrix is I. With A, the loadings of a row's missing values,
its own is I - A'A. If A has fewer rows than columns, its inverse is I + A'(I - A A')^-1 A, which is cheaper. Rows are
sorted by a hash of their missing-value pattern, so that rows with equal patterns share one factorization.
"""

import numpy as np

from cython cimport floating
from libc.math cimport NAN, isinf
from libc.string cimport memcmp, memcpy, memset

from itcore.linalg.cholesky cimport compute_dot, solve_cholesky
from itcore.linalg.dense cimport add_product, factorize_blocked, transpose_block, view_block, view_matrix
from itcore.linalg.sweep cimport get_padded_size
from itcore.simd.float64 cimport STRIP_ROWS

cdef struct System:
    const double* loadings  # (n_features, n_components)
    int* missing
    Py_ssize_t n_components, n_missing, size  # `size` is the lesser of the two, padded to whole vectors
    double* gathered  # A, or A' if that has fewer columns; zero-padded to `size` columns
    double* factor    # (size, size)
    double* solution  # (size,)


cdef void factorize_system(System* system) noexcept nogil:
    cdef Py_ssize_t k = system.n_components, m = system.n_missing, depth = max(k, m), size, first = 0, height, i, j
    cdef const double* loading
    system.size = size = get_padded_size(min(k, m))
    memset(system.gathered, 0, depth * size * sizeof(double))
    for i in range(m):
        loading = system.loadings + system.missing[i] * k
        if m < k:
            for j in range(k):
                system.gathered[j * size + i] = loading[j]
        else:
            for j in range(k):
                system.gathered[i * size + j] = loading[j]
    memset(system.factor, 0, size * size * sizeof(double))
    for i in range(size):
        system.factor[i * size + i] = 1
    while first < size:  # the upper triangle, by panels
        height = min(2 * STRIP_ROWS, size - first)
        add_product(view_block(system.factor + first * size + first, height, size - first, size), -1,
                    transpose_block(view_block(system.gathered + first, depth, height, size)),
                    view_block(system.gathered + first, depth, size - first, size))
        first += height
    factorize_blocked(view_matrix(system.factor, size, size))


cdef void solve_system(const System* system, double* scores) noexcept nogil:
    cdef Py_ssize_t k = system.n_components, m = system.n_missing, i, j
    cdef const double* loading
    cdef double multiplier
    memset(system.solution, 0, system.size * sizeof(double))
    if m >= k:
        memcpy(system.solution, scores, k * sizeof(double))
        solve_cholesky(system.factor, system.size, system.solution)
        memcpy(scores, system.solution, k * sizeof(double))
        return
    for i in range(m):
        system.solution[i] = compute_dot(system.loadings + system.missing[i] * k, scores, k)
    solve_cholesky(system.factor, system.size, system.solution)
    for i in range(m):
        loading, multiplier = system.loadings + system.missing[i] * k, system.solution[i]
        for j in range(k):
            scores[j] += multiplier * loading[j]


def centre_rows(const floating[:, :] rows not None, const double[::1] mean not None):
    """Return rows - mean with 0 for NaN, each row's pattern hash (0 if complete), and whether a value is infinite."""
    cdef Py_ssize_t n_features = rows.shape[1], row, j
    if mean.shape[0] != n_features:
        raise ValueError(f"mean has length {mean.shape[0]}; expected n_features={n_features}")
    cdef double[:, ::1] centred = np.empty((rows.shape[0], n_features))
    cdef unsigned long long[::1] pattern_hashes = np.empty(rows.shape[0], np.ulonglong)
    cdef unsigned long long pattern_hash
    cdef double value
    cdef bint has_infinity = False
    with nogil:
        for row in range(rows.shape[0]):
            pattern_hash = 0
            for j in range(n_features):
                value = rows[row, j] - mean[j]
                centred[row, j] = value if value == value else 0
                pattern_hash += (value != value) * (<unsigned long long>j * j * j * 0x9E3779B97F4A7C15ULL >> 28 | 1)
                has_infinity |= isinf(value) != 0
            pattern_hashes[row] = pattern_hash
    return centred.base, pattern_hashes.base, has_infinity


def solve_incomplete_rows(double[:, ::1] scores not None, const floating[:, :] rows not None,
                          const Py_ssize_t[::1] indices not None, const double[:, ::1] loadings not None):
    """Replace scores = centred rows[indices] @ loadings by the posterior means; a row with no value gets NaN.

    `loadings` is (n_features, n_components), whitened.
    """
    cdef Py_ssize_t n_features = rows.shape[1], n_components = scores.shape[1], n_missing, position, row, j
    if not (indices.shape[0] == scores.shape[0] and loadings.shape[0] == n_features > 0
            and loadings.shape[1] == n_components > 0):
        raise ValueError("scores, rows, indices and loadings have inconsistent shapes")
    if indices.shape[0] and not 0 <= np.min(indices) <= np.max(indices) < rows.shape[0]:
        raise ValueError(f"indices must lie below n_rows={rows.shape[0]}")
    cdef Py_ssize_t max_size = get_padded_size(n_components), max_depth = max(n_features, n_components)
    cdef int[::1] missing = np.empty(n_features + 1, np.intc), factored = np.empty(n_features, np.intc)
    cdef double[:, ::1] scratch = np.empty((max_depth + max_size + 1, max_size))
    cdef System system = System(&loadings[0, 0], &factored[0], n_components, -1, 0, &scratch[0, 0],
                                &scratch[max_depth, 0], &scratch[max_depth + max_size, 0])
    with nogil:
        for position in range(indices.shape[0]):
            row, n_missing = indices[position], 0
            for j in range(n_features):
                missing[n_missing] = j
                n_missing += rows[row, j] != rows[row, j]
            if n_missing == n_features:
                scores[position, :] = NAN
                continue
            if n_missing != system.n_missing or memcmp(&missing[0], system.missing, n_missing * sizeof(int)):
                memcpy(system.missing, &missing[0], n_missing * sizeof(int))
                system.n_missing = n_missing
                factorize_system(&system)
            solve_system(&system, &scores[position, 0])
