"""Mask the values of a row that are inconsistent with its other values under a Gaussian model.

With r the row minus its mean and P the precision, value j exceeds its leave-one-out estimate by (Pr)ⱼ / Pⱼⱼ, and
excluding it reduces the squared Mahalanobis distance by (Pr)ⱼ² / Pⱼⱼ. Excluding a missing or suspect value is one step
of a Cholesky factorization of P, which updates Pr and the diagonal for all other columns.

Vector lanes hold columns. The ridge in P makes float32 sufficient.
"""

import numpy as np

from libc.math cimport NAN, fabsf, sqrtf

from itcore.imputation.mixture cimport compute_student_variance_factor
from itcore.parallel cimport Plan, run, take
from itcore.tiles cimport TILE, padded, product, vectors
from itcore.simd.vec cimport any_lane, at_least, keep, less, mask, splat, vabs, vec

cdef enum:
    MAX_Z_SCORE = 1000  # a more extreme value is always an outlier
    MAX_OUTLIERS = 8    # per row

MAX_NORMAL_Z_SCORE = 4.0  # the extreme that a Gaussian column is expected to reach
cdef float max_normal_z_score = MAX_NORMAL_Z_SCORE
cdef float TYPICAL_Z_SCORE = 1.5
cdef float MAX_EXTREME_RATIO = 2.0  # of a value to its column's training extreme, for the heavy-tail allowance
cdef float EXCLUDED = 1e30  # the diagonal entry of an excluded column, so that it is never a suspect

cdef struct RowState:
    const float* residuals
    float* weighted  # precision @ residuals
    float* diagonal  # of the precision
    float* factor    # (n_excluded, stride)
    int* excluded    # column indices
    unsigned char* flags  # set for outliers; may be NULL
    Py_ssize_t n_excluded


cdef inline void exclude_column(const OutlierRule* rule, RowState* row, Py_ssize_t column) noexcept nogil:
    cdef Py_ssize_t stride = rule.stride, a, v
    cdef const float* factor = row.factor
    cdef vec* factor_row = <vec*>(row.factor + row.n_excluded * stride)
    cdef vec* weighted = <vec*>row.weighted
    cdef vec* diagonal = <vec*>row.diagonal
    cdef float inverse_pivot = 1 / sqrtf(row.diagonal[column]), shift = inverse_pivot * row.weighted[column]
    cdef vec entries
    for v in range(vectors(stride)):
        entries = (<const vec*>(rule.precision + column * stride))[v]
        for a in range(row.n_excluded):
            entries -= splat(factor[a * stride + column]) * (<const vec*>(factor + a * stride))[v]
        factor_row[v] = entries = entries * splat(inverse_pivot)
        weighted[v] -= splat(shift) * entries
        diagonal[v] = at_least(diagonal[v] - entries * entries, splat(1e-4))
    row.diagonal[column] = EXCLUDED
    row.n_excluded += 1


cdef inline bint has_suspect(const OutlierRule* rule, const RowState* row) noexcept nogil:
    cdef mask found = less(splat(1), splat(0))
    cdef vec weighted
    cdef Py_ssize_t v
    for v in range(vectors(rule.stride)):
        weighted = (<vec*>row.weighted)[v]
        found |= less(splat(rule.threshold * rule.threshold) * (<vec*>row.diagonal)[v], weighted * weighted)
    return any_lane(found)


cdef inline float compute_threshold_factor(const OutlierRule* rule, Py_ssize_t column, float value,
                                           float error) noexcept nogil:
    """Raise the threshold if the other columns predict an extreme value, or if this column has heavy tails."""
    cdef float prediction_factor = (value - error if value > 0 else error - value) / TYPICAL_Z_SCORE
    cdef float extreme = fabsf(rule.extremes[(value > 0) * rule.n_columns + column])
    cdef float tail_factor = extreme / max_normal_z_score if fabsf(value) < MAX_EXTREME_RATIO * extreme else 1
    return max(1, prediction_factor) * max(1, tail_factor)


