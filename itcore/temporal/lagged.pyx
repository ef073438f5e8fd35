"""A linear combination of lagged readings."""

import numpy as np


def combine_lagged(
    const double[:, ::1] rows not None,         # (n_history + n_rows, n_sensors)
    const Py_ssize_t[::1] positions not None,  # (n_rows,): the number of earlier rows in each row's series
    const Py_ssize_t[::1] sources not None,    # (n_terms,)
    const Py_ssize_t[::1] lags not None,       # (n_terms,)
    const double[::1] coefficients not None,   # (n_terms,)
):
    """Return sum_k coefficients[k] rows[t - lags[k], sources[k]] for the last n_rows rows.

    A lag that reaches before the start of the series reads its first row.
    """
    cdef Py_ssize_t n_terms = sources.shape[0], n_history = rows.shape[0] - positions.shape[0], row, k
    if n_history < 0 or not lags.shape[0] == coefficients.shape[0] == n_terms:
        raise ValueError("positions must not outnumber rows, and sources, lags and coefficients must match.")
    for k in range(n_terms):
        if not 0 <= sources[k] < rows.shape[1] or lags[k] < 0:
            raise ValueError(f"Term {k} has source {sources[k]} and lag {lags[k]}; rows has {rows.shape[1]} sensors.")
    result = np.empty(positions.shape[0])
    cdef double[::1] sums = result
    cdef Py_ssize_t max_lag
    cdef double total
    with nogil:
        for row in range(positions.shape[0]):
            total, max_lag = 0, max(0, min(positions[row], n_history + row))
            for k in range(n_terms):
                total += coefficients[k] * rows[n_history + row - min(lags[k], max_lag), sources[k]]
            sums[row] = total
    return result
