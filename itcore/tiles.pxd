# A tile holds TILE rows, column by column: tile[column * TILE + row]. Rows lie across the vector lanes, so no layer
# size needs padding and per-row solves are vector code. `rows` says how many rows of a tile are in use; functions
# work on whole vectors, so the rest of the last vector is computed too.

from itcore.simd.vec cimport LANES, QUAD, splat, vec

cdef enum:
    TILE = 48
    VECS = TILE // LANES  # vectors in a column
    TILES_PER_SUM = 32    # collect float32 sums into float64 this often

cdef struct Matrix:  # a view of a float32 or float64 array with any strides
    char* data
    Py_ssize_t rows, columns, row_step, column_step
    bint is_double

cdef Matrix matrix_of(object array, Py_ssize_t rows, Py_ssize_t columns, bint writable) except *

cdef void product(float* c, Py_ssize_t c_step, const float* a, Py_ssize_t a_row, Py_ssize_t a_column,
                  const float* b, Py_ssize_t b_step, Py_ssize_t height, Py_ssize_t depth, Py_ssize_t width,
                  bint add) noexcept nogil
cdef void affine(float* out, const float* weights, const float* tile, Py_ssize_t units, Py_ssize_t inputs,
                 Py_ssize_t rows) noexcept nogil
cdef void transpose(const float* tile, Py_ssize_t columns, Py_ssize_t rows, float* out) noexcept nogil
cdef void load_rows(const Matrix* source, Py_ssize_t first, Py_ssize_t rows, const double* centre, const double* gain,
                    float* tile, float* scratch) noexcept nogil
cdef void store_rows(const float* tile, const double* centre, const double* scale, const Matrix* target,
                     Py_ssize_t first, Py_ssize_t rows, float* scratch) noexcept nogil

# Sums over rows of a[i] * b[j], such as a weight gradient: clear outer_size floats, add some tiles, then collect.
cdef void add_outer(const float* a, Py_ssize_t a_columns, const float* b, Py_ssize_t b_columns, Py_ssize_t rows,
                    float* sums, float* scratch) noexcept nogil
cdef void collect_outer(float* sums, Py_ssize_t a_columns, Py_ssize_t b_columns, double* total) noexcept nogil


cdef inline Py_ssize_t vectors(Py_ssize_t count) noexcept nogil:
    return (count + LANES - 1) // LANES


cdef inline Py_ssize_t padded(Py_ssize_t count) noexcept nogil:
    return vectors(count) * LANES


cdef inline Py_ssize_t outer_size(Py_ssize_t a_columns, Py_ssize_t b_columns) noexcept nogil:
    return (a_columns + QUAD - 1) // QUAD * padded(QUAD * b_columns)


cdef inline vec* at(const float* tile, Py_ssize_t column) noexcept nogil:
    """The vectors of one column."""
    return <vec*>(tile + column * TILE)


cdef inline void fill(float* tile, Py_ssize_t columns, float value) noexcept nogil:
    cdef Py_ssize_t v
    for v in range(columns * VECS):
        at(tile, 0)[v] = splat(value)


cdef inline void copy(const float* tile, Py_ssize_t columns, float* out) noexcept nogil:
    cdef Py_ssize_t v
    for v in range(columns * VECS):
        at(out, 0)[v] = at(tile, 0)[v]


cdef inline vec dot(const float* a, const float* b, Py_ssize_t columns, Py_ssize_t v) noexcept nogil:
    """Per row of vector `v`, the dot product of two tiles. Four sums hide the latency of a multiply-add."""
    cdef vec s0 = splat(0), s1 = splat(0), s2 = splat(0), s3 = splat(0)
    cdef Py_ssize_t k = 0
    while k + 4 <= columns:
        s0 += at(a, k)[v] * at(b, k)[v]
        s1 += at(a, k + 1)[v] * at(b, k + 1)[v]
        s2 += at(a, k + 2)[v] * at(b, k + 2)[v]
        s3 += at(a, k + 3)[v] * at(b, k + 3)[v]
        k += 4
    while k < columns:
        s0 += at(a, k)[v] * at(b, k)[v]
        k += 1
    return (s0 + s1) + (s2 + s3)


cdef inline void quantize_tile(float* tile, Py_ssize_t columns) noexcept nogil:
    """Quantize to multiples of 2^-12, far below any sensor's noise, so that a change of units leaves the same bits."""
    cdef Py_ssize_t v
    for v in range(columns * VECS):
        at(tile, 0)[v] = (at(tile, 0)[v] + splat(3072)) - splat(3072)