cdef inline void mask_value(const RowState* row, double* values, Py_ssize_t column) noexcept nogil:
    if row.flags and values[column] == values[column]:
        row.flags[column] = True
    values[column] = NAN


cdef void mask_suspects(const OutlierRule* rule, RowState* row, double* values) noexcept nogil:
    """Exclude suspects one at a time, largest reduction first. Mask them only if they are also large relative to the
    remaining distance: a row with large residuals throughout is a new operating point.
    """
    cdef Py_ssize_t n_missing = row.n_excluded, worst, j
    cdef float reduction, error, threshold, distance
    while row.n_excluded - n_missing < rule.max_outliers:
        worst, reduction = 0, 0
        for j in range(rule.n_columns):
            if row.weighted[j] * row.weighted[j] > reduction * row.diagonal[j]:
                worst, reduction = j, row.weighted[j] * row.weighted[j] / row.diagonal[j]
        error = row.weighted[worst] / row.diagonal[worst]
        threshold = rule.threshold * compute_threshold_factor(rule, worst, values[worst], error)
        if not reduction > threshold * threshold or row.diagonal[worst] == EXCLUDED:
            return
        row.excluded[row.n_excluded] = worst
        exclude_column(rule, row, worst)
        distance = 0
        for j in range(rule.n_columns):
            distance += row.residuals[j] * row.weighted[j] if row.diagonal[j] < EXCLUDED else 0
        if reduction > threshold * threshold * compute_student_variance_factor(distance,
                                                                               rule.n_columns - row.n_excluded):
            for j in range(n_missing, row.n_excluded):
                mask_value(row, values, row.excluded[j])


cdef Py_ssize_t get_outlier_scratch_size(const OutlierRule* rule) noexcept nogil:
    return (3 * TILE + 2 + rule.n_columns + MAX_OUTLIERS) * rule.stride + MAX_OUTLIERS


cdef inline bint compute_residuals(const OutlierRule* rule, const vec* values, vec* residuals) noexcept nogil:
    """Missing and extreme values get 0. Return whether there are any."""
    cdef mask found = less(splat(1), splat(0)), is_usable
    cdef Py_ssize_t v
    for v in range(vectors(rule.stride)):
        is_usable = less(vabs(values[v]), splat(MAX_Z_SCORE))
        residuals[v] = keep(is_usable, values[v] - (<const vec*>rule.mean)[v])
        found |= ~is_usable
    return any_lane(found)


cdef void mask_tile_outliers(const OutlierRule* rule, double* rows, Py_ssize_t row_step, Py_ssize_t n_rows,
                             unsigned char* flags, float* scratch) noexcept nogil:
    """Replace outliers with NaN in place, in n_rows <= TILE standardized rows. `flags` is NULL, or shaped as `rows`."""
    cdef Py_ssize_t n_columns = rule.n_columns, stride = rule.stride, n_missing, i, j
    cdef float* rounded = take(&scratch, TILE * stride)
    cdef float* residuals = take(&scratch, TILE * stride)
    cdef float* weighted_rows = take(&scratch, TILE * stride)
    cdef bint is_incomplete[TILE]
    cdef RowState row
    row.diagonal, row.factor = take(&scratch, stride), take(&scratch, (n_columns + MAX_OUTLIERS) * stride)
    row.excluded = <int*>scratch
    for i in range(n_rows):
        (<vec*>(rounded + i * stride))[vectors(stride) - 1] = splat(0)
        for j in range(n_columns):
            rounded[i * stride + j] = <float>rows[i * row_step + j]
    for i in range(n_rows):
        is_incomplete[i] = compute_residuals(rule, <vec*>(rounded + i * stride), <vec*>(residuals + i * stride))
    product(weighted_rows, stride, residuals, stride, 1, rule.precision, stride, n_rows, n_columns, stride, False)
    for i in range(n_rows):
        row.residuals, row.weighted, row.n_excluded = residuals + i * stride, weighted_rows + i * stride, 0
        row.flags, n_missing = flags + i * row_step if flags else NULL, 0
        for j in range(vectors(stride)):
            (<vec*>row.diagonal)[j] = (<const vec*>rule.diagonal)[j]
        for j in range(n_columns if is_incomplete[i] else 0):
            row.excluded[n_missing] = j
            n_missing += not fabsf(rounded[i * stride + j]) < <float>MAX_Z_SCORE
        for j in range(n_missing):
            mask_value(&row, rows + i * row_step, row.excluded[j])
            exclude_column(rule, &row, row.excluded[j])
        if has_suspect(rule, &row):
            mask_suspects(rule, &row, rows + i * row_step)


