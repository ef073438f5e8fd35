"""The posterior of the missing cells of each row, given that row and earlier ones: an information filter.

The state is the missing cells of the last BAND rows. A new row adds its own missing cells and its innovation, which
revises the whole state; the oldest row's cells are then marginalised out. Cells at longer lags count as known.
As in the smoother, each missing cell has a weak prior, here around the sensor's last reading, which keeps the filter
stable even if the model is not.
"""

import numpy as np

from libc.string cimport memcpy, memset

from itcore.linalg.reductions cimport compute_padded_dot
from itcore.linalg.sweep cimport add_row_product
from itcore.simd.vec cimport DLANES
from itcore.temporal.envelope cimport Envelope, eliminate_columns, get_column, invert_factorized, solve_factorized
from itcore.temporal.whitening cimport BAND, WhitenedModel, Whitening, get_order, get_weights

cdef double MAX_CHANGE = 1000  # from the last reading, in scaled units: the prior does not bound feedback by long lags

cdef struct State:
    Py_ssize_t n_rows    # since the series began
    Py_ssize_t n_cells
    Py_ssize_t* cells    # (capacity, 2): row and sensor, in row-major order
    double* information  # the state's precision matrix, laid out as an Envelope
    double* history       # (max_lag + 1, n): a ring buffer of filled rows
    double* last_readings  # (n,)

cdef struct Workspace:
    Envelope matrix
    Py_ssize_t* inputs  # (capacity,): each cell's term * n + sensor in the new innovation, or -1
    double* step
    double* scratch
    double* innovation


cdef inline double* get_history_row(const Whitening* model, const State* state, Py_ssize_t row) noexcept nogil:
    return state.history + row % (max(model.lags[model.n_terms - 1], BAND) + 1) * model.n_sensors


