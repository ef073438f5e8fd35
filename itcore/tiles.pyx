"""Tiles of rows: matrix products, transposes, and conversion from and to NumPy arrays."""

import numpy as np

from cpython.buffer cimport PyBUF_RECORDS, PyBUF_RECORDS_RO, PyBuffer_Release, PyObject_GetBuffer
from cython cimport floating
from libc.math cimport NAN
from libc.string cimport memcpy, memset, strcmp

from itcore.parallel cimport Plan, run
from itcore.simd.memory cimport allocate_aligned
from itcore.simd.vec cimport LANES, QUAD, REGISTERS, quad_sums, repeat, splat, vec, zip_high, zip_low

cdef extern from "Python.h":
    const bint PY_LITTLE_ENDIAN

TILE_ROWS = TILE
VECTOR_LANES = LANES


cdef enum Addend:  # the initial value of a product's accumulators
    ADD_ZERO, ADD_C, ADD_BIAS

cdef struct Operands:
    float* c
    const float* a
    const float* b
    Py_ssize_t c_step, a_row, a_column, b_step, depth
    Addend addend


cdef inline void multiply_block(Operands p, const int height, const int n_vectors, const bint by_quads) noexcept nogil:
    """Compute a (height, n_vectors) block of C with all accumulators in registers. `by_quads` is for add_outer."""
    cdef vec sums[8][3]
    cdef vec factor
    cdef Py_ssize_t i, k, v
    if p.addend == ADD_C and not by_quads:
        for i in range(height):
            for v in range(n_vectors):
                sums[i][v] = (<vec*>(p.c + i * p.c_step))[v]
    else:
        for i in range(8):
            factor = splat(p.a[i * p.a_row + p.depth] if p.addend == ADD_BIAS and i < height else 0)
            for v in range(n_vectors):
                sums[i][v] = factor
    for k in range(p.depth):
        for i in range(height):
            factor = repeat(p.a + i * TILE + k * QUAD) if by_quads else splat(p.a[i * p.a_row + k * p.a_column])
            for v in range(n_vectors):
                sums[i][v] += factor * (<vec*>(p.b + k * p.b_step))[v]
    for i in range(height):
        for v in range(n_vectors):
            if not by_quads:
                (<vec*>(p.c + i * p.c_step))[v] = sums[i][v]
            elif i % QUAD == 0:
                (<vec*>(p.c + i * p.c_step))[v] += quad_sums(sums[i][v], sums[i | 1][v], sums[i | 2][v], sums[i | 3][v])


