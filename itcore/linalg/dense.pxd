# Float64 products and Cholesky factors for the dense matrices of one iteration, of order ten to a few thousand.

cdef struct Block:  # a view of a matrix
    double* data
    Py_ssize_t n_rows, n_columns, row_step, column_step


cdef inline Block view_block(const double* data, Py_ssize_t n_rows, Py_ssize_t n_columns,
                             Py_ssize_t row_step) noexcept nogil:
    return Block(<double*>data, n_rows, n_columns, row_step, 1)


cdef inline Block view_matrix(const double* data, Py_ssize_t n_rows, Py_ssize_t n_columns) noexcept nogil:
    return view_block(data, n_rows, n_columns, n_columns)


cdef inline Block transpose_block(Block block) noexcept nogil:
    return Block(block.data, block.n_columns, block.n_rows, block.column_step, block.row_step)


cdef inline double* get_row(Block block, Py_ssize_t row) noexcept nogil:
    return block.data + row * block.row_step


cdef void add_product(Block c, double weight, Block a, Block b) noexcept nogil
cdef void set_product(Block c, Block a, Block b) noexcept nogil
cdef bint factorize_blocked(Block matrix) noexcept nogil
cdef void invert_factor(Block factor, double* inverse) noexcept nogil
cdef bint invert_regularized(Block inverse, Block matrix, const double* ridge, double* scratch) noexcept nogil
