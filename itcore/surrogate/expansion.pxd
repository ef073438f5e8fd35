# Kernel expansions: weighted sums of a kernel at stored points, in float64 or float32.
#
# The squared distance from x to a point p, with inverse length scales s, is the product of [x, 1, |s x|^2] and
# [-2 s^2 p, |s p|^2, 1]. Points are stored in blocks that stay in cache: one such column per point, then one row of
# coefficients per target.

from cython cimport floating
from libc.string cimport memset

from itcore.simd.vec cimport DLANES, LANES, dvec, lane_sum_float32, vec
from itcore.surrogate.covariance cimport apply_kernel, apply_kernel_float32
from itcore.simd.float64 cimport multiply_matrices, pad_to_strips
from itcore.tiles cimport product

cdef enum:
    BLOCK_POINTS = 96  # the last block can be narrower
    BLOCK_ROWS = 12

ctypedef fused Vector:
    vec
    dvec

cdef struct KernelExpansion:
    const double* inverse_length_scale  # (n_inputs,)
    const double* blocks                # each is (n_inputs + 2 + n_targets, its width)
    const float* blocks32               # NULL if the sum cancels too much for float32
    Py_ssize_t n_points, n_inputs, first_target, n_targets
    bint is_squared_exponential


cdef inline Py_ssize_t get_expansion_scratch_size(Py_ssize_t n_rows, Py_ssize_t n_targets) noexcept nogil:
    """In vectors."""
    return n_rows * n_targets + BLOCK_ROWS * BLOCK_POINTS // DLANES


cdef inline Py_ssize_t get_block_width(const KernelExpansion* expansion, Py_ssize_t first_point) noexcept nogil:
    return min(<Py_ssize_t>BLOCK_POINTS, pad_to_strips(expansion.n_points - first_point))


cdef inline void add_products(Vector* sums, Py_ssize_t sums_step, const Vector* values, const Vector* coefficients,
                              Py_ssize_t n_vectors, const int n_rows, const int n_targets) noexcept nogil:
    """sums[row, target] += values[row] * coefficients[target], lane by lane over n_vectors vectors."""
    cdef Vector totals[8]
    cdef Py_ssize_t row, target, v
    for row in range(n_rows):
        for target in range(n_targets):
            totals[row * n_targets + target] = sums[row * sums_step + target]
    for v in range(n_vectors):
        for row in range(n_rows):
            for target in range(n_targets):
                totals[row * n_targets + target] += values[row * n_vectors + v] * coefficients[target * n_vectors + v]
    for row in range(n_rows):
        for target in range(n_targets):
            sums[row * sums_step + target] = totals[row * n_targets + target]


