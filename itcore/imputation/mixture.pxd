from itcore.linalg.conditioning cimport Batch
from itcore.simd.vec cimport dvec

cdef enum:
    STUDENT_DOF = 8     # degrees of freedom
    MAX_ESTIMATORS = 4  # including the network

cdef struct BasePredictions:  # for one missing value
    double estimates[MAX_ESTIMATORS]
    double variances[MAX_ESTIMATORS]

cdef struct MixtureData:
    Py_ssize_t n_features, n_components, n_mixtures, n_estimators
    Py_ssize_t stride          # n_components, padded to whole vectors
    double inverse_temperature
    const Py_ssize_t* offsets
    const dvec* forms          # [component // DLANES][entry]: the lower triangle of Q, with its diagonal halved
    const int* byte_offsets    # (n_features + 2, n_features + 2): of Q[i, j] in that triangle
    const double* log_scales


cdef class StudentMixtures:
    cdef MixtureData data
    cdef list buffers


cdef Py_ssize_t get_mixture_scratch_size(const MixtureData* model) noexcept nogil
cdef void predict_mixtures(const MixtureData* model, const Batch* batch, BasePredictions* predictions,
                           float* scratch) noexcept nogil


cdef inline double compute_student_variance_factor(double squared_distance, double n_observed) noexcept nogil:
    """Return the factor by which a Student-t scales its conditional variances."""
    return (<double>STUDENT_DOF + max(squared_distance, 0.0)) / (<double>STUDENT_DOF + n_observed)