cdef inline double get_coupling(const Whitening* model, Py_ssize_t order, Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    if order + 1 == model.n_terms:
        return model.couplings[a * model.n_coupled + b]
    return compute_padded_dot(get_weights(model, order, 0, a), get_weights(model, order, 0, b), model.width)


cdef void update_state(const Whitening* model, State* state, Workspace* work, Py_ssize_t n_cells) noexcept nogil:
    """Condition the state, with the newest row's cells appended up to `n_cells`, on that row's innovation."""
    cdef Py_ssize_t n = model.n_sensors, row = state.n_rows, n_earlier = state.n_cells
    cdef Py_ssize_t order = get_order(model, row), n_expired = 0, size = 0, term, i, k
    cdef double* column
    cdef double* value
    cdef double last_reading
    memcpy(work.innovation, model.offsets + order * model.width, model.width * sizeof(double))
    for term in range(order + 1):
        add_row_product(work.innovation, work.innovation, get_history_row(model, state, row - model.lags[term]),
                        get_weights(model, order, term, 0), n, model.width, model.width)
    for i in range(n_cells):
        n_expired += state.cells[2 * i] == row - BAND
        work.inputs[i] = -1
        for term in range(order + 1):
            if model.lags[term] == row - state.cells[2 * i]:
                work.inputs[i] = term * n + state.cells[2 * i + 1]
        work.matrix.heights[i], work.matrix.offsets[i] = n_cells - i, size
        size += n_cells - i + DLANES
    work.matrix.size = n_cells
    memset(work.matrix.values, 0, size * sizeof(double))
    memset(work.step, 0, (n_cells + 2 * DLANES) * sizeof(double))

    size = 0
    for i in range(n_cells):
        column = get_column(&work.matrix, i)
        if i < n_earlier:
            memcpy(column, state.information + size, (n_earlier - i) * sizeof(double))
            size += n_earlier - i + DLANES
        else:
            column[0] = model.damping
        if work.inputs[i] >= 0:
            work.step[i] = compute_padded_dot(
                get_weights(model, order, 0, work.inputs[i]), work.innovation, model.width)
            for k in range(i, n_cells):
                if work.inputs[k] >= 0:
                    column[k - i] += get_coupling(model, order, work.inputs[i], work.inputs[k])

    eliminate_columns(&work.matrix, 0, n_expired, model.damping)
    if n_expired < n_cells:
        size = work.matrix.offsets[n_cells - 1] + 1 - work.matrix.offsets[n_expired]
        memcpy(state.information, get_column(&work.matrix, n_expired), size * sizeof(double))
    eliminate_columns(&work.matrix, n_expired, n_cells, model.damping)
    solve_factorized(&work.matrix, work.step)
    invert_factorized(&work.matrix, n_earlier, work.scratch)
    for i in range(n_cells):
        value = get_history_row(model, state, state.cells[2 * i]) + state.cells[2 * i + 1]
        last_reading = state.last_readings[state.cells[2 * i + 1]]
        value[0] = max(last_reading - MAX_CHANGE, min(value[0] - work.step[i], last_reading + MAX_CHANGE))
    state.n_cells = n_cells - n_expired
    for i in range(2 * state.n_cells):
        state.cells[i] = state.cells[i + 2 * n_expired]


cdef Py_ssize_t filter_row(const Whitening* model, State* state, Workspace* work, const double* readings,
                           double* estimates, double* variances) noexcept nogil:
    """Write one estimate and variance for each missing reading, and return their count."""
    cdef Py_ssize_t row = state.n_rows, n_earlier = state.n_cells, n_cells = n_earlier, j
    cdef double* values = get_history_row(model, state, row)
    for j in range(model.n_sensors):
        values[j] = readings[j] if readings[j] == readings[j] else state.last_readings[j] if row else 0
        state.last_readings[j] = values[j]
        if readings[j] != readings[j]:
            state.cells[2 * n_cells], state.cells[2 * n_cells + 1] = row, j
            n_cells += 1
    if n_cells:
        update_state(model, state, work, n_cells)
    cdef Py_ssize_t count = n_cells - n_earlier
    for j in range(count):
        estimates[j] = values[state.cells[2 * (state.n_cells - count + j) + 1]]
        variances[j] = get_column(&work.matrix, n_earlier + j)[0]
    state.n_rows += 1
    return count


cdef class Filter:
    """The state of one series. Any division of the rows between calls of `push` gives the same result."""

    cdef WhitenedModel model
    cdef State state
    cdef Workspace work
    cdef list arrays

    def __init__(self, WhitenedModel model not None):
        cdef const Whitening* whitening = &model.whitening
        cdef Py_ssize_t n = whitening.n_sensors, capacity = (BAND + 1) * n
        cdef Py_ssize_t matrix_size = capacity * ((capacity + 2) // 2 + DLANES) + DLANES
        self.model, self.arrays = model, []
        self.state.cells = <Py_ssize_t*>allocate(self.arrays, 2 * capacity, np.intp)
        self.state.information = <double*>allocate(self.arrays, matrix_size, np.float64)
        self.state.history = <double*>allocate(self.arrays,
                                               (max(whitening.lags[whitening.n_terms - 1], BAND) + 1) * n, np.float64)
        self.state.last_readings = <double*>allocate(self.arrays, n, np.float64)
        self.work.matrix.heights = <Py_ssize_t*>allocate(self.arrays, capacity, np.intp)
        self.work.matrix.offsets = <Py_ssize_t*>allocate(self.arrays, capacity, np.intp)
        self.work.matrix.values = <double*>allocate(self.arrays, matrix_size, np.float64)
        self.work.inputs = <Py_ssize_t*>allocate(self.arrays, capacity, np.intp)
        self.work.step = <double*>allocate(self.arrays, capacity + 2 * DLANES, np.float64)
        self.work.scratch = <double*>allocate(self.arrays, (DLANES + 1) * (capacity + DLANES), np.float64)
        self.work.innovation = <double*>allocate(self.arrays, whitening.width, np.float64)

    def push(
        self,
        const double[:, ::1] rows not None,               # (n_rows, n_sensors), NaN if missing
        const unsigned char[::1] is_contiguous not None,  # (n_rows,): False starts a new series
    ):
        """Return the posterior means and variances of the missing cells in row-major order, (2, n_cells)."""
        cdef Py_ssize_t n = self.model.whitening.n_sensors, n_rows = is_contiguous.shape[0], n_cells = 0, row
        if rows.shape[0] != n_rows or rows.shape[1] != n:
            raise ValueError(f"rows has shape {np.shape(rows)}; expected {(n_rows, n)}.")
        cdef Py_ssize_t capacity = 1, j
        for row in range(n_rows):
            for j in range(n):
                capacity += rows[row, j] != rows[row, j]
        cdef double[:, ::1] results = np.empty((2, capacity))
        with nogil:
            for row in range(n_rows):
                if not is_contiguous[row]:
                    self.state.n_rows = self.state.n_cells = 0
                n_cells += filter_row(&self.model.whitening, &self.state, &self.work, &rows[row, 0],
                                      &results[0, n_cells], &results[1, n_cells])
        return results.base[:, :n_cells]

    def get_state(self):
        """Return copies of the state's arrays by name, in a layout that does not depend on the instruction set."""
        cdef Py_ssize_t n_cells = self.state.n_cells
        cells, packed, history, last_readings = self.arrays[:4]
        information = np.zeros((n_cells, n_cells))
        information[np.triu_indices(n_cells)] = packed[locate_information(n_cells)]
        return {"n_rows": np.array([self.state.n_rows], np.int64), "history": history.copy(),
                "cells": cells[:2 * n_cells].reshape(n_cells, 2).astype(np.int64), "information": information,
                "last_readings": last_readings.copy()}

    def set_state(self, n_rows, cells, information, history, last_readings):
        """Continue from the result of `get_state`. Raise ValueError unless it is a possible state of this model."""
        n = self.model.whitening.n_sensors
        own_cells, packed, own_history, own_readings = self.arrays[:4]
        n_cells = cells.size // 2
        shapes = [array.shape for array in (n_rows, cells, information, history, last_readings)]
        if shapes != [(1,), (n_cells, 2), (n_cells, n_cells), own_history.shape, (n,)]:
            raise ValueError(f"The arrays of the filter's state have the inconsistent shapes {shapes}.")
        rows, sensors = cells.T
        if not (n_rows.dtype.kind == cells.dtype.kind == "i" and 0 <= n_rows[0] < 1 << 50
                and ((max(n_rows[0] - BAND, 0) <= rows) & (rows < n_rows[0]) & (0 <= sensors) & (sensors < n)).all()
                and (np.diff(rows.astype(np.int64) * n + sensors) > 0).all()):
            raise ValueError(f"cells must be distinct, ascending cells of the {BAND} rows before n_rows={n_rows[0]}.")
        if not all([np.isfinite(array).all() for array in (information, history, last_readings)]):
            raise ValueError("information, history and last_readings must be finite.")
        packed[locate_information(n_cells)] = information[np.triu_indices(n_cells)]
        own_cells[:2 * n_cells], own_history[:], own_readings[:] = cells.ravel(), history, last_readings
        self.state.n_rows, self.state.n_cells = n_rows[0], n_cells


cdef object locate_information(Py_ssize_t n_cells):
    """Return the indices in `State.information` of the upper triangle's entries, row by row."""
    rows = np.triu_indices(n_cells)[0]
    return np.arange(len(rows)) + DLANES * rows


cdef void* allocate(list owner, Py_ssize_t size, dtype) except NULL:
    owner.append(np.zeros(size, dtype))
    cdef unsigned char[::1] memory = owner[len(owner) - 1].view(np.uint8)
    return &memory[0]
