"""The Python interface of the training passes: it checks the arrays, and prepares each pass's Job."""

import numpy as np

from itcore.layers cimport Layer
from itcore.network.decoder cimport Decoder, Shape, bind_weights, count_hidden_weights
from itcore.network.gauss_newton cimport SearchOptions
from itcore.network.passes cimport (DESCENT, LBFGS, OPTIMIZE, RPROP, SCHUR_PRODUCT, Job, PassType, count_extra_sums,
                                    get_pass_scratch_size, train_range)
from itcore.optimize.first_order cimport parse_plan
from itcore.parallel cimport Plan, run
from itcore.tiles cimport TILE

from itcore.linalg.dense import compute_orthonormal_basis
from itcore.network.subspace import compress_targets

cdef enum:
    MIN_COMPRESSION = 2  # the least ratio of the outputs to the dimension of the span


cdef class TrainingKernel:
    """The training passes over one block of rows, packed by `itcore.tiles` as (n_tiles, n_columns, TILE).

    `targets` is padded with NaN; `latent` and `row_weights` (one column, or None) with zeros. Each pass takes
    weights (n_weights,) and returns (squared error, loss, weight gradient). The first two include `error_offset`.
    """
    cdef Shape shape
    cdef Py_ssize_t n_rows
    cdef int n_threads
    cdef const float[:, :, ::1] targets, row_weights
    cdef float[:, :, ::1] latent
    cdef float[:, ::1] float_weights  # a row of n_weights for each decoder and layer of a Job
    cdef object basis, basis_weights  # the latest Span.basis, and the output layer that it spans
    cdef public float prior
    cdef public Py_ssize_t n_anchored  # Levenberg-Marquardt keeps the latent variables of the tiles below this row
    cdef readonly double error_offset

    def __init__(self, Shape shape not None, Py_ssize_t n_rows, const float[:, :, ::1] targets not None,
                 float[:, :, ::1] latent not None, const float[:, :, ::1] row_weights=None, float prior=0,
                 int n_threads=0, double error_offset=0):
        self.error_offset = error_offset
        self.shape, self.n_rows, self.prior, self.n_threads = shape, n_rows, prior, n_threads
        self.targets, self.latent, self.row_weights = targets, latent, row_weights
        self.check_tiles(targets, shape.n_outputs)
        self.check_tiles(latent, shape.n_inputs)
        if row_weights is not None:
            self.check_tiles(row_weights, 1)
        self.float_weights = np.empty((6, shape.n_weights), np.float32)

    cdef float* check_tiles(self, const float[:, :, ::1] packed, Py_ssize_t n_columns) except NULL:
        cdef Py_ssize_t n_tiles = (self.n_rows + TILE - 1) // TILE
        if n_tiles < 1 or packed.shape[0] != n_tiles or packed.shape[1] != n_columns or packed.shape[2] != TILE:
            raise ValueError(f"Expected tiles of shape ({n_tiles}, {n_columns}, {TILE}) for n_rows={self.n_rows}.")
        return <float*>&packed[0, 0, 0]

    cdef const float* load_floats(self, const double[::1] values, Py_ssize_t slot) noexcept:
        cdef Py_ssize_t i
        cdef float* floats = &self.float_weights[slot, 0]
        for i in range(values.shape[0]):
            floats[i] = <float>values[i]
        return floats

    cdef Decoder load_weights(self, const double[::1] weights, Py_ssize_t slot) except *:
        if weights.shape[0] != self.shape.n_weights:
            raise ValueError(f"weights has length {weights.shape[0]}; expected n_weights={self.shape.n_weights}.")
        return bind_weights(self.shape.decoder, self.load_floats(weights, slot))

    cdef object get_output_layer(self, weights):
        return np.asarray(weights)[count_hidden_weights(&self.shape.decoder):].reshape(self.shape.n_outputs, -1)

    cdef Decoder compress_decoder(self, Decoder decoder, in_span, Py_ssize_t slot) except *:
        decoder.n_outputs = decoder.output_layer.units = len(in_span)
        decoder.output_layer.weights = self.load_floats(in_span.ravel(), slot)
        return decoder

    cdef tuple run_reduced_pass(self, Job* job, PassType pass_type, weights, direction):
        """Return the squared error, the loss, the gradient and the Gram matrix of Sums.extra."""
        job.decoder, job.direction = self.load_weights(weights, 0), self.load_weights(direction, 1)
        cdef Py_ssize_t n = self.shape.n_outputs, width = job.decoder.output_layer.inputs + 1
        cdef bint compress = MIN_COMPRESSION * width <= n and job.decoder.span == NULL
        job.span.basis = NULL
        if compress:
            output_layer = self.get_output_layer(weights)
            if not np.array_equal(output_layer, self.basis_weights):
                self.basis, self.basis_weights = compute_orthonormal_basis(output_layer), output_layer.copy()
            job.span.basis = self.load_floats(self.basis.ravel(), 2)
            job.span.decoder = self.compress_decoder(job.decoder, self.basis.T @ output_layer, 3)
        if compress and pass_type == SCHUR_PRODUCT:
            in_span = self.basis.T @ self.get_output_layer(direction)
            off_span = self.get_output_layer(direction) - self.basis @ in_span
            job.span.direction = self.compress_decoder(job.direction, in_span, 4)
            job.span.off_span = Layer(self.load_floats(off_span.ravel(), 5), n, width - 1)
        error, loss, gradient, extra = self.run_pass(job, pass_type, weights)
        gram, span_gradient = extra.reshape(2, width, width)
        if compress:
            output_gradient = self.get_output_layer(gradient)
            output_gradient += self.basis @ span_gradient
            if pass_type == SCHUR_PRODUCT:
                output_gradient += off_span @ gram
        return error, loss, gradient, gram

    cdef tuple run_pass(self, Job* job, PassType pass_type, const double[::1] weights):
        job.pass_type, job.decoder, job.options.prior = pass_type, self.load_weights(weights, 0), self.prior
        job.n_anchored = self.n_anchored
        job.targets, job.latent = &self.targets[0, 0, 0], &self.latent[0, 0, 0]
        job.row_weights = NULL if self.row_weights is None else <float*>&self.row_weights[0, 0, 0]
        cdef Py_ssize_t split = 2 + self.shape.n_weights
        sums = np.empty(split + count_extra_sums(job))
        cdef double[::1] total = sums
        cdef double work = (self.shape.n_weights + 50.0) * 3 + 60 * self.shape.n_hidden  # with the sigmoids
        if pass_type >= OPTIMIZE:
            work *= (2 + job.decoder.n_inputs) * (2 if pass_type == OPTIMIZE else 1)
        cdef Plan plan = Plan(self.n_rows, get_pass_scratch_size(job), total.shape[0], work, self.n_threads)
        run(train_range, job, plan, &total[0])
        total[0] += self.error_offset
        total[1] += self.error_offset
        if count_extra_sums(job):
            return total[0], total[1], sums[2:split], sums[split:]
        return total[0], total[1], sums[2:]

    def compress_outputs(self, Shape compressed_shape, weights, basis):
        """Return a kernel for the same latent variables, whose targets are coordinates in the orthonormal `basis`."""
        targets, distance = compress_targets(self.shape, weights, np.ascontiguousarray(basis, np.float32), self.n_rows,
                                             self.targets, self.latent, self.row_weights, self.n_threads)
        kernel = TrainingKernel(compressed_shape, self.n_rows, targets, self.latent, self.row_weights, self.prior,
                                self.n_threads, distance)
        kernel.n_anchored = self.n_anchored
        return kernel

    def try_step(self, const double[::1] weights not None, tuple plan not None, float[:, :, ::1] state not None,
                 float latent_scale):
        """Move the latent variables by `LbfgsSteps.plan`, in units of `latent_scale`, then evaluate.

        The fourth result is their part of the basis's dot products. `state` is initially the latent variables,
        followed by zeros for each basis vector.
        """
        cdef Job job
        job.trial, job.rate = parse_plan(plan), latent_scale
        job.state = self.check_tiles(state, self.shape.n_inputs * (2 * job.trial.memory + 2))
        return self.run_pass(&job, LBFGS, weights)

    def apply_gradient_step(self, const double[::1] weights not None, float rate):
        """Evaluate, and move the latent variables by -rate times their unweighted gradient."""
        cdef Job job
        job.rate = rate
        return self.run_pass(&job, DESCENT, weights)

    def apply_rprop_step(self, const double[::1] weights not None, float[:, :, ::1] state not None):
        """Evaluate, and move the latent variables by RPROP. `state` holds step sizes, then previous gradients."""
        cdef Job job
        job.state = self.check_tiles(state, 2 * self.shape.n_inputs)
        return self.run_pass(&job, RPROP, weights)

    def optimize_latent(self, const double[::1] weights not None, float[:, :, ::1] optimized not None,
                        int max_evaluations, float max_step_norm, const double[::1] accepted_weights=None):
        """Write each row's optimal latent variables for `weights` to `optimized`, and evaluate there.

        The gradient is that of the reduced system. The fourth result is the Gram matrix of the features.
        `accepted_weights` are those that the current latent variables were fitted for; by default `weights`.
        """
        cdef Job job
        job.state = self.check_tiles(optimized, self.shape.n_inputs)
        job.options = SearchOptions(0, max_step_norm, 1e-2, max_evaluations, NULL)
        return self.run_reduced_pass(&job, OPTIMIZE, weights, weights if accepted_weights is None else accepted_weights)

    def apply_schur_complement(self, const double[::1] weights not None, const double[::1] direction not None):
        """Return the product of the reduced Gauss-Newton matrix and `direction` (n_weights,)."""
        cdef Job job
        return self.run_reduced_pass(&job, SCHUR_PRODUCT, weights, direction)[2]
