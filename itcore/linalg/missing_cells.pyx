"""The E step for a Gaussian, on a matrix that holds the current estimates in its missing cells.

A step corrects the estimates as in conditioning.pxd, and updates the scatter matrix by the same corrections. Both
read only the rows of the precision that belong to missing values, so a row costs n_missing * n_columns.
"""

import numpy as np

from libc.string cimport memcpy, memset

from itcore.linalg.conditioning cimport (add_conditional_covariance, as_lanes, gather_precision, get_batch_scratch_size,
                                         get_entry, init_batch, insert_sorted, solve_system)
from itcore.linalg.reductions cimport compute_padded_dot
from itcore.linalg.sweep cimport add_scaled
from itcore.linalg.symmetric cimport get_panel_width, load_panel, take_doubles
from itcore.parallel cimport Plan, run
from itcore.simd.vec cimport DLANES, dsplat
from itcore.tiles cimport TILE

cdef struct Job:
    const CellIndex* index
    const Py_ssize_t* rows
    const double* augmented_precision
    double* imputed


cdef void augment_precision(const double* mean, const double* precision, Py_ssize_t n, double* out) noexcept nogil:
    """Write the panel [P, -P mean], whose product with [x, 1] is P (x - mean)."""
    cdef Py_ssize_t width = get_panel_width(n + 1), i, j
    cdef double total
    memset(out, 0, n * width * sizeof(double))
    for i in range(n):
        memcpy(out + i * width, precision + i * n, n * sizeof(double))
        total = 0
        for j in range(n):
            total -= precision[i * n + j] * mean[j]
        out[i * width + n] = total


