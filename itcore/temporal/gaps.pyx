"""A table with one entry for each missing cell: its base estimates, and the readings at both ends of its gap."""

import numpy as np

from libc.math cimport NAN, fmax, fmin

from itcore.linalg.missing_cells cimport MissingCells
from itcore.tiles cimport TILE

ROW_STD_FIELD = ROW_STD

cdef struct Scan:
    Py_ssize_t n_rows, n_sensors, n_cells, stride
    const double* masked_rows
    const unsigned char* is_contiguous
    const Py_ssize_t* cell_rows
    const Py_ssize_t* cell_sensors
    double* fields  # (N_FIELDS, stride)
    Py_ssize_t* latest_rows  # (n_sensors,): the row up to which each sensor's state is current

cdef struct Side:  # one sensor's state, in the order of the fields of a side
    double reading, distance, offset


cdef inline void advance_sensor(const Scan* scan, Side* side, Py_ssize_t sensor, Py_ssize_t row,
                                Py_ssize_t direction) noexcept nogil:
    """Bring a sensor's state up to `row`, by searching from there against `direction` for a reading or a hole."""
    cdef Py_ssize_t source = row
    cdef double reading
    while source != scan.latest_rows[sensor]:
        reading = scan.masked_rows[source * scan.n_sensors + sensor]
        if reading == reading:
            side[0] = Side(reading, 0, NAN)
            break
        if source + (direction < 0) < scan.n_rows and not scan.is_contiguous[source + (direction < 0)]:
            side[0] = Side(NAN, NAN, NAN)
            break
        source -= direction
    side.distance += (row - source) * direction
    scan.latest_rows[sensor] = row


cdef void scan_side(const Scan* scan, Side* sides, Py_ssize_t direction, Py_ssize_t first_field) noexcept nogil:
    """Visit the cells forwards (direction 1) or backwards (-1), carrying each sensor's reading, distance and offset."""
    cdef Py_ssize_t stride = scan.stride, step, cell, j
    cdef double* fields
    for j in range(scan.n_sensors):
        scan.latest_rows[j] = -1 if direction > 0 else scan.n_rows
    for step in range(scan.n_cells):
        cell = step if direction > 0 else scan.n_cells - 1 - step
        j, fields = scan.cell_sensors[cell], scan.fields + cell
        advance_sensor(scan, sides + j, j, scan.cell_rows[cell], direction)
        if sides[j].offset != sides[j].offset:
            sides[j].offset = fields[TEMPORAL_ESTIMATE * stride] - fields[ROW_ESTIMATE * stride]
        fields += first_field * stride
        fields[0], fields[stride], fields[2 * stride] = sides[j].reading, sides[j].distance, sides[j].offset
    for j in range(scan.n_sensors):
        advance_sensor(scan, sides + j, j, scan.n_rows - 1 if direction > 0 else 0, direction)


cdef void divide_gaps_by_time(const Scan* scan, const double* times) noexcept nogil:
    """Divide the length of each cell's gap between its two distances in proportion to the elapsed times."""
    cdef double* before = scan.fields + PREVIOUS_DISTANCE * scan.stride
    cdef double* after = scan.fields + NEXT_DISTANCE * scan.stride
    cdef double length, start, duration
    cdef Py_ssize_t cell, row
    for cell in range(scan.n_cells):
        row, length = scan.cell_rows[cell], before[cell] + after[cell]
        if 1 <= before[cell] <= row and 1 <= after[cell] < scan.n_rows - row:
            start = times[row - <Py_ssize_t>before[cell]]
            duration = times[row + <Py_ssize_t>after[cell]] - start
            if duration > 0:
                before[cell] = length * (times[row] - start) / duration
                after[cell] = length - before[cell]


cdef void limit_temporal_estimates(const Scan* scan, const double* ranges) noexcept nogil:
    """Clip to the sensor's range, widened to the readings at the ends of the gap and the row estimate, and by 1."""
    cdef Py_ssize_t cell, k
    cdef Py_ssize_t[3] widening_fields = [PREVIOUS_READING, NEXT_READING, ROW_ESTIMATE]
    cdef double low, high, value
    cdef double* estimates = scan.fields + TEMPORAL_ESTIMATE * scan.stride
    for cell in range(scan.n_cells):
        low, high = ranges[scan.cell_sensors[cell]], ranges[scan.n_sensors + scan.cell_sensors[cell]]
        if not low <= estimates[cell] <= high:
            for k in range(3):
                value = scan.fields[widening_fields[k] * scan.stride + cell]
                low, high = fmin(low, value), fmax(high, value)
            estimates[cell] = fmax(low - 1, fmin(estimates[cell], high + 1))


