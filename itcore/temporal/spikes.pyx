"""Scaling of a series, and masking of the readings that would corrupt the estimates of their neighbours."""

import numpy as np

from cython cimport floating
from libc.math cimport INFINITY, NAN, fabs, sqrt

from itcore.preprocessing.sentinels cimport SENTINEL_Z_SCORE, is_known_sentinel

cdef double MAX_MAGNITUDE = 1e6  # of a scaled reading; a larger one is no measurement

cdef enum:
    MAX_LOOKAHEAD = 64  # rows

cdef enum StateField:
    ACCEPTED, ACCEPTED_AGE, LATEST, N_STATE_FIELDS


def scale_rows(
    const floating[:, :] values not None,  # (n_rows, n_sensors)
    const double[::1] centre not None,     # (n_sensors,)
    const double[::1] scale not None,      # (n_sensors,)
):
    """Return (values - centre) / scale, with NaN for sentinel values. Raise OverflowError for infinity."""
    cdef Py_ssize_t n = values.shape[1], row, j
    if not centre.shape[0] == scale.shape[0] == n:
        raise ValueError(f"centre and scale must have length n_sensors={n}.")
    result = np.empty((values.shape[0], n))
    cdef double[:, ::1] rows = result
    cdef const double[::1] inverse_scale = np.reciprocal(scale)
    cdef double scaled
    cdef bint has_infinity = False
    with nogil:
        for row in range(values.shape[0]):
            for j in range(n):
                scaled = (values[row, j] - centre[j]) * inverse_scale[j]
                if fabs(scaled) > SENTINEL_Z_SCORE:
                    if fabs(scaled) > MAX_MAGNITUDE or is_known_sentinel(values[row, j]):
                        scaled = NAN
                has_infinity |= fabs(values[row, j]) == INFINITY
                rows[row, j] = scaled
    if has_infinity:
        raise OverflowError("A reading is infinite.")
    return result


cdef inline bint is_reverted(const double* reading, const unsigned char* is_contiguous, Py_ssize_t n_later_rows,
                             Py_ssize_t step, double jump, double limit) noexcept nogil:
    """Return whether the sensor's next reading jumps back, against the sign of `jump`."""
    cdef Py_ssize_t distance
    cdef double change
    for distance in range(1, min(n_later_rows, MAX_LOOKAHEAD) + 1):
        if not is_contiguous[distance]:
            break
        change = reading[distance * step] - reading[0]
        if change == change:
            return change * jump < 0 and fabs(change) > limit * sqrt(distance)
    return False


def create_spike_state(Py_ssize_t n_sensors):
    """Return the state of `mask_spikes` before the first row."""
    return np.full((n_sensors, N_STATE_FIELDS), np.nan)


def mask_spikes(
    double[:, ::1] rows not None,                     # (n_rows, n_sensors), NaN if missing
    const unsigned char[::1] is_contiguous not None,  # (n_rows,)
    const double[::1] limits not None,                # (n_sensors,): the largest plausible change in one row
    double[:, ::1] state not None,                    # from create_spike_state; updated
    bint causal,
):
    """Overwrite with NaN each reading that jumps away from the previous one and back again, and return their count.

    The limit grows with the square root of the distance between the readings. If `causal`, the next reading is
    unknown, so every jump is masked for one row.
    """
    cdef Py_ssize_t n_rows = rows.shape[0], n = rows.shape[1], row, j
    if not (is_contiguous.shape[0] == n_rows and limits.shape[0] == state.shape[0] == n
            and state.shape[1] == N_STATE_FIELDS):
        raise ValueError(f"is_contiguous, limits and state must match rows of shape {(n_rows, n)}.")
    cdef Py_ssize_t n_spikes = 0
    cdef double* sensor
    cdef double reading, jump
    with nogil:
        for row in range(n_rows):
            for j in range(n):
                sensor, reading = &state[j, 0], rows[row, j]
                if not is_contiguous[row]:
                    sensor[<int>ACCEPTED] = sensor[<int>LATEST] = NAN
                sensor[<int>ACCEPTED_AGE] += 1
                if reading != reading:
                    continue
                jump = reading - sensor[<int>ACCEPTED]
                if (jump * jump > limits[j] * limits[j] * sensor[<int>ACCEPTED_AGE]
                        and fabs(reading - sensor[<int>LATEST]) > limits[j]
                        and (causal or is_reverted(&rows[row, j], &is_contiguous[row], n_rows - row - 1, n, jump,
                                                   limits[j]))):
                    rows[row, j] = NAN
                    n_spikes += 1
                else:
                    sensor[<int>ACCEPTED], sensor[<int>ACCEPTED_AGE] = reading, 0
                sensor[<int>LATEST] = reading
    return n_spikes