cdef inline void add_half_corrections(const Batch* batch, double* panel, Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t lane, a
    for lane in range(batch.n_rows):
        for a in range(batch.n_missing[lane]):
            panel[batch.row_indices[lane] * width + batch.missing_columns[lane * batch.n_columns + a]] -= as_lanes(
                get_entry(batch.system, a + 1, 0))[lane] / 2


cdef void condition_panel(const CellIndex* index, const Py_ssize_t* rows, Py_ssize_t n_rows, double* panel,
                          const double* augmented_precision, Batch* batch, PanelSums sums) noexcept nogil:
    """Set the missing values of a panel, loaded from up to TILE `rows`, to their conditional means."""
    cdef Py_ssize_t n = index.n_columns, width = get_panel_width(n + 1), n_incomplete = 0, start = 0, count, lane, i, a
    cdef Py_ssize_t order[TILE]
    cdef Py_ssize_t counts[TILE]
    cdef Py_ssize_t* missing = batch.missing_columns
    for i in range(n_rows):
        count = index.offsets[rows[i] + 1] - index.offsets[rows[i]]
        if count:
            insert_sorted(order, counts, n_incomplete, i, count)
            n_incomplete += 1
    while start < n_incomplete:
        batch.n_rows = min(DLANES, n_incomplete - start)
        batch.max_missing = counts[start + batch.n_rows - 1]
        for lane in range(DLANES):
            batch.n_missing[lane] = counts[start + lane] if lane < batch.n_rows else 0
        for lane in range(batch.n_rows):
            i = batch.row_indices[lane] = order[start + lane]
            for a in range(batch.n_missing[lane]):
                missing[lane * n + a] = index.columns[index.offsets[rows[i]] + a]
        gather_precision(batch, augmented_precision, width)
        batch.system[0] = dsplat(0)
        for lane in range(batch.n_rows):
            for a in range(batch.n_missing[lane]):
                as_lanes(get_entry(batch.system, a + 1, 0))[lane] = compute_padded_dot(
                    augmented_precision + missing[lane * n + a] * width, panel + batch.row_indices[lane] * width, width)
        solve_system(batch, batch.max_missing)
        add_half_corrections(batch, panel, width)  # the change in x'x is u'm + m'u, at the midpoint m
        add_conditional_covariance(batch, sums.covariance)
        for lane in range(batch.n_rows):
            i = batch.row_indices[lane]
            if sums.distances:
                sums.distances[i] += as_lanes(batch.system)[lane]
            for a in range(batch.n_missing[lane] if sums.scatter else 0):
                add_scaled(sums.scatter + missing[lane * n + a] * width,
                           -as_lanes(get_entry(batch.system, a + 1, 0))[lane], panel + i * width, width)
        add_half_corrections(batch, panel, width)
        start += DLANES


cdef void update_range(const void* context, Py_ssize_t start, Py_ssize_t stop, float* scratch,
                       double* sums) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef Py_ssize_t n = job.index.n_columns, width = get_panel_width(n + 1), n_rows, i
    cdef double* panel = take_doubles(&scratch, TILE * width)
    cdef Batch batch
    init_batch(&batch, n, n, &scratch)
    while start < stop:
        n_rows = min(TILE, stop - start)
        load_panel(panel, job.imputed, n, job.rows + start, n_rows)
        condition_panel(job.index, job.rows + start, n_rows, panel, job.augmented_precision, &batch,
                        PanelSums(sums + n * width, sums, NULL))
        for i in range(n_rows):
            memcpy(job.imputed + job.rows[start + i] * n, panel + i * width, n * sizeof(double))
        start += TILE


cdef class MissingCells:
    """An index of the true entries of `mask` (n_rows, n_columns), in row-major order.

    `cells` holds their flat indices and `columns` their columns. Those of row i are offsets[i]:offsets[i + 1].
    """

    def __init__(self, mask):
        cdef Py_ssize_t n_rows, n, row = 0, n_incomplete = 0, k
        n_rows, n = mask.shape
        self.mask, self.cells, self.column_counts = mask, np.flatnonzero(mask), np.zeros(n, np.intp)
        cdef const Py_ssize_t[::1] cells = self.cells
        cdef Py_ssize_t[::1] column_counts = self.column_counts, offsets = np.zeros(n_rows + 1, np.intp)
        cdef Py_ssize_t[::1] incomplete_rows = np.empty(n_rows + 1, np.intp)
        cdef int[::1] columns = np.empty(cells.shape[0] + 1, np.intc)
        for k in range(cells.shape[0]):
            row = <Py_ssize_t>((cells[k] + 0.5) / n)
            columns[k] = cells[k] - row * n
            offsets[row + 1] = k + 1
            column_counts[columns[k]] += 1
        for row in range(n_rows):
            incomplete_rows[n_incomplete] = row
            n_incomplete += offsets[row + 1] > 0
            offsets[row + 1] = max(offsets[row], offsets[row + 1])
        self.incomplete_rows = incomplete_rows[:n_incomplete]
        self.offsets, self.columns = offsets.base, columns.base[:cells.shape[0]]
        self.index = CellIndex(n_rows, n, &offsets[0], &columns[0])

    cdef int check_shape(self, const double[:, ::1] rows) except -1:
        if not (rows.shape[0] == self.index.n_rows and 0 < rows.shape[1] == self.index.n_columns):
            raise ValueError(f"rows has shape {np.shape(rows)}; expected that of the mask, {np.shape(self.mask)}.")
        return 0

    def update_estimates(
        self,
        double[:, ::1] imputed not None,          # (n_rows, n_columns), finite
        const double[::1] mean not None,          # (n_columns,)
        const double[:, ::1] precision not None,  # (n_columns, n_columns)
        int n_threads=0,
    ):
        """Overwrite the missing cells of `imputed` with their conditional means.

        Return the change in `compute_scatter(imputed)`, and the sum of the conditional covariances.
        """
        cdef Py_ssize_t n = self.index.n_columns, width = get_panel_width(n + 1), i, j
        if not (imputed.shape[0] == self.index.n_rows
                and 0 < n == imputed.shape[1] == mean.shape[0] == precision.shape[0] == precision.shape[1]):
            raise ValueError(f"imputed, mean and precision have shapes {np.shape(imputed)}, {np.shape(mean)} and "
                             f"{np.shape(precision)}; expected {(self.index.n_rows, n)}, {(n,)} and {(n, n)}.")
        cdef double[::1] workspace = np.zeros(n * (2 * width + n))
        cdef double* sums = &workspace[n * width]
        cdef Py_ssize_t n_rows = self.incomplete_rows.shape[0]
        cdef Job job
        if n_rows:
            augment_precision(&mean[0], &precision[0, 0], n, &workspace[0])
            job = Job(&self.index, &self.incomplete_rows[0], &workspace[0], &imputed[0, 0])
            run(update_range, &job, Plan(n_rows, 2 * TILE * width + get_batch_scratch_size(n, n), n * (width + n),
                                         estimate_conditioning_work(n, len(self.cells) / <double>n_rows), n_threads),
                sums)
        cdef double[:, ::1] change = np.zeros((n + 1, n + 1)), covariance_sum = np.empty((n, n))
        for i in range(n):
            change[i, n] = change[n, i] = sums[i * width + n]
            for j in range(i + 1):
                change[i, j] = change[j, i] = sums[i * width + j] + sums[j * width + i]
                covariance_sum[i, j] = covariance_sum[j, i] = sums[n * width + i * n + j]
        return change.base, covariance_sum.base
