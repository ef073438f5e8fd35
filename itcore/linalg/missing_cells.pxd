from itcore.linalg.conditioning cimport Batch

cdef struct CellIndex:
    Py_ssize_t n_rows, n_columns
    const Py_ssize_t* offsets  # row i has the missing values columns[offsets[i]:offsets[i + 1]]
    const int* columns

cdef struct PanelSums:  # the optional outputs of `condition_panel`; all but `covariance` may be NULL
    double* covariance  # (n_columns, n_columns): accumulates the lower triangle of the conditional covariances
    double* scatter     # a panel C of n_columns rows, such that C + C' accumulates the change in [x, 1]' [x, 1]
    double* distances   # one per panel row: accumulates the change in the squared Mahalanobis distance


cdef class MissingCells:
    cdef CellIndex index
    cdef readonly object mask, cells, offsets, columns, column_counts
    cdef const Py_ssize_t[::1] incomplete_rows
    cdef int check_shape(self, const double[:, ::1] rows) except -1


cdef void augment_precision(const double* mean, const double* precision, Py_ssize_t n, double* out) noexcept nogil
cdef void condition_panel(const CellIndex* index, const Py_ssize_t* rows, Py_ssize_t n_rows, double* panel,
                          const double* augmented_precision, Batch* batch, PanelSums sums) noexcept nogil


cdef inline double estimate_conditioning_work(Py_ssize_t n_columns, double n_missing) noexcept nogil:
    """Return the `Plan.work` of a row with `n_missing` missing values."""
    return 1500 + n_missing * (12 * n_columns + 500 + 4 * n_missing * n_missing)
