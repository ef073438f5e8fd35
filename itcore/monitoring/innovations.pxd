cimport cython

from itcore.linalg.sweep cimport Precision


@cython.final
cdef class LagGroup:
    cdef Py_ssize_t size, n_vectors, n_lags
    cdef Precision precision
    cdef const Py_ssize_t* sensors
    cdef const float* coefficients  # (n_lags * size, n_vectors * LANES)
    cdef const double* intercept
    cdef list arrays


cdef struct GroupRow:
    void* group  # a LagGroup
    void* sweep  # its Sweep
    double* forecast
    double* error


@cython.final
cdef class Innovations:
    cdef Py_ssize_t n_sensors, n_groups
    cdef GroupRow* rows
    cdef Py_ssize_t* locations  # (n_sensors, 2): each sensor's group, and its index in the group
    cdef float* means           # of each centred value, given the lags and the other sensors
    cdef float* variances       # negated for an excluded sensor
    cdef float* scratch
    cdef list arrays

    cdef void start_row(self, const double* centred, const float* lags, const float* is_excluded) noexcept nogil
    cdef void toggle_sensor(self, Py_ssize_t sensor) noexcept nogil
    cdef void update_moments(self, const GroupRow* row) noexcept nogil
    cdef double compute_distance(self) noexcept nogil
