"""The evidence that a row is abnormal as a whole: the Mahalanobis distances of the sensors that are included."""

cimport cython
from libc.math cimport cbrtf, sqrt

from itcore.monitoring.constants cimport Constants
from itcore.monitoring.records cimport create_records, get_address, get_fields
from itcore.monitoring.residuals cimport Residuals

import numpy as np

cdef RunningDistances example_distances
cdef object DISTANCES = np.asarray(<RunningDistances[:1]>&example_distances).dtype


@cython.final
cdef class ProcessChart:
    def __init__(self, Residuals residuals not None, thresholds, bint is_time_ordered, Constants constants):
        """`thresholds`, (2, N_DISTANCES), holds the usual value and the alarm threshold of each distance."""
        records = create_records(DISTANCES, 1, {})
        self.running, self.state = <RunningDistances*>get_address(records), get_fields(records)
        self.residuals, self.is_time_ordered, self.constants = residuals, is_time_ordered, constants
        self.usual, self.ranges = thresholds[0], thresholds[1] - thresholds[0]

    cdef double compute_evidence(self) noexcept nogil:
        """Add the row to `deviations`, and return the largest in multiples of its threshold."""
        cdef Py_ssize_t k, n_sensors = self.residuals.n_sensors
        cdef RunningDistances* running = self.running
        cdef double rate = self.constants.level_rate, evidence = 0
        cdef double static = compute_deviation(self.residuals.static_distance, self.residuals.n_included, n_sensors,
                                               self.usual[0] + running.offset)
        cdef double innovation = compute_deviation(self.residuals.innovation_distance, (
            self.residuals.n_innovations if self.residuals.has_lags else 0), n_sensors, self.usual[2])
        if self.is_time_ordered:  # the caps let the means recover soon after a large upset
            running.static += rate * (min(static, 2 * self.ranges[0]) - running.static)
            running.innovation += rate * (min(innovation, 4 * self.ranges[2]) - running.innovation)
        self.deviations[0], self.deviations[1], self.deviations[2] = static, running.static, running.innovation
        for k in range(N_DISTANCES):
            evidence = max(evidence, self.deviations[k] / self.ranges[k])
        return evidence

    cdef void adapt_offset(self) noexcept nogil:
        cdef double step = self.constants.adaptation_rate * min(self.deviations[0], self.ranges[1])
        self.running.offset = min(max(self.running.offset + step, 0.0),
                                  self.constants.max_distance_offset * self.ranges[1])


cdef inline double compute_deviation(double distance, Py_ssize_t count, Py_ssize_t n_sensors,
                                     double usual) noexcept nogil:
    """The cube root of a chi-square is nearly Gaussian. With fewer readings, a larger deviation is chance."""
    return (cbrtf(<float>(distance / count)) - usual) * sqrt(<double>count / n_sensors) if count > 0 else 0
