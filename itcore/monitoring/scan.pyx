"""Stage 2, in hindsight: likelihood ratios of fault signatures over intervals of one sensor's residuals.

An error d_t in a sensor adds d_t to its static residual, and d_t - a1 d_(t-1) - a2 d_(t-2) to its innovation. So an
offset shows as two opposite jumps and a shifted level between them, a ramp as a rising level and one jump, and added
noise as large innovations that alternate in sign. Residuals are Student-t. Static residuals are autocorrelated, so an
interval of L rows counts as L ** decay_exponent observations: the variance of their mean falls by that factor.
"""

cimport cython
from libc.math cimport M_SQRT1_2, fabs, fabsf, isnan, log, pow, sqrt, sqrtf

from itcore.monitoring.constants cimport Constants

import numpy as np


cpdef enum Signature:
    SPIKE
    OFFSET
    RAMP
    NOISE
    N_SIGNATURES


cdef double MIN_STEP = 0.8  # of a jump, in usual standard deviations, times min_jump
cdef float GAUSSIAN_ROOT = 0.822  # the mean square root of the size of a standard Gaussian
cdef double PLAIN_Z = 3  # a static residual that is plainly an error
cdef Py_ssize_t MAX_SPIKE_LENGTH = 3, MIN_LENGTH = 8
cdef Py_ssize_t MAX_LEVEL_SAMPLES = 48, MAX_PARTNERS = 8
cdef Py_ssize_t MAX_QUIET_ROWS = 16  # within one fault: rows of small noise, or of missing values

cdef enum:
    SCALE_ROWS = 16  # on each side of a jump
    SCALE_GAP = 2    # rows between those and the jump
    SCALE_MARGIN = SCALE_ROWS + SCALE_GAP

CANDIDATE = np.dtype([("start", "i8"), ("stop", "i8"), ("signature", "i8"), ("size", "f8"), ("score", "f8")])


cdef struct Interval:
    Py_ssize_t start, stop
    Signature signature
    double size   # of an offset; at the end of a ramp; the standard deviation of noise
    double score  # the log likelihood ratio against no fault


cdef inline double compute_error(const Interval* interval, Py_ssize_t t) noexcept nogil:
    if not interval.start <= t < interval.stop:
        return 0
    if interval.signature == RAMP:
        return interval.size * (t - interval.start + 1) / (interval.stop - interval.start)
    return interval.size


