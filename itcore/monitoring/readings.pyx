"""The checks that need no model of the other sensors: missing and invalid values, constant runs, and rounding."""

cimport cython
from libc.math cimport fabs, fmin, rint
from libc.stdint cimport uint8_t

from itcore.linalg.sweep cimport allocate_matrix
from itcore.monitoring.events cimport FROZEN, INVALID, MISSING, Timestamp
from itcore.monitoring.records cimport as_vectors, bind_fields, count_vectors
from itcore.preprocessing.sentinels cimport SENTINEL_Z_SCORE, flag_row_sentinels
from itcore.simd.vec cimport LANES, any_lane, at_least, equal, keep, less, mask, splat, vabs, vec, where

import numpy as np

cdef double MAX_SCALED = 1e4  # scaled readings are clipped here, so that sweeps keep their digits


@cython.final
cdef class ReadingChecker:
    def __init__(self, profiles, double min_quantum, bint is_time_ordered):
        """`profiles` maps names to arrays: Profile's members, `centre`, `scale`, `valid_range` and `usual_range`.

        Rounding to `min_quantum` or finer is ignored.
        """
        cdef Py_ssize_t n = len(profiles["scale"])
        cdef double[::1] run_values = np.full(n, np.inf)
        self.n_sensors, self.min_quantum, self.is_time_ordered = n, max(min_quantum, 1e-9), is_time_ordered
        parameters = bind_fields(
            &self.profile, sizeof(Profile), "error_constant resolution noise_std rest_low rest_high "
            "rest_tolerance small_step large_step max_run_length", n, profiles)
        self.run_values, self.run_starts = &run_values[0], np.zeros((n, 2), np.int64)
        self.state = bind_fields(
            &self.runs, sizeof(Runs), "length is_abrupt is_accepted initial_expected max_movement", n, {})
        self.state |= {"value": run_values.base, "start": self.run_starts.base}
        arrays = self.arrays = [parameters]
        self.centre = allocate_matrix(arrays, 1, n, profiles["centre"])
        self.scale = allocate_matrix(arrays, 1, n, profiles["scale"])
        self.inverse_scale = allocate_matrix(arrays, 1, n, 1 / profiles["scale"])
        self.valid_range = allocate_matrix(arrays, 2, n, profiles["valid_range"])
        self.usual_range = allocate_matrix(arrays, 2, n, profiles["usual_range"])
        self.readings, self.scaled = allocate_matrix(arrays, 1, n), allocate_matrix(arrays, 1, n)
        self.steps, self.flags = <float*>allocate_matrix(arrays, 1, n + LANES), <uint8_t*>allocate_matrix(arrays, 1, n)

    cdef void check_row(self, float* values, Timestamp previous) noexcept nogil:
        """From `readings`, set the scaled `values`, `flags`, `quantum` and `is_repeat`."""
        cdef Py_ssize_t j, n = self.n_sensors
        cdef const double* readings = self.readings
        cdef const double* centre = self.centre
        cdef const double* inverse_scale = self.inverse_scale
        cdef const double* valid_range = self.valid_range
        cdef const float* error_constant = self.profile.error_constant
        cdef uint8_t* flags = self.flags
        cdef double reading, scaled, limit = MAX_SCALED
        cdef Py_ssize_t n_unusual = 0
        for j in range(n):
            reading = readings[j]
            scaled = (reading - centre[j]) * inverse_scale[j]
            n_unusual += ((fabs(scaled) > <double>SENTINEL_Z_SCORE) | (reading < valid_range[j])
                          | (reading > valid_range[n + j]) | (<float>reading == error_constant[j]))
            scaled = limit if scaled > limit else scaled
            values[j] = <float>(-limit if scaled < -limit else scaled)
        self.quantum = self.find_quantum()
        if (self.is_time_ordered and self.extend_runs(previous)) or n_unusual:
            self.flag_cells()
        else:
            for j in range(n):
                flags[j] = MISSING * (values[j] != values[j])

    cdef bint extend_runs(self, Timestamp previous) noexcept nogil:
        """Add the row to the constant runs, and return whether any is longer than a healthy one."""
        cdef Py_ssize_t j, v, n = self.n_sensors, n_changed = 0, n_observed = 0
        cdef const double* readings = self.readings
        cdef double* run_values = self.run_values
        cdef float* steps = self.steps
        cdef Runs runs = self.runs
        cdef double reading, run_value
        cdef vec step, length
        cdef mask is_new, is_same
        cdef bint has_long_run = False
        for j in range(n):
            reading, run_value = readings[j], run_values[j]
            steps[j] = <float>fabs(reading - run_value)
            run_values[j] = reading if reading == reading else run_value
            n_observed += reading == reading
            n_changed += fabs(reading - run_value) > 0
        self.is_repeat = n_changed == 0 and n_observed > 1  # which says nothing about any one sensor
        for v in range(count_vectors(n)):
            step = as_vectors(steps)[v]
            is_new, is_same = less(splat(0), step), equal(step, splat(-1 if self.is_repeat else 0))
            length = where(is_new, splat(1), as_vectors(runs.length)[v] + keep(is_same, splat(1)))
            as_vectors(runs.length)[v] = length
            as_vectors(runs.is_accepted)[v] = keep(~is_new, as_vectors(runs.is_accepted)[v])
            as_vectors(runs.max_movement)[v] = keep(~is_new, as_vectors(runs.max_movement)[v])
            as_vectors(runs.is_abrupt)[v] = where(
                is_new, keep(less(as_vectors(self.profile.large_step)[v], step) & less(step, splat(3e38)), splat(1)),
                as_vectors(runs.is_abrupt)[v])
            has_long_run |= any_lane(less(as_vectors(self.profile.max_run_length)[v], length) & less(splat(1), length)
                                     & less(splat(0), as_vectors(self.profile.max_run_length)[v]))
            if any_lane(is_same & equal(length, splat(2))):
                for j in range(v * LANES, min((v + 1) * LANES, n)):
                    if runs.length[j] == 2 and steps[j] == 0:
                        self.run_starts[j, 0], self.run_starts[j, 1] = previous.row, previous.tick
        return has_long_run

    cdef void flag_cells(self) noexcept nogil:
        cdef Py_ssize_t j, n = self.n_sensors
        cdef double reading
        cdef uint8_t* flags = self.flags
        cdef bint has_moved
        for j in range(n):
            self.scaled[j] = (self.readings[j] - self.centre[j]) * self.inverse_scale[j]
        flag_row_sentinels(self.readings, self.scaled, n, flags)
        for j in range(n):
            reading = self.readings[j]
            if reading != reading:
                flags[j] = MISSING
            elif (flags[j] or not self.valid_range[j] <= reading <= self.valid_range[n + j]
                  or <float>reading == self.profile.error_constant[j]):
                flags[j] = INVALID
            if self.runs.length[j] > self.profile.max_run_length[j] and flags[j] != MISSING:
                has_moved = self.runs.max_movement[j] * self.scale[j] >= 2 * self.profile.resolution[j]
                if not self.runs.is_accepted[j] and (flags[j] or (has_moved or self.runs.is_abrupt[j]) and not (
                        self.is_at_rest(j) or self.is_coarse(j, self.profile.small_step[j]))):
                    flags[j] |= FROZEN

    cdef void follow_runs(self, const float* expected, const float* onset_evidence) noexcept nogil:
        """Record how far the expected values move during each run, and whether it began with a jump against them."""
        cdef Py_ssize_t v
        cdef Runs runs = self.runs
        cdef vec initial
        cdef mask is_new
        for v in range(count_vectors(self.n_sensors)):
            is_new = less(splat(0), as_vectors(self.steps)[v])
            initial = where(is_new, as_vectors(expected)[v], as_vectors(runs.initial_expected)[v])
            as_vectors(runs.initial_expected)[v] = initial
            as_vectors(runs.max_movement)[v] = at_least(as_vectors(runs.max_movement)[v],
                                                        vabs(as_vectors(expected)[v] - initial))
            as_vectors(runs.is_abrupt)[v] = where(is_new & less(splat(1), as_vectors(onset_evidence)[v]), splat(1),
                                                  as_vectors(runs.is_abrupt)[v])

    cdef double find_quantum(self) noexcept nogil:
        """Return the power of ten to which the whole row was rounded, or zero if that is too fine to matter."""
        cdef Py_ssize_t j, n_nonzero
        cdef double multiple, inverse = 1
        while inverse * self.min_quantum < 1:
            n_nonzero = 0
            for j in range(self.n_sensors):
                multiple = self.readings[j] * inverse
                if fabs(multiple - rint(multiple)) > 2e-7 * fabs(multiple):  # allows for float32
                    break
                n_nonzero += fabs(multiple) > 0
            else:
                return 1 / inverse if n_nonzero > 2 else 0
            inverse *= 10
        return 0

    cdef bint is_coarse(self, Py_ssize_t sensor, double detail) noexcept nogil:
        """Return whether this row's rounding hides changes of the size `detail`, as it did not in training."""
        return self.quantum > 2 * detail and self.quantum > 2 * self.profile.resolution[sensor]

    cdef bint is_at_rest(self, Py_ssize_t sensor) noexcept nogil:
        """Return whether the reading is a value at which the sensor rests, or a limit that it reached smoothly."""
        cdef double reading = self.readings[sensor]
        if fmin(fabs(reading - self.profile.rest_low[sensor]), fabs(reading - self.profile.rest_high[sensor])) <= (
                self.profile.rest_tolerance[sensor]):
            return True
        return self.runs.length[sensor] > 1 and not self.runs.is_abrupt[sensor] and not (
            self.usual_range[sensor] < reading < self.usual_range[self.n_sensors + sensor])
