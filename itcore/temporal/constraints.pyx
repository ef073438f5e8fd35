"""Conversion of stacked estimates to values that their sensors can take, in the user's units."""

import numpy as np

from cython cimport floating
from libc.math cimport INFINITY, NAN, fabs, nextafterf

from itcore.temporal.gaps cimport Field

cdef double BOUND_TOLERANCE = 1e-4  # in scaled units; above the rounding of a float32 reading
cdef double LEVEL_TOLERANCE = 0.01  # as a fraction of the smallest step between levels

cdef struct Sensor:
    double centre, scale, inferred_low, inferred_high, stated_low, stated_high
    bint is_counter
    Py_ssize_t n_levels
    const double* levels
    double min_step, max_step


cdef inline double find_nearest_level(const Sensor* sensor, double value) noexcept nogil:
    cdef Py_ssize_t low = 0, high = sensor.n_levels - 1, middle
    while low < high:
        middle = (low + high) // 2
        if value > (sensor.levels[middle] + sensor.levels[middle + 1]) / 2:
            low = middle + 1
        else:
            high = middle
    return sensor.levels[low]


cdef inline bint is_new_level(const Sensor* sensor, double reading) noexcept nogil:
    return fabs(reading - find_nearest_level(sensor, reading)) > LEVEL_TOLERANCE * sensor.min_step


cdef inline double apply_inferred_constraints(const Sensor* sensor, double value, double start,
                                              double end) noexcept nogil:
    """Skip a constraint that the reading at the gap's `start` or `end` violates. Those are NaN if there is none."""
    cdef double margin = BOUND_TOLERANCE * sensor.scale, level
    cdef double low = sensor.inferred_low, high = sensor.inferred_high
    if value < low and not (start < low - margin or end < low - margin):
        value = low
    if value > high and not (start > high + margin or end > high + margin):
        value = high
    if sensor.n_levels and not (is_new_level(sensor, start) or is_new_level(sensor, end)):
        level = find_nearest_level(sensor, value)
        if fabs(value - level) <= sensor.max_step / 2:
            value = level
    if sensor.is_counter and not end < start:
        value = start if value < start else end if value > end else value
    return value


cdef inline void write_bounded(const Sensor* sensor, double value, floating* cell) noexcept nogil:
    cdef double low = sensor.stated_low, high = sensor.stated_high
    cell[0] = <floating>(low if value < low else high if value > high else value)
    if floating is float and (cell[0] < low or cell[0] > high):  # rounding crossed the bound
        cell[0] = nextafterf(cell[0], INFINITY if cell[0] < low else -INFINITY)


cdef class Constraints:
    """`parameters` is (6, n_sensors): centres, scales, the inferred low and high bounds, and the stated ones.

    `levels` maps a sensor to its ascending distinct values. The sensors in `counters` never decrease.
    """

    cdef const Sensor* sensors
    cdef Py_ssize_t n_sensors
    cdef list arrays

    def __init__(self, const double[:, :] parameters not None, dict levels not None, counters):
        if parameters.shape[0] != 6 or not parameters.shape[1]:
            raise ValueError(f"parameters has shape {np.shape(parameters)}; expected (6, n_sensors).")
        cdef unsigned char[::1] memory = np.zeros(parameters.shape[1] * sizeof(Sensor), np.uint8)
        cdef Sensor* sensors = <Sensor*>&memory[0]
        cdef const double[::1] values
        cdef Py_ssize_t j
        self.arrays, counters = [memory], set(counters)
        for j in range(parameters.shape[1]):
            sensors[j] = Sensor(parameters[0, j], parameters[1, j], parameters[2, j], parameters[3, j],
                                parameters[4, j], parameters[5, j], j in counters, 0, NULL, 0, 0)
            if j in levels:
                values = np.array(levels[j], float)
                sensors[j].min_step, sensors[j].max_step = np.diff(values).min(), np.diff(values).max()
                sensors[j].n_levels, sensors[j].levels = len(values), &values[0]
                self.arrays.append(values)
        self.sensors, self.n_sensors = sensors, parameters.shape[1]

    def write_estimates(
        self,
        floating[:, :] filled not None,          # (n_rows, n_sensors): only its NaN cells are written
        floating[:, :] std,                      # the same shape, or None
        Py_ssize_t first_row,                    # the entry of `rows` that is row 0 of `filled`
        const Py_ssize_t[::1] rows not None,     # these three are from describe_gaps
        const Py_ssize_t[::1] sensors not None,
        const double[:, ::1] fields not None,
        const double[:, :] results not None,     # from stack_estimates
    ):
        cdef Py_ssize_t n_cells = rows.shape[0], n_rows = filled.shape[0], n = self.n_sensors, cell, row, j
        if not (filled.shape[1] == n and (std is None or (std.shape[0] == n_rows and std.shape[1] == n))
                and sensors.shape[0] == results.shape[1] == n_cells <= fields.shape[1] and results.shape[0] == 2
                and fields.shape[0] == Field.N_FIELDS):
            raise ValueError(f"All arrays must match {n_cells} cells of {n} sensors.")
        for cell in range(n_cells):
            if not 0 <= sensors[cell] < n:
                raise ValueError(f"sensors holds {sensors[cell]}; expected an index below {n}.")
        cdef double[:, ::1] latest = np.full((n, 2), np.nan)  # a counter's last estimate, and the end of that gap
        cdef const Sensor* sensor
        cdef double value, start, end
        with nogil:
            for cell in range(n_cells):
                row, j = rows[cell] - first_row, sensors[cell]
                sensor = self.sensors + j
                start = sensor.centre + sensor.scale * fields[<int>Field.PREVIOUS_READING, cell]
                end = sensor.centre + sensor.scale * fields[<int>Field.NEXT_READING, cell]
                value = apply_inferred_constraints(sensor, sensor.centre + sensor.scale * results[0, cell], start, end)
                if sensor.is_counter and start <= end:
                    if end == latest[j, 1] and value < latest[j, 0]:
                        value = latest[j, 0]
                    latest[j, 0], latest[j, 1] = value, end
                # A sentinel value has an estimate too, but is returned unchanged like any other reading.
                if 0 <= row < n_rows and filled[row, j] != filled[row, j]:
                    write_bounded(sensor, value, &filled[row, j])
                    if std is not None:
                        std[row, j] = <floating>(sensor.scale * results[1, cell] if value == value else NAN)
