"""The numerics of stacking. `predictions` (n_cells, 2, MAX_ESTIMATORS) holds base estimates and their variances."""

import numpy as np

from libc.math cimport INFINITY

from itcore.imputation.ensemble cimport stack_cell
from itcore.imputation.mixture cimport MAX_ESTIMATORS, BasePredictions
from itcore.linalg.cholesky cimport factorize_cholesky, solve_cholesky

cdef double MAX_RELATIVE_ERROR = 4  # in multiples of the feature's RMSE, so that one cell cannot determine its weights


cdef int check_cells(const double[:, :, ::1] predictions, const Py_ssize_t[::1] features, Py_ssize_t n_features,
                     Py_ssize_t n_estimators) except -1:
    cdef Py_ssize_t i
    if np.shape(predictions) != (features.shape[0], 2, MAX_ESTIMATORS) or not 0 < n_estimators <= MAX_ESTIMATORS:
        raise ValueError(f"predictions has shape {np.shape(predictions)} and n_estimators is {n_estimators}; "
                         f"expected {(features.shape[0], 2, MAX_ESTIMATORS)} and 1 to {MAX_ESTIMATORS}.")
    for i in range(features.shape[0]):
        if not 0 <= features[i] < n_features:
            raise ValueError(f"features[{i}] is {features[i]}; expected an index below n_features={n_features}.")
    return 0


def sum_error_products(const double[:, :, ::1] predictions not None, const double[::1] targets not None,
                       const Py_ssize_t[::1] features not None, Py_ssize_t n_features, Py_ssize_t n_estimators):
    """Return each feature's sum of e e' for the estimators' relative errors e, and its mean squared error."""
    check_cells(predictions, features, n_features, n_estimators)
    if targets.shape[0] != features.shape[0]:
        raise ValueError(f"targets has length {targets.shape[0]}; expected n_cells={features.shape[0]}.")
    cdef double[:, :, ::1] grams = np.zeros((n_features, n_estimators, n_estimators))
    cdef double[::1] squares = np.empty(targets.shape[0])
    cdef double weighted, weight, total
    cdef Py_ssize_t i, a, b
    for i in range(targets.shape[0]):
        total = 0
        for a in range(n_estimators):
            total += (predictions[i, 0, a] - targets[i]) * (predictions[i, 0, a] - targets[i])
        squares[i] = total / n_estimators + 1e-30
    mse = np.bincount(features, squares, n_features) / np.maximum(np.bincount(features, minlength=n_features), 1)
    cdef const double[::1] scales = mse
    for i in range(targets.shape[0]):
        weight = 1 / max(scales[features[i]], squares[i] * (1 / MAX_RELATIVE_ERROR**2))
        for a in range(n_estimators):
            weighted = weight * (predictions[i, 0, a] - targets[i])
            for b in range(n_estimators):
                grams[features[i], a, b] += weighted * (predictions[i, 0, b] - targets[i])
    return grams.base, mse


def minimize_on_simplex(const double[:, :, ::1] grams not None, const Py_ssize_t[::1] selected not None):
    """Return each G's argmin and minimum of w'Gw, for w >= 0 with sum 1 on the `selected` indices.

    The argmin is proportional to G⁻¹1 on its support, and all supports are tried.
    """
    cdef Py_ssize_t count = selected.shape[0], size, feature, support, a, b
    if not (0 < count <= MAX_ESTIMATORS and 0 <= min(selected) <= max(selected) < grams.shape[1] == grams.shape[2]):
        raise ValueError(f"selected is {np.asarray(selected)}; expected 1 to {MAX_ESTIMATORS} indices into grams.")
    cdef double[:, ::1] weights = np.full((grams.shape[0], count), 1.0 / count)
    cdef double[::1] losses = np.full(grams.shape[0], INFINITY)
    cdef double matrix[MAX_ESTIMATORS * MAX_ESTIMATORS]
    cdef double factor[MAX_ESTIMATORS * MAX_ESTIMATORS]
    cdef double solution[MAX_ESTIMATORS]
    cdef Py_ssize_t members[MAX_ESTIMATORS]
    cdef double total
    for support in range(1, 1 << count):
        size = 0
        for a in range(count):
            members[size] = a
            size += support >> a & 1
        for feature in range(grams.shape[0]):
            for a in range(size):
                solution[a] = 1
                for b in range(size):
                    factor[a * size + b] = grams[feature, selected[members[a]], selected[members[b]]]
                    matrix[a * size + b] = factor[a * size + b]
            factorize_cholesky(factor, size, matrix)
            solve_cholesky(factor, size, solution)
            total = 0
            for a in range(size):
                total += solution[a] if solution[a] >= 0 else -INFINITY
            if total * losses[feature] > 1:
                losses[feature] = 1 / total
                for a in range(count):
                    weights[feature, a] = 0
                for a in range(size):
                    weights[feature, members[a]] = solution[a] / total
    return weights.base, losses.base


def stack_predictions(const double[:, :, ::1] predictions not None, const Py_ssize_t[::1] features not None,
                      const Py_ssize_t[::1] selected not None, weights):
    """Return the stacked estimates and variances of the `selected` estimators. `weights` is (n_selected, n)."""
    cdef const double[:, ::1] feature_weights = np.array(weights.T, float, order="C")
    cdef Py_ssize_t count = selected.shape[0], i, e
    check_cells(predictions, features, feature_weights.shape[0], count)
    if count != feature_weights.shape[1] or not 0 <= min(selected) <= max(selected) < MAX_ESTIMATORS:
        raise ValueError(f"selected is {np.asarray(selected)}; expected {len(weights)} indices of estimators.")
    cdef double[:, ::1] stacked = np.empty((2, features.shape[0]))
    cdef BasePredictions cell
    for i in range(features.shape[0]):
        for e in range(count):
            cell.estimates[e], cell.variances[e] = predictions[i, 0, selected[e]], predictions[i, 1, selected[e]]
        stacked[0, i] = stack_cell(&cell, &feature_weights[features[i], 0], count, &stacked[1, i])
    return stacked.base
