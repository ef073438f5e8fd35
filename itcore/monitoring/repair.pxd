cimport cython
from libc.stdint cimport int64_t

from itcore.monitoring.isolation cimport Isolator
from itcore.monitoring.readings cimport ReadingChecker


cdef struct Policy:  # of one sensor
    double low, high  # bounds that the training data suggest, in its own units; the range of an angle
    double usual_deviation  # scaled
    int64_t is_ignored  # it is no evidence, and is never changed
    int64_t repairs_faults, repairs_invalid, fills_missing


cdef struct Fault:  # the latest of one sensor
    int64_t start_row, last_row, is_abrupt, is_coincident, rival


cdef struct FaultFlags:  # each has an entry per sensor, 0 or 1
    float* is_open  # the sensor is excluded from the next row
    float* is_confirmed
    float* is_held  # adaptation must not absorb it


@cython.final
cdef class RepairRules:
    cdef ReadingChecker checker
    cdef Isolator isolator
    cdef Py_ssize_t n_sensors
    cdef const Policy* policies
    cdef Fault* faults
    cdef FaultFlags flags
    cdef object policy_records
    cdef readonly dict state

    cdef void track_fault(self, Py_ssize_t sensor, int64_t row) noexcept nogil
    cdef int check_frozen(self, Py_ssize_t sensor, bint is_upset) noexcept nogil
    cdef int check_fault(self, Py_ssize_t sensor, int64_t row, const float* is_tested) noexcept nogil
    cdef bint has_moved(self, Py_ssize_t sensor, double movement, double change) noexcept nogil
    cdef double limit_estimate(self, Py_ssize_t sensor, double estimate) noexcept nogil
    cdef bint is_rare_state(self) noexcept nogil
    cdef bint is_redundant(self, Py_ssize_t sensor) noexcept nogil
