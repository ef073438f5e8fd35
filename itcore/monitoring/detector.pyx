"""Runs the stages over rows in order: checks the readings, isolates faults, classifies the row, and writes outputs."""

cimport cython
from cython cimport floating
from libc.math cimport INFINITY, NAN, fabs
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy, memset

from itcore.monitoring.events cimport (
    AMBIGUOUS, CHANGED, COINCIDENT, CONFIRMED, FAULTY, FROZEN, INVALID, MISSING, PROTECTED, RARE_STATE, EventTracker,
    Timestamp)
from itcore.monitoring.isolation cimport Evidence, Isolator
from itcore.monitoring.process cimport N_DISTANCES, ProcessChart
from itcore.monitoring.readings cimport ReadingChecker
from itcore.monitoring.records cimport bind_fields, create_records, get_address, get_fields
from itcore.monitoring.repair cimport Fault, Policy, RepairRules
from itcore.monitoring.residuals cimport Residuals, Row

import numpy as np


cpdef enum Status:
    HEALTHY
    SENSOR
    PROCESS
    STALE
    EMPTY


# The first axis of `diagnostics`. Its last axis has the sensors, and then one more entry for the row: the N_DISTANCES
# deviations, followed by the static and the innovation distance per reading.
cpdef enum Diagnostic:
    STATIC_RESIDUAL
    STATIC_STD
    INNOVATION
    INNOVATION_STD
    GAIN  # twice the Gaussian log likelihood that the row gains without the sensor
    LEVEL
    JUMP
    N_DIAGNOSTICS


cdef double CLEAR_EVIDENCE = 1.5    # beyond this, a process alarm flags no sensor
cdef double MAX_FILL_EVIDENCE = 3   # beyond this, a row is too far from the training data to estimate its cells


cdef struct Plant:
    int64_t row, tick, n_process_rows, n_repeated_rows, has_previous_row

cdef Plant example_plant
cdef object PLANT = np.asarray(<Plant[:1]>&example_plant).dtype


