"""Stage 1: each sensor's residuals against the sensors that are included.

    static residual   reading minus its conditional mean under the row model, y = g(x) + e
    innovation        reading minus its conditional mean under the autoregression, y_t = c + sum_l A_l y_(t-l) + e

The first still shows a bias months later; the second shows an onset sharply. Excluding a sensor is one rank-one sweep
of each precision matrix. An excluded reading is replaced by its estimate in the lags.
"""

cimport cython
from libc.math cimport M_PI, NAN, atan2, cos, rintf, sin, sqrt
from libc.string cimport memcpy

from itcore.linalg.sweep cimport allocate_matrix, compute_conditionals, get_padded_size
from itcore.monitoring.innovations cimport Innovations
from itcore.monitoring.manifold cimport CODEBOOK, CURRENT, ENCODER, Initialization, Manifold
from itcore.monitoring.records cimport as_vectors, bind_fields, count_vectors, list_nonzero
from itcore.simd.vec cimport at_most, equal, keep, less, mask, splat, vabs, vec, where

cdef double MAX_DEPARTURE = 6  # static standard deviations: estimates feed the lags, which may not be stable
cdef double MAX_ORDINARY_NOISE = 4  # a healthy row's noise variance stays below this multiple of the usual one
cdef double MISLEADING_Z2 = 400  # a reading this far off may have led the latent variables to the wrong minimum


