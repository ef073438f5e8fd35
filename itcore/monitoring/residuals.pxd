cimport cython

from itcore.monitoring.innovations cimport Innovations
from itcore.monitoring.manifold cimport Initialization, Manifold

# Each member of these structs has an entry per sensor, in scaled units. A boolean is 0 or 1.


cdef struct Calibration:
    float* period  # one turn of an angle; zero for other sensors
    float* angle_group
    float* own_lag_1  # with own_lag_2, the filter through which the sensor's own error enters its innovation
    float* own_lag_2
    float* is_memoryless  # the static residual serves as the innovation
    float* static_factor  # with static_limit and static_floor: see `calibrate_variance`
    float* static_limit
    float* static_floor
    float* innovation_factor
    float* innovation_limit
    float* innovation_floor
    float* rounding_variance  # that rounding all readings to a quantum of 1 adds to either
    float* step_variance  # an upper bound on that of the change between successive readings


cdef struct Memory:
    float* lag_1  # the two previous values, with an estimate in place of an excluded reading
    float* lag_2
    float* error_1  # the two previous readings minus those values
    float* error_2
    float* lag_variance  # of lag_1; zero for a trusted reading
    float* offset  # slow adaptation of the level, subtracted from each reading


cdef struct Row:
    float* value  # the reading; NaN if missing
    float* is_excluded
    float* expected  # by the row model
    float* static_variance
    float* static_z2  # under the model's own variance, like innovation_z2
    float* predicted  # by the autoregression
    float* innovation_variance
    float* innovation_z2
    float* raw_innovation
    float* is_unpredicted  # it is excluded, or its lag is an estimate
    float* estimate  # of an excluded reading, from both models
    float* estimate_variance


@cython.final
cdef class Residuals:
    cdef Py_ssize_t n_sensors, n_vectors, n_angle_groups, n_included, n_excluded, n_innovations
    cdef bint has_lags
    cdef float quantum  # to which the caller's row was rounded, if more coarsely than in training
    cdef double static_distance, innovation_distance
    cdef Calibration calibration
    cdef Memory memory
    cdef Row row
    cdef Manifold manifold
    cdef Innovations innovations
    cdef double* centred
    cdef int* excluded  # the n_excluded sensors, in order
    cdef list arrays
    cdef readonly dict state

    cdef void start_row(self, bint is_contiguous) noexcept nogil
    cdef void unwrap_angles(self) noexcept nogil
    cdef void toggle_sensor(self, Py_ssize_t sensor) noexcept nogil
    cdef void update_residuals(self, Initialization initialization) noexcept nogil
    cdef void update_innovations(self) noexcept nogil
    cdef void estimate_excluded(self, double row_noise) noexcept nogil
    cdef void compute_raw_innovations(self, float* out) noexcept nogil
    cdef void store_row(self, bint is_contiguous) noexcept nogil