cdef inline void multiply_strip(Operands p, Py_ssize_t height, const int n_vectors,
                                const bint by_quads) noexcept nogil:
    """Compute `n_vectors` vectors of each row of C, in blocks of similar height: a short block is latency-bound."""
    cdef Py_ssize_t max_height = min(8, (REGISTERS - 4) // n_vectors)
    if by_quads:
        max_height -= max_height % QUAD
    cdef Py_ssize_t n_blocks = (height + max_height - 1) // max_height
    cdef Py_ssize_t min_height = height // n_blocks, n_taller = height % n_blocks, index, rows
    for index in range(n_blocks):
        rows = min(max_height, height - index * max_height) if by_quads else min_height + (index < n_taller)
        if rows == 8 and max_height >= 8:
            multiply_block(p, 8, n_vectors, by_quads)
        elif rows == 7 and max_height >= 7:
            multiply_block(p, 7, n_vectors, by_quads)
        elif rows == 6 and max_height >= 6:
            multiply_block(p, 6, n_vectors, by_quads)
        elif rows == 5 and max_height >= 5:
            multiply_block(p, 5, n_vectors, by_quads)
        elif rows == 4:
            multiply_block(p, 4, n_vectors, by_quads)
        elif rows == 3:
            multiply_block(p, 3, n_vectors, by_quads)
        elif rows == 2:
            multiply_block(p, 2, n_vectors, by_quads)
        else:
            multiply_block(p, 1, n_vectors, by_quads)
        p.a += rows * p.a_row
        p.c += rows * p.c_step


cdef inline void multiply_strips(Operands p, Py_ssize_t height, Py_ssize_t width, const bint by_quads) noexcept nogil:
    cdef Py_ssize_t n_remaining = vectors(width) if height > 0 else 0, n_vectors
    while n_remaining > 0:
        n_vectors = 2 if n_remaining == 4 else min(n_remaining, 3)
        if n_vectors == 3:
            multiply_strip(p, height, 3, by_quads)
        elif n_vectors == 2:
            multiply_strip(p, height, 2, by_quads)
        else:
            multiply_strip(p, height, 1, by_quads)
        p.b += n_vectors * LANES
        p.c += n_vectors * LANES
        n_remaining -= n_vectors


cdef void multiply(Operands p, Py_ssize_t height, Py_ssize_t width) noexcept nogil:
    multiply_strips(p, height, width, False)


cdef void product(float* c, Py_ssize_t c_step, const float* a, Py_ssize_t a_row, Py_ssize_t a_column,
                  const float* b, Py_ssize_t b_step, Py_ssize_t height, Py_ssize_t depth, Py_ssize_t width,
                  bint add) noexcept nogil:
    """C[i, :] = (C[i, :] if add) + sum over k of A[i, k] B[k, :], with A[i, k] = a[i * a_row + k * a_column].

    A is height x depth; the rows of B and C are `width` floats, padded to whole vectors. Each sum runs over k in
    order, so a lane's result does not depend on the width.
    """
    multiply(Operands(c, a, b, c_step, a_row, a_column, b_step, depth, ADD_C if add else ADD_ZERO), height, width)


cdef void affine(float* out, const float* weights, const float* tile, Py_ssize_t units, Py_ssize_t inputs,
                 Py_ssize_t rows) noexcept nogil:
    """The product of `weights`, units x (inputs + 1) with the bias last, and a tile."""
    multiply(Operands(out, weights, tile, TILE, inputs + 1, 1, TILE, inputs, ADD_BIAS), units, rows)


cdef void add_outer(const float* a, Py_ssize_t a_columns, const float* b, Py_ssize_t b_columns, Py_ssize_t rows,
                    float* sums, float* scratch) noexcept nogil:
    """Add the sum over rows of a[i] * b[j]. `scratch` holds padded(b_columns) * TILE floats.

    A vector holds a quad of rows from each of a few columns of `b`, and is multiplied by the broadcast quad of one
    column of `a`. That wastes fewer lanes than transposing `b`. The layout of `sums` is [i // QUAD][j][i % QUAD].
    """
    cdef Py_ssize_t width = padded(QUAD * b_columns), depth = (rows + QUAD - 1) // QUAD, k, j, row
    if width > QUAD * b_columns:
        for k in range(TILE // QUAD):
            (<vec*>(scratch + (k + 1) * width - LANES))[0] = splat(0)
    for j in range(b_columns):
        for k in range(TILE // QUAD):
            memcpy(scratch + k * width + j * QUAD, b + j * TILE + k * QUAD, QUAD * sizeof(float))
    for row in range(rows, depth * QUAD):
        for j in range(b_columns):
            scratch[(depth - 1) * width + j * QUAD + row % QUAD] = 0
    cdef Operands operands = Operands(sums, a, scratch, width // QUAD, TILE, QUAD, width, depth, ADD_C)
    multiply_strips(operands, a_columns, width, True)


cdef void collect_outer(float* sums, Py_ssize_t a_columns, Py_ssize_t b_columns, double* total) noexcept nogil:
    """Add the sums to `total`, a_columns x b_columns, and clear them."""
    cdef Py_ssize_t i, j
    cdef const float* row_sums
    for i in range(a_columns):
        row_sums = sums + i // QUAD * padded(QUAD * b_columns) + i % QUAD
        for j in range(b_columns):
            total[i * b_columns + j] += row_sums[j * QUAD]
    memset(sums, 0, outer_size(a_columns, b_columns) * sizeof(float))


cdef inline void transpose_square(const float* source, Py_ssize_t source_step, Py_ssize_t n_read,
                                  float* target, Py_ssize_t target_step, Py_ssize_t n_written) noexcept nogil:
    """Read `n_read` vectors, padded with zeros, and write the first `n_written` vectors of their transpose."""
    cdef vec block[LANES]
    cdef vec interleaved[LANES]
    cdef Py_ssize_t i, _stage
    for i in range(LANES):
        block[i] = (<vec*>(source + i * source_step))[0] if i < n_read else splat(0)
    for _stage in range((LANES > 1) + (LANES > 2) + (LANES > 4) + (LANES > 8)):
        for i in range(LANES // 2):
            interleaved[2 * i] = zip_low(block[i], block[i + LANES // 2])
            interleaved[2 * i + 1] = zip_high(block[i], block[i + LANES // 2])
        for i in range(LANES):
            block[i] = interleaved[i]
    for i in range(LANES):
        if i < n_written:
            (<vec*>(target + i * target_step))[0] = block[i]


cdef void transpose(const float* tile, Py_ssize_t columns, Py_ssize_t rows, float* out) noexcept nogil:
    """Write a tile row by row, each row padded with zeros to padded(columns)."""
    cdef Py_ssize_t width = padded(columns), j, v
    for j in range(vectors(columns)):
        for v in range(vectors(rows)):
            transpose_square(tile + (j * TILE + v) * LANES, TILE, columns - j * LANES,
                             out + (v * width + j) * LANES, width, LANES)


cdef Matrix matrix_of(object array, Py_ssize_t rows, Py_ssize_t columns, bint writable) except *:
    """Return a view that is valid while the caller references `array`. A negative size matches any size."""
    cdef Py_buffer view
    cdef const char* type_code
    PyObject_GetBuffer(array, &view, PyBUF_RECORDS if writable else PyBUF_RECORDS_RO)
    try:
        type_code = view.format
        if type_code[0] == ord("=") or type_code[0] == (ord("<") if PY_LITTLE_ENDIAN else ord(">")):
            type_code += 1
        if view.ndim != 2 or (strcmp(type_code, "d") and strcmp(type_code, "f")):
            raise ValueError("expected a two-dimensional array of float32 or float64")
        if (<Py_ssize_t>view.buf | view.strides[0] | view.strides[1]) & (view.itemsize - 1):
            raise ValueError("expected an aligned array")
        if 0 <= rows != view.shape[0] or 0 <= columns != view.shape[1]:
            raise ValueError(f"expected the shape ({rows}, {columns}), not ({view.shape[0]}, {view.shape[1]})")
        return Matrix(<char*>view.buf, view.shape[0], view.shape[1], view.strides[0], view.strides[1],
                      view.itemsize == 8)
    finally:
        PyBuffer_Release(&view)


cdef inline bint should_transpose(const Matrix* matrix, Py_ssize_t rows) noexcept nogil:
    return matrix.column_step == (8 if matrix.is_double else 4) and matrix.columns > 4 and rows > 1


cdef inline void load_typed(const floating* data, const Matrix* source, Py_ssize_t rows, const double* centre,
                            const double* gain, float* tile, float* scratch) noexcept nogil:
    cdef Py_ssize_t columns = source.columns, width = padded(columns), row, k, v
    cdef Py_ssize_t row_step = source.row_step // <Py_ssize_t>sizeof(floating)
    cdef Py_ssize_t column_step = source.column_step // <Py_ssize_t>sizeof(floating)
    if should_transpose(source, rows):
        for row in range(rows):
            for k in range(columns):
                scratch[row * width + k] = <float>((data[row * row_step + k] - centre[k]) * gain[k]
                                                   if centre else data[row * row_step + k])
        for k in range(vectors(columns)):
            for v in range(vectors(rows)):
                transpose_square(scratch + (v * width + k) * LANES, width, rows - v * LANES,
                                 tile + (k * TILE + v) * LANES, TILE, columns - k * LANES)
        return
    for k in range(columns):
        at(tile, k)[vectors(rows) - 1] = splat(0)
        for row in range(rows):
            tile[k * TILE + row] = <float>((data[row * row_step + k * column_step] - centre[k]) * gain[k]
                                           if centre else data[row * row_step + k * column_step])


cdef void load_rows(const Matrix* source, Py_ssize_t first, Py_ssize_t rows, const double* centre, const double* gain,
                    float* tile, float* scratch) noexcept nogil:
    """tile = (source[first:first + rows] - centre) * gain, in float64; unscaled if both are NULL.

    The rest of the last vector is zero. `scratch` holds padded(columns) * TILE floats.
    """
    cdef const char* data = source.data + first * source.row_step
    if source.is_double:
        load_typed(<const double*>data, source, rows, centre, gain, tile, scratch)
    else:
        load_typed(<const float*>data, source, rows, centre, gain, tile, scratch)


cdef inline void store_typed(floating* data, const float* tile, const double* centre, const double* scale,
                             const Matrix* target, Py_ssize_t rows, float* scratch) noexcept nogil:
    cdef Py_ssize_t columns = target.columns, width = padded(columns), row, k
    cdef Py_ssize_t row_step = target.row_step // <Py_ssize_t>sizeof(floating)
    cdef Py_ssize_t column_step = target.column_step // <Py_ssize_t>sizeof(floating)
    if should_transpose(target, rows):
        transpose(tile, columns, rows, scratch)
        for row in range(rows):
            for k in range(columns):
                data[row * row_step + k] = <floating>(scratch[row * width + k] * scale[k] + centre[k]
                                                      if centre else scratch[row * width + k])
        return
    for k in range(columns):
        for row in range(rows):
            data[row * row_step + k * column_step] = <floating>(tile[k * TILE + row] * scale[k] + centre[k]
                                                                if centre else tile[k * TILE + row])


cdef void store_rows(const float* tile, const double* centre, const double* scale, const Matrix* target,
                     Py_ssize_t first, Py_ssize_t rows, float* scratch) noexcept nogil:
    """target[first:first + rows] = tile * scale + centre: the reverse of load_rows."""
    cdef char* data = target.data + first * target.row_step
    if target.is_double:
        store_typed(<double*>data, tile, centre, scale, target, rows, scratch)
    else:
        store_typed(<float*>data, tile, centre, scale, target, rows, scratch)


cdef struct PackJob:
    Matrix source
    const double* centre
    const double* gain
    float* tiles
    float padding
    bint quantize


cdef void pack_range(const void* job, Py_ssize_t first, Py_ssize_t last, float* scratch, double* _sums) noexcept nogil:
    cdef const PackJob* p = <const PackJob*>job
    cdef Py_ssize_t rows, row, k
    cdef float* tile
    while first < last:
        rows, tile = min(TILE, last - first), p.tiles + first * p.source.columns
        load_rows(&p.source, first, rows, p.centre, p.gain, tile, scratch)
        for row in range(rows, TILE):
            for k in range(p.source.columns):
                tile[k * TILE + row] = p.padding
        if p.quantize:
            quantize_tile(tile, p.source.columns)
        first += TILE


def allocate(Py_ssize_t rows, Py_ssize_t columns):
    """Return zeroed, cache-aligned tiles for `rows` rows, with shape (n_tiles, columns, TILE_ROWS)."""
    return allocate_aligned(((rows + TILE - 1) // TILE, columns, TILE), np.float32)


def pack(array, const double[::1] centre=None, const double[::1] gain=None, float padding=NAN, int threads=0,
         bint quantize=False):
    """Return (array - centre) * gain as float32 tiles. Unused rows hold `padding`. See `quantize_tile`."""
    cdef PackJob job
    job.quantize = quantize
    job.source, job.centre, job.gain, job.padding = matrix_of(array, -1, -1, False), NULL, NULL, padding
    cdef Py_ssize_t rows = job.source.rows, columns = job.source.columns
    packed = allocate(rows, columns)
    if packed.size == 0:
        return packed
    if centre is not None or gain is not None:
        if centre is None or gain is None or not centre.shape[0] == gain.shape[0] == columns:
            raise ValueError(f"centre and gain must both have length {columns}")
        job.centre, job.gain = &centre[0], &gain[0]
    cdef float[:, :, ::1] tiles = packed
    job.tiles = &tiles[0, 0, 0]
    run(pack_range, &job, Plan(rows, padded(columns) * TILE, 0, 16.0 * columns, threads), NULL)
    return packed


def unpack(const float[:, :, :] tiles not None, Py_ssize_t rows):
    """Return the first `rows` rows of `tiles` as a row-major matrix."""
    if tiles.shape[2] != TILE or not 0 <= rows <= tiles.shape[0] * TILE:
        raise ValueError(f"tiles must have {TILE} rows each, and at least rows={rows} in all")
    matrix = np.empty((rows, tiles.shape[1]), np.float32)
    cdef float[:, ::1] out = matrix
    cdef Py_ssize_t tile, row, k
    with nogil:
        for tile in range(tiles.shape[0]):
            for k in range(tiles.shape[1]):
                for row in range(min(TILE, rows - tile * TILE)):
                    out[tile * TILE + row, k] = tiles[tile, k, row]
    return matrix
