cimport cython
from libc.stdint cimport int64_t, uint8_t

from itcore.monitoring.events cimport Timestamp

# Each member of these structs has an entry per sensor, in the sensor's own units. A boolean is 0 or 1.


cdef struct Profile:
    float* error_constant  # a value that the sensor returns on failure; NaN for none
    float* resolution
    float* noise_std
    float* rest_low  # with rest_high, the values at which it rests; NaN for none
    float* rest_high
    float* rest_tolerance
    float* small_step  # with large_step, the usual range of the changes between successive readings
    float* large_step
    float* max_run_length  # of equal readings while it is healthy


cdef struct Runs:  # of equal readings, up to the present row
    float* length
    float* is_abrupt  # it began with a jump
    float* is_accepted  # the user has acknowledged it
    float* initial_expected  # the scaled expected value in its first row
    float* max_movement  # of the expected value since then


@cython.final
cdef class ReadingChecker:
    cdef Py_ssize_t n_sensors
    cdef Profile profile
    cdef Runs runs
    cdef const double* centre
    cdef const double* scale
    cdef const double* inverse_scale
    cdef const double* valid_range  # (2, n_sensors), like usual_range
    cdef const double* usual_range
    cdef double* readings
    cdef double* run_values
    cdef int64_t[:, ::1] run_starts  # (n_sensors, 2): the row and tick at which each run of two or more began
    cdef double* scaled
    cdef float* steps
    cdef uint8_t* flags
    cdef double quantum, min_quantum
    cdef bint is_repeat, is_time_ordered
    cdef list arrays
    cdef readonly dict state

    cdef void check_row(self, float* values, Timestamp previous) noexcept nogil
    cdef bint extend_runs(self, Timestamp previous) noexcept nogil
    cdef void flag_cells(self) noexcept nogil
    cdef void follow_runs(self, const float* expected, const float* onset_evidence) noexcept nogil
    cdef double find_quantum(self) noexcept nogil
    cdef bint is_coarse(self, Py_ssize_t sensor, double detail) noexcept nogil
    cdef bint is_at_rest(self, Py_ssize_t sensor) noexcept nogil
