cdef struct OutlierRule:
    Py_ssize_t n_columns, stride, max_outliers  # stride: n_columns padded to whole vectors
    float threshold        # in standard deviations of a value's leave-one-out error
    const float* mean
    const float* precision  # (n_columns, stride)
    const float* diagonal   # of the precision
    const float* extremes   # (2, n_columns): the minimum and maximum of the cleaned training data


cdef class OutlierDetector:
    cdef OutlierRule rule
    cdef object arrays


cdef Py_ssize_t get_outlier_scratch_size(const OutlierRule* rule) noexcept nogil
cdef void mask_tile_outliers(const OutlierRule* rule, double* rows, Py_ssize_t row_step, Py_ssize_t n_rows,
                             unsigned char* flags, float* scratch) noexcept nogil
