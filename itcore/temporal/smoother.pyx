"""The posterior of the missing cells of a series, given all its readings.

The whitened innovations are linear in the missing cells, e = e0 + J x, where x is the change from their initial values
(linear interpolation). The posterior mean solves

    (J'J + damping I) x = -J' e0,

by conjugate gradients, in which a missing cell costs two vector operations a lag. Adding unit noise to e0 gives a
posterior sample instead. The damping bounds the solution even if the model is unstable.

The preconditioner splits the lags into clusters of span BAND, such as 0-3 and 23-25, and drops the products between
clusters from J'J. What remains is positive definite and couples only cells at most BAND rows apart, so its Cholesky
factor costs time linear in the rows. It is exact for a model without long lags. The diagonal of its inverse serves as
the posterior variance. Such a model also needs no innovations away from the ends of a series: each entry of J' e0 is
one dot product with the rows around its cell.
"""

import numpy as np

from libc.string cimport memcpy, memset

from itcore.linalg.missing_cells cimport CellIndex, MissingCells
from itcore.linalg.reductions cimport compute_padded_dot, sum_lanes
from itcore.linalg.sweep cimport add_row_product
from itcore.linalg.symmetric cimport take_doubles
from itcore.parallel cimport Plan, run
from itcore.simd.float64 cimport STRIP_ROWS, multiply_strip
from itcore.simd.vec cimport DLANES, dsplat, dvec
from itcore.temporal.envelope cimport Envelope, eliminate_columns, get_column, invert_factorized, solve_factorized
from itcore.temporal.whitening cimport BAND, WhitenedModel, Whitening, get_order, get_weights
from itcore.tiles cimport TILE

cdef enum:
    MAX_ITERATIONS = 200

cdef struct Job:
    const Whitening* model
    const Py_ssize_t* clusters     # (n_terms,)
    const double* interior_blocks  # (n, 2 * BAND + 1, n): the preconditioner's rows, far from both ends; may be NULL
    const double* interior_offsets  # (n,): J' e0 there, if all values are 0; NULL unless the blocks give all of J'J
    const Py_ssize_t* segments     # (n_segments, 4)
    const CellIndex* missing
    const double* rows
    const float* noise             # NULL for the mean
    double* estimates
    double* variances              # NULL if not requested
    double tolerance

cdef struct System:  # of one segment. Missing cells are numbered in row-major order.
    Py_ssize_t n_rows, n_cells
    Py_ssize_t* row_starts  # (n_rows + 1,): each row's first cell
    Py_ssize_t* sensors     # (n_cells,)
    Py_ssize_t* cells       # (n_cells,): row * n + sensor
    double* values          # (n_rows, n): the readings, and the initial values of the missing cells
    double* innovations      # (n_rows, width)
    double* vectors         # (5, n_cells + DLANES), for conjugate gradients
    Envelope preconditioner


cdef void interpolate_gap(double* column, Py_ssize_t step, Py_ssize_t first, Py_ssize_t n_rows) noexcept nogil:
    """Fill the gap that begins in row `first`: linearly, with its one reading, or with 0 if it has none."""
    cdef Py_ssize_t last = first + 1, row
    while last < n_rows and column[last * step] != column[last * step]:
        last += 1
    cdef double start = column[(first - 1) * step] if first else column[last * step] if last < n_rows else 0
    cdef double end = column[last * step] if last < n_rows else start
    for row in range(first, last):
        column[row * step] = start + (end - start) * (row + 1 - first) / (last + 1 - first)


cdef double compute_coupling(const Job* job, Py_ssize_t n_rows, Py_ssize_t row, Py_ssize_t sensor, Py_ssize_t distance,
                             Py_ssize_t later_sensor) noexcept nogil:
    """Return the preconditioner's entry for the cells (row, sensor) and (row + distance, later_sensor)."""
    cdef const Whitening* model = job.model
    cdef Py_ssize_t term, later_term, order
    cdef double total = 0
    for term in range(model.n_terms):
        if row + model.lags[term] >= n_rows:
            break
        order = get_order(model, row + model.lags[term])
        for later_term in range(max(term - distance, 0), term + 1):
            if (model.lags[term] - model.lags[later_term] == distance
                    and job.clusters[term] == job.clusters[later_term]):
                total += compute_padded_dot(get_weights(model, order, term, sensor),
                                            get_weights(model, order, later_term, later_sensor), model.width)
    return total


