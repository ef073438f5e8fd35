"""Per-feature monotone transforms that make skewed and heavy-tailed features closer to jointly Gaussian."""

import numpy as np

from libc.math cimport copysign, fabs, log
from libc.string cimport memcpy

from itcore.parallel cimport Plan, run
from itcore.simd.logarithm cimport compute_log
from itcore.simd.vec cimport DLANES, lane_sum, less, splat, vabs, vec, vlog, vsqrt, where
from itcore.tiles cimport padded, vectors

cdef struct TransformJob:
    Py_ssize_t n_features
    const AsinhParameters* parameters
    const double* X
    double* out


cdef Py_ssize_t get_asinh_scratch_size(Py_ssize_t n_features) noexcept nogil:
    return 4 * DLANES * n_features


cdef void apply_asinh(const AsinhParameters* parameters, Py_ssize_t n_features, double* values, Py_ssize_t n_rows,
                      Py_ssize_t row_step, Py_ssize_t feature_step, float* scratch) noexcept nogil:
    """Transform up to DLANES rows in place. The values are gathered first, so that the main loop is vectorized."""
    cdef double* scaled = <double*>scratch
    cdef double* clipped = scaled + DLANES * n_features
    cdef AsinhParameters p
    cdef Py_ssize_t count = 0, row, j
    cdef double value, root
    for j in range(n_features):
        p = parameters[j]
        for row in range(DLANES if p.width else 0):
            value = (values[min(row, n_rows - 1) * row_step + j * feature_step] - p.centre) * p.inverse_width
            scaled[count], clipped[count] = value, min(max(value, p.low), p.high)
            count += 1
    for j in range(count):
        root = sqrt(1 + clipped[j] * clipped[j])
        scaled[j] = copysign(compute_log(fabs(clipped[j]) + root), clipped[j]) + (scaled[j] - clipped[j]) / root
    for j in range(n_features):
        p = parameters[j]
        if p.width:
            for row in range(n_rows):
                values[row * row_step + j * feature_step] = p.offset + p.gain * scaled[row]
            scaled += DLANES


cdef void transform_range(const void* context, Py_ssize_t start, Py_ssize_t stop, float* scratch,
                          double* sums) noexcept nogil:
    cdef const TransformJob* job = <const TransformJob*>context
    cdef Py_ssize_t n = job.n_features, n_rows, row, j
    cdef double* out
    while start < stop:
        n_rows, out = min(DLANES, stop - start), job.out + start * n
        memcpy(out, job.X + start * n, n_rows * n * sizeof(double))
        apply_asinh(job.parameters, n, out, n_rows, n, 1, scratch)
        for row in range(n_rows):
            for j in range(n):
                sums[j] += out[row * n + j]
                sums[n + j] += out[row * n + j] * out[row * n + j]
        start += DLANES


cdef class AsinhTransform:
    """`parameters` is (n_features, 6): centre, width, low, high, gain and offset, as defined in asinh.pxd."""

    def __init__(self, parameters):
        if np.shape(parameters)[1:] != (6,) or not len(parameters):
            raise ValueError(f"parameters has shape {np.shape(parameters)}; expected (n_features, 6).")
        with np.errstate(all="ignore"):
            derived = np.arcsinh(parameters[:, 2:4]), 1 / parameters[:, 1::3]
        self.parameters = np.ascontiguousarray(np.hstack([parameters, *derived]), float)

    def transform(self, const double[:, ::1] X not None, int n_threads=0):
        """Return a transformed copy of the standardized X, and each of its features' mean and variance."""
        cdef Py_ssize_t n_samples = X.shape[0], n = self.parameters.shape[0]
        if X.shape[1] != n or not n_samples:
            raise ValueError(f"X has shape {np.shape(X)}; expected at least one row of n_features={n}.")
        cdef double[:, ::1] out = np.empty((n_samples, n)), sums = np.empty((2, n))
        cdef TransformJob job = TransformJob(n, <const AsinhParameters*>&self.parameters[0, 0], &X[0, 0], &out[0, 0])
        run(transform_range, &job, Plan(n_samples, get_asinh_scratch_size(n), 2 * n, 100 * n, n_threads), &sums[0, 0])
        mean, mean_square = sums.base / n_samples
        return out.base, mean, np.maximum(mean_square - mean**2, 0)


cdef double compute_candidate(const vec* values, const vec* is_observed, const vec* is_row, Py_ssize_t n_samples,
                              float centre, float width, vec* out) noexcept nogil:
    """Write one standardized transform of a feature, and return its mean log derivative at the observed values."""
    cdef vec total = splat(0), log_roots = splat(0), n_observed = splat(0), scaled, root, magnitude
    cdef Py_ssize_t v
    for v in range(vectors(n_samples)):
        scaled = values[v]
        if width:
            scaled = (scaled - splat(centre)) * splat(1 / width)
            root = vsqrt(splat(1) + scaled * scaled)
            magnitude = vlog(vabs(scaled) + root)
            scaled = where(less(scaled, splat(0)), -magnitude, magnitude)
            log_roots += vlog(root) * is_observed[v]
        out[v] = scaled
        total += scaled * is_row[v]
        n_observed += is_observed[v]
    cdef vec mean = splat(<float>(lane_sum(total) / n_samples))
    total = splat(0)
    for v in range(vectors(n_samples)):
        out[v] = (out[v] - mean) * is_row[v]
        total += out[v] * out[v]
    cdef double std = sqrt(lane_sum(total) / n_samples) + 1e-6
    for v in range(vectors(n_samples)):
        out[v] *= splat(<float>(1 / std))
    return -log(std * (width if width else 1)) - lane_sum(log_roots) / (lane_sum(n_observed) + 1e-9)


def compute_asinh_candidates(sample, is_observed, const double[:, :] centres not None,
                             const double[::1] widths not None):
    """Apply each candidate transform to `sample` (n_samples, n_features), and standardize the results.

    `centres` is (n_candidates, n_features), and `widths` (n_candidates,) has 0 for the identity. Return the results as
    float32 (n_features, n_candidates, n_samples), and their mean log derivatives over the cells that `is_observed`.
    """
    cdef Py_ssize_t n_samples = len(sample), count = widths.shape[0], n = centres.shape[1], j, k
    if not n_samples or centres.shape[0] != count:
        raise ValueError(f"sample has {n_samples} rows and centres {len(centres)}; expected at least 1, and {count}.")
    cdef float[:, ::1] inputs = np.zeros((2 * n + 1, padded(n_samples)), np.float32)
    table = inputs.base[:, :n_samples]
    table[:n], table[n:2 * n], table[2 * n] = sample.T, is_observed.T, 1
    cdef float[:, :, ::1] candidates = np.empty((n, count, padded(n_samples)), np.float32)
    cdef double[:, ::1] log_derivatives = np.empty((n, count))
    with nogil:
        for j in range(n):
            for k in range(count):
                log_derivatives[j, k] = compute_candidate(
                    <vec*>&inputs[j, 0], <vec*>&inputs[n + j, 0], <vec*>&inputs[2 * n, 0], n_samples,
                    <float>centres[k, j], <float>widths[k], <vec*>&candidates[j, k, 0])
    return candidates.base[:, :, :n_samples], log_derivatives.base
