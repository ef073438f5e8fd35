# A panel is a row-major float64 matrix whose rows are padded with zeros to `get_panel_width`.

from libc.string cimport memcpy

from itcore.simd.float64 cimport STRIP_ROWS
from itcore.simd.vec cimport DLANES, dsplat, dvec


cdef void add_lower_product(double* sums, const double* a, const double* b, Py_ssize_t depth,
                            Py_ssize_t width) noexcept nogil


cdef inline Py_ssize_t get_panel_width(Py_ssize_t n_columns) noexcept nogil:
    cdef Py_ssize_t step = max(<Py_ssize_t>STRIP_ROWS, <Py_ssize_t>DLANES)
    return (n_columns + step - 1) // step * step


cdef inline double* take_doubles(float** scratch, Py_ssize_t count) noexcept nogil:
    scratch[0] += 2 * count
    return <double*>scratch[0] - count


cdef inline void load_panel(double* panel, const double* X, Py_ssize_t n_columns, const Py_ssize_t* rows,
                            Py_ssize_t n_rows) noexcept nogil:
    """Copy the listed rows of X, each followed by a 1, into a panel of n_columns + 1 columns."""
    cdef Py_ssize_t width = get_panel_width(n_columns + 1), i, j
    for i in range(n_rows):
        for j in range((width - get_panel_width(1)) // DLANES, width // DLANES):
            (<dvec*>panel)[j] = dsplat(0)
        memcpy(panel, X + rows[i] * n_columns, n_columns * sizeof(double))
        panel[n_columns] = 1
        panel += width
