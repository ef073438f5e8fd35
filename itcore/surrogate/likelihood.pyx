"""The marginal likelihood of a Gaussian process, and its maximization.

The parameters are the logarithms of the noise level and of each input's inverse length scale. With the covariance
K = k(points, points) + diag(noise_level / weights), each target y at its maximum-likelihood amplitude, and weights w
that are proportional to the targets' norms, the loss per row is

    sum(w log(y' K^-1 y)) / 2 + (log det K + |deviations|^2) / (2 n_rows)

`deviations` are those of the log length scales from their mean, over LENGTH_SCALE_PRIOR_STD. Without that prior, the
derivative by K is G / (2 n_rows), where G = K^-1 - n_rows sum(w a a' / (y' a)) and a = K^-1 y.
"""

import numpy as np

from libc.math cimport exp, isfinite, log, sqrt
from libc.string cimport memcpy, memset

from itcore.linalg.dense cimport factorize_blocked, invert_factor, view_block
from itcore.linalg.sweep cimport allocate_matrix
from itcore.simd.float64 cimport STRIP_ROWS, STRIP_VECTORS, multiply_strip
from itcore.simd.vec cimport DLANES, dsplat, dvec
from itcore.surrogate.bounded_lbfgs cimport LBFGS_VECTORS, Objective, minimize_bounded
from itcore.surrogate.covariance cimport STRIP_COLUMNS, apply_kernel, compute_strip_distances

cdef double LENGTH_SCALE_PRIOR_STD = 2.0
cdef double FAILED_LOSS = 1e3
cdef double NOISE_UNIT = 2.0, LENGTH_SCALE_UNIT = 0.5  # the loss is flatter in the noise level
cdef double GRADIENT_TOLERANCE = 0.002, MAX_STEP = 3.0, INITIAL_SCALE = 10.0

cdef struct Workspace:
    Py_ssize_t n_rows, n_inputs, n_targets
    Py_ssize_t size, width, stride  # n_rows padded; that plus n_targets padded; the step between rows of every matrix
    bint is_squared_exponential, has_failed
    const double* points          # (n_inputs, size)
    const double* targets         # (size, n_targets), contiguous
    const double* target_weights  # (n_targets,)
    const double* row_weights     # (n_rows,)
    double* scaled        # (n_inputs, size): points over their length scales
    double* factor        # (size, width): [U, U'^-1 targets]; then the upper triangle of K^-1 or G replaces U
    double* inverse       # (size, size): U'^-1
    double* derivatives   # (size, size): -2 dk / d(squared distance), in the upper triangle
    double* coefficients  # (n_targets padded, size)
    double* amplitudes    # (n_targets,)
    double* deviations    # (n_inputs,)
    dvec* sums            # (n_inputs,)
    double noise_level


cdef inline void multiply_block(double* c, const double* a, const double* b, Py_ssize_t stride, Py_ssize_t depth,
                                const bint subtract) noexcept nogil:
    """C = A'B, or C -= A'B if `subtract`, for one block of STRIP_ROWS x STRIP_COLUMNS."""
    multiply_strip(c, stride, a, 1, stride, b, stride, depth, STRIP_ROWS, STRIP_VECTORS, -1 if subtract else 0)


