cdef struct TailData:
    Py_ssize_t n_features
    const double* mean
    const double* precision
    const double* std
    const double* windows  # (n_features, 4): see CompiledTailModel


cdef class CompiledTailModel:
    cdef TailData data
    cdef object buffer


cdef bint detect_tail_values(const TailData* tail, const double* filtered_row, double* row) noexcept nogil
cdef void apply_tail_estimate(const TailData* tail, Py_ssize_t feature, double tail_estimate, double* estimate,
                              double* variance) noexcept nogil
