"""Nested autoregressions in the form that the smoother and the filter use.

With U'U the innovation precision, the whitened innovation of row t is

    e[t] = U (y[t] - intercept - sum_k A_k y[t - lags[k]]) = offset + sum_a W_a y[t - lag_a],

and the negative log density of a series is sum_t |e[t]|^2 / 2. A row with few rows before it uses the model of the
highest order whose lags exist, so a series needs no padding.
"""

import numpy as np

from itcore.simd.memory cimport copy_aligned
from itcore.simd.vec cimport DLANES

DAMPING = 1e-3


cdef class WhitenedModel:
    """`lags` is (n_lags,) and ascending. For each order k = 0 .. n_lags, `coefficients[k]` is (k, n, n),
    `intercepts[k]` is (n,), and `precisions[k]` is (n, n) and positive definite.
    """

    def __init__(self, lags, coefficients, intercepts, precisions):
        all_lags = np.append(0, lags).astype(np.intp)
        n_terms, n_sensors = len(all_lags), len(intercepts[0])
        if not n_sensors or (np.diff(all_lags) < 1).any():
            raise ValueError(f"lags must be positive and ascending, with at least one sensor; got {lags}.")
        width = (n_sensors + DLANES - 1) // DLANES * DLANES
        weights = np.zeros((n_terms * (n_terms + 1) // 2, n_sensors, width))
        offsets = np.zeros((n_terms, width))
        for order in range(n_terms):
            lower = np.linalg.cholesky(precisions[order])
            first = order * (order + 1) // 2
            weights[first, :, :n_sensors] = lower
            weights[first + 1 : first + 1 + order, :, :n_sensors] = -np.swapaxes(coefficients[order], 1, 2) @ lower
            offsets[order, :n_sensors] = -intercepts[order] @ lower
        coupled = weights[first : first + np.count_nonzero(all_lags <= BAND)].reshape(-1, width)
        self.arrays = []
        self.whitening = Whitening(n_sensors, width, n_terms, len(coupled),
                                   <Py_ssize_t*>copy_aligned(self.arrays, all_lags, np.intp),
                                   <double*>copy_aligned(self.arrays, weights, float),
                                   <double*>copy_aligned(self.arrays, offsets, float),
                                   <double*>copy_aligned(self.arrays, coupled @ coupled.T, float), DAMPING)
