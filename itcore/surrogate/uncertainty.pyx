"""The passes over rows of an emulator's error model."""

import numpy as np

from cython cimport floating
from libc.math cimport INFINITY, fabs, sqrt

from itcore.simd.float64 cimport clip_above, compute_exp
from itcore.simd.vec cimport at_least, keep, lane_sum, less, splat, vec, vexp
from itcore.tiles cimport padded, vectors

cdef float UNIFORM_FRACTION = 0.2  # of the weights, so that a few small residuals near x do not give a variance near 0
cdef double MAX_LOGARITHM = 50


cdef inline double find_minimum(const double* values, Py_ssize_t count) noexcept nogil:
    cdef double even = values[0], odd = values[count - 1]
    cdef Py_ssize_t j
    for j in range(count // 2):
        even, odd = min(even, values[2 * j]), min(odd, values[2 * j + 1])
    return min(even, odd)


def convert_to_weights(const double[:, ::1] squared_distances not None, double bandwidth=1):
    """Return a float32 mixture of Gaussian and equal weights for each row. An infinite distance gets the weight 0."""
    cdef Py_ssize_t n_rows = squared_distances.shape[0], n_points = squared_distances.shape[1], row, j
    result = np.empty((n_rows, n_points), np.float32)
    cdef float[:, ::1] weights = result
    cdef float[::1] exponents = np.full(padded(n_points), -np.inf, np.float32)
    cdef double factor = -0.5 / max(bandwidth * bandwidth, 1e-8) - 1e-300, minimum  # never 0, so infinity stays
    cdef const double* distances
    cdef vec* values
    cdef vec total, count, gaussian_scale, uniform_weight, excluded = splat(-INFINITY), floor = splat(-MAX_LOGARITHM)
    with nogil:
        for row in range(n_rows if n_points else 0):
            distances, values = &squared_distances[row, 0], <vec*>&exponents[0]
            minimum, total, count = find_minimum(distances, n_points), splat(0), splat(0)
            for j in range(n_points):
                exponents[j] = <float>((distances[j] - minimum) * factor)
            for j in range(n_points, exponents.shape[0]):
                exponents[j] = -INFINITY
            for j in range(vectors(n_points)):
                count += keep(less(excluded, values[j]), splat(1))
                values[j] = keep(less(excluded, values[j]), vexp(at_least(values[j], floor)))
                total += values[j]
            gaussian_scale = splat((1 - UNIFORM_FRACTION) / lane_sum(total))
            uniform_weight = splat(UNIFORM_FRACTION / lane_sum(count))
            for j in range(vectors(n_points)):
                values[j] = keep(less(splat(0), values[j]), values[j] * gaussian_scale + uniform_weight)
            for j in range(n_points):
                weights[row, j] = exponents[j]
    return result


def convert_std(floating[:, ::1] std not None, const floating[:, ::1] outputs not None,
                const double[::1] exponents not None):
    """Convert, in place, the deviations of logarithms (exponent 0) and square roots (0.5) into the units of `outputs`.

    The result is the deviation on the upper side. `exponents` is (n_outputs,), and the others are (n_rows, n_outputs).
    """
    cdef Py_ssize_t n_outputs = exponents.shape[0], row, j
    if not (std.shape[0] == outputs.shape[0] and std.shape[1] == outputs.shape[1] == n_outputs):
        raise ValueError(f"std {np.shape(std)} and outputs {np.shape(outputs)} must match, with {n_outputs} columns")
    cdef double[::1] scratch = np.empty(n_outputs)
    cdef bint has_logarithm = False, has_root = False
    for j in range(n_outputs):
        has_logarithm, has_root = has_logarithm or exponents[j] == 0, has_root or exponents[j] == 0.5
    with nogil:
        for row in range(std.shape[0]):
            if has_logarithm:
                for j in range(n_outputs):
                    scratch[j] = std[row, j]
                clip_above(&scratch[0], n_outputs, MAX_LOGARITHM)
                for j in range(n_outputs):
                    scratch[j] = outputs[row, j] * (compute_exp(scratch[j]) - 1)
                copy_selected(&std[row, 0], &scratch[0], exponents, 0)
            if has_root:
                for j in range(n_outputs):
                    scratch[j] = 2 * std[row, j] * (sqrt(fabs(outputs[row, j])) + std[row, j])
                copy_selected(&std[row, 0], &scratch[0], exponents, 0.5)


cdef inline void copy_selected(floating* target, const double* values, const double[::1] exponents,
                               double exponent) noexcept nogil:
    cdef Py_ssize_t j
    cdef double value, previous
    for j in range(exponents.shape[0]):
        value, previous = values[j], target[j]
        target[j] = <floating>(value if exponents[j] == exponent else previous)