cdef struct Job:
    const OutlierRule* rule
    const double* rows
    const double* centre
    const double* inverse_scale
    unsigned char* flags


cdef void flag_range(const void* context, Py_ssize_t start, Py_ssize_t stop, float* scratch,
                     double* _sums) noexcept nogil:
    cdef Job job = (<const Job*>context)[0]
    cdef Py_ssize_t n = job.rule.n_columns, n_rows, i, j
    cdef double* rows = <double*>take(&scratch, 2 * TILE * n)
    while start < stop:
        n_rows = min(TILE, stop - start)
        for i in range(n_rows):
            for j in range(n):
                rows[i * n + j] = (job.rows[(start + i) * n + j] - job.centre[j]) * job.inverse_scale[j]
        mask_tile_outliers(job.rule, rows, n, n_rows, job.flags + start * n, scratch)
        start += TILE


cdef class OutlierDetector:
    """A value is a suspect if it is `threshold` standard deviations from its leave-one-out estimate.

    mean (n_columns,); precision (n_columns, n_columns); extremes (2, n_columns), of the cleaned training data.
    """

    def __init__(self, mean, precision, float threshold, extremes):
        cdef Py_ssize_t n_columns = len(mean), stride = padded(n_columns)
        shapes = np.shape(mean), np.shape(precision), np.shape(extremes)
        expected = (n_columns,), (n_columns, n_columns), (2, n_columns)
        if n_columns < 1 or shapes != expected:
            raise ValueError(f"mean, precision and extremes have shapes {shapes}; expected {expected}")
        cdef float[:, ::1] packed = np.zeros((n_columns + 2, stride), np.float32)
        packed.base[:, :n_columns] = np.vstack([mean, np.diagonal(precision), precision])
        cdef const float[:, ::1] extremes32 = np.array(extremes, np.float32, order="C")
        self.arrays = packed, extremes32
        self.rule = OutlierRule(n_columns, stride, min(MAX_OUTLIERS, (n_columns + 2) // 3), threshold,
                                &packed[0, 0], &packed[2, 0], &packed[1, 0], &extremes32[0, 0])

    def find_outliers(self, const double[:, ::1] rows not None, centre, scale, int threads=0):
        """Return the ascending flat indices of the outliers in `rows`, standardized as (rows - centre) / scale."""
        cdef Py_ssize_t n_rows = rows.shape[0], n_columns = self.rule.n_columns
        cdef const double[:, ::1] scaling = np.array([centre, 1 / scale], float)
        if not rows.shape[1] == scaling.shape[1] == n_columns or not n_rows:
            raise ValueError(f"rows has shape {np.shape(rows)} and centre {np.shape(centre)}; "
                             f"expected (n_rows > 0, {n_columns}) and ({n_columns},)")
        cdef unsigned char[::1] flags = np.zeros(n_rows * n_columns, np.uint8)
        cdef Job job = Job(&self.rule, &rows[0, 0], &scaling[0, 0], &scaling[1, 0], &flags[0])
        cdef Py_ssize_t scratch_size = get_outlier_scratch_size(&self.rule) + 2 * TILE * n_columns
        run(flag_range, &job, Plan(n_rows, scratch_size, 0, (n_columns + 10) * (n_columns + 100), threads), NULL)
        return flags.base.view(bool).nonzero()[0]
