"""The base estimators of one sensor group: its mixtures, and the network with a Gaussian model of its residuals.

The network models a row as  g(x) + J s + e,  where x is the row's projection, J the Jacobian at x, e ~ N(mean, P⁻¹)
and x + s ~ N(x₀, diag(p)⁻¹). The step s joins the missing values as an unknown of linalg/conditioning.pxd: D gains
the columns -J, and the objective gains the prior's term.
"""

import numpy as np

from itcore.imputation.asinh cimport AsinhTransform, apply_asinh, get_asinh_scratch_size, invert_asinh
from itcore.imputation.mixture cimport (StudentMixtures, compute_student_variance_factor,
                                        get_mixture_scratch_size, predict_mixtures)
from itcore.imputation.tail_model cimport CompiledTailModel
from itcore.linalg.conditioning cimport as_lanes, build_system, dot, get_entry, multiply, solve_system, take_vectors
from itcore.preprocessing.outliers cimport OutlierDetector
from itcore.simd.vec cimport DLANES, dsplat, dvec
from itcore.tiles cimport TILE

cdef double EXTRAPOLATION_PENALTY = 16  # relative variance added at one standard deviation outside the latent range


cdef inline dvec* gather_columns(const Batch* batch, const float* tile, Py_ssize_t n_columns,
                                 float** scratch) noexcept nogil:
    """Return the columns of a tile at the batch's rows."""
    cdef dvec* columns = take_vectors(scratch, n_columns)
    cdef const float* rows[DLANES]
    cdef Py_ssize_t lane, j
    for lane in range(DLANES):
        rows[lane] = tile + batch.row_indices[lane]
    for j in range(n_columns):
        for lane in range(DLANES):
            as_lanes(columns + j)[lane] = rows[lane][j * TILE]
    return columns


cdef void add_latent_step(const TileProjection* projection, const double* precision, Batch* batch,
                          float* scratch) noexcept nogil:
    """Append the unknowns s to the batch's linear system, after the missing values."""
    cdef Py_ssize_t n = batch.n_columns, n_latent = projection.n_latent, max_missing = batch.max_missing
    cdef Py_ssize_t column, lane, j, k, a
    cdef dvec* latent = gather_columns(batch, projection.latent, n_latent, &scratch)
    cdef dvec* directions = gather_columns(batch, projection.jacobian, n_latent * n, &scratch)
    cdef dvec* weighted_direction = take_vectors(&scratch, n)
    cdef dvec* equation
    cdef dvec offset, prior_precision
    for k in range(n_latent):
        for j in range(n):
            directions[k * n + j] *= dsplat(-projection.scale[j])
        multiply(precision, directions + k * n, n, weighted_direction)
        offset = latent[k] - dsplat(projection.prior[k])
        prior_precision = dsplat(projection.prior[n_latent + k])
        batch.system[0] += prior_precision * offset * offset
        equation = get_entry(batch.system, max_missing + k + 1, 0)
        equation[0] = dot(weighted_direction, batch.residual, n) + prior_precision * offset
        for a in range(max_missing):
            equation[a + 1] = dsplat(0)
        for lane in range(DLANES):
            for a in range(batch.n_missing[lane]):
                column = batch.missing_columns[lane * n + a]
                as_lanes(equation + a + 1)[lane] = as_lanes(weighted_direction + column)[lane]
        for a in range(k + 1):
            equation[max_missing + a + 1] = dot(weighted_direction, directions + a * n, n)
        equation[max_missing + k + 1] += prior_precision


cdef inline double compute_extrapolation_factor(const TileProjection* projection, Py_ssize_t row) noexcept nogil:
    """Return a variance factor that grows outside the latent training range, where the sigmoids saturate."""
    cdef Py_ssize_t n_latent = projection.n_latent, k
    cdef double total = 0, x, excess
    for k in range(n_latent):
        x = projection.latent[k * TILE + row]
        excess = max(projection.prior[2 * n_latent + k] - x, x - projection.prior[3 * n_latent + k], 0.0)
        total += excess * excess * projection.prior[n_latent + k]
    return 1 + EXTRAPOLATION_PENALTY * total


