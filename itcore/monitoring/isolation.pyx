"""Stage 2, live: the evidence against each sensor, and the smallest set of sensors that explains a row.

A sensor has three standardized statistics, each with its own threshold: its static residual, the running mean of that
(the level, where a small lasting error adds up), and its innovation over the local volatility (the jump). The sensor
whose exclusion gains most likelihood is excluded while any statistic is over its threshold. Then each suspect that
looks ordinary without the others is included again.
"""

cimport cython
from libc.math cimport INFINITY, NAN

from itcore.linalg.sweep cimport allocate_matrix
from itcore.monitoring.constants cimport Constants
from itcore.monitoring.records cimport as_vectors, bind_fields
from itcore.monitoring.residuals cimport Residuals, Row
from itcore.simd.vec cimport (
    any_lane, at_least, at_most, equal, keep, lane_min, less, mask, splat, vabs, vec, vsqrt, where)

cdef float MAX_ANCHOR_Z2 = 4


@cython.final
cdef class Isolator:
    def __init__(self, Residuals residuals not None, thresholds, usual_distances, Py_ssize_t max_suspects,
                 Constants constants):
        """`usual_distances` are the static and the innovation distance of a healthy row, per reading."""
        cdef Py_ssize_t n = residuals.n_sensors
        self.residuals, self.n_sensors, self.max_suspects, self.constants = residuals, n, max_suspects, constants
        self.usual_static_distance, self.usual_innovation_distance = usual_distances
        self.state = bind_fields(
            &self.trends, sizeof(Trends), "level volatility variance_scale accepted_offset recent_error recent_value "
            "usual_value anchor_value anchor_error movement is_unmoved lowest highest", n,
            {"variance_scale": 1, "volatility": 1, "anchor_error": NAN, "lowest": INFINITY, "highest": -INFINITY})
        arrays = self.arrays = [
            bind_fields(&self.thresholds, sizeof(Thresholds), "static level jump static_variance max_offset", n,
                        thresholds),
            bind_fields(&self.evidence, sizeof(Evidence), "static_std innovation_std static_z innovation_z static "
                        "level onset strongest gain previous_z", n, {}),
        ]
        self.suspects = <Py_ssize_t*>allocate_matrix(arrays, 1, n)
        self.rivals = <Py_ssize_t*>allocate_matrix(arrays, 1, n)

    cdef void isolate_suspects(self) noexcept nogil:
        """Exclude the new suspects from `residuals`, and set `evidence` for all sensors."""
        cdef Py_ssize_t k, suspect, n_suspects = 0
        if not self.compute_evidence(True):
            return
        # Faults would mask each other through the row's noise, so it does not count until they are excluded.
        self.compute_evidence(False)
        while n_suspects < self.max_suspects and self.residuals.n_included > 1:
            if (suspect := self.find_strongest()) < 0:
                break
            self.exclude_suspect(suspect)
            self.suspects[n_suspects] = suspect
            n_suspects += 1
        self.compute_evidence(True)
        for k in range(n_suspects):
            if not self.evidence.strongest[self.suspects[k]] > 1:
                self.residuals.toggle_sensor(self.suspects[k])
                self.compute_evidence(True)

    cdef Py_ssize_t find_strongest(self) noexcept nogil:
        """Set each sensor's gain, twice the log likelihood that its exclusion adds. Return the best suspect, or -1."""
        cdef Py_ssize_t j, v
        cdef Row row = self.residuals.row
        cdef Evidence evidence = self.evidence
        cdef vec level, gain, zero = splat(0), lowest = zero
        for v in range(self.residuals.n_vectors):
            level = as_vectors(evidence.level)[v] * as_vectors(self.thresholds.static)[v]
            gain = drop_nan(keep(equal(as_vectors(row.is_excluded)[v], zero),
                                 as_vectors(row.static_z2)[v] + as_vectors(row.innovation_z2)[v] + level * level))
            as_vectors(evidence.gain)[v] = gain
            lowest = at_most(lowest, -keep(less(splat(1), as_vectors(evidence.strongest)[v]), gain))
        cdef float max_gain = -lane_min(lowest)
        for j in range(self.n_sensors if max_gain > 0 else 0):
            if evidence.gain[j] == max_gain and evidence.strongest[j] > 1:
                return j
        return -1

    cdef void exclude_suspect(self, Py_ssize_t suspect) noexcept nogil:
        """Also remove its error from the other sensors' levels, and find a rival that would explain the row as well."""
        cdef Py_ssize_t j, rival = -1
        cdef Row row = self.residuals.row
        cdef Evidence evidence = self.evidence
        cdef float level_per_z = 0
        cdef float min_gain = <float>max(evidence.gain[suspect] - self.constants.min_lead, 0.5 * evidence.gain[suspect])
        if evidence.level[suspect] > 0.5:
            level_per_z = self.trends.level[suspect] / evidence.static_z[suspect]
        for j in range(self.n_sensors):
            evidence.previous_z[j] = evidence.static_z[j]
        self.residuals.toggle_sensor(suspect)
        self.compute_evidence(False)
        for j in range(self.n_sensors if level_per_z else 0):
            if not row.is_excluded[j]:
                self.trends.level[j] += (evidence.static_z[j] - evidence.previous_z[j]) * level_per_z
        for j in range(self.n_sensors):
            if (evidence.gain[j] > min_gain and not row.is_excluded[j]
                    and row.static_z2[j] + row.innovation_z2[j] < 0.25 * evidence.gain[j]):
                rival, min_gain = j, evidence.gain[j]
        self.rivals[suspect] = rival
        if level_per_z:
            self.compute_evidence(False)

    cdef bint compute_evidence(self, bint is_row_scaled) noexcept nogil:
        """Set `evidence`. Return whether an included sensor is over a threshold, before scaling by the row's noise.

        Under a multivariate Student-t, that noise is (freedom + distance of the other sensors) / (freedom + count).
        """
        cdef Py_ssize_t v
        cdef Row row = self.residuals.row
        cdef Evidence evidence = self.evidence
        cdef Thresholds thresholds = self.thresholds
        cdef double freedom = self.constants.row_freedom
        cdef double usual_static = self.usual_static_distance, usual_innovation = self.usual_innovation_distance
        cdef vec static_sum = splat(<float>(self.residuals.static_distance + freedom * usual_static))
        cdef vec static_weight = splat(<float>(is_row_scaled / usual_static / (freedom + self.residuals.n_included)))
        cdef vec innovation_sum = splat(<float>(self.residuals.innovation_distance + freedom * usual_innovation))
        cdef vec innovation_weight = splat(
            <float>(is_row_scaled / usual_innovation / (freedom + self.residuals.n_innovations)))
        cdef vec zero = splat(0), one = splat(1), weakest = zero, unscaled = zero
        cdef vec noise, std, z, static, level, jump, variance, strongest
        cdef mask is_included, has_memory
        for v in range(self.residuals.n_vectors):
            is_included = equal(as_vectors(row.is_excluded)[v], zero)
            noise = at_least(static_weight * (static_sum - keep(is_included, as_vectors(row.static_z2)[v])), one)
            std = vsqrt(as_vectors(row.static_variance)[v] * as_vectors(self.trends.variance_scale)[v] * noise)
            z = (as_vectors(row.value)[v] - as_vectors(row.expected)[v]) / std
            static, level = drop_nan(vabs(z) / as_vectors(thresholds.static)[v]), as_vectors(self.trends.level)[v]
            # The level counts only in a row that agrees with it.
            level = keep(less(splat(0.5) * level * level, z * level), vabs(level) / as_vectors(thresholds.level)[v])
            unscaled = at_least(unscaled, keep(is_included, drop_nan(at_least(static * static * noise, level))))
            as_vectors(evidence.static_std)[v], as_vectors(evidence.static_z)[v] = std, z
            as_vectors(evidence.static)[v], as_vectors(evidence.level)[v] = static, level
            z = jump = zero
            if self.residuals.has_lags:
                has_memory = equal(as_vectors(self.residuals.calibration.is_memoryless)[v], zero)
                noise = at_least(innovation_weight * (innovation_sum - as_vectors(row.innovation_z2)[v]), one)
                variance = as_vectors(row.innovation_variance)[v] * noise
                std = where(has_memory, vsqrt(variance), std)
                variance *= at_least(as_vectors(self.trends.volatility)[v], splat(<float>self.constants.min_volatility))
                variance += as_vectors(self.residuals.memory.lag_variance)[v]
                z = keep(has_memory, (as_vectors(row.value)[v] - as_vectors(row.predicted)[v]) / vsqrt(variance))
                jump = drop_nan(vabs(z) / as_vectors(thresholds.jump)[v])
                unscaled = at_least(unscaled, keep(is_included, drop_nan(jump * jump * noise)))
            strongest = at_least(at_least(static, level), jump)
            weakest = at_most(weakest, -keep(is_included, strongest))
            as_vectors(evidence.innovation_std)[v], as_vectors(evidence.innovation_z)[v] = std, z
            as_vectors(evidence.onset)[v] = at_least(jump, splat(0.5) * static)
            as_vectors(evidence.strongest)[v] = strongest
        self.strongest_included = -lane_min(weakest)
        return any_lane(less(one, unscaled))

    cdef double compute_row_noise(self) noexcept nogil:
        cdef double freedom = self.constants.row_freedom
        return (freedom + self.residuals.static_distance / self.usual_static_distance) / (
            freedom + self.residuals.n_included)

    cdef void follow_readings(self, const float* is_tested, bint is_healthy) noexcept nogil:
        """Update the anchors, the ranges, and the running means from which an acknowledged event gets its new level."""
        cdef Py_ssize_t v
        cdef Trends trends = self.trends
        cdef vec value, error, movement, variance, rate = splat(<float>self.constants.level_rate)
        cdef mask is_used, is_anchor
        for v in range(self.residuals.n_vectors):
            is_used, value = less(splat(0), as_vectors(is_tested)[v]), as_vectors(self.residuals.row.value)[v]
            error = value - as_vectors(self.residuals.row.expected)[v]
            as_vectors(trends.recent_error)[v] += keep(is_used, rate * (error - as_vectors(trends.recent_error)[v]))
            as_vectors(trends.recent_value)[v] += keep(is_used, rate * (value - as_vectors(trends.recent_value)[v]))
            if is_healthy:
                as_vectors(trends.usual_value)[v] += keep(is_used, rate * (value - as_vectors(trends.usual_value)[v]))
                as_vectors(trends.lowest)[v] = at_most(as_vectors(trends.lowest)[v],
                                                       where(is_used, value, splat(INFINITY)))
                as_vectors(trends.highest)[v] = at_least(as_vectors(trends.highest)[v],
                                                         where(is_used, value, splat(-INFINITY)))
            variance = as_vectors(self.thresholds.static_variance)[v] * as_vectors(trends.variance_scale)[v]
            is_anchor = is_used & less(error * error, splat(MAX_ANCHOR_Z2) * variance)
            movement = keep(is_used, vabs(value - as_vectors(trends.anchor_value)[v]))
            as_vectors(trends.movement)[v] = keep(~is_anchor, at_least(as_vectors(trends.movement)[v], movement))
            as_vectors(trends.is_unmoved)[v] = keep(~is_anchor, as_vectors(trends.is_unmoved)[v])
            as_vectors(trends.anchor_value)[v] = where(is_anchor, value, as_vectors(trends.anchor_value)[v])
            as_vectors(trends.anchor_error)[v] = where(is_anchor, error, as_vectors(trends.anchor_error)[v])

    cdef void update_trends(self, const float* is_tested, const float* is_held) noexcept nogil:
        """Add the row to the running levels and volatilities, and adapt slowly to it unless a fault is held."""
        cdef Py_ssize_t v
        cdef Row row = self.residuals.row
        cdef Trends trends = self.trends
        cdef vec* offsets = as_vectors(self.residuals.memory.offset)
        cdef vec rate = splat(<float>self.constants.level_rate), slow = splat(<float>self.constants.adaptation_rate)
        cdef vec zero = splat(0), one = splat(1), quantum2 = splat(self.residuals.quantum * self.residuals.quantum)
        cdef vec z, weight, level, limit, volatility, error, scale
        cdef mask is_used, is_over
        for v in range(self.residuals.n_vectors):
            is_used, z = less(zero, as_vectors(is_tested)[v]), as_vectors(self.evidence.static_z)[v]
            # Against few sensors a residual is mostly signal, which is slow, so it counts by its relative precision.
            weight = as_vectors(self.residuals.calibration.rounding_variance)[v] * quantum2
            weight += as_vectors(self.thresholds.static_variance)[v]
            weight = at_most(weight / as_vectors(row.static_variance)[v], one)

            # The level must not outlast an error that is evident row by row, or that has ended with a jump.
            level, limit = as_vectors(trends.level)[v], as_vectors(self.thresholds.static)[v]
            is_over = less(splat(2), as_vectors(self.evidence.static)[v])
            is_over |= less(at_least(limit, splat(0.5) * vabs(level)), vabs(level) - vabs(z))
            as_vectors(trends.level)[v] = where(
                is_used, keep(~is_over, level + rate * clip_size(z * vsqrt(weight) - level, limit)), level)

            volatility, error = as_vectors(trends.volatility)[v], as_vectors(self.evidence.innovation_z)[v]
            scale = at_most(error * error, splat(9)) * at_least(volatility, splat(<float>self.constants.min_volatility))
            as_vectors(trends.volatility)[v] += keep(is_used & less(zero, scale), rate * (scale - volatility))

            error, scale = as_vectors(row.value)[v] - as_vectors(row.expected)[v], as_vectors(trends.variance_scale)[v]
            is_used &= equal(as_vectors(is_held)[v] * as_vectors(row.is_excluded)[v], zero) & less(
                vabs(offsets[v] - as_vectors(trends.accepted_offset)[v] + error),
                as_vectors(self.thresholds.max_offset)[v])
            limit = splat(2) * vsqrt(as_vectors(self.thresholds.static_variance)[v] * scale)
            offsets[v] += keep(is_used, slow * weight * clip_size(error, limit))
            limit = at_least(scale, splat(<float>self.constants.max_variance_scale))
            is_used |= less(zero, as_vectors(is_tested)[v]) & less(z * z, one)  # a scale may always fall
            as_vectors(trends.variance_scale)[v] = where(
                is_used, at_most(at_least(scale + scale * slow * (at_most(z * z, splat(4)) - one), one), limit), scale)


cdef inline vec drop_nan(vec values) noexcept nogil:
    return keep(equal(values, values), values)


cdef inline vec clip_size(vec values, vec limit) noexcept nogil:
    return at_least(at_most(values, limit), -limit)