cdef inline void add_row_products(Vector* sums, const Vector* values, const Vector* coefficients, Py_ssize_t n_vectors,
                                  Py_ssize_t n_targets, const int n_rows, const int n_grouped) noexcept nogil:
    cdef Py_ssize_t index
    for index in range(n_targets // n_grouped):
        add_products(sums + index * n_grouped, n_targets, values, coefficients + index * n_grouped * n_vectors,
                     n_vectors, n_rows, n_grouped)
    for index in range(n_targets - n_targets % n_grouped, n_targets):
        add_products(sums + index, n_targets, values, coefficients + index * n_vectors, n_vectors, n_rows, 1)


cdef inline void add_block(Vector* sums, const Vector* values, const Vector* coefficients, Py_ssize_t n_vectors,
                           Py_ssize_t n_rows, Py_ssize_t n_targets) noexcept nogil:
    """`add_products` for any size. The grouping does not change a sum."""
    cdef Py_ssize_t index
    for index in range(n_rows // 4):
        add_row_products(sums + 4 * index * n_targets, values + 4 * index * n_vectors, coefficients, n_vectors,
                         n_targets, 4, 2)
    for index in range(n_rows - n_rows % 4, n_rows):
        add_row_products(sums + index * n_targets, values + index * n_vectors, coefficients, n_vectors, n_targets, 1, 4)


cdef inline void append_norm(const KernelExpansion* expansion, floating* row) noexcept nogil:
    """Store |s x|^2 after [x, 1]."""
    cdef Py_ssize_t k
    cdef double total = 0, scaled
    for k in range(expansion.n_inputs):
        scaled = row[k] * expansion.inverse_length_scale[k]
        total += scaled * scaled
    row[expansion.n_inputs + 1] = <floating>total


cdef inline void collect_sums(const KernelExpansion* expansion, const void* sums, Py_ssize_t n_rows,
                              floating* components, Py_ssize_t stride) noexcept nogil:
    cdef Py_ssize_t row, k, lane
    cdef floating total
    for row in range(n_rows):
        for k in range(expansion.n_targets):
            if floating is float:
                total = lane_sum_float32((<const vec*>sums)[row * expansion.n_targets + k])
            else:
                total = 0
                for lane in range(DLANES):
                    total += (<const double*>sums)[(row * expansion.n_targets + k) * DLANES + lane]
            components[row * stride + expansion.first_target + k] += total


cdef inline void add_expansion(const KernelExpansion* expansion, floating* inputs, Py_ssize_t n_rows,
                               floating* components, Py_ssize_t stride, dvec* scratch) noexcept nogil:
    """Add to n_rows rows of `components`. Rows are `stride` apart, and those of `inputs` begin with [x, 1]."""
    cdef Py_ssize_t n_targets = expansion.n_targets, depth = expansion.n_inputs + 2, point = 0, row, width, count
    cdef floating* values = <floating*>(scratch + n_rows * n_targets)
    cdef const floating* block
    memset(scratch, 0, n_rows * n_targets * sizeof(dvec))
    for row in range(n_rows):
        append_norm(expansion, inputs + row * stride)
    while point < expansion.n_points:
        width, row = get_block_width(expansion, point), 0
        while row < n_rows:
            count = min(<Py_ssize_t>BLOCK_ROWS, n_rows - row)
            if floating is float:
                block = expansion.blocks32 + point * (depth + n_targets)
                product(values, width, inputs + row * stride, stride, 1, block, width, count, depth, width, False)
                apply_kernel_float32(<vec*>values, count * width // LANES, expansion.is_squared_exponential)
                add_block(<vec*>scratch + row * n_targets, <const vec*>values, <const vec*>(block + depth * width),
                          width // LANES, count, n_targets)
            else:
                block = expansion.blocks + point * (depth + n_targets)
                multiply_matrices(values, width, inputs + row * stride, stride, block, count, depth, width)
                apply_kernel(values, count * width, expansion.is_squared_exponential, NULL)
                add_block(scratch + row * n_targets, <const dvec*>values, <const dvec*>(block + depth * width),
                          width // DLANES, count, n_targets)
            row += count
        point += width
    collect_sums(expansion, scratch, n_rows, components, stride)


cdef inline void add_expansion_derivatives(const KernelExpansion* expansion, double* row, Py_ssize_t first_input,
                                           Py_ssize_t count, double* components, Py_ssize_t stride,
                                           dvec* scratch) noexcept nogil:
    """Add one row's derivatives by `count` inputs from `first_input` to as many rows of `components`."""
    cdef Py_ssize_t n_targets = expansion.n_targets, depth = expansion.n_inputs + 2, point = 0, width, k, j
    cdef double* values = <double*>(scratch + count * n_targets)
    cdef double* derivatives = values + BLOCK_POINTS
    cdef const double* block
    cdef double position
    memset(scratch, 0, count * n_targets * sizeof(dvec))
    append_norm(expansion, row)
    while point < expansion.n_points:
        width, block = get_block_width(expansion, point), expansion.blocks + point * (depth + n_targets)
        multiply_matrices(values, width, row, 0, block, 1, depth, width)
        apply_kernel(values, width, expansion.is_squared_exponential, derivatives)
        for k in range(first_input, first_input + count):
            position = row[k] * expansion.inverse_length_scale[k] * expansion.inverse_length_scale[k]
            for j in range(width):
                values[j] = derivatives[j] * (-0.5 * block[k * width + j] - position)
            add_block(scratch + (k - first_input) * n_targets, <const dvec*>values,
                      <const dvec*>(block + depth * width), width // DLANES, 1, n_targets)
        point += width
    collect_sums(expansion, scratch, count, components, stride)