@cython.final
cdef class SensorScan:
    cdef float[::1] residuals, static_std, innovations, innovation_std
    cdef float[::1] steps  # of the innovations: at either edge of an error this is its size, whatever the filter
    cdef float[::1] local_std  # of the innovations
    cdef float[::1] z2  # of the innovations
    cdef Py_ssize_t n_rows
    cdef double own_lag_1, own_lag_2, decay_exponent, min_score
    cdef list candidates
    cdef Constants constants

    def __init__(self, float[:, ::1] series not None, double own_lag_1, double own_lag_2, double decay_exponent,
                 Constants constants, bint uses_static_innovations=False):
        """`series`, (4, n_rows), holds the static residual, its std, the innovation and its std; NaN if unusable.

        With `uses_static_innovations`, the last two are overwritten by those of the static residual as an AR(1) series
        with the coefficient `own_lag_1`.
        """
        if series.shape[0] != 4:
            raise ValueError(f"series has {series.shape[0]} rows; expected 4")
        self.residuals, self.static_std = series[0], series[1]
        self.innovations, self.innovation_std = series[2], series[3]
        self.n_rows, self.constants = series.shape[1], constants
        self.own_lag_1, self.own_lag_2, self.decay_exponent = own_lag_1, own_lag_2, decay_exponent
        cdef float[:, ::1] scratch = np.zeros((5, self.n_rows + 2 * SCALE_MARGIN), np.float32)
        self.steps, self.local_std, self.z2 = scratch[0], scratch[1], scratch[2]
        with nogil:
            if self.n_rows:
                if uses_static_innovations:
                    self.difference_residuals()
                self.compute_local_std(&scratch[3, 0], &scratch[4, 0])

    def find_candidates(self, double min_score):
        """Return the intervals that score over `min_score`, which may overlap, as an array of CANDIDATE."""
        cdef Py_ssize_t t
        cdef double step, factor = M_SQRT1_2 / self.constants.min_jump
        self.candidates, self.min_score = [], min_score
        with nogil:
            for t in range(self.n_rows):
                step = fabs(self.steps[t]) * factor
                if step > MIN_STEP * self.innovation_std[t] and step > self.local_std[t]:
                    self.scan_offsets(t, 1)
                    self.scan_offsets(t, -1)
                    self.scan_ramps(t)
            self.scan_noise(3)
            self.scan_noise(10)
            self.scan_noise(30)
        return np.array(self.candidates, CANDIDATE)

    cdef int keep_candidate(self, Interval interval) except -1 nogil:
        if interval.score > self.min_score:
            with gil:
                self.candidates.append(
                    (interval.start, interval.stop, interval.signature, interval.size, interval.score))
        return 0

    cdef void difference_residuals(self) noexcept nogil:
        cdef Py_ssize_t t
        cdef const float* residuals = &self.residuals[0]
        cdef const float* std = &self.static_std[0]
        cdef float* innovations = &self.innovations[0]
        cdef float* innovation_std = &self.innovation_std[0]
        cdef float persistence = <float>self.own_lag_1, shared = persistence * persistence, one = 1
        for t in range(1, self.n_rows):
            innovations[t] = residuals[t] - persistence * residuals[t - 1]
        for t in range(1, self.n_rows):  # two rows' residuals share only what is left in both when sensors are missing
            innovation_std[t] = sqrtf(std[t] * std[t] * (one - shared)
                                      + shared * fabsf(std[t] * std[t] - std[t - 1] * std[t - 1]))

    cdef void compute_local_std(self, float* roots, float* counts) noexcept nogil:
        """Scale each innovation's std to the noisier side of its row. Mean square roots resist other jumps.

        `roots` and `counts` are zeros, with SCALE_MARGIN more entries than rows at each end.
        """
        cdef Py_ssize_t t, k, n_rows = self.n_rows
        cdef const float* innovations = &self.innovations[0]
        cdef const float* std = &self.innovation_std[0]
        cdef float* steps = &self.steps[0]
        cdef float* z2 = &self.z2[0]
        cdef float* local_std = &self.local_std[0]
        cdef float z, total, count, scale, min_scale = <float>self.constants.min_local_scale
        cdef float zero = 0, max_z = 400, root = GAUSSIAN_ROOT
        steps[0] = innovations[0]
        for t in range(1, n_rows):
            steps[t] = innovations[t] - (innovations[t - 1] if innovations[t - 1] == innovations[t - 1] else zero)
        for t in range(n_rows):
            z2[t] = innovations[t] * innovations[t] / (std[t] * std[t])
        for t in range(n_rows):
            z = fabsf(steps[t]) * <float>M_SQRT1_2 / std[t]
            counts[SCALE_MARGIN + t] = z == z
            z = max_z if z > max_z else z
            roots[SCALE_MARGIN + t] = sqrtf(z if z == z else zero)
        for t in range(n_rows + SCALE_MARGIN + SCALE_GAP + 1):  # each root becomes the scale of the rows from it on
            total, count = root, 1
            for k in range(SCALE_ROWS):
                total, count = total + roots[t + k], count + counts[t + k]
            roots[t] = total * total / (count * count * root * root)
        for t in range(n_rows):
            scale = max(roots[t], roots[t + SCALE_MARGIN + SCALE_GAP + 1])
            local_std[t] = max(scale, min_scale) * std[t]

    cdef int scan_offsets(self, Py_ssize_t jump, Py_ssize_t direction) except -1 nogil:
        """Keep the best offset that starts (direction 1) or stops (-1) at `jump`."""
        cdef Py_ssize_t distance, other
        cdef double size = direction * self.steps[jump], n_partners = 0
        cdef Interval interval, best = Interval(0, 0, OFFSET, 0, 0)
        for distance in range(1, <Py_ssize_t>self.constants.max_length):
            other = jump + direction * distance
            interval = Interval(min(jump, other), max(jump, other), OFFSET, size, 0)
            if interval.start < 0 or interval.stop > self.n_rows or n_partners >= MAX_PARTNERS:
                break
            if distance <= MAX_SPIKE_LENGTH:
                interval.signature = SPIKE
            elif other == 0 or other == self.n_rows or 0.5 < -direction * self.steps[other] / size < 2:
                n_partners += 1
            elif self.can_hide_edge(other) and not self.continues_outside(&interval):
                n_partners += 0.5  # a gap hides several steps
            else:
                continue
            self.fit_interval(&interval, jump)
            best = interval if interval.score > best.score else best
        return self.keep_candidate(best)

    cdef bint can_hide_edge(self, Py_ssize_t t) noexcept nogil:
        """Return whether the step into row `t` is unknown. Of a run of missing values, only the ends count."""
        return (isnan(self.innovations[t] + self.innovations[t - 1])
                and not (isnan(self.residuals[t]) and isnan(self.residuals[t - 1])))

    cdef int scan_ramps(self, Py_ssize_t stop) except -1 nogil:
        """Keep the ramp that ends with the jump at `stop`, and whose length best fits all the static residuals."""
        cdef Interval interval = Interval(stop - 1, stop, RAMP, 0, 0), best = interval
        cdef double length = MIN_LENGTH
        interval.size = self.residuals[stop - 1] - self.residuals[stop] if stop else 0
        while length <= min(stop, self.constants.max_length) and length < 4 * max(best.stop - best.start, MIN_LENGTH):
            interval.start = stop - <Py_ssize_t>length
            interval.score = length * self.score_level(&interval)
            best = interval if interval.score > best.score else best
            length *= 1.08
        if best.score > 0:
            best.score = 0
            self.fit_interval(&best, stop)
            self.keep_candidate(best)
        return 0

    cdef void fit_interval(self, Interval* interval, Py_ssize_t jump) noexcept nogil:
        """Set the size by weighted least squares, and then the score."""
        cdef Py_ssize_t k, t, length = interval.stop - interval.start, n_samples = min(length, MAX_LEVEL_SAMPLES)
        cdef Py_ssize_t edges[4]
        cdef double shapes[4]  # the innovations at the edges that an error of size 1 causes
        cdef double n_observations = min(pow(length, self.decay_exponent), self.constants.max_level_weight)
        cdef double shape, weight, product = 0, square = 1e-300, ratio = 1, spacing = <double>length / n_samples
        cdef int n_edges = 0
        interval.size = 1
        for k in range(4 if self.own_lag_1 else 0):
            t = (interval.start if k < 2 else interval.stop) + k % 2
            if t < self.n_rows and self.innovations[t] == self.innovations[t] and (
                    k >= 2 or t < interval.stop and interval.signature != RAMP):
                shape = (compute_error(interval, t) - self.own_lag_1 * compute_error(interval, t - 1)
                         - self.own_lag_2 * compute_error(interval, t - 2))
                edges[n_edges], shapes[n_edges], n_edges = t, shape, n_edges + 1
                weight = shape / (<double>self.local_std[t] * self.local_std[t])
                product, square = product + weight * self.innovations[t], square + weight * shape
        for k in range(n_samples):
            t = interval.start + <Py_ssize_t>((k + 0.5) * spacing)
            if self.residuals[t] == self.residuals[t]:
                shape = compute_error(interval, t)
                weight = n_observations * shape / (n_samples * <double>self.static_std[t] * self.static_std[t])
                product, square = product + weight * self.residuals[t], square + weight * shape
        interval.size = product / square
        cdef double min_size = max(self.constants.min_jump * self.local_std[jump],
                                   self.constants.min_size * self.static_std[jump])
        if fabs(interval.size) > min_size and not self.continues_outside(interval):
            for k in range(n_edges):
                t = edges[k]
                ratio *= self.compute_ratio(self.innovations[t], interval.size * shapes[k], self.local_std[t])
            # The prior is 1 / length.
            interval.score = (n_observations * self.score_level(interval)
                              + (self.constants.tail_freedom + 1) / 2 * log(ratio) - log(length))

    cdef bint continues_outside(self, const Interval* interval) noexcept nogil:
        """Return whether the nearest reading outside plainly has the same error, so that the interval is too short."""
        cdef Py_ssize_t side, distance, t
        for side in range(1 if interval.signature == RAMP else 2):
            for distance in range(MAX_QUIET_ROWS):
                t = interval.start - 1 - distance if side else interval.stop + distance
                if not 0 <= t < self.n_rows:
                    break
                if self.residuals[t] / interval.size > 0.5 and fabs(self.residuals[t]) > PLAIN_Z * self.static_std[t]:
                    return True
                if self.residuals[t] == self.residuals[t]:
                    break
        return False

    cdef double score_level(self, const Interval* interval) noexcept nogil:
        """Return the mean log likelihood ratio of a sample of the static residuals inside the interval."""
        cdef Py_ssize_t k, t, length = interval.stop - interval.start, n_samples = min(length, MAX_LEVEL_SAMPLES)
        cdef double total = 0, ratio = 1, spacing = <double>length / n_samples
        for k in range(n_samples):
            t = interval.start + <Py_ssize_t>((k + 0.5) * spacing)
            if self.residuals[t] == self.residuals[t]:
                ratio *= self.compute_ratio(self.residuals[t], compute_error(interval, t), self.static_std[t])
                if not 1e-200 < ratio < 1e200:  # a product takes far fewer logarithms than a sum
                    total, ratio = total + log(ratio), 1
        return (self.constants.tail_freedom + 1) / 2 * (total + log(ratio)) / n_samples

    cdef inline double compute_ratio(self, double residual, double error, double std) noexcept nogil:
        """Return the Student-t likelihood ratio of `error` against none, to the power 2 / (freedom + 1)."""
        cdef double floor = self.constants.tail_freedom * std * std
        return (floor + residual * residual) / (floor + (residual - error) * (residual - error))

    cdef int scan_noise(self, double factor) except -1 nogil:
        """Keep each maximal run of rows whose innovations are likelier with `factor` times their std."""
        cdef Interval interval
        cdef Py_ssize_t t = 0
        cdef double z2, total = 0, log_factor = log(factor), freedom = self.constants.tail_freedom
        cdef double ratio = pow(factor, 2 / (freedom + 1))
        cdef double neutral_z2 = freedom * (ratio - 1) / (1 - ratio / (factor * factor))  # where a row adds nothing
        while t < self.n_rows:
            if not self.z2[t] > neutral_z2:
                t += 1
                continue
            interval, total = Interval(t, t, NOISE, 0, 0), 0
            while t < self.n_rows:
                z2, t = self.z2[t], t + 1
                if z2 == z2:
                    total += (freedom + 1) / 2 * log((freedom + z2) / (freedom + z2 / (factor * factor))) - log_factor
                if total > interval.score:
                    interval.stop, interval.score = t, total
                if not total > max(interval.score - MAX_QUIET_ROWS * log_factor, 0.0):
                    break
            if interval.stop - interval.start >= MIN_LENGTH and interval.score > self.min_score:
                self.keep_white_noise(interval)
        return 0

    cdef int keep_white_noise(self, Interval interval) except -1 nogil:
        """Keep it if its innovations correlate as added noise does, and not as a turbulent process."""
        cdef Py_ssize_t t, count = 0, n_large = 0
        cdef double previous = 0, current, product = 0, square = 0
        cdef double gain = 1 + self.own_lag_1 ** 2 + self.own_lag_2 ** 2
        for t in range(interval.start, interval.stop):
            current = self.innovations[t]
            if current == current:
                product, square, count = product + current * previous, square + current * current, count + 1
                previous = current
        for t in range(interval.start, interval.stop):
            n_large += self.innovations[t] ** 2 > 0.1 * square / count
        interval.size = sqrt(square / count / gain)
        cdef double expected_correlation = self.own_lag_1 * (self.own_lag_2 - 1) / gain
        cdef double max_correlation = min(expected_correlation + 2.5 / sqrt(count), 0.5)
        if interval.size > 3 * PLAIN_Z * self.static_std[interval.start]:
            max_correlation = 0.8  # far beyond the other sensors' account, even coloured noise is the sensor's
        if 2 * n_large > count and product / square < max_correlation:
            self.keep_candidate(interval)
        return 0


