"""How far the rows around each missing cell are from the training distribution, as when another sensor is faulty."""

import numpy as np

from libc.string cimport memcpy

from itcore.linalg.missing_cells cimport MissingCells
from itcore.linalg.reductions cimport compute_padded_dot
from itcore.linalg.sweep cimport add_row_product
from itcore.temporal.whitening cimport WhitenedModel, Whitening, get_weights


cdef inline double compute_row_misfit(const Whitening* model, const double* row, const int* columns,
                                      const double* estimates, Py_ssize_t n_missing, double* scratch) noexcept nogil:
    cdef Py_ssize_t n = model.n_sensors, k
    cdef double* filled = scratch + model.width
    memcpy(filled, row, n * sizeof(double))
    for k in range(n_missing):
        filled[columns[k]] = estimates[k]
    add_row_product(scratch, model.offsets, filled, get_weights(model, 0, 0, 0), n, model.width, model.width)
    return compute_padded_dot(scratch, scratch, model.width) / n


def compute_misfits(
    WhitenedModel model not None,
    const double[:, ::1] rows not None,               # (n_rows, n_sensors), NaN if missing
    MissingCells missing not None,                    # of `rows`
    const unsigned char[::1] is_contiguous not None,  # (n_rows,)
    const double[::1] estimates not None,             # (n_cells,)
    Py_ssize_t radius,
    double[::1] misfits not None,                     # (n_cells,): the output
):
    """Average, over the linked rows within `radius` of each cell, the squared Mahalanobis distance per sensor.

    The distance is under the model without lags, of the rows with the `estimates` in their missing cells.
    """
    cdef const Whitening* whitening = &model.whitening
    cdef Py_ssize_t n_rows = rows.shape[0], n_cells = missing.index.offsets[missing.index.n_rows], row, first, last, k
    missing.check_shape(rows)
    if not (rows.shape[1] == whitening.n_sensors and is_contiguous.shape[0] == n_rows
            and estimates.shape[0] == misfits.shape[0] == n_cells):
        raise ValueError(f"All arrays must match rows of shape {np.shape(rows)} with {n_cells} missing cells.")
    if not n_cells:
        return
    cdef const Py_ssize_t* offsets = missing.index.offsets
    cdef const double* all_estimates = &estimates[0]
    cdef double[::1] scratch = np.empty(2 * whitening.width + n_rows)
    cdef double* row_misfits = &scratch[2 * whitening.width]
    cdef Py_ssize_t n_computed = 0
    cdef double total
    with nogil:
        for row in range(n_rows):
            if offsets[row] == offsets[row + 1]:
                continue
            first = last = row
            while first > max(row - radius, 0) and is_contiguous[first]:
                first -= 1
            while last < min(row + radius, n_rows - 1) and is_contiguous[last + 1]:
                last += 1
            for k in range(max(first, n_computed), last + 1):
                row_misfits[k] = compute_row_misfit(whitening, &rows[k, 0], missing.index.columns + offsets[k],
                                                    all_estimates + offsets[k], offsets[k + 1] - offsets[k],
                                                    &scratch[0])
            n_computed, total = last + 1, 0
            for k in range(first, last + 1):
                total += row_misfits[k]
            for k in range(offsets[row], offsets[row + 1]):
                misfits[k] = total / (last + 1 - first)
