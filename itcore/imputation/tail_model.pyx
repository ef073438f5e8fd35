"""Correct the estimates of rows with extreme values like those in the training data.

The base estimators are fitted without outliers and downweight distant rows, so they miss correlations in the tails.
A Gaussian fitted with the outliers captures them. It is evaluated only for rows with a tail value, and applied only
where its estimate is extreme and the stacked estimate is much less so.
"""

import numpy as np

from libc.math cimport fabs

cdef double MIN_Z_SCORE = 3  # the weight of the tail estimate rises from 0 here to 1 at MIN_Z_SCORE + 1
cdef double MIN_RELATIVE_SHIFT = 0.25  # relative to the tail estimate's deviation from the mean


cdef bint detect_tail_values(const TailData* tail, const double* filtered_row, double* row) noexcept nogil:
    """Return whether `row` has a tail value, and replace its implausible values by those of `filtered_row`."""
    cdef const double* window = tail.windows
    cdef Py_ssize_t j
    cdef bint has_tail_value = False, is_plausible
    for j in range(tail.n_features):
        is_plausible = (window[0] < row[j]) & (row[j] < window[3])
        has_tail_value |= is_plausible & ((row[j] < window[1]) | (window[2] < row[j]))
        row[j] = row[j] if is_plausible else filtered_row[j]
        window += 4
    return has_tail_value


cdef void apply_tail_estimate(const TailData* tail, Py_ssize_t feature, double tail_estimate, double* estimate,
                              double* variance) noexcept nogil:
    cdef double deviation = tail_estimate - tail.mean[feature], shift = tail_estimate - estimate[0]
    cdef double weight = min(fabs(deviation) / tail.std[feature] - MIN_Z_SCORE, 1.0)
    if weight > 0 and shift / deviation > MIN_RELATIVE_SHIFT:
        estimate[0] += weight * shift
        variance[0] += weight * shift * shift / 4  # keeps the stacked estimate within two standard deviations


cdef class CompiledTailModel:
    """The mean (n), precision (n, n) and std (n) of the training data with its outliers.

    Each row of `windows` (n, 4) holds ascending limits. A value between the outer two is plausible, and a plausible
    value outside the inner two is a tail value.
    """

    def __init__(self, mean, precision, std, windows):
        cdef Py_ssize_t n = len(mean)
        shapes, expected = tuple(map(np.shape, (mean, precision, std, windows))), ((n,), (n, n), (n,), (n, 4))
        if n < 1 or shapes != expected:
            raise ValueError(f"mean, precision, std and windows have shapes {shapes}; expected non-empty {expected}.")
        cdef const double[:, ::1] buffer = np.vstack([mean, std, np.reshape(windows, (4, n)), precision], dtype=float)
        self.buffer = buffer
        self.data = TailData(n, &buffer[0, 0], &buffer[6, 0], &buffer[1, 0], &buffer[2, 0])
