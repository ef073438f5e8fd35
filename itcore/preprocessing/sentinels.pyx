"""Sentinel values, such as -9999, that a logger writes instead of a measurement.

A value far outside its column's range is a sentinel if it is well known, or if enough columns of its row have it.
Zero is never one, as it may be a shutdown.
"""

import numpy as np

from libc.math cimport fabs
from libc.string cimport memset

KNOWN_SENTINELS = (-99999, -32768, -9999, -999.9, -999.25, -999, -99.9, -99, 999, 9999, 32767, 99999)
cdef const float[::1] known_values = np.array(KNOWN_SENTINELS, np.float32)

cdef enum:
    MIN_EQUAL_COLUMNS = 3


cdef bint is_known_sentinel(double value) noexcept nogil:
    cdef Py_ssize_t k
    for k in range(known_values.shape[0]):
        if known_values[k] == <float>value:
            return True
    return False


cdef inline bint is_sentinel(double extreme_value, bint is_shared) noexcept nogil:
    return is_known_sentinel(extreme_value) or (is_shared and extreme_value != 0)


def match_known_sentinels(values):
    """Return which elements of a floating-point array equal a well-known sentinel."""
    return np.isin(values, np.array(KNOWN_SENTINELS, values.dtype))


def classify_sentinels(row_indices, values):
    """Return which of these extreme values are sentinels. Both arguments are (n_values,)."""
    cdef const double[::1] extremes = np.ascontiguousarray(values, float)
    _, groups, group_sizes = np.unique(row_indices + 1j * np.asarray(extremes), return_inverse=True, return_counts=True)
    cdef unsigned char[::1] flags = (group_sizes[groups] >= MIN_EQUAL_COLUMNS).view(np.uint8)
    cdef Py_ssize_t k
    for k in range(extremes.shape[0]):
        flags[k] = is_sentinel(extremes[k], flags[k])
    return flags.base.view(bool)


cdef Py_ssize_t flag_row_sentinels(const double* values, const double* z_scores, Py_ssize_t n_columns,
                                   unsigned char* flags) noexcept nogil:
    """Flag and count one row's sentinels, in every column that has them. An unknown one must fill most of the row."""
    cdef Py_ssize_t j, k, n_extreme = 0, n_equal, n_flagged = 0
    memset(flags, 0, n_columns)
    for j in range(n_columns):
        n_extreme += fabs(z_scores[j]) > SENTINEL_Z_SCORE
    for j in range(n_columns if n_extreme else 0):
        if flags[j] or not fabs(z_scores[j]) > SENTINEL_Z_SCORE:
            continue
        n_equal = 0
        for k in range(n_columns):
            n_equal += values[k] == values[j]
        if is_sentinel(values[j], n_equal >= MIN_EQUAL_COLUMNS and n_equal > n_columns // 2):
            n_flagged += n_equal
            for k in range(n_columns):
                flags[k] |= values[k] == values[j]
    return n_flagged


def flag_sentinels(const double[:, ::1] values not None, const double[:, ::1] z_scores not None):
    """Return a mask of the sentinels in each row. The arguments and the result are (n_rows, n_columns)."""
    cdef Py_ssize_t row, n_rows = values.shape[0], n_columns = values.shape[1]
    if z_scores.shape[0] != n_rows or z_scores.shape[1] != n_columns:
        raise ValueError(f"z_scores has shape {np.shape(z_scores)}; expected {(n_rows, n_columns)}")
    cdef unsigned char[:, ::1] flags = np.empty((n_rows, n_columns), np.uint8)
    for row in range(n_rows if n_columns else 0):
        flag_row_sentinels(&values[row, 0], &z_scores[row, 0], n_columns, &flags[row, 0])
    return flags.base.view(bool)
