"""One row against the autoregression y_t = c + sum_l A_l y_(t-l) + e, while sensors are excluded one at a time.

A wide model has independent groups of sensors. Each has its own matrices and Sweep, so the cost of a row is linear in
the number of groups, and excluding a sensor costs only its own group's size.
"""

cimport cython

from itcore.linalg.sweep cimport Precision, Sweep, allocate_matrix, compute_conditionals, get_padded_size
from itcore.monitoring.records cimport as_vectors, count_vectors
from itcore.simd.memory cimport copy_aligned
from itcore.simd.vec cimport LANES, splat, vec

import numpy as np

MIN_GROUP_SIZE = 16  # smaller groups are joined, since each has a fixed cost


def split_autoregression(coefficients, intercept, precision):
    """Return the LagGroups of a model whose `coefficients` are (n_lags, n_sensors, n_sensors). Empty without lags."""
    if not len(coefficients):
        return []
    is_linked = (precision != 0) | (coefficients != 0).any(axis=0)
    is_linked = is_linked | is_linked.T | np.eye(len(precision), dtype=bool)
    labels = is_linked.argmax(axis=1)
    while ((lowest := np.where(is_linked, labels, len(labels)).min(axis=1)) != labels).any():
        labels = lowest[lowest]
    order = np.argsort(labels, kind="stable")
    ends = np.flatnonzero(np.diff(labels[order])) + 1
    ends = ends[np.diff(ends // MIN_GROUP_SIZE, prepend=0) > 0]
    return [LagGroup(sensors, coefficients[:, sensors[:, None], sensors], intercept[sensors],
                     precision[sensors[:, None], sensors]) for sensors in np.split(order, ends)]


@cython.final
cdef class LagGroup:
    """The parameters of one group. They never change, so all of a model's streams share them."""

    def __init__(self, sensors, coefficients, intercept, precision):
        self.size, self.n_vectors, self.n_lags = len(sensors), count_vectors(len(sensors)), len(coefficients)
        if self.n_lags > 2 or np.shape(coefficients)[1:] != (self.size, self.size) or len(precision) != self.size:
            raise ValueError(f"the autoregression must have at most 2 lags, and n_sensors={self.size}")
        padded = np.zeros((self.n_lags, self.size, self.n_vectors * LANES), np.float32)
        padded[..., :self.size] = np.swapaxes(coefficients, 1, 2)
        self.precision, self.arrays = Precision(precision), []
        self.sensors = <Py_ssize_t*>copy_aligned(self.arrays, sensors, np.intp)
        self.coefficients = <float*>copy_aligned(self.arrays, padded, np.float32)
        self.intercept = allocate_matrix(self.arrays, 1, self.size, intercept)


@cython.final
cdef class Innovations:
    def __init__(self, groups, Py_ssize_t n_sensors):
        """`groups` is the result of `split_autoregression`."""
        cdef Py_ssize_t index, k, width = count_vectors(n_sensors) * LANES
        cdef LagGroup group
        sensors = sorted([group.sensors[k] for group in groups for k in range(group.size)])
        if groups and sensors != list(range(n_sensors)):
            raise ValueError(f"the groups must hold each of n_sensors={n_sensors} once")
        arrays = self.arrays = list(groups)
        self.n_sensors, self.n_groups = n_sensors, len(groups)
        self.rows = <GroupRow*>allocate_matrix(arrays, self.n_groups, sizeof(GroupRow) // sizeof(double))
        self.locations = <Py_ssize_t*>allocate_matrix(arrays, n_sensors, 2)
        self.means = <float*>allocate_matrix(arrays, 1, width)
        self.variances = <float*>allocate_matrix(arrays, 1, width)
        self.scratch = <float*>allocate_matrix(arrays, 2, width)
        for index, group in enumerate(groups):
            arrays.append(sweep := Sweep(group.precision, group.size))
            self.rows[index] = GroupRow(<void*>group, <void*>sweep, allocate_matrix(arrays, 1, group.size),
                                        allocate_matrix(arrays, 1, get_padded_size(group.size)))
            for k in range(group.size):
                self.locations[2 * group.sensors[k]], self.locations[2 * group.sensors[k] + 1] = index, k

    cdef void start_row(self, const double* centred, const float* lags, const float* is_excluded) noexcept nogil:
        """Set `means` and `variances`. `lags` holds the two previous rows, each padded to whole vectors."""
        cdef Py_ssize_t index, k, lag, size, n_excluded, width = count_vectors(self.n_sensors) * LANES
        cdef const Py_ssize_t* sensors
        cdef const double* intercept
        cdef float* products = self.scratch
        cdef float* lagged = self.scratch + width
        cdef int* excluded = <int*>lagged
        cdef GroupRow row
        for index in range(self.n_groups):
            row = self.rows[index]
            size, sensors = (<LagGroup>row.group).size, (<LagGroup>row.group).sensors
            for lag in range((<LagGroup>row.group).n_lags):
                for k in range(size):
                    lagged[lag * size + k] = lags[lag * width + sensors[k]]
            multiply_lags(as_vectors(products), lagged, as_vectors((<LagGroup>row.group).coefficients),
                          (<LagGroup>row.group).n_lags * size, (<LagGroup>row.group).n_vectors)
            intercept, n_excluded = (<LagGroup>row.group).intercept, 0
            for k in range(size):
                row.forecast[k] = intercept[k] + products[k]
            for k in range(size):
                row.error[k], excluded[n_excluded] = centred[sensors[k]] - row.forecast[k], <int>k
                n_excluded += is_excluded[sensors[k]] != 0
            (<Sweep>row.sweep).start_row(row.error, size)
            for k in range(n_excluded):
                (<Sweep>row.sweep).toggle_sensor(excluded[k])
            self.update_moments(&row)

    cdef void toggle_sensor(self, Py_ssize_t sensor) noexcept nogil:
        cdef const GroupRow* row = self.rows + self.locations[2 * sensor]
        (<Sweep>row.sweep).toggle_sensor(self.locations[2 * sensor + 1])
        self.update_moments(row)

    cdef void update_moments(self, const GroupRow* row) noexcept nogil:
        cdef Py_ssize_t k, size = (<LagGroup>row.group).size
        cdef const Py_ssize_t* sensors = (<LagGroup>row.group).sensors
        cdef const double* forecast = row.forecast
        cdef float* means = self.scratch
        cdef float* variances = self.scratch + size
        compute_conditionals(row.error, (<Sweep>row.sweep).weighted_residual, (<Sweep>row.sweep).diagonal,
                             (<Sweep>row.sweep).diagonal, size, means, variances)
        for k in range(size):
            means[k] += <float>forecast[k]
        for k in range(size):
            self.means[sensors[k]], self.variances[sensors[k]] = means[k], variances[k]

    cdef double compute_distance(self) noexcept nogil:
        cdef Py_ssize_t index
        cdef double distance = 0
        for index in range(self.n_groups):
            distance += max((<Sweep>self.rows[index].sweep).distance, 0.0)
        return distance


cdef inline void multiply_block(vec* out, const float* lagged, const vec* matrix, Py_ssize_t depth, Py_ssize_t stride,
                                int width) noexcept nogil:
    # Two sets of sums, for even and odd rows, halve the chain of additions that each must wait for.
    cdef Py_ssize_t k, v
    cdef vec even[6]
    cdef vec odd[6]
    for v in range(width):
        even[v], odd[v] = splat(0), splat(lagged[0]) * matrix[v] if depth % 2 else splat(0)
    for k in range(depth % 2, depth, 2):
        for v in range(width):
            even[v] += splat(lagged[k]) * matrix[k * stride + v]
            odd[v] += splat(lagged[k + 1]) * matrix[(k + 1) * stride + v]
    for v in range(width):
        out[v] = even[v] + odd[v]


cdef void multiply_lags(vec* out, const float* lagged, const vec* matrix, Py_ssize_t depth,
                        Py_ssize_t n_vectors) noexcept nogil:
    """out = lagged @ matrix, in blocks of constant width, whose sums stay in registers."""
    cdef Py_ssize_t v = 0
    while n_vectors - v == 6 or n_vectors - v > 8:
        multiply_block(out + v, lagged, matrix + v, depth, n_vectors, 6)
        v += 6
    while n_vectors - v == 4 or n_vectors - v > 5:
        multiply_block(out + v, lagged, matrix + v, depth, n_vectors, 4)
        v += 4
    if n_vectors - v >= 3:
        multiply_block(out + v, lagged, matrix + v, depth, n_vectors, 3)
        v += 3
    if n_vectors - v == 2:
        multiply_block(out + v, lagged, matrix + v, depth, n_vectors, 2)
    elif n_vectors - v == 1:
        multiply_block(out + v, lagged, matrix + v, depth, n_vectors, 1)