@cython.final
cdef class Detector:
    """One stream's state and scratch memory. `state` maps names such as "events.start_row" to arrays."""

    cdef ReadingChecker checker
    cdef Residuals residuals
    cdef Isolator isolator
    cdef ProcessChart chart
    cdef readonly RepairRules rules
    cdef readonly EventTracker tracker
    cdef readonly dict state
    cdef list arrays, initial_state
    cdef Py_ssize_t n_sensors, max_faults, n_tested
    cdef int64_t stale_after, max_repeated_rows
    cdef bint is_time_ordered, is_distant, is_upset, has_ignored
    cdef Plant* plant
    cdef float* is_tested

    def __init__(self, RepairRules rules not None, ProcessChart chart not None, max_faults, stale_after,
                 max_repeated_rows):
        self.rules, self.chart, self.checker, self.isolator = rules, chart, rules.checker, rules.isolator
        self.residuals, self.n_sensors = self.isolator.residuals, rules.n_sensors
        self.tracker, self.is_time_ordered = EventTracker(self.n_sensors), self.checker.is_time_ordered
        self.max_faults, self.stale_after, self.max_repeated_rows = max_faults, stale_after, max_repeated_rows
        self.has_ignored = rules.policy_records["is_ignored"].any()
        plant = create_records(PLANT, 1, {"row": -1})
        self.plant = <Plant*>get_address(plant)
        self.arrays = [bind_fields(&self.is_tested, sizeof(float*), "is_tested", self.n_sensors, {})]
        groups = {"plant": get_fields(plant), "distances": chart.state, "runs": self.checker.state,
                  "memory": self.residuals.state, "trends": self.isolator.state, "faults": rules.state,
                  "events": get_fields(self.tracker.state)}
        self.state = {f"{group}.{name}": array for group, fields in groups.items() for name, array in fields.items()}
        # Each group of fields is a view of one array, which is far quicker to copy whole.
        owners = {id(owner): owner for owner in (array if array.base is None else array.base
                                                 for array in self.state.values())}
        self.initial_state = [(owner.view("u1"), owner.view("u1").copy()) for owner in owners.values()]

    def reset_state(self):
        """Begin a new stream."""
        for array, contents in self.initial_state:
            array[...] = contents
        self.tracker.reload_state()

    def reload_state(self):
        """Continue from a `state` whose arrays the caller has overwritten."""
        self.state["faults.rival"].clip(-1, self.n_sensors - 1, out=self.state["faults.rival"])
        self.tracker.reload_state()

    def check_rows(
        self,
        const floating[:, :] X not None,      # (n_rows, n_sensors)
        const int64_t[:, ::1] stamps,         # (n_rows, 2): a tick to quote in events; whether the row is contiguous
        floating[:, :, ::1] values,           # out (2, n_rows, n_sensors): expected, rectified; None for no outputs
        float[:, :, ::1] measures,            # out (2, n_rows, n_sensors): standard deviation, z-score
        uint8_t[:, ::1] flags not None,       # out (n_rows, n_sensors + 1): Cell flags, then the row's Status
        double[::1] scores not None,          # out (n_rows,)
        Py_ssize_t start,
        Py_ssize_t stop,
        float[:, :, ::1] diagnostics=None,    # out (the first few of N_DIAGNOSTICS, n_rows, n_sensors + 1)
        const uint8_t[:, ::1] mask=None,      # (n_rows, n_sensors): cells to estimate, but not to use or flag
    ):
        """Check rows `start` to `stop`. Raise OverflowError at an infinite reading."""
        cdef Py_ssize_t t, j, n = self.n_sensors, n_rows = X.shape[0], n_infinite = 0
        cdef const floating* row
        cdef double* readings = self.checker.readings
        cdef bint is_contiguous
        cdef Status status
        if not (X.shape[1] == flags.shape[1] - 1 == n and flags.shape[0] == scores.shape[0] == n_rows
                and 0 <= start <= stop <= n_rows
                and (values is None or measures is not None and values.shape[0] == measures.shape[0] == 2
                     and values.shape[1] == measures.shape[1] == n_rows and values.shape[2] == measures.shape[2] == n)
                and (stamps is None or stamps.shape[0] == n_rows and stamps.shape[1] == 2)
                and (mask is None or mask.shape[0] == n_rows and mask.shape[1] == n)
                and (diagnostics is None or diagnostics.shape[1] == n_rows and diagnostics.shape[2] == n + 1)):
            raise ValueError(f"the arrays must all have n_rows={n_rows} and n_sensors={n}")
        with nogil:
            for t in range(start, stop):
                if X.strides[1] == sizeof(floating):  # the compiler vectorizes only a contiguous copy
                    row = &X[t, 0]
                    for j in range(n):
                        readings[j] = row[j]
                else:
                    for j in range(n):
                        readings[j] = X[t, j]
                for j in range(n):
                    n_infinite += fabs(readings[j]) == INFINITY
                if n_infinite:
                    break
                is_contiguous = self.plant.has_previous_row and (stamps is None or stamps[t, 1])
                self.checker.check_row(self.residuals.row.value, Timestamp(self.plant.row, self.plant.tick))
                self.plant.row += 1
                self.plant.tick = self.plant.row if stamps is None else stamps[t, 0]
                self.exclude_unusable(NULL if mask is None else <uint8_t*>&mask[t, 0])
                self.residuals.start_row(is_contiguous)
                self.isolator.isolate_suspects()
                self.residuals.estimate_excluded(self.isolator.compute_row_noise())
                status = self.classify_row(&scores[t])
                flags[t, n] = status
                self.flag_cells(&flags[t, 0], status)
                if mask is not None and self.residuals.n_excluded and self.rules.is_rare_state():
                    for j in range(n):
                        flags[t, j] |= RARE_STATE * (mask[t, j] != 0)
                if values is not None:
                    write_outputs(self, &values[0, t, 0], &values[1, t, 0], &measures[0, t, 0], &measures[1, t, 0],
                                  &flags[t, 0])
                for j in range(0 if diagnostics is None else diagnostics.shape[0]):
                    self.write_diagnostic(<Diagnostic>j, &diagnostics[j, t, 0])
                if self.is_time_ordered:
                    self.update_state(status, is_contiguous)
                self.tracker.end_row(self.plant.row, self.is_time_ordered)
        if n_infinite:
            raise OverflowError("a reading is infinite")

    cdef void exclude_unusable(self, const uint8_t* mask) noexcept nogil:
        """Exclude the cells that cannot be tested, and the sensors with open faults or acknowledged noise."""
        cdef Py_ssize_t j, n = self.n_sensors
        cdef uint8_t* flags = self.checker.flags
        cdef float* is_tested = self.is_tested
        cdef float* is_excluded = self.residuals.row.is_excluded
        cdef const float* is_open = self.rules.flags.is_open
        cdef const float* is_accepted = self.checker.runs.is_accepted
        cdef const float* variance_scale = self.isolator.trends.variance_scale
        cdef float max_variance_scale = <float>self.isolator.constants.max_variance_scale
        cdef int n_tested = 0
        for j in range(n):
            is_tested[j] = (flags[j] == 0) & (is_accepted[j] == 0)
        for j in range(n if self.has_ignored or mask != NULL or self.checker.quantum else 0):
            if mask != NULL and mask[j]:
                flags[j], is_tested[j] = flags[j] & MISSING, False
            elif self.rules.policies[j].is_ignored:
                flags[j], is_tested[j] = flags[j] & (MISSING | INVALID), False
            elif self.checker.quantum and self.checker.is_coarse(j, self.checker.profile.noise_std[j]):
                is_tested[j] = False
        for j in range(n):
            is_excluded[j] = (is_tested[j] == 0) | (is_open[j] != 0) | (variance_scale[j] > max_variance_scale)
            n_tested += is_tested[j] != 0
        self.n_tested, self.residuals.quantum = n_tested, <float>self.checker.quantum

    cdef Status classify_row(self, double* score) noexcept nogil:
        """Track the sensors' faults, and set the row's score: its strongest evidence."""
        cdef Py_ssize_t j, k, n_flagged = 0, n_gradual = 0, n_frozen = 0
        cdef double evidence, certain = self.isolator.constants.repair_evidence, weakest = INFINITY
        cdef double strongest = min(self.isolator.strongest_included, 1), process = self.chart.compute_evidence()
        cdef bint is_shared
        cdef float* is_open = self.rules.flags.is_open
        for k in range(self.residuals.n_excluded):
            j = self.residuals.excluded[k]
            if self.checker.flags[j] & (INVALID | FROZEN):
                strongest = max(strongest, certain)
                n_frozen += self.checker.flags[j] == FROZEN
            elif self.is_tested[j]:
                self.rules.track_fault(j, self.plant.row)
                strongest = max(strongest, evidence := self.isolator.evidence.strongest[j])
                if evidence > 1:
                    weakest, n_flagged = min(weakest, evidence), n_flagged + 1
                    n_gradual += not (self.rules.faults[j].is_abrupt or self.rules.flags.is_confirmed[j])
        self.plant.n_repeated_rows = self.plant.n_repeated_rows + 1 if self.checker.is_repeat else 0
        if self.n_tested == 0 and n_frozen == 0:
            score[0], self.is_distant, self.is_upset = NAN, True, False
            return EMPTY
        if is_shared := (n_flagged > self.max_faults or n_gradual > 1):
            process = max(process, weakest)
        if self.n_tested == 0 or self.plant.n_repeated_rows > self.max_repeated_rows:
            process = max(process, certain)
        score[0], self.is_upset = max(strongest, process), is_shared or process > CLEAR_EVIDENCE
        self.is_distant = self.chart.deviations[0] > MAX_FILL_EVIDENCE * self.chart.ranges[0]
        if not process > 1:
            self.plant.n_process_rows = 0
            return SENSOR if strongest > 1 else HEALTHY
        for j in range(self.n_sensors if n_flagged > self.max_faults else 0):
            is_open[j] *= self.rules.flags.is_confirmed[j]  # or all would be excluded, one by one
        self.plant.n_process_rows += self.is_time_ordered
        self.tracker.record_process(Timestamp(self.plant.row, self.plant.tick),
                                    self.plant.n_process_rows > self.stale_after, process, self.find_leader())
        return STALE if self.plant.n_process_rows > self.stale_after else PROCESS

    cdef Py_ssize_t find_leader(self) noexcept nogil:
        """Return the tested sensor that stands out most, or -1."""
        cdef Py_ssize_t j, leader = -1
        cdef const float* z_scores = self.isolator.evidence.static_z
        cdef double largest = -1
        for j in range(self.n_sensors):
            if fabs(z_scores[j]) > largest and self.is_tested[j]:
                leader, largest = j, fabs(z_scores[j])
        return leader

    cdef void flag_cells(self, uint8_t* flags, Status status) noexcept nogil:
        """Set the cells' flags, and record them in the events."""
        cdef Py_ssize_t j, k, rival
        cdef Row row = self.residuals.row
        cdef Fault* faults = self.rules.faults
        cdef const Policy* policies = self.rules.policies
        cdef Timestamp frozen_since, now = Timestamp(self.plant.row, self.plant.tick)
        cdef double evidence, min_evidence = 1
        cdef int reason
        if status == PROCESS or status == STALE:
            min_evidence = INFINITY if self.is_upset else CLEAR_EVIDENCE
        memcpy(flags, self.checker.flags, self.n_sensors)
        for k in range(self.residuals.n_excluded):
            j = self.residuals.excluded[k]
            if flags[j] & MISSING or flags[j] & INVALID and status == EMPTY:
                self.tracker.record_missing(j, now)
                if flags[j] & INVALID:
                    flags[j] |= MISSING | CHANGED * policies[j].repairs_invalid
                elif policies[j].fills_missing and not self.is_distant:
                    flags[j] |= CHANGED
                continue
            evidence, rival = self.isolator.evidence.strongest[j], faults[j].rival
            if flags[j] & INVALID:
                reason = CONFIRMED if policies[j].repairs_invalid else PROTECTED
            elif flags[j] & FROZEN and self.residuals.n_included:
                reason = COINCIDENT if self.is_distant else self.rules.check_frozen(j, self.is_upset)
            elif self.is_tested[j] and evidence > (1 if self.rules.flags.is_confirmed[j] else min_evidence):
                reason = COINCIDENT if self.is_distant else self.rules.check_fault(j, now.row, self.is_tested)
            else:
                faults[j].is_coincident |= self.is_upset
                continue
            if flags[j] & (INVALID | FROZEN):
                evidence = max(evidence, self.isolator.constants.repair_evidence)
            flags[j] |= FAULTY | CHANGED * (reason == CONFIRMED)
            if reason == AMBIGUOUS and not self.checker.flags[rival] & MISSING:
                flags[rival] |= FAULTY
            frozen_since = Timestamp(self.checker.run_starts[j, 0], self.checker.run_starts[j, 1])
            self.tracker.record_fault(j, now, &frozen_since if flags[j] & FROZEN else NULL, reason,
                                      (row.value[j] - row.expected[j]) * self.checker.scale[j], evidence, rival)

    cdef void write_diagnostic(self, Diagnostic diagnostic, float* out) noexcept nogil:
        """Write one row of one Diagnostic. That of a cell that cannot be tested is NaN, unless it was only masked."""
        cdef Py_ssize_t j, k, n = self.n_sensors
        cdef Row row = self.residuals.row
        cdef Evidence evidence = self.isolator.evidence
        if diagnostic == STATIC_RESIDUAL:
            for j in range(n):
                out[j] = row.value[j] - row.expected[j]
        elif diagnostic == INNOVATION:
            self.residuals.compute_raw_innovations(out)
        elif diagnostic == GAIN:
            for j in range(n):
                out[j] = row.static_z2[j] + row.innovation_z2[j]
        elif diagnostic == LEVEL or diagnostic == JUMP:
            memcpy(out, self.isolator.trends.level if diagnostic == LEVEL else evidence.innovation_z, n * sizeof(float))
        else:
            memcpy(out, evidence.static_std if diagnostic == STATIC_STD else evidence.innovation_std, n * sizeof(float))
        for k in range(self.residuals.n_excluded if diagnostic != STATIC_STD and diagnostic != INNOVATION_STD else 0):
            j = self.residuals.excluded[k]
            if self.checker.flags[j] or self.rules.policies[j].is_ignored or (
                    self.checker.is_coarse(j, self.checker.profile.noise_std[j])):
                out[j] = NAN
        out[n] = NAN
        if <int>diagnostic < <int>N_DISTANCES and self.residuals.n_included:
            out[n] = <float>self.chart.deviations[<int>diagnostic]
        elif <int>diagnostic == <int>N_DISTANCES:
            out[n] = <float>(self.residuals.static_distance / self.residuals.n_included)
        elif <int>diagnostic == N_DISTANCES + 1 and self.residuals.has_lags:
            out[n] = <float>(self.residuals.innovation_distance / self.residuals.n_innovations)

    cdef void update_state(self, Status status, bint is_contiguous) noexcept nogil:
        """Carry the row into the running statistics. An upset or a repeated row teaches nothing."""
        self.residuals.store_row(is_contiguous)
        self.plant.has_previous_row = self.residuals.n_included > 0
        self.checker.follow_runs(self.residuals.row.expected, self.isolator.evidence.onset)
        if self.checker.is_repeat or not self.residuals.n_included:
            return
        self.isolator.follow_readings(self.is_tested, status == HEALTHY)
        if self.is_distant or self.is_upset and self.chart.deviations[0] > self.chart.ranges[0]:
            memset(self.isolator.trends.level, 0, self.n_sensors * sizeof(float))
        else:
            self.isolator.update_trends(self.is_tested, self.rules.flags.is_held)
        if not self.is_distant:
            self.chart.adapt_offset()


