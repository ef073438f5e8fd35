cimport cython
from libc.stdint cimport int64_t


cpdef enum Cell:  # flags of one cell
    MISSING = 1
    FAULTY = 2
    CHANGED = 4
    INVALID = 8   # a sentinel value, or outside the valid range
    FROZEN = 16
    RARE_STATE = 32  # of a masked cell: many other sensors are far from their means


cpdef enum Reason:  # why a faulty reading is not repaired
    CONFIRMED
    UNCONFIRMED
    AMBIGUOUS     # another sensor would explain the row as well
    NO_REDUNDANCY
    COINCIDENT    # other sensors changed with it
    AT_REST
    PROTECTED
    UNMOVED       # its estimate changed, and the reading did not
    USUAL         # the healthy sensor shows errors of this size
    GRADUAL       # the error faded, as a disturbance of the process does


cdef enum:
    MAX_SPIKE_LENGTH = 3


cdef struct Timestamp:
    int64_t row, tick


cdef struct OpenEvent:
    int64_t start_row, start_tick, end_row, end_tick
    int64_t n_rows, n_frozen_rows, n_repaired_rows
    int64_t reason        # of the latest row that was not repaired
    int64_t other_sensor  # the other explanation of a fault, or the leading sensor of a process event; -1 for none
    int64_t is_announced
    double max_evidence, severity
    double sum_error, sum_error_squared, sum_error_by_age, sum_age, sum_age_squared  # for a line through the errors


@cython.final
cdef class EventTracker:
    cdef Py_ssize_t n_sensors, n_open
    cdef OpenEvent* events
    cdef Py_ssize_t[::1] open_slots
    cdef readonly object state
    cdef readonly list updates, update_rows

    cdef OpenEvent* extend_event(self, Py_ssize_t slot, Timestamp now, double evidence) noexcept nogil
    cdef void record_missing(self, Py_ssize_t sensor, Timestamp now) noexcept nogil
    cdef void record_fault(self, Py_ssize_t sensor, Timestamp now, const Timestamp* frozen_since, int reason,
                           double error, double evidence, Py_ssize_t rival) noexcept nogil
    cdef void record_process(self, Timestamp now, bint is_stale, double evidence, Py_ssize_t leader) noexcept nogil
    cdef int end_row(self, int64_t row, bint is_time_ordered) except -1 nogil
    cdef void announce_event(self, Py_ssize_t slot, bint is_ongoing, int64_t row)
    cdef tuple describe_event(self, Py_ssize_t slot, bint is_ongoing)