cdef void predict_network(const GroupData* group, const TileProjection* projection, Batch* batch,
                          BasePredictions* predictions, float* scratch) noexcept nogil:
    cdef Py_ssize_t n = group.n_features, estimator = group.n_estimators - 1, lane, j, k, a
    cdef dvec* means = gather_columns(batch, projection.output + group.start * TILE, n, &scratch)
    cdef BasePredictions* cell
    cdef double factor
    cdef dvec step = dsplat(0)
    cdef dvec* directions
    cdef float* workspace
    for k in range(projection.n_latent if projection.latent_step else 0):
        workspace = scratch
        directions = gather_columns(batch, projection.jacobian + (k * projection.n_outputs + group.start) * TILE, n,
                                    &workspace)
        for lane in range(DLANES):
            as_lanes(&step)[lane] = projection.latent_step[batch.row_indices[lane] * projection.n_latent + k]
        for j in range(n):
            means[j] += step * directions[j]
    for j in range(n):
        k = group.start + j
        means[j] = means[j] * dsplat(projection.scale[k]) + dsplat(projection.centre[k] + group.residual_mean[j])
        batch.residual[j] = (batch.values[j] - means[j]) * batch.observed[j]
    build_system(batch, group.residual_precision)
    if projection.updates_latent:
        add_latent_step(projection, group.residual_precision, batch, scratch)
    solve_system(batch, batch.max_missing + projection.updates_latent * projection.n_latent)
    for lane in range(batch.n_rows):
        factor = compute_extrapolation_factor(projection, batch.row_indices[lane])
        factor *= compute_student_variance_factor(as_lanes(batch.system)[lane], n - batch.n_missing[lane])
        for a in range(batch.n_missing[lane]):
            cell, j = predictions + lane * n + a, batch.missing_columns[lane * n + a]
            cell.estimates[estimator] = as_lanes(means + j)[lane] - as_lanes(get_entry(batch.system, a + 1, 0))[lane]
            cell.variances[estimator] = -factor * as_lanes(get_entry(batch.system, a + 1, a + 1))[lane]


cdef Py_ssize_t get_ensemble_scratch_size(const GroupData* group, Py_ssize_t n_latent) noexcept nogil:
    return max(get_mixture_scratch_size(group.mixtures), get_asinh_scratch_size(group.n_features),
               2 * DLANES * (n_latent + 2) * (group.n_features + 1))


cdef void predict_ensemble(const GroupData* group, const TileProjection* projection, Batch* batch,
                           BasePredictions* predictions, float* scratch) noexcept nogil:
    """Set predictions[lane * n_features + a] for each row's a-th missing value. Transforms the batch in place."""
    cdef Py_ssize_t n = group.n_features, lane, j, a, e
    cdef BasePredictions* cell
    if group.residual_mean:
        predict_network(group, projection, batch, predictions, scratch)
    if group.asinh:
        apply_asinh(group.asinh, n, as_lanes(batch.values), DLANES, 1, DLANES, scratch)
        for j in range(n):
            batch.values[j] *= batch.observed[j]
    predict_mixtures(group.mixtures, batch, predictions, scratch)
    for lane in range(batch.n_rows if group.asinh else 0):
        for a in range(batch.n_missing[lane]):
            cell, j = predictions + lane * n + a, batch.missing_columns[lane * n + a]
            for e in range(group.mixtures.n_estimators if group.asinh[j].width else 0):
                invert_asinh(group.asinh + j, cell.estimates + e, cell.variances + e)


cdef class GroupEnsemble:
    """The thread-safe base estimators of a group of n features.

    `weights` (n_estimators, n) are the stacking weights, and `std_factors` (n) multiply the standard deviations.
    `residuals`, a mean (n) and a precision (n, n), adds the network as the last base estimator.
    """

    def __init__(self, OutlierDetector outlier_filter not None, StudentMixtures mixtures not None, weights, std_factors,
                 AsinhTransform asinh=None, residuals=None, CompiledTailModel tail_model=None):
        cdef Py_ssize_t n = mixtures.data.n_features, count = mixtures.data.n_estimators + (residuals is not None)
        for name, shape, expected in [
            ("outlier_filter", outlier_filter.rule.n_columns, n),
            ("weights", np.shape(weights), (count, n)),
            ("std_factors", np.shape(std_factors), (n,)),
            ("asinh", None if asinh is None else asinh.parameters.shape[0], n),
            ("residuals", None if residuals is None else tuple(map(np.shape, residuals)), ((n,), (n, n))),
            ("tail_model", None if tail_model is None else tail_model.data.n_features, n),
        ]:
            if shape is not None and shape != expected:
                raise ValueError(f"{name} has shape {shape}; expected {expected}.")
        cdef const double[:, ::1] feature_weights = np.array(np.transpose(weights), float, order="C")
        cdef const double[::1] factors = np.array(std_factors, float)
        cdef const double[:, ::1] gaussian = None if residuals is None else np.vstack(residuals, dtype=float)
        self.references = outlier_filter, mixtures, feature_weights, factors, asinh, gaussian, tail_model
        self.data.n_features, self.data.n_estimators = n, count
        self.data.outlier_filter, self.data.mixtures = &outlier_filter.rule, &mixtures.data
        self.data.weights, self.data.std_factors = &feature_weights[0, 0], &factors[0]
        if asinh is not None:
            self.data.asinh = <const AsinhParameters*>&asinh.parameters[0, 0]
        if tail_model is not None:
            self.data.tail = &tail_model.data
        if residuals is not None:
            self.data.residual_mean, self.data.residual_precision = &gaussian[0, 0], &gaussian[1, 0]
