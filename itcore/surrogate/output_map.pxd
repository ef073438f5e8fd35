# From components to outputs: max(offset + scale * (components @ matrix), floor) ** power.

from cython cimport floating

from itcore.simd.float64 cimport clip_above, compute_exp, multiply_matrices, pad_to_strips
from itcore.tiles cimport Matrix, product

cdef enum:
    DECODED_ROWS = 8  # per product, so that wide outputs stay in cache
    MAX_LOGARITHM = 700

ctypedef fused Stored:
    float
    double

cdef struct OutputMap:
    Py_ssize_t n_components, n_outputs
    const double* matrix  # (n_components, pad_to_strips(n_outputs))
    const float* matrix32
    const double* parameters   # (4, n_outputs): scale, offset, floor, and the power 1, 2, or 0 for the exponential
    const float* parameters32  # NULL unless every power is 1, and float32 has the range
    bint has_square, has_exponential


cdef inline Py_ssize_t get_output_scratch_size(const OutputMap* output_map) noexcept nogil:
    """In floats."""
    return 2 * (DECODED_ROWS + 2) * pad_to_strips(output_map.n_outputs)


cdef inline void scale_row(Stored* target, const floating* values, const Stored* parameters,
                           Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t j
    cdef Stored value
    for j in range(count):
        value = <Stored>values[j] * parameters[j] + parameters[count + j]
        target[j] = parameters[2 * count + j] if parameters[2 * count + j] > value else value


cdef inline void apply_powers(const OutputMap* output_map, double* values, double* scratch) noexcept nogil:
    cdef Py_ssize_t count = output_map.n_outputs, j
    cdef const double* powers = output_map.parameters + 3 * count
    cdef double value, exponential
    if output_map.has_square:
        for j in range(count):
            value = values[j]
            values[j] = value * (value if powers[j] == 2 else 1.0)
    if output_map.has_exponential:
        for j in range(count):
            scratch[j] = -values[j] if values[j] < MAX_LOGARITHM else -<double>MAX_LOGARITHM
        clip_above(scratch, count, MAX_LOGARITHM)
        for j in range(count):
            scratch[j] = compute_exp(-scratch[j])
        for j in range(count):
            value, exponential = values[j], scratch[j]
            values[j] = exponential if powers[j] == 0 else value


cdef inline void convert_row(float* target, const double* values, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(count):
        target[j] = <float>values[j]


cdef inline const floating* decode_row(const OutputMap* output_map, const floating* components, Py_ssize_t stride,
                                       Py_ssize_t row, Py_ssize_t n_rows, floating* decoded) noexcept nogil:
    """Return one row of components @ matrix. Call it for each row in order: it computes several at a time."""
    cdef Py_ssize_t width = pad_to_strips(output_map.n_outputs), count = min(<Py_ssize_t>DECODED_ROWS, n_rows - row)
    if row % DECODED_ROWS == 0:
        if floating is float:
            product(decoded, width, components + row * stride, stride, 1, output_map.matrix32, width, count,
                    output_map.n_components, output_map.n_outputs, False)
        else:
            multiply_matrices(decoded, width, components + row * stride, stride, output_map.matrix, count,
                              output_map.n_components, width)
    return decoded + row % DECODED_ROWS * width


cdef inline void store_outputs(const OutputMap* output_map, const floating* components, Py_ssize_t stride,
                               Py_ssize_t n_rows, const Matrix* target, Py_ssize_t start,
                               double* scratch) noexcept nogil:
    """Write the outputs to rows of `target` from `start`. Its rows must be contiguous."""
    cdef Py_ssize_t count = output_map.n_outputs, width = pad_to_strips(count), row
    cdef const floating* decoded
    cdef char* address
    cdef double* values
    for row in range(n_rows):
        decoded = decode_row(output_map, components, stride, row, n_rows, <floating*>(scratch + 2 * width))
        address = target.data + (start + row) * target.row_step
        if floating is float and output_map.parameters32 and not target.is_double:
            scale_row(<float*>address, decoded, output_map.parameters32, count)
            continue
        values = <double*>address if target.is_double else scratch
        scale_row(values, decoded, output_map.parameters, count)
        apply_powers(output_map, values, scratch + width)
        if not target.is_double:
            convert_row(<float*>address, values, count)


cdef inline void store_derivatives(const OutputMap* output_map, const float* components, Py_ssize_t stride,
                                   Py_ssize_t n_rows, const Matrix* target, Py_ssize_t start, const double* factors,
                                   double* scratch) noexcept nogil:
    """Like `store_outputs`, for scale * (components @ matrix) times each row's factor."""
    cdef Py_ssize_t count = output_map.n_outputs, row, j
    cdef const float* decoded
    cdef char* address
    cdef double* values
    for row in range(n_rows):
        decoded = decode_row(output_map, components, stride, row, n_rows, <float*>(scratch + pad_to_strips(count)))
        address = target.data + (start + row) * target.row_step
        values = <double*>address if target.is_double else scratch
        for j in range(count):
            values[j] = decoded[j] * output_map.parameters[j] * factors[row]
        if not target.is_double:
            convert_row(<float*>address, values, count)