cdef void fill_covariance(const Workspace* work) noexcept nogil:
    """Set work.factor to [K, targets], padded with the identity. `derivatives` is 0 wherever it is not needed."""
    cdef Py_ssize_t row, start, strip, column, count
    cdef double* values
    cdef double* derivatives
    for row in range(work.size):
        start = row - row % STRIP_COLUMNS
        if row % STRIP_ROWS == 0:
            for strip in range(start // STRIP_COLUMNS, work.size // STRIP_COLUMNS):
                column = strip * STRIP_COLUMNS
                compute_strip_distances(work.factor + row * work.stride + column, work.scaled + row, work.stride,
                                        work.scaled + column, work.stride, work.n_inputs, STRIP_ROWS)
        values, derivatives = work.factor + row * work.stride, work.derivatives + row * work.stride
        apply_kernel(values + start, work.size - start, work.is_squared_exponential, derivatives + start)
        count = work.n_rows if row < work.n_rows else start
        memset(values + count, 0, (work.width - count) * sizeof(double))
        memset(derivatives + count, 0, (work.size - count) * sizeof(double))
        memset(derivatives + start, 0, (row - start) * sizeof(double))
        memcpy(values + work.size, work.targets + row * work.n_targets, work.n_targets * sizeof(double))
        values[row] = 1 + work.noise_level / work.row_weights[row] if row < work.n_rows else 1


cdef double compute_loss(void* context, const double* parameters) noexcept nogil:
    cdef Workspace* work = <Workspace*>context
    cdef Py_ssize_t row, k
    cdef const double* whitened
    cdef double loss = 0, mean = 0, scale
    work.noise_level = exp(parameters[0])
    for k in range(work.n_inputs):
        scale, mean = exp(parameters[k + 1]), mean + parameters[k + 1] / work.n_inputs
        for row in range(work.n_rows):
            work.scaled[k * work.stride + row] = work.points[k * work.stride + row] * scale
    fill_covariance(work)
    factorize_blocked(view_block(work.factor, work.size, work.width, work.stride))
    memset(work.amplitudes, 0, work.n_targets * sizeof(double))
    for row in range(work.n_rows):
        whitened = work.factor + row * work.stride + work.size
        loss -= log(work.factor[row * work.stride + row]) / work.n_rows
        for k in range(work.n_targets):
            work.amplitudes[k] += whitened[k] * whitened[k]
    for k in range(work.n_targets):
        work.amplitudes[k] += 1e-200
        loss += work.target_weights[k] * log(work.amplitudes[k]) / 2
    for k in range(work.n_inputs):
        work.deviations[k] = (parameters[k + 1] - mean) / LENGTH_SCALE_PRIOR_STD
        loss += work.deviations[k] * work.deviations[k] / (2 * work.n_rows)
    work.has_failed = not isfinite(loss)
    return FAILED_LOSS if work.has_failed else loss


cdef void invert_covariance(const Workspace* work) noexcept nogil:
    """Set work.inverse, and replace U by the upper triangle of K^-1."""
    cdef Py_ssize_t stride = work.stride, strip, block, row, column, first_term
    invert_factor(view_block(work.factor, work.size, work.size, stride), work.inverse)
    for strip in range(work.size // STRIP_COLUMNS):
        column = strip * STRIP_COLUMNS
        for block in range((column + STRIP_COLUMNS + STRIP_ROWS - 1) // STRIP_ROWS):
            row = block * STRIP_ROWS
            first_term = max(row, column)
            multiply_block(work.factor + row * stride + column, work.inverse + first_term * stride + row,
                           work.inverse + first_term * stride + column, stride, work.size - first_term, False)


cdef void compute_coefficients(const Workspace* work) noexcept nogil:
    """Set each row of work.coefficients to a * sqrt(n_rows w / (y' a))."""
    cdef Py_ssize_t stride = work.stride, strip, block, column, k, j
    cdef double scale
    for strip in range(work.size // STRIP_COLUMNS):
        column = strip * STRIP_COLUMNS
        for block in range((work.n_targets + STRIP_ROWS - 1) // STRIP_ROWS):
            multiply_block(work.coefficients + block * STRIP_ROWS * stride + column,
                           work.factor + column * stride + work.size + block * STRIP_ROWS,
                           work.inverse + column * stride + column, stride, work.size - column, False)
    for k in range(work.n_targets):
        scale = sqrt(work.n_rows * work.target_weights[k] / work.amplitudes[k])
        for j in range(work.size):
            work.coefficients[k * stride + j] *= scale


cdef inline void add_block_gradient(const Workspace* work, Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    """Add G * derivatives * (scaled difference of each input)**2 over one block to work.sums."""
    cdef dvec weights[STRIP_ROWS * STRIP_VECTORS]
    cdef dvec difference, total
    cdef const double* values
    cdef Py_ssize_t offset, k, i, v
    for i in range(STRIP_ROWS):
        offset = (row + i) * work.stride + column
        for v in range(STRIP_VECTORS):
            weights[i * STRIP_VECTORS + v] = ((<const dvec*>(work.factor + offset))[v]
                                              * (<const dvec*>(work.derivatives + offset))[v])
    for k in range(work.n_inputs):
        values, total = work.scaled + k * work.stride, work.sums[k]
        for i in range(STRIP_ROWS):
            for v in range(STRIP_VECTORS):
                difference = dsplat(values[row + i]) - (<const dvec*>(values + column))[v]
                total += difference * difference * weights[i * STRIP_VECTORS + v]
        work.sums[k] = total


cdef void compute_gradient(void* context, double* gradient) noexcept nogil:
    cdef Workspace* work = <Workspace*>context
    cdef Py_ssize_t block, strip, row, column, k, lane
    memset(gradient, 0, (work.n_inputs + 1) * sizeof(double))
    if work.has_failed:
        return
    invert_covariance(work)
    compute_coefficients(work)
    memset(work.sums, 0, work.n_inputs * sizeof(dvec))
    for block in range(work.size // STRIP_ROWS):
        row = block * STRIP_ROWS
        for strip in range(row // STRIP_COLUMNS, work.size // STRIP_COLUMNS):
            column = strip * STRIP_COLUMNS
            multiply_block(work.factor + row * work.stride + column, work.coefficients + row,
                           work.coefficients + column, work.stride, work.n_targets, True)
            add_block_gradient(work, row, column)
    for row in range(work.n_rows):
        gradient[0] += work.factor[row * work.stride + row] * work.noise_level / work.row_weights[row]
    gradient[0] /= 2 * work.n_rows
    for k in range(work.n_inputs):
        for lane in range(DLANES):
            gradient[k + 1] -= (<double*>(work.sums + k))[lane]
        gradient[k + 1] = (gradient[k + 1] + work.deviations[k] / LENGTH_SCALE_PRIOR_STD) / work.n_rows


cdef class Likelihood:
    """For `points` (n_rows, n_inputs), `targets` (n_rows, n_targets) and `weights` (n_rows,). One thread may use it."""

    cdef Workspace work
    cdef list arrays

    def __cinit__(self, points, targets, weights, bint is_squared_exponential):
        cdef Workspace* work = &self.work
        cdef Py_ssize_t block = max(<Py_ssize_t>STRIP_ROWS, <Py_ssize_t>STRIP_COLUMNS)
        self.arrays, work.is_squared_exponential = [], is_squared_exponential
        (work.n_rows, work.n_inputs), work.n_targets = points.shape, targets.shape[1]
        if not (points.size and targets.size and len(targets) == len(weights) == work.n_rows):
            raise ValueError(f"points {points.shape}, targets {targets.shape} and weights {weights.shape} must have "
                             "the same non-zero row count")
        work.size = (work.n_rows + block - 1) // block * block
        work.width = work.size + (work.n_targets + block - 1) // block * block
        work.stride = (work.width // block | 1) * block  # odd, so that a column does not map to a few cache sets
        norms = np.linalg.norm(targets, axis=0) + 1e-100
        work.points = allocate_matrix(self.arrays, work.n_inputs, work.stride, points.T)
        work.targets = allocate_matrix(self.arrays, work.size, work.n_targets, targets)
        work.target_weights = allocate_matrix(self.arrays, 1, work.n_targets, norms / norms.sum())
        work.row_weights = allocate_matrix(self.arrays, 1, work.n_rows, weights)
        work.scaled = allocate_matrix(self.arrays, work.n_inputs, work.stride)
        work.factor = allocate_matrix(self.arrays, 2 * work.size + work.width, work.stride)
        work.inverse = work.factor + work.size * work.stride
        work.derivatives = work.inverse + work.size * work.stride
        work.coefficients = work.derivatives + work.size * work.stride
        work.amplitudes = allocate_matrix(self.arrays, 1, work.n_targets + work.n_inputs * (1 + DLANES))
        work.deviations = work.amplitudes + work.n_targets
        work.sums = <dvec*>(work.deviations + work.n_inputs)

    cdef object copy_parameters(self, parameters):
        if np.shape(parameters) != (self.work.n_inputs + 1,):
            raise ValueError(f"parameters have shape {np.shape(parameters)}; expected ({self.work.n_inputs + 1},)")
        return np.array(parameters, float)

    def compute_loss(self, parameters):
        """Return the loss, which is very large if the covariance cannot be factorized."""
        cdef const double[::1] values = self.copy_parameters(parameters)
        cdef double loss
        with nogil:
            loss = compute_loss(&self.work, &values[0])
        return loss

    def compute_gradient(self, parameters):
        gradient = self.copy_parameters(parameters)
        cdef double[::1] values = gradient
        with nogil:
            compute_loss(&self.work, &values[0])
            compute_gradient(&self.work, &values[0])
        return gradient

    def compute_precision(self, parameters):
        """Return K^-1, (n_rows, n_rows)."""
        cdef const double[::1] values = self.copy_parameters(parameters)
        cdef Py_ssize_t row, column
        precision = np.empty((self.work.n_rows, self.work.n_rows))
        cdef double[:, ::1] view = precision
        with nogil:
            compute_loss(&self.work, &values[0])
            invert_covariance(&self.work)
            for row in range(self.work.n_rows):
                for column in range(row, self.work.n_rows):
                    view[row, column] = view[column, row] = self.work.factor[row * self.work.stride + column]
        return precision

    def minimize_loss(self, initial, lower, upper, Py_ssize_t max_evaluations):
        """Return the parameters that L-BFGS finds within the bounds, and their loss."""
        cdef const double[::1] lower_view = self.copy_parameters(lower), upper_view = self.copy_parameters(upper)
        parameters = self.copy_parameters(initial).clip(lower, upper)
        cdef double[::1] values = parameters, units = np.full(len(parameters), LENGTH_SCALE_UNIT)
        cdef double[::1] scratch = np.empty(LBFGS_VECTORS * len(parameters))
        cdef double loss
        units[0] = NOISE_UNIT
        cdef Objective objective = Objective(&self.work, compute_loss, compute_gradient, &lower_view[0], &upper_view[0],
                                             &units[0], len(parameters), GRADIENT_TOLERANCE, MAX_STEP, INITIAL_SCALE)
        with nogil:
            loss = minimize_bounded(&objective, &values[0], max_evaluations, &scratch[0])
        return parameters, loss
