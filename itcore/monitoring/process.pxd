cimport cython

from itcore.monitoring.constants cimport Constants
from itcore.monitoring.residuals cimport Residuals


cpdef enum:
    N_DISTANCES = 3  # the static distance, its running mean, and the running mean of the innovation distance


cdef struct RunningDistances:  # cube roots per reading, minus their usual values
    double static, innovation
    double offset  # slow adaptation of the usual static distance


@cython.final
cdef class ProcessChart:
    cdef Constants constants
    cdef Residuals residuals
    cdef bint is_time_ordered
    cdef RunningDistances* running
    cdef double usual[N_DISTANCES]
    cdef double ranges[N_DISTANCES]
    cdef double deviations[N_DISTANCES]
    cdef readonly dict state

    cdef double compute_evidence(self) noexcept nogil
    cdef void adapt_offset(self) noexcept nogil