def smooth_residuals(const double[::1] observed not None, const double[::1] noise_variance not None,
                     double persistence):
    """Return the posterior mean of a unit-variance AR(1) series that is `observed` (NaN if not) with noise."""
    cdef Py_ssize_t t, n_rows = observed.shape[0]
    if noise_variance.shape[0] != n_rows:
        raise ValueError(f"noise_variance has length {noise_variance.shape[0]}; expected {n_rows}")
    cdef double[::1] means = np.empty(n_rows), variances = np.empty(n_rows)
    cdef double mean = 0, variance = 1, gain, step_variance = 1 - persistence * persistence + 1e-9
    for t in range(n_rows):
        if observed[t] == observed[t]:
            gain = variance / (variance + noise_variance[t])
            mean, variance = mean + gain * (observed[t] - mean), variance * (1 - gain)
        means[t], variances[t] = mean, variance
        mean, variance = persistence * mean, persistence * persistence * variance + step_variance
    for t in range(n_rows - 2, -1, -1):
        gain = persistence * variances[t] / (persistence * persistence * variances[t] + step_variance)
        means[t] += gain * (means[t + 1] - persistence * means[t])
    return means.base


def transpose_diagnostics(const float[:, :, ::1] diagnostics not None, const Py_ssize_t[::1] sensors not None):
    """Return the series that `SensorScan` takes for each of `sensors`: (len(sensors), 4, n_rows)."""
    cdef Py_ssize_t k, t, j, block, n_rows = diagnostics.shape[1], count = sensors.shape[0]
    if diagnostics.shape[0] < 4 or not set(sensors).issubset(range(diagnostics.shape[2])):
        raise ValueError(f"diagnostics lacks four series of the sensors {list(sensors)}")
    cdef float[:, :, ::1] series = np.empty((count, 4, n_rows), np.float32)
    with nogil:
        for k in range(4):
            for block in range((n_rows + 63) // 64):  # so that the rows being read stay in the cache
                for j in range(count):
                    for t in range(64 * block, min(64 * block + 64, n_rows)):
                        series[j, k, t] = diagnostics[k, t, sensors[j]]
    return series.base