cdef inline Py_ssize_t get_envelope_size(const Py_ssize_t* offsets, Py_ssize_t n_rows) noexcept nogil:
    cdef Py_ssize_t size = 0, count, row
    for row in range(n_rows):
        count = offsets[row + 1] - offsets[row]
        size += count * (offsets[min(row + BAND + 1, n_rows)] - offsets[row] + DLANES) - count * (count - 1) // 2
    return size


cdef Py_ssize_t get_system_scratch_size(const Whitening* model, const Py_ssize_t* offsets,
                                        Py_ssize_t n_rows) noexcept nogil:
    """Return the floats that a segment needs, given its rows' `offsets` in a CellIndex."""
    cdef Py_ssize_t n_cells = offsets[n_rows] - offsets[0], n = model.n_sensors
    return 2 * (get_envelope_size(offsets, n_rows) + 9 * n_cells + n_rows * (n + model.width + 1)
                + (DLANES + 1) * ((BAND + 1) * n + DLANES) + 10 * DLANES + 1)


cdef void create_system(const Job* job, Py_ssize_t first, System* system, float** scratch) noexcept nogil:
    """Allocate the system of the segment that starts at row `first`, and set its indices and initial values."""
    cdef Py_ssize_t n = job.model.n_sensors, n_rows = system.n_rows, n_cells = system.n_cells, size = 0, cell, row
    cdef const Py_ssize_t* offsets = job.missing.offsets + first
    cdef const double* rows = job.rows + first * n
    cdef Envelope* matrix = &system.preconditioner
    system.innovations = take_doubles(scratch, n_rows * job.model.width)
    system.values = take_doubles(scratch, n_rows * n)
    system.row_starts = <Py_ssize_t*>take_doubles(scratch, n_rows + 1 + 4 * n_cells)
    system.sensors, system.cells = system.row_starts + n_rows + 1, system.row_starts + n_rows + 1 + 3 * n_cells
    matrix.size, matrix.heights, matrix.offsets = n_cells, system.sensors + n_cells, system.sensors + 2 * n_cells
    for row in range(n_rows + 1):
        system.row_starts[row] = offsets[row] - offsets[0]
    for row in range(n_rows):
        for cell in range(system.row_starts[row], system.row_starts[row + 1]):
            system.sensors[cell] = job.missing.columns[offsets[0] + cell]
            system.cells[cell] = row * n + system.sensors[cell]
            matrix.heights[cell], matrix.offsets[cell] = system.row_starts[min(row + BAND + 1, n_rows)] - cell, size
            size += matrix.heights[cell] + DLANES
    matrix.values = take_doubles(scratch, size + 5 * (n_cells + 2 * DLANES))
    system.vectors = matrix.values + size
    memset(matrix.values, 0, (size + 5 * (n_cells + 2 * DLANES)) * sizeof(double))
    memcpy(system.values, rows, n_rows * n * sizeof(double))
    for cell in range(n_cells):
        if system.values[system.cells[cell]] != system.values[system.cells[cell]]:
            interpolate_gap(system.values + system.sensors[cell], n, system.cells[cell] // n, n_rows)


cdef void factorize_preconditioner(const Job* job, System* system) noexcept nogil:
    cdef Py_ssize_t n = job.model.n_sensors, max_lag = job.model.lags[job.model.n_terms - 1]
    cdef Py_ssize_t row, cell, distance, other, sensor
    cdef const Py_ssize_t* starts = system.row_starts
    cdef const double* block
    cdef double* column
    for row in range(system.n_rows):
        for cell in range(starts[row], starts[row + 1]):
            column, sensor = get_column(&system.preconditioner, cell), system.sensors[cell]
            if job.interior_blocks and max_lag <= row < system.n_rows - max_lag:
                block = job.interior_blocks + (sensor * (2 * BAND + 1) + BAND) * n
                for other in range(system.preconditioner.heights[cell]):
                    column[other] = block[system.cells[cell + other] - row * n]
            else:
                for distance in range(min(BAND + 1, system.n_rows - row)):
                    for other in range(max(cell, starts[row + distance]), starts[row + distance + 1]):
                        column[other - cell] = compute_coupling(job, system.n_rows, row, sensor, distance,
                                                                system.sensors[other])
            column[0] += job.model.damping
    eliminate_columns(&system.preconditioner, 0, system.n_cells, job.model.damping)


cdef bint depends_on_gap(const Whitening* model, const System* system, Py_ssize_t first,
                         Py_ssize_t last) noexcept nogil:
    """Return whether the innovation of any row in first .. last - 1 depends on a missing cell."""
    cdef Py_ssize_t term, lag
    for term in range(get_order(model, first) + 1):
        lag = model.lags[term]
        if system.row_starts[last - lag] > system.row_starts[first - lag]:
            return True
    return False


cdef void add_term(const Whitening* model, double* innovations, const double* values, Py_ssize_t n_rows,
                   const double* weights) noexcept nogil:
    """Add the product of `values` (n_rows, n) and `weights` (n, width)."""
    cdef Py_ssize_t n = model.n_sensors, width = model.width, _strip, column
    for _strip in range(n_rows // STRIP_ROWS):
        column = 0
        while column + 2 * DLANES <= width:
            multiply_strip(innovations + column, width, values, n, 1, weights + column, width, n, STRIP_ROWS, 2, 1)
            column += 2 * DLANES
        if column < width:
            multiply_strip(innovations + column, width, values, n, 1, weights + column, width, n, STRIP_ROWS, 1, 1)
        innovations, values = innovations + STRIP_ROWS * width, values + STRIP_ROWS * n
    for _strip in range(n_rows % STRIP_ROWS):
        add_row_product(innovations, innovations, values, weights, n, width, width)
        innovations, values = innovations + width, values + n


cdef void compute_innovations(const Whitening* model, System* system, const float* noise, Py_ssize_t first,
                              Py_ssize_t stop) noexcept nogil:
    """Set the innovations of rows first .. stop - 1 at the initial values, unless no missing cell affects them."""
    cdef Py_ssize_t n = model.n_sensors, width = model.width, last, order, term, row, j
    cdef double* innovations
    while first < stop:
        order, innovations = get_order(model, first), system.innovations + first * width
        last = min(first + TILE, stop)
        if order + 1 < model.n_terms:
            last = min(last, model.lags[order + 1])
        if depends_on_gap(model, system, first, last):
            for row in range(first, last):
                memcpy(system.innovations + row * width, model.offsets + order * width, width * sizeof(double))
                for j in range(n if noise else 0):
                    system.innovations[row * width + j] += noise[row * n + j]
            for term in range(order + 1):
                add_term(model, innovations, system.values + (first - model.lags[term]) * n, last - first,
                         get_weights(model, order, term, 0))
        first = last


cdef void apply_jacobian(const Whitening* model, System* system, const double* x) noexcept nogil:
    """Set the innovations to J x, in the rows that depend on a missing cell."""
    cdef Py_ssize_t n_vectors = model.width // DLANES, row, order, term, source, cell, v
    cdef const dvec* weights
    cdef dvec* innovation
    cdef dvec factor
    for row in range(system.n_rows):
        order, innovation = get_order(model, row), <dvec*>(system.innovations + row * model.width)
        for v in range(n_vectors):
            innovation[v] = dsplat(0)
        for term in range(order + 1):
            source = row - model.lags[term]
            for cell in range(system.row_starts[source], system.row_starts[source + 1]):
                weights, factor = <dvec*>get_weights(model, order, term, system.sensors[cell]), dsplat(x[cell])
                for v in range(n_vectors):
                    innovation[v] += factor * weights[v]


cdef void apply_transpose(const Whitening* model, const System* system, double* x, Py_ssize_t first,
                          Py_ssize_t stop) noexcept nogil:
    """Set x to J' times the innovations, for the cells of rows first .. stop - 1."""
    cdef Py_ssize_t n_vectors = model.width // DLANES, row, term, target, cell, v
    cdef const dvec* weights
    cdef const dvec* innovation
    cdef dvec total, partial
    for row in range(first, stop):
        for cell in range(system.row_starts[row], system.row_starts[row + 1]):
            total = dsplat(0)
            for term in range(model.n_terms):
                target = row + model.lags[term]
                if target >= system.n_rows:
                    break
                weights = <dvec*>get_weights(model, get_order(model, target), term, system.sensors[cell])
                innovation, partial = <dvec*>(system.innovations + target * model.width), dsplat(0)
                for v in range(n_vectors):
                    partial += weights[v] * innovation[v]
                total += partial
            x[cell] = sum_lanes(total)


cdef inline double compute_long_dot(const double* a, const double* b, Py_ssize_t count) noexcept nogil:
    """Four sums hide the latency of a multiply-add. Nothing is read beyond `count`."""
    cdef dvec sums[4]
    cdef Py_ssize_t i, k
    for k in range(4):
        sums[k] = dsplat(0)
    for i in range(count // (4 * DLANES)):
        for k in range(4):
            sums[k] += (<const dvec*>a)[4 * i + k] * (<const dvec*>b)[4 * i + k]
    for i in range(count // (4 * DLANES) * 4, count // DLANES):
        sums[0] += (<const dvec*>a)[i] * (<const dvec*>b)[i]
    cdef double total = sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]))
    for i in range(count - count % DLANES, count):
        total += a[i] * b[i]
    return total


cdef void compute_gradient(const Job* job, System* system, const float* noise, double* gradient) noexcept nogil:
    """Write J' e0."""
    cdef Py_ssize_t n = job.model.n_sensors, n_rows = system.n_rows, size = (2 * BAND + 1) * n, row, cell, sensor
    cdef const double* window
    if not job.interior_offsets or n_rows < 4 * BAND:
        compute_innovations(job.model, system, noise, 0, n_rows)
        apply_transpose(job.model, system, gradient, 0, n_rows)
        return
    compute_innovations(job.model, system, NULL, 0, 2 * BAND)
    compute_innovations(job.model, system, NULL, n_rows - BAND, n_rows)
    apply_transpose(job.model, system, gradient, 0, BAND)
    apply_transpose(job.model, system, gradient, n_rows - BAND, n_rows)
    for row in range(BAND, n_rows - BAND):
        window = system.values + (row - BAND) * n
        for cell in range(system.row_starts[row], system.row_starts[row + 1]):
            sensor = system.sensors[cell]
            gradient[cell] = (job.interior_offsets[sensor]
                              + compute_long_dot(job.interior_blocks + sensor * size, window, size))


cdef Py_ssize_t solve_system(const Job* job, System* system, const float* noise) noexcept nogil:
    """Leave the solution x in the first of the system's vectors, and return the number of iterations."""
    cdef Py_ssize_t size = system.n_cells, stride = size + 2 * DLANES, n_iterations = 0, i
    cdef double* x = system.vectors
    cdef double* residual = x + stride
    cdef double* preconditioned = x + 2 * stride
    cdef double* direction = x + 3 * stride
    cdef double* image = x + 4 * stride
    cdef double norm = 1, previous_norm, curvature
    compute_gradient(job, system, noise, residual)
    for i in range(size):
        residual[i] = -residual[i]
    if job.model.lags[job.model.n_terms - 1] <= BAND:  # the preconditioner is exact
        memcpy(x, residual, size * sizeof(double))
        solve_factorized(&system.preconditioner, x)
        return 0
    while n_iterations < MAX_ITERATIONS:
        memcpy(preconditioned, residual, size * sizeof(double))
        if not solve_factorized(&system.preconditioner, preconditioned) > job.tolerance * job.tolerance:
            break
        previous_norm, norm, curvature = norm, 0, 0
        for i in range(size):
            norm += residual[i] * preconditioned[i]
        for i in range(size):
            direction[i] = preconditioned[i] + norm / previous_norm * direction[i]
        apply_jacobian(job.model, system, direction)
        apply_transpose(job.model, system, image, 0, system.n_rows)
        for i in range(size):
            image[i] += job.model.damping * direction[i]
            curvature += image[i] * direction[i]
        if not curvature > 0:
            break
        for i in range(size):
            x[i] += norm / curvature * direction[i]
            residual[i] -= norm / curvature * image[i]
        n_iterations += 1
    return n_iterations


cdef Py_ssize_t smooth_segment(const Job* job, const Py_ssize_t* segment, float* scratch) noexcept nogil:
    """Return the number of iterations."""
    cdef Py_ssize_t n = job.model.n_sensors, first = segment[0], first_cell = job.missing.offsets[first], cell
    cdef System system
    system.n_rows, system.n_cells = segment[1] - first, job.missing.offsets[segment[1]] - first_cell
    if not system.n_cells:
        return 0
    create_system(job, first, &system, &scratch)
    factorize_preconditioner(job, &system)
    cdef Py_ssize_t n_iterations = solve_system(job, &system, job.noise + first * n if job.noise else NULL)
    if job.variances:
        invert_factorized(&system.preconditioner, system.row_starts[segment[2] - first], <double*>scratch)
    for cell in range(system.row_starts[segment[2] - first], system.row_starts[segment[3] - first]):
        job.estimates[first_cell + cell] = system.values[system.cells[cell]] + system.vectors[cell]
        if job.variances:
            job.variances[first_cell + cell] = get_column(&system.preconditioner, cell)[0]
    return n_iterations


cdef void smooth_segments(const void* context, Py_ssize_t first, Py_ssize_t last, float* scratch,
                          double* n_iterations) noexcept nogil:
    """`run` divides rows into tiles, so each segment counts as one tile."""
    cdef const Job* job = <const Job*>context
    cdef Py_ssize_t index
    for index in range(first // TILE, last // TILE):
        n_iterations[0] += smooth_segment(job, job.segments + 4 * index, scratch)


def smooth(
    WhitenedModel model not None,
    const double[:, ::1] rows not None,          # (n_rows, n_sensors), NaN if missing
    MissingCells missing not None,               # of `rows`
    const Py_ssize_t[:, ::1] segments not None,  # (n_segments, 4): start, stop, output start, output stop
    double[::1] estimates not None,              # (n_cells,)
    double[::1] variances=None,                  # (n_cells,)
    const float[:, ::1] noise=None,              # (n_rows, n_sensors), standard normal
    double tolerance=0.01,
    int n_threads=0,
):
    """Write the posterior mean of the missing cells, or with `noise` a posterior sample, and their variances.

    Each segment is an independent series, of which only the output rows are written; those must not overlap.
    Iteration stops when no cell's residual exceeds `tolerance` posterior standard deviations.
    Return the total number of iterations.
    """
    cdef const Whitening* whitening = &model.whitening
    cdef Py_ssize_t n = whitening.n_sensors, n_rows = rows.shape[0], max_lag = whitening.lags[whitening.n_terms - 1]
    missing.check_shape(rows)
    for array, shape in [(<object>rows, (n_rows, n)), (<object>noise, (n_rows, n)),
                         (<object>estimates, missing.cells.shape), (<object>variances, missing.cells.shape)]:
        if array is not None and np.shape(array) != shape:
            raise ValueError(f"An array has shape {np.shape(array)}; expected {shape}.")
    if segments.shape[1] != 4 or (np.diff(np.take(segments, [0, 2, 3, 1], 1), prepend=0, append=n_rows) < 0).any():
        raise ValueError(f"Each segment must satisfy 0 <= start <= output start <= output stop <= stop <= {n_rows}.")
    if not estimates.shape[0] or not segments.shape[0]:
        return 0

    cdef Py_ssize_t[::1] clusters = np.zeros(whitening.n_terms, np.intp)  # the first lag of each term's cluster
    cdef Py_ssize_t term, lag, distance, i, j
    for term in range(1, whitening.n_terms):
        lag = whitening.lags[term]
        clusters[term] = clusters[term - 1] if lag - clusters[term - 1] <= BAND else lag
    cdef Job job = Job(whitening, &clusters[0], NULL, NULL, &segments[0, 0], &missing.index, &rows[0, 0], NULL,
                       &estimates[0], NULL, tolerance)
    if noise is not None:
        job.noise = &noise[0, 0]
    if variances is not None:
        job.variances = &variances[0]
    cdef double[:, :, ::1] blocks = np.empty((n, 2 * BAND + 1, n))
    cdef double[::1] offsets = np.zeros(n)
    cdef Py_ssize_t order = whitening.n_terms - 1, scratch_size = 0
    if n_rows > 2 * max_lag + n:
        for i in range(n):
            for distance in range(BAND + 1):
                for j in range(n):
                    blocks[j, BAND - distance, i] = blocks[i, BAND + distance, j] = compute_coupling(
                        &job, 2 * max_lag + 1, max_lag, i, distance, j)
            for term in range(whitening.n_terms):
                offsets[i] += compute_padded_dot(get_weights(whitening, order, term, i),
                                                 whitening.offsets + order * whitening.width, whitening.width)
        job.interior_blocks = &blocks[0, 0, 0]
        if max_lag <= BAND and noise is None:
            job.interior_offsets = &offsets[0]

    for i in range(segments.shape[0]):
        scratch_size = max(scratch_size, get_system_scratch_size(whitening, missing.index.offsets + segments[i, 0],
                                                                 segments[i, 1] - segments[i, 0]))
    cdef double work = 10.0 * n * n * whitening.n_terms * n_rows / (segments.shape[0] * TILE), n_iterations
    run(smooth_segments, &job, Plan(segments.shape[0] * TILE, scratch_size, 1, work, n_threads), &n_iterations)
    return int(n_iterations)
