from itcore.imputation.asinh cimport AsinhParameters
from itcore.imputation.mixture cimport BasePredictions, MixtureData
from itcore.imputation.tail_model cimport TailData
from itcore.linalg.conditioning cimport Batch
from itcore.preprocessing.outliers cimport OutlierRule

cdef struct TileProjection:  # a tile of standardized rows, projected onto the network's manifold
    Py_ssize_t n_latent, n_outputs
    bint updates_latent      # whether to take a Gauss-Newton step, which needs one group with all features
    const double* centre     # reconstruction = centre + scale * output
    const double* scale
    const double* prior      # (4, n_latent): mean, precision, training minimum and training maximum
    const float* latent      # latent, output and jacobian are tiles
    const float* output
    const float* jacobian
    const double* latent_step  # (TILE, n_latent): moves the output along the Jacobian; may be NULL

cdef struct GroupData:
    Py_ssize_t start, n_features, n_estimators  # the group's features are start:start + n_features
    const OutlierRule* outlier_filter
    const AsinhParameters* asinh                # applied to the mixtures' input; may be NULL
    const MixtureData* mixtures
    const double* residual_mean                 # NULL unless the network is the last base estimator
    const double* residual_precision
    const TailData* tail                        # may be NULL
    const double* weights                       # (n_features, n_estimators)
    const double* std_factors


cdef class GroupEnsemble:
    cdef GroupData data
    cdef object references


cdef Py_ssize_t get_ensemble_scratch_size(const GroupData* group, Py_ssize_t n_latent) noexcept nogil
cdef void predict_ensemble(const GroupData* group, const TileProjection* projection, Batch* batch,
                           BasePredictions* predictions, float* scratch) noexcept nogil


cdef inline double stack_cell(const BasePredictions* cell, const double* weights, Py_ssize_t n_estimators,
                              double* variance) noexcept nogil:
    """Return the mean of the estimators' mixture and set its variance. Variances over 4x the minimum lose weight."""
    cdef double min_variance = cell.variances[0], origin = cell.estimates[0], weight, shift
    cdef double total_weight = 0, first_moment = 0, second_moment = 0
    cdef Py_ssize_t e
    for e in range(n_estimators):
        min_variance = min(min_variance, cell.variances[e])
    for e in range(n_estimators):
        weight, shift = weights[e] * min(1.0, 4 * min_variance / cell.variances[e]), cell.estimates[e] - origin
        total_weight += weight
        first_moment += weight * shift
        second_moment += weight * (shift * shift + cell.variances[e])
    weight = 1 / total_weight
    first_moment *= weight
    variance[0] = max(second_moment * weight - first_moment * first_moment, min_variance)
    return origin + first_moment
