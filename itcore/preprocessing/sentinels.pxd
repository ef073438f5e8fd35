cdef enum:
    SENTINEL_Z_SCORE = 10  # a sentinel is more than this many standard deviations from the mean

cdef bint is_known_sentinel(double value) noexcept nogil
cdef Py_ssize_t flag_row_sentinels(const double* values, const double* z_scores, Py_ssize_t n_columns,
                                   unsigned char* flags) noexcept nogil
