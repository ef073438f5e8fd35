"""Stage 4, live: decides whether a flagged reading is confirmed to be its sensor's fault.

A flag costs the user a glance, but a wrong repair destroys data. So a reading is repaired only if it is invalid, or
frozen away from a value at which its sensor rests, or far off against tight redundancy while no other sensor changed.
A residual is a reading minus an estimate, so it also grows when the other sensors' relation to a steady sensor changes.
It counts against the sensor only if the reading itself moved.
"""

cimport cython
from libc.math cimport fabs, fabsf, floor
from libc.stdint cimport int64_t

from itcore.monitoring.events cimport (
    AMBIGUOUS, AT_REST, COINCIDENT, CONFIRMED, FROZEN, NO_REDUNDANCY, PROTECTED, UNCONFIRMED, UNMOVED)
from itcore.monitoring.isolation cimport Evidence, Isolator, Trends
from itcore.monitoring.readings cimport ReadingChecker
from itcore.monitoring.records cimport bind_fields, create_records, get_address, get_fields
from itcore.monitoring.residuals cimport Row

import numpy as np

cdef int64_t MAX_PAUSE = 3          # rows that a confirmed fault, such as noise, may seem healthy
cdef int64_t REACTION_ROWS = 5      # within which a change in another sensor withdraws a confirmation
cdef int64_t COINCIDENCE_ROWS = 30  # by which a gradual change may be detected earlier in another sensor
cdef double HOLD_TIME = 2           # in time constants of adaptation, for which an abrupt fault is not absorbed
cdef double RELEASE_LEVEL = 0.7     # of its threshold: a fault stays open until its level falls below this
cdef double BOUND_TOLERANCE = 1e-4  # scaled: covers the rounding of a reading that equals a bound

cdef Policy example_policy
cdef Fault example_fault
cdef object POLICY = np.asarray(<Policy[:1]>&example_policy).dtype
cdef object FAULT = np.asarray(<Fault[:1]>&example_fault).dtype