@cython.final
cdef class Residuals:
    def __init__(self, Manifold manifold not None, Innovations innovations not None, calibration):
        """`calibration` maps the names of Calibration's members to arrays."""
        cdef Py_ssize_t n = manifold.n_sensors
        self.n_sensors, self.n_vectors, self.manifold, self.innovations = n, count_vectors(n), manifold, innovations
        if innovations.n_sensors != n:
            raise ValueError(f"the autoregression has {innovations.n_sensors} sensors; expected n_sensors={n}")
        parameters = bind_fields(
            &self.calibration, sizeof(Calibration), "period angle_group own_lag_1 own_lag_2 is_memoryless "
            "static_factor static_limit static_floor innovation_factor innovation_limit innovation_floor "
            "rounding_variance step_variance", n, calibration)
        self.state = bind_fields(&self.memory, sizeof(Memory), "lag_1 lag_2 error_1 error_2 lag_variance offset", n, {})
        scratch = bind_fields(
            &self.row, sizeof(Row), "value is_excluded expected static_variance static_z2 predicted "
            "innovation_variance innovation_z2 raw_innovation is_unpredicted estimate estimate_variance", n, {})
        self.n_angle_groups = min(int(parameters["angle_group"][parameters["period"] > 0].max(initial=-1)) + 1, n)
        self.arrays = [parameters, scratch]
        self.centred = allocate_matrix(self.arrays, 1, get_padded_size(n))
        self.excluded = <int*>allocate_matrix(self.arrays, 1, n)

    cdef void start_row(self, bint is_contiguous) noexcept nogil:
        """Compute the residuals of the row whose `value` and `is_excluded` the caller has set."""
        cdef Py_ssize_t j, k, n = self.n_sensors
        cdef Row row = self.row
        cdef Memory memory = self.memory
        cdef double* centred = self.centred
        cdef int n_unpredicted = 0
        if self.n_angle_groups:
            self.unwrap_angles()
        for j in range(n):
            centred[j] = row.value[j] - memory.offset[j]
        self.n_excluded = list_nonzero(row.is_excluded, n, self.excluded)
        self.has_lags, self.n_included = is_contiguous and self.innovations.n_groups > 0, n - self.n_excluded
        for k in range(self.n_excluded):  # an excluded value cancels, but a plausible one guides the encoder
            centred[self.excluded[k]] = memory.lag_1[self.excluded[k]] if self.has_lags else 0
        self.manifold.start_row(centred)
        for k in range(self.n_excluded):
            self.manifold.sweep.toggle_sensor(self.excluded[k])
        if self.has_lags:
            for j in range(n):  # the forecast error after an estimated lag is no evidence on the others
                row.is_unpredicted[j] = row.is_excluded[j] + memory.lag_variance[j] > 0
                n_unpredicted += row.is_excluded[j] + memory.lag_variance[j] > 0
            self.innovations.start_row(centred, memory.lag_1, row.is_unpredicted)  # lag_2 follows lag_1 in memory
            self.n_innovations = n - n_unpredicted
        self.update_residuals(ENCODER if self.has_lags or not self.n_excluded else CODEBOOK)

    cdef void unwrap_angles(self) noexcept nogil:
        """Shift each angle by whole turns to the mean direction of its group, and its lags to the angle."""
        cdef Py_ssize_t group, j
        cdef double sine, cosine
        cdef float period, reference
        cdef float* value = self.row.value
        cdef Memory memory = self.memory
        for group in range(self.n_angle_groups):
            sine = cosine = 0
            for j in range(self.n_sensors):
                period = self.calibration.period[j]
                if period and self.calibration.angle_group[j] == group and not self.row.is_excluded[j]:
                    sine += sin(2 * M_PI * value[j] / period)
                    cosine += cos(2 * M_PI * value[j] / period)
            for j in range(self.n_sensors):
                period = self.calibration.period[j]
                if period and self.calibration.angle_group[j] == group:
                    reference = <float>(atan2(sine, cosine) / (2 * M_PI) * period)
                    value[j] -= period * rintf((value[j] - reference) / period)
                    memory.lag_1[j] -= period * rintf((memory.lag_1[j] - reference) / period)
                    memory.lag_2[j] -= period * rintf((memory.lag_2[j] - memory.lag_1[j]) / period)

    cdef void toggle_sensor(self, Py_ssize_t sensor) noexcept nogil:
        """Exclude a sensor that `start_row` included, or include it again."""
        cdef Py_ssize_t change = 1 if self.row.is_excluded[sensor] else -1
        self.row.is_excluded[sensor] = change < 0
        self.manifold.sweep.toggle_sensor(sensor)
        self.n_included += change
        self.n_excluded = list_nonzero(self.row.is_excluded, self.n_sensors, self.excluded)
        if self.has_lags and not self.memory.lag_variance[sensor] > 0:
            self.innovations.toggle_sensor(sensor)
            self.n_innovations += change
        self.update_residuals(CODEBOOK if self.row.static_z2[sensor] > MISLEADING_Z2 else CURRENT)

    cdef void update_residuals(self, Initialization initialization) noexcept nogil:
        cdef Py_ssize_t v
        cdef Row row = self.row
        cdef Calibration calibration = self.calibration
        cdef vec expected, variance, error, quantum2 = splat(self.quantum * self.quantum)
        self.manifold.optimize_latent(initialization)
        self.static_distance, self.innovation_distance = max(self.manifold.distance, 0.0), 0
        compute_conditionals(self.centred, self.manifold.weighted_residual, self.manifold.diagonal,
                             self.manifold.sweep.diagonal, self.n_sensors, row.expected, row.static_variance)
        for v in range(self.n_vectors):
            expected = as_vectors(row.expected)[v] + as_vectors(self.memory.offset)[v]
            variance, error = vabs(as_vectors(row.static_variance)[v]), as_vectors(row.value)[v] - expected
            as_vectors(row.static_z2)[v], as_vectors(row.innovation_z2)[v] = error * error / variance, splat(0)
            variance = as_vectors(calibration.rounding_variance)[v] * quantum2 + calibrate_variance(
                variance, as_vectors(calibration.static_factor)[v], as_vectors(calibration.static_limit)[v],
                as_vectors(calibration.static_floor)[v])
            as_vectors(row.expected)[v] = as_vectors(row.predicted)[v] = expected
            as_vectors(row.static_variance)[v] = as_vectors(row.innovation_variance)[v] = variance
        if self.has_lags:
            self.update_innovations()

    cdef void update_innovations(self) noexcept nogil:
        cdef Py_ssize_t v
        cdef Row row = self.row
        cdef Calibration calibration = self.calibration
        cdef vec predicted, variance, error, quantum2 = splat(self.quantum * self.quantum)
        cdef mask is_memoryless
        self.innovation_distance = self.innovations.compute_distance()
        for v in range(self.n_vectors):
            predicted = as_vectors(self.innovations.means)[v] + as_vectors(self.memory.offset)[v]
            variance, error = as_vectors(self.innovations.variances)[v], as_vectors(row.value)[v] - predicted
            as_vectors(row.innovation_z2)[v] = keep(less(splat(0), variance), error * error / variance)
            variance = as_vectors(calibration.rounding_variance)[v] * quantum2 + calibrate_variance(
                vabs(variance), as_vectors(calibration.innovation_factor)[v],
                as_vectors(calibration.innovation_limit)[v], as_vectors(calibration.innovation_floor)[v])
            is_memoryless = less(splat(0), as_vectors(calibration.is_memoryless)[v])
            as_vectors(row.predicted)[v] = where(is_memoryless, as_vectors(row.expected)[v], predicted)
            as_vectors(row.innovation_variance)[v] = where(is_memoryless, as_vectors(row.static_variance)[v], variance)

    cdef void estimate_excluded(self, double row_noise) noexcept nogil:
        """Set `estimate` and its variance for the excluded sensors, from the others and from their own past.

        `row_noise` is the ratio of this row's noise variance to the usual one. Where it is so large that both models
        do worse than the sensor's previous value, the estimate tends to that value.
        """
        cdef Py_ssize_t j, k
        cdef Row row = self.row
        cdef double static_variance, variance, previous_variance, weight, limit, estimate
        for k in range(self.n_excluded):
            j = self.excluded[k]
            static_variance = variance = row.static_variance[j]
            if self.has_lags and not self.calibration.is_memoryless[j]:
                variance = row.innovation_variance[j] + self.memory.lag_variance[j]
            weight = compute_weight(variance, static_variance)
            limit = MAX_DEPARTURE * sqrt(static_variance * max(row_noise, 1.0))
            estimate = row.expected[j] + min(max(weight * (row.predicted[j] - row.expected[j]), -limit), limit)
            variance = min(variance, static_variance)
            if self.has_lags and row_noise > MAX_ORDINARY_NOISE:
                previous_variance = min(self.calibration.step_variance[j] + self.memory.lag_variance[j], 1.0)
                weight = compute_weight(previous_variance, variance * (row_noise - MAX_ORDINARY_NOISE))
                estimate += weight * (self.memory.lag_1[j] + self.memory.offset[j] - estimate)
                variance += weight * (previous_variance - variance)
            row.estimate[j], row.estimate_variance[j] = <float>estimate, <float>variance

    cdef void compute_raw_innovations(self, float* out) noexcept nogil:
        """Write the innovations given each sensor's own previous readings, not their estimates. NaN without them."""
        cdef Py_ssize_t v
        cdef vec own_errors, error_2
        for v in range(self.n_vectors):
            error_2 = as_vectors(self.memory.error_2)[v]
            own_errors = (as_vectors(self.calibration.own_lag_1)[v] * as_vectors(self.memory.error_1)[v]
                          + as_vectors(self.calibration.own_lag_2)[v] * keep(equal(error_2, error_2), error_2))
            own_errors = keep(equal(as_vectors(self.calibration.is_memoryless)[v], splat(0)),
                              own_errors if self.has_lags else splat(NAN))
            as_vectors(self.row.raw_innovation)[v] = (
                as_vectors(self.row.value)[v] - as_vectors(self.row.predicted)[v] - own_errors)
        memcpy(out, self.row.raw_innovation, self.n_sensors * sizeof(float))

    cdef void store_row(self, bint is_contiguous) noexcept nogil:
        """Shift the row into the lags, with estimates in place of the excluded readings."""
        cdef Py_ssize_t v
        cdef Memory memory = self.memory
        cdef vec value, error
        cdef mask is_excluded
        for v in range(self.n_vectors):
            is_excluded = less(splat(0), as_vectors(self.row.is_excluded)[v])
            value = where(is_excluded, as_vectors(self.row.estimate)[v], as_vectors(self.row.value)[v])
            error, value = as_vectors(self.row.value)[v] - value, value - as_vectors(memory.offset)[v]
            as_vectors(memory.lag_2)[v] = as_vectors(memory.lag_1)[v] if is_contiguous else value
            as_vectors(memory.error_2)[v] = as_vectors(memory.error_1)[v] if is_contiguous else error
            as_vectors(memory.lag_1)[v], as_vectors(memory.error_1)[v] = value, error
            as_vectors(memory.lag_variance)[v] = keep(is_excluded, as_vectors(self.row.estimate_variance)[v])


cdef inline vec calibrate_variance(vec variance, vec factor, vec limit, vec floor) noexcept nogil:
    """Validation scales a model variance up to `limit`. What missing sensors add beyond that is not scaled."""
    cdef vec usual = at_most(variance, limit)
    return factor * usual + (variance - usual) + floor


cdef inline double compute_weight(double variance, double other_variance) noexcept nogil:
    """Two estimates share evidence, so the better one gets more than its inverse-variance weight."""
    return other_variance * other_variance / (other_variance * other_variance + variance * variance)