cdef void write_outputs(Detector self, floating* expected, floating* rectified, float* std, float* z_scores,
                        const uint8_t* flags) noexcept nogil:
    """Write one row in the sensors' own units: first as if every reading were healthy, then the exceptions."""
    cdef Py_ssize_t j, k, n = self.n_sensors
    cdef Row row = self.residuals.row
    cdef const float* static_std = self.isolator.evidence.static_std
    cdef const double* centre = self.checker.centre
    cdef const double* scale = self.checker.scale
    cdef const double* readings = self.checker.readings
    cdef double value
    memcpy(z_scores, self.isolator.evidence.static_z, n * sizeof(float))
    for j in range(n):
        expected[j] = <floating>(centre[j] + scale[j] * row.expected[j])
    for j in range(n):
        std[j] = <float>(scale[j] * static_std[j])
    for j in range(n):
        rectified[j] = <floating>readings[j]
    for k in range(self.residuals.n_excluded):
        j = self.residuals.excluded[k]
        if flags[j] & CHANGED or not self.is_tested[j]:
            value = centre[j] + scale[j] * row.estimate[j]
            z_scores[j] = (row.value[j] - row.estimate[j]) / static_std[j]
            expected[j] = <floating>(self.rules.limit_estimate(j, value) if flags[j] & CHANGED else value)
            if flags[j] & CHANGED:
                rectified[j] = <floating>NAN if self.is_distant else expected[j]
    for j in range(n if self.residuals.n_angle_groups else 0):
        if self.residuals.calibration.period[j] and not flags[j] & CHANGED:
            expected[j] = <floating>self.rules.limit_estimate(j, expected[j])
