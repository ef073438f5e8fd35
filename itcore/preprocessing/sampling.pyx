"""Column statistics and farthest-point sampling."""

import numpy as np

from cython cimport floating
from libc.math cimport INFINITY

from itcore.simd.vec cimport any_lane, at_least, at_most, less, splat, vec
from itcore.tiles cimport TILE, VECS, at

from itcore.tiles import pack

cdef enum:
    GROUP_COLUMNS = 64


cdef void accumulate_group(const floating* values, Py_ssize_t n_rows, Py_ssize_t n_columns, Py_ssize_t row_step,
                           Py_ssize_t column_step, const double* shift, const double* row_weights, double* out,
                           Py_ssize_t out_step) noexcept nogil:
    """The sums are local, and the conditions are apart from the arithmetic, so that both loops are vectorized."""
    cdef double sums[5][GROUP_COLUMNS]
    cdef double filled[GROUP_COLUMNS]
    cdef double weights[GROUP_COLUMNS]
    cdef double weight, value, fill_value
    cdef Py_ssize_t row, k, i
    for k in range(n_columns):
        sums[0][k], sums[1][k], sums[2][k], sums[3][k], sums[4][k] = 0, 0, 0, INFINITY, -INFINITY
    for row in range(n_rows):
        weight = row_weights[row] if row_weights else 1
        if not weight:
            continue
        for k in range(n_columns):
            value, fill_value = values[row * row_step + k * column_step], shift[k]
            filled[k] = value if value == value else fill_value
            weights[k] = weight if value == value else 0
            sums[3][k] = value if value < sums[3][k] else sums[3][k]
            sums[4][k] = value if value > sums[4][k] else sums[4][k]
        for k in range(n_columns):
            value = filled[k] - shift[k]
            sums[0][k] += weights[k]
            sums[1][k] += weight * value
            sums[2][k] += weight * value * value
    for i in range(5):
        for k in range(n_columns):
            out[i * out_step + k] = sums[i][k]


def compute_column_statistics(const floating[:, :] values not None, const double[::1] shift not None,
                              const double[::1] row_weights=None):
    """Return (5, n_columns), ignoring NaN: weighted sums of 1, value - shift and its square; minimum; maximum."""
    cdef Py_ssize_t n_rows = values.shape[0], n_columns = values.shape[1], size = sizeof(floating), first = 0
    if shift.shape[0] != n_columns or row_weights is not None and row_weights.shape[0] != n_rows:
        raise ValueError(f"shift must have length {n_columns} and row_weights length {n_rows}, to match values")
    result = np.repeat([[0], [0], [0], [INFINITY], [-INFINITY]], n_columns, axis=1)
    cdef double[:, ::1] stats = result
    cdef const double* weights = &row_weights[0] if row_weights is not None and n_rows else NULL
    # Few columns at a time unless rows are contiguous, since the processor prefetches only a few streams.
    cdef Py_ssize_t group_size = GROUP_COLUMNS if values.strides[1] == size else 8
    with nogil:
        while n_rows and first < n_columns:
            accumulate_group(&values[0, first], n_rows, min(group_size, n_columns - first), values.strides[0] // size,
                             values.strides[1] // size, &shift[first], weights, &stats[0, first], n_columns)
            first += group_size
    return result


cdef Py_ssize_t update_distances(const float* tiles, Py_ssize_t n_rows, Py_ssize_t n_columns, Py_ssize_t selected,
                                 float* min_distances) noexcept nogil:
    """Lower each row's squared distance to that from row `selected`, and return the first row with the largest."""
    cdef const float* origin = tiles + selected // TILE * TILE * n_columns + selected % TILE
    cdef Py_ssize_t farthest = 0, tile, row, k, v
    cdef vec distance, difference, maximum
    cdef float max_distance = -1
    for tile in range((n_rows + TILE - 1) // TILE):
        maximum = splat(0)
        for v in range(VECS):
            distance = splat(0)
            for k in range(n_columns):
                difference = at(tiles, tile * n_columns + k)[v] - splat(origin[k * TILE])
                distance += difference * difference
            at(min_distances, tile)[v] = at_most(at(min_distances, tile)[v], distance)
            maximum = at_least(maximum, at(min_distances, tile)[v])
        for row in range(tile * TILE, (tile + 1) * TILE if any_lane(less(splat(max_distance), maximum)) else 0):
            if min_distances[row] > max_distance:
                farthest, max_distance = row, min_distances[row]
    return farthest


def sample_farthest_points(points, Py_ssize_t n_selected):
    """Return the indices of up to `n_selected` points: 0, and then always the farthest from those selected."""
    cdef const float[:, :, ::1] tiles = pack(points, padding=0, threads=1)
    cdef float[::1] min_distances = np.zeros(tiles.shape[0] * TILE, np.float32)
    cdef Py_ssize_t[::1] selected = np.empty(n_selected, np.intp)
    cdef Py_ssize_t n_rows = len(points), count = 0, latest = 0
    min_distances[:n_rows] = INFINITY
    with nogil:
        while n_rows and count < n_selected and min_distances[latest] > 0:
            selected[count] = latest
            count += 1
            latest = update_distances(&tiles[0, 0, 0], n_rows, tiles.shape[1], latest, &min_distances[0])
    return np.asarray(selected)[:count]
