"""Columns whose flagged cells share rows too often to be independent."""

import numpy as np

cdef enum:
    MIN_SHARED_ROWS = 4
    MAX_ROWS_PER_SHARED_ROW = 4  # of the column with fewer cells


def find_linked_rows(const Py_ssize_t[::1] rows not None, const Py_ssize_t[::1] columns not None, Py_ssize_t n_columns):
    """Return the rows that have cells in two linked columns. The cells (rows, columns) are in row-major order."""
    cdef Py_ssize_t n_cells = rows.shape[0], first = 0, last, column, i, cell, other, stage, partner
    if columns.shape[0] != n_cells or np.max(columns, initial=0) >= n_columns:
        raise ValueError(f"columns must have length {n_cells} and values below n_columns={n_columns}.")
    cdef const Py_ssize_t[::1] counts = np.bincount(columns, minlength=n_columns)
    cdef const Py_ssize_t[::1] by_column = np.argsort(columns, kind="stable")
    cdef const Py_ssize_t[::1] row_starts = np.searchsorted(rows, rows)
    cdef Py_ssize_t[::1] n_shared = np.zeros(n_columns, np.intp)
    cdef unsigned char[::1] is_linked = np.zeros(n_cells, np.uint8)
    with nogil:
        for column in range(n_columns):
            last = first + counts[column]
            for stage in range(3):  # count the shared rows, test the counts, and clear them
                for i in range(first, last):
                    cell = by_column[i]
                    other = row_starts[cell]
                    while other < n_cells and rows[other] == rows[cell]:
                        partner = columns[other]
                        if stage != 1:
                            n_shared[partner] = n_shared[partner] + 1 if stage == 0 else 0
                        elif partner != column and n_shared[partner] >= MIN_SHARED_ROWS:
                            is_linked[cell] |= (MAX_ROWS_PER_SHARED_ROW * n_shared[partner]
                                                >= min(counts[column], counts[partner]))
                        other += 1
            first = last
    return np.unique(np.asarray(rows)[np.flatnonzero(is_linked)])