def create_gap_state(Py_ssize_t n_sensors):
    """Return the state of `describe_gaps` before the first row."""
    return np.full((n_sensors, 3), np.nan)


def describe_gaps(
    const double[:, ::1] masked_rows not None,        # (n_rows, n_sensors), NaN for missing values and spikes
    MissingCells missing not None,                    # without the spikes
    const unsigned char[::1] is_contiguous not None,  # (n_rows,)
    const double[::1] times,                          # (n_rows,), or None for evenly spaced rows
    const double[:, :] temporal_results not None,     # (3, n_cells): estimates, variances and misfits
    const double[:, :] row_results not None,          # (2, n_cells): estimates and standard deviations
    const double[:, ::1] ranges not None,             # (2, n_sensors): see limit_temporal_estimates
    double[:, ::1] state not None,                    # from create_gap_state; updated
    bint causal,                                      # use no later row
):
    """Return the missing cells' rows (n_cells,), sensors (n_cells,) and fields (N_FIELDS, n_cells padded to tiles)."""
    missing.check_shape(masked_rows)
    cdef Py_ssize_t n_rows = masked_rows.shape[0], n = masked_rows.shape[1], n_cells = len(missing.cells)
    cdef Py_ssize_t row, field, k
    if not (0 < n_rows == is_contiguous.shape[0] and state.shape[0] == ranges.shape[1] == n and state.shape[1] == 3
            and ranges.shape[0] == 2 and (times is None or times.shape[0] == n_rows)):
        raise ValueError(f"All arrays must match rows of shape {(n_rows, n)}, which must not be empty.")
    if not (temporal_results.shape[0] == 3 and row_results.shape[0] == 2
            and temporal_results.shape[1] == row_results.shape[1] == n_cells):
        raise ValueError(f"temporal_results and row_results must have the shapes {(3, n_cells)} and {(2, n_cells)}.")
    indices = np.empty((2, n_cells + 1), np.intp)
    result = np.empty((N_FIELDS, (n_cells // TILE + 1) * TILE))
    cdef Py_ssize_t[:, ::1] cells = indices
    cdef double[:, ::1] fields = result
    cdef const Py_ssize_t* offsets = missing.index.offsets
    cdef double[:, ::1] backward_state = state if causal else create_gap_state(n)
    cdef Py_ssize_t[::1] latest_rows = np.empty(n, np.intp)
    cdef Scan scan = Scan(n_rows, n, n_cells, fields.shape[1], &masked_rows[0, 0], &is_contiguous[0],
                          &cells[0, 0], &cells[1, 0], &fields[0, 0], &latest_rows[0])
    with nogil:
        for field in range(<int>N_FIELDS):
            for k in range(0 if causal and field >= NEXT_READING else n_cells, scan.stride):
                fields[field, k] = NAN if causal and field >= NEXT_READING else 0
        for field in range(<int>MISSING_FRACTION):
            for k in range(n_cells):
                fields[field, k] = (temporal_results[field, k] if field < ROW_ESTIMATE
                                    else row_results[field - ROW_ESTIMATE, k])
        for row in range(n_rows):
            for k in range(offsets[row], offsets[row + 1]):
                cells[0, k], cells[1, k] = row, missing.index.columns[k]
                fields[<int>MISSING_FRACTION, k] = (offsets[row + 1] - offsets[row]) / <double>n
        scan_side(&scan, <Side*>&state[0, 0], 1, PREVIOUS_READING)
        if not causal:
            scan_side(&scan, <Side*>&backward_state[0, 0], -1, NEXT_READING)
            if times is not None:
                divide_gaps_by_time(&scan, &times[0])
        limit_temporal_estimates(&scan, &ranges[0, 0])
    return indices[0, :n_cells], indices[1, :n_cells], result