@cython.final
cdef class RepairRules:
    def __init__(self, ReadingChecker checker not None, Isolator isolator not None, policies):
        """`policies` maps the field names of Policy to arrays."""
        cdef Py_ssize_t n = checker.n_sensors
        if isolator.n_sensors != n:
            raise ValueError(f"the isolator has {isolator.n_sensors} sensors; expected n_sensors={n}")
        self.checker, self.isolator, self.n_sensors = checker, isolator, n
        self.policy_records = create_records(POLICY, n, policies)
        faults = create_records(FAULT, n, {"rival": -1})
        self.policies, self.faults = <Policy*>get_address(self.policy_records), <Fault*>get_address(faults)
        self.state = get_fields(faults) | bind_fields(
            &self.flags, sizeof(FaultFlags), "is_open is_confirmed is_held", n, {})

    def is_sensor_step(self, Py_ssize_t sensor, double movement, double change):
        """Return `has_moved`, for the edge of an interval that was found in hindsight."""
        return self.has_moved(range(self.n_sensors)[sensor], movement, change)

    def limit_estimates(self, Py_ssize_t sensor, const double[::1] estimates not None):
        """Return `limit_estimate` of each element, given all rows that the stream has seen."""
        cdef Py_ssize_t k
        cdef double[::1] limited = np.empty(estimates.shape[0])
        sensor = range(self.n_sensors)[sensor]
        for k in range(estimates.shape[0]):
            limited[k] = self.limit_estimate(sensor, estimates[k])
        return limited.base

    cdef void track_fault(self, Py_ssize_t sensor, int64_t row) noexcept nogil:
        """Open or continue the fault of a sensor that is excluded from this row."""
        cdef Fault* fault = self.faults + sensor
        cdef Evidence evidence = self.isolator.evidence
        cdef Trends trends = self.isolator.trends
        cdef double error = evidence.static_z[sensor] * evidence.static_std[sensor]
        cdef double change = fabs(error - trends.anchor_error[sensor])
        cdef double movement = fabs(self.isolator.residuals.row.value[sensor] - trends.anchor_value[sensor])
        cdef bint is_ordered = self.checker.is_time_ordered
        cdef bint is_resumed = is_ordered and self.flags.is_confirmed[sensor] and row - fault.last_row <= MAX_PAUSE
        if not (self.flags.is_open[sensor] or is_resumed):
            fault[0] = Fault(row, row, evidence.onset[sensor] > 1 or not is_ordered, False,
                             self.isolator.rivals[sensor])
            self.flags.is_confirmed[sensor] = False
            trends.recent_error[sensor] = <float>error
        if change > self.isolator.thresholds.static[sensor] * evidence.static_std[sensor] and not self.has_moved(
                sensor, max(movement, trends.movement[sensor]), change):
            trends.is_unmoved[sensor] = not self.flags.is_confirmed[sensor]
        fault.last_row = row
        self.flags.is_held[sensor] = self.flags.is_confirmed[sensor] or fault.is_abrupt and (
            (row - fault.start_row) * self.isolator.constants.adaptation_rate < HOLD_TIME)
        self.flags.is_open[sensor] = is_ordered and (evidence.static[sensor] > 1 or (
            fabs(trends.level[sensor]) > RELEASE_LEVEL * self.isolator.thresholds.level[sensor]))

    cdef int check_frozen(self, Py_ssize_t sensor, bint is_upset) noexcept nogil:
        """Return CONFIRMED, or the reason not to repair. Sensors that stop together may be a unit that shut down."""
        cdef Py_ssize_t j
        if not self.policies[sensor].repairs_faults:
            return PROTECTED
        if is_upset and self.checker.runs.is_abrupt[sensor]:
            return COINCIDENT
        for j in range(0 if self.is_redundant(sensor) else self.n_sensors):
            if (j != sensor and self.checker.runs.length[j] > 1
                    and (self.checker.runs.is_abrupt[j] or self.checker.flags[j] & FROZEN)
                    and fabs(<double>self.checker.run_starts[j, 0] - self.checker.run_starts[sensor, 0]) <= 1):
                return COINCIDENT
        return CONFIRMED

    cdef int check_fault(self, Py_ssize_t sensor, int64_t row, const float* is_tested) noexcept nogil:
        """Return CONFIRMED, or the reason not to repair."""
        cdef Py_ssize_t j
        cdef Fault* fault = self.faults + sensor
        cdef Evidence evidence = self.isolator.evidence
        cdef int64_t window = (REACTION_ROWS if fault.is_abrupt else COINCIDENCE_ROWS) * self.checker.is_time_ordered
        cdef double min_reaction = max(1.5, 0.1 * evidence.strongest[sensor])
        if not self.policies[sensor].repairs_faults:
            return PROTECTED
        if self.checker.is_at_rest(sensor):
            return AT_REST
        if fault.rival >= 0:
            return AMBIGUOUS
        if not self.flags.is_confirmed[sensor] or row - fault.start_row <= REACTION_ROWS:
            for j in range(self.n_sensors):
                if (j != sensor and is_tested[j] and self.isolator.residuals.row.is_excluded[j]
                        and evidence.strongest[j] > min_reaction
                        and fault.start_row - self.faults[j].start_row <= window):
                    fault.is_coincident = True
        if fault.is_coincident:
            self.flags.is_confirmed[sensor] = False
            return COINCIDENT
        if self.isolator.trends.is_unmoved[sensor]:
            return UNMOVED
        if self.is_rare_state():
            return COINCIDENT
        if not self.is_redundant(sensor):
            return NO_REDUNDANCY
        if evidence.static[sensor] > self.isolator.constants.repair_evidence and (
                fabs(evidence.static_z[sensor]) * evidence.static_std[sensor]
                > self.isolator.thresholds.max_offset[sensor]):
            self.flags.is_confirmed[sensor] = True
        return CONFIRMED if self.flags.is_confirmed[sensor] else UNCONFIRMED

    cdef bint has_moved(self, Py_ssize_t sensor, double movement, double change) noexcept nogil:
        """Return whether a reading's `movement` can account for the `change` in its residual. Both are scaled sizes.

        An ordinary step of the true value may have hidden part of the movement. True if either size is NaN.
        """
        cdef double small_step = self.checker.profile.small_step[sensor] * self.checker.inverse_scale[sensor]
        return not (movement + self.isolator.constants.hidden_steps * small_step
                    < self.isolator.constants.min_movement * change)

    cdef double limit_estimate(self, Py_ssize_t sensor, double estimate) noexcept nogil:
        """Wrap an angle. Clip another estimate to the valid range, and to the bounds that no healthy reading passed."""
        cdef const Policy* policy = self.policies + sensor
        cdef double centre = self.checker.centre[sensor], scale = self.checker.scale[sensor]
        if self.isolator.residuals.calibration.period[sensor]:
            return estimate - (policy.high - policy.low) * floor((estimate - policy.low) / (policy.high - policy.low))
        if centre + scale * (self.isolator.trends.lowest[sensor] + BOUND_TOLERANCE) >= policy.low > estimate:
            estimate = policy.low
        if centre + scale * (self.isolator.trends.highest[sensor] - BOUND_TOLERANCE) <= policy.high < estimate:
            estimate = policy.high
        return min(max(estimate, self.checker.valid_range[sensor]), self.checker.valid_range[self.n_sensors + sensor])

    cdef bint is_rare_state(self) noexcept nogil:
        """Return whether many trusted sensors are far from their means, so that the models know little of the row."""
        cdef Py_ssize_t j
        cdef Row row = self.isolator.residuals.row
        cdef float max_deviation = <float>self.isolator.constants.rare_deviation
        cdef int n_far = 0
        for j in range(self.n_sensors):
            n_far += (fabsf(row.value[j]) > max_deviation) & (row.is_excluded[j] == 0)
        return n_far >= max(3.0, self.isolator.constants.rare_fraction * self.n_sensors)

    cdef bint is_redundant(self, Py_ssize_t sensor) noexcept nogil:
        cdef double max_error = self.isolator.evidence.static_std[sensor] * self.isolator.thresholds.static[sensor]
        return max_error < self.isolator.constants.max_redundant_error * self.policies[sensor].usual_deviation
