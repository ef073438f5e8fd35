"""Inference with a trained network: project rows onto its manifold, and decode latent variables."""

import numpy as np

from libc.math cimport INFINITY, M_PI, NAN, remainderf
from libc.string cimport memcpy

from itcore.network.decoder cimport (DecoderTiles, Shape, allocate_decoder_tiles, compute_jacobian, compute_residuals,
                                     decode, get_decoder_scratch_size, is_circular)
from itcore.parallel cimport Plan, run, take
from itcore.network.gauss_newton cimport get_search_scratch_size, optimize_latent
from itcore.tiles cimport (
    TILE, Matrix, at, fill, load_rows, matrix_of, padded, product, quantize_tile, store_rows, vectors)
from itcore.simd.vec cimport (LANES, any_lane, at_least, at_most, is_observed_mask, keep, lane_min, less, mask, splat,
                              vabs, vec, where, with_low_byte)

from itcore.linalg.dense import compute_orthonormal_basis

cdef enum:
    CODEBOOK_CAPACITY = 256  # an index must fit in a byte
    ROW_BLOCK = 8

cdef int codebook_indices[CODEBOOK_CAPACITY]
codebook_indices[:] = list(range(CODEBOOK_CAPACITY))

MAX_CODEBOOK_SIZE = CODEBOOK_CAPACITY
TOLERANCE = 1e-6  # a search ends when its predicted reduction is this fraction of the row's error
TRAINING_TOLERANCE = 1e-3
MAX_EVALUATIONS = 200
MAX_SCALED_VALUE = 1e15  # in scaled units; squares must fit in float32
cdef float max_scaled_value = MAX_SCALED_VALUE


cdef inline Py_ssize_t find_nearest_index(const float* distances, Py_ssize_t codebook_size) noexcept nogil:
    """Return the argmin of `distances`. Each index replaces the low byte of its distance, so one minimum finds it."""
    cdef vec minima[4]  # several, to hide the latency of a minimum
    cdef Py_ssize_t n_vectors = vectors(codebook_size), group, k, v
    cdef unsigned int bits
    minima[0] = minima[1] = minima[2] = minima[3] = splat(INFINITY)
    for group in range(n_vectors // 4):
        for k in range(4):
            v = 4 * group + k
            minima[k] = at_most(minima[k], with_low_byte(at(distances, 0)[v], (<mask*>codebook_indices)[v]))
    for v in range(n_vectors - n_vectors % 4, n_vectors):
        minima[0] = at_most(minima[0], with_low_byte(at(distances, 0)[v], (<mask*>codebook_indices)[v]))
    cdef float min_distance = lane_min(at_most(at_most(minima[0], minima[1]), at_most(minima[2], minima[3])))
    memcpy(&bits, &min_distance, sizeof(float))
    return min(bits % CODEBOOK_CAPACITY, codebook_size - 1)


cdef inline void correct_for_missing(const Manifold* manifold, const float* row, float* distances,
                                     int* missing_columns) noexcept nogil:
    """Subtract the squared outputs that a row's missing values, read as zeros, added to `distances`."""
    cdef Py_ssize_t count = 0, width = padded(manifold.codebook_size), k, v
    cdef const vec* squares
    for k in range(manifold.whole.n_outputs):  # branch-free, since missing values are unpredictable
        missing_columns[count] = k
        count += row[k * TILE] != row[k * TILE]
    for k in range(count):
        squares = <const vec*>(manifold.squared_outputs + missing_columns[k] * width)
        for v in range(width // LANES):
            at(distances, 0)[v] -= squares[v]


cdef void initialize_from_codebook(const Manifold* manifold, const float* compact, const float* targets,
                                   const float* missing_counts, Py_ssize_t n_rows, float* x,
                                   float* scratch) noexcept nogil:
    """Set `x` to each row's nearest codebook vector.

    Up to a constant, the squared distance is distance_terms . [compact row, 1]. The codebook lies across the lanes, so
    the cost of a row depends only on its own missing values.
    """
    cdef Py_ssize_t f = manifold.whole.n_inputs, width = padded(manifold.codebook_size), nearest, row, k
    cdef float* distances = take(&scratch, ROW_BLOCK * CODEBOOK_CAPACITY)
    for row in range(n_rows):
        if row % ROW_BLOCK == 0:
            product(distances, width, compact + row, 1, TILE, manifold.distance_terms, width,
                    min(ROW_BLOCK, n_rows - row), manifold.compact.n_outputs + 1, width, False)
        if missing_counts[row]:
            correct_for_missing(manifold, targets + row, distances + row % ROW_BLOCK * width, <int*>scratch)
        nearest = find_nearest_index(distances + row % ROW_BLOCK * width, manifold.codebook_size)
        for k in range(f):
            x[k * TILE + row] = manifold.codebook[nearest * f + k]


cdef void run_search(const Manifold* manifold, const Decoder* decoder, const float* targets, const float* selected,
                     Py_ssize_t n_rows, float* x, float* scratch) noexcept nogil:
    cdef DecoderTiles tiles = allocate_decoder_tiles(decoder, &scratch)
    optimize_latent(decoder, &tiles, targets, x, selected, n_rows, manifold.options, scratch)


cdef Py_ssize_t get_projection_scratch_size(const Manifold* manifold) noexcept nogil:
    cdef const Decoder* decoder = &manifold.whole
    return ((decoder.n_outputs + 4) * TILE + ROW_BLOCK * CODEBOOK_CAPACITY + get_decoder_scratch_size(decoder)
            + get_search_scratch_size(decoder))


cdef bint project_rows(const Manifold* manifold, const float* targets, Py_ssize_t n_rows, float* x,
                       float* scratch) noexcept nogil:
    """Set `x` to the least-squares latent variables of the scaled tile `targets`; NaN if underdetermined.

    Returns whether a target exceeds MAX_SCALED_VALUE. A row's result does not depend on the other rows.
    """
    cdef Py_ssize_t n = manifold.whole.n_outputs, f = manifold.whole.n_inputs, m = manifold.compact.n_outputs
    cdef Py_ssize_t row, k, v
    cdef float* missing_counts = take(&scratch, TILE)
    cdef float* complete = take(&scratch, TILE)
    cdef float* partial = take(&scratch, TILE)
    cdef float* compact = take(&scratch, (m + 1) * TILE)
    cdef float* zeroed = scratch if manifold.basis else compact
    cdef bint any_complete = False, any_partial = False
    cdef vec target, n_observed, n_missing, bias, zero = splat(0), one = splat(1)
    cdef mask is_determined, is_complete
    for v in range(vectors(n_rows)):
        n_observed = n_missing = zero
        for k in range(n):
            target = at(targets, k)[v]
            n_observed += keep(is_observed_mask(target), splat(manifold.non_constant[k]))
            n_missing += keep(~is_observed_mask(target), one)
            at(zeroed, k)[v] = keep(is_observed_mask(target), target)
        is_determined, is_complete = less(splat(f - 0.5), n_observed), less(n_missing, one)
        at(missing_counts, 0)[v] = n_missing
        at(complete, 0)[v] = keep(is_determined & is_complete, one)
        at(partial, 0)[v] = keep(is_determined & ~is_complete, one)
        any_complete |= any_lane(is_determined & is_complete)
        any_partial |= any_lane(is_determined & ~is_complete)
    if manifold.basis:
        product(compact, TILE, manifold.basis, n, 1, zeroed, TILE, m, n, n_rows, False)
    fill(compact + m * TILE, 1, 1)
    fill(x, f, 0)
    if manifold.linear:
        for k in range(f):
            bias = splat(manifold.compact.output_layer.weights[k * (f + 1) + f])
            for v in range(vectors(n_rows)):
                at(x, k)[v] = at(complete, 0)[v] * (at(compact, k)[v] - bias)
    else:
        initialize_from_codebook(manifold, compact, targets, missing_counts, n_rows, x, scratch)
    if any_complete and not manifold.linear:
        run_search(manifold, &manifold.compact, compact, complete, n_rows, x, scratch)
    if any_partial:
        run_search(manifold, &manifold.whole, targets, partial, n_rows, x, scratch)
    for v in range(vectors(n_rows)):
        for k in range(f):
            at(x, k)[v] = where(less(zero, at(complete, 0)[v] + at(partial, 0)[v]), at(x, k)[v], splat(NAN))
    for k in range(f):
        for row in range(n_rows if is_circular(&manifold.whole, k) else 0):
            x[k * TILE + row] = remainderf(x[k * TILE + row], 2 * M_PI)
    return has_overflow(targets, n, n_rows)


cdef inline bint has_overflow(const float* tile, Py_ssize_t n_columns, Py_ssize_t n_rows) noexcept nogil:
    cdef vec maximum = splat(0)
    cdef Py_ssize_t k, v
    for k in range(n_columns):
        for v in range(vectors(n_rows)):
            maximum = at_least(maximum, vabs(at(tile, k)[v]))
    return any_lane(less(splat(max_scaled_value), maximum))


cdef struct Job:
    const Manifold* manifold
    const double* load_centre
    const double* inverse_scale
    const double* centre
    const double* scale
    const float* per_output  # inverse thresholds for LATENT_AND_ERRORS; fold indices for HOLDOUT_ERRORS
    Matrix source, target
    bint is_projection
    OutputType output_type


cdef void compute_row_errors(const Job* job, const DecoderTiles* tiles, const float* targets, Py_ssize_t n_rows,
                             float* out) noexcept nogil:
    """Write two columns to `out`: each row's squared error, and its maximum |residual| * inverse threshold."""
    cdef const Decoder* decoder = &job.manifold.whole
    cdef Py_ssize_t k, v
    cdef vec maximum
    compute_residuals(decoder, tiles, targets, n_rows, at(out, 0))
    for v in range(vectors(n_rows)):
        maximum = splat(0)
        for k in range(decoder.n_outputs):
            maximum = at_least(maximum, vabs(at(tiles.residuals, k)[v]) * splat(job.per_output[k]))
        at(out, 1)[v] = maximum


cdef void process_holdout_range(const void* context, Py_ssize_t start, Py_ssize_t stop, float* scratch,
                                double* n_overflows) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef const Decoder* decoder = &job.manifold.whole
    cdef Py_ssize_t n = decoder.n_outputs, n_folds = 0, n_rows, fold, k, v
    cdef float* x = take(&scratch, decoder.n_inputs * TILE)
    cdef float* targets = take(&scratch, n * TILE)
    cdef float* masked = take(&scratch, n * TILE)
    cdef float* errors = take(&scratch, n * TILE)
    cdef float* remaining = scratch
    cdef DecoderTiles tiles = allocate_decoder_tiles(decoder, &remaining)
    cdef vec estimate
    for k in range(n):
        n_folds = max(n_folds, <Py_ssize_t>job.per_output[k] + 1)
    while start < stop:
        n_rows = min(TILE, stop - start)
        load_rows(&job.source, start, n_rows, job.load_centre, job.inverse_scale, targets, scratch)
        for fold in range(n_folds):
            for k in range(n):
                for v in range(vectors(n_rows)):
                    at(masked, k)[v] = splat(NAN) if job.per_output[k] == fold else at(targets, k)[v]
            n_overflows[0] += project_rows(job.manifold, masked, n_rows, x, scratch)
            decode(decoder, &tiles, x, n_rows)
            for k in range(n):
                for v in range(vectors(n_rows) if job.per_output[k] == fold else 0):
                    estimate = at(tiles.residuals, k)[v]
                    at(errors, k)[v] = keep(is_observed_mask(estimate), estimate) - at(targets, k)[v]
        store_rows(errors, NULL, NULL, &job.target, start, n_rows, scratch)
        start += TILE


cdef void process_range(const void* context, Py_ssize_t start, Py_ssize_t stop, float* scratch,
                        double* n_overflows) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef const Decoder* decoder = &job.manifold.whole
    cdef float* x = take(&scratch, (decoder.n_inputs + 2) * TILE)
    cdef float* targets = take(&scratch, decoder.n_outputs * TILE)
    cdef float* remaining = scratch
    cdef DecoderTiles tiles = allocate_decoder_tiles(decoder, &remaining)
    cdef Py_ssize_t n_rows
    while start < stop:
        n_rows = min(TILE, stop - start)
        if job.is_projection:
            load_rows(&job.source, start, n_rows, job.load_centre, job.inverse_scale, targets, scratch)
            if job.output_type == LATENT_AND_ERRORS:  # quantize as training does
                quantize_tile(targets, decoder.n_outputs)
            n_overflows[0] += project_rows(job.manifold, targets, n_rows, x, scratch)
        else:
            load_rows(&job.source, start, n_rows, NULL, NULL, x, scratch)
            n_overflows[0] += has_overflow(x, decoder.n_inputs, n_rows)
        if job.output_type != LATENT:
            decode(decoder, &tiles, x, n_rows)
        if job.output_type == LATENT_AND_ERRORS:
            compute_row_errors(job, &tiles, targets, n_rows, x + decoder.n_inputs * TILE)
        if job.output_type == JACOBIAN:
            compute_jacobian(decoder, &tiles, NULL, n_rows)
            store_rows(tiles.jacobian, job.centre, job.scale, &job.target, start, n_rows, remaining)
        elif job.output_type == OUTPUTS:
            store_rows(tiles.residuals, job.centre, job.scale, &job.target, start, n_rows, remaining)
        else:
            store_rows(x, NULL, NULL, &job.target, start, n_rows, remaining)
        start += TILE


cdef class Projector:
    """A thread-safe network with fixed weights, for rows that are scaled as (X - centre) / scale.

    codebook (codebook_size, n_inputs) holds the initial points of the search, and bounds (2, n_inputs) its limits.
    Outputs where non_constant (n_outputs,) is false are ignored. Methods that take `out` fill and return it.
    """

    def __init__(self, Shape shape not None, weights, codebook, centre, scale, non_constant, float max_step_norm,
                 bounds=None):
        if not np.shape(centre) == np.shape(scale) == np.shape(non_constant) == (shape.n_outputs,):
            raise ValueError(f"centre, scale and non_constant must have length n_outputs={shape.n_outputs}.")
        if not 0 < len(codebook) <= CODEBOOK_CAPACITY:
            raise ValueError(f"codebook has {len(codebook)} rows; expected 1 to {CODEBOOK_CAPACITY}.")
        self.arrays = [shape]
        weights = self.retain_array(weights)
        cdef Manifold* manifold = &self.manifold
        manifold.whole = shape.bind_decoder(weights)
        manifold.codebook, manifold.codebook_size = self.retain_pointer(codebook), len(codebook)
        manifold.non_constant, manifold.basis = self.retain_pointer(non_constant), NULL
        manifold.options = SearchOptions(0, max_step_norm, TOLERANCE, MAX_EVALUATIONS, NULL)
        if bounds is not None:
            manifold.options.bounds = self.retain_pointer(np.reshape(bounds, (2, shape.n_inputs)))

        self.centre, self.scale = np.zeros(shape.n_outputs), np.ones(shape.n_outputs)
        decoded = self.decode(np.asarray(codebook, np.float32), np.empty((manifold.codebook_size, shape.n_outputs)), 1)
        decoded = decoded[np.minimum(np.arange(padded(manifold.codebook_size)), manifold.codebook_size - 1)].T
        manifold.squared_outputs = self.retain_pointer(decoded**2)
        manifold.compact = manifold.whole
        cdef Py_ssize_t width = manifold.whole.output_layer.inputs + 1
        cdef Py_ssize_t split = shape.n_weights - shape.n_outputs * width
        manifold.linear = shape.is_linear and bounds is None and shape.n_inputs <= shape.n_outputs
        if manifold.linear or (manifold.whole.span == NULL and shape.n_outputs > width):
            output_weights = weights[split:].reshape(shape.n_outputs, width).astype(float)
            matrix = output_weights[:, :width - 1]
            basis = compute_pseudo_inverse(matrix) if manifold.linear else compute_orthonormal_basis(matrix).T
            manifold.compact.n_outputs = manifold.compact.output_layer.units = width - 1
            manifold.compact.output_layer.weights = self.retain_pointer(basis @ output_weights)
            manifold.basis, decoded = self.retain_pointer(basis), basis @ decoded
        manifold.distance_terms = self.retain_pointer(np.vstack([-2 * decoded, (decoded**2).sum(axis=0)]))

        self.centre, self.scale = np.array(centre, float), np.array(scale, float)
        self.jacobian_centre = np.tile(np.multiply(0.0, self.centre), shape.n_inputs)
        self.jacobian_scale = np.tile(self.scale, shape.n_inputs)
        # A constant output loads as zero, but an infinity in it is still detected.
        self.load_centre = np.where(non_constant, centre, 0.0)
        self.inverse_scale = np.where(non_constant, np.divide(1.0, scale), 1e-300)

    cdef object retain_array(self, array):
        with np.errstate(under="ignore"):
            self.arrays.append(np.array(array, np.float32, order="C").ravel())
        return self.arrays[len(self.arrays) - 1]

    cdef const float* retain_pointer(self, array) except NULL:
        cdef const float[::1] retained = self.retain_array(array)
        return &retained[0]

    cdef object run_job(self, source, out, OutputType output_type, const float* per_output, int n_threads,
                        float tolerance=0):
        cdef bint is_projection = output_type not in (OUTPUTS, JACOBIAN)
        cdef const Decoder* decoder = &self.manifold.whole
        cdef Py_ssize_t f = decoder.n_inputs, n = decoder.n_outputs
        cdef Py_ssize_t width = {LATENT: f, LATENT_AND_ERRORS: f + 2, JACOBIAN: f * n}.get(output_type, n)
        cdef Manifold manifold = self.manifold
        manifold.options.tolerance = tolerance or manifold.options.tolerance
        cdef Job job
        job.manifold, job.is_projection = &manifold, is_projection
        job.output_type, job.per_output = output_type, per_output
        job.source = matrix_of(source, -1, n if is_projection else f, False)
        job.target = matrix_of(out, job.source.rows, width, True)
        job.centre, job.scale = &self.centre[0], &self.scale[0]
        if output_type == JACOBIAN:
            job.centre, job.scale = &self.jacobian_centre[0], &self.jacobian_scale[0]
        if is_projection:
            job.load_centre, job.inverse_scale = &self.load_centre[0], &self.inverse_scale[0]
        cdef Py_ssize_t scratch = get_projection_scratch_size(&manifold)
        scratch += (f + 2 + 3 * n + padded(max(width, f, n))) * TILE
        cdef double work = 10.0 * width + n * decoder.output_layer.inputs + (4000 if is_projection else 0), n_overflows
        if output_type == HOLDOUT_ERRORS:
            run(process_holdout_range, &job, Plan(job.source.rows, scratch, 1, 4 * work, n_threads), &n_overflows)
        else:
            run(process_range, &job, Plan(job.source.rows, scratch, 1, work / 4, n_threads), &n_overflows)
        if n_overflows:
            raise OverflowError(f"A value is infinite or exceeds {MAX_SCALED_VALUE:g} after scaling.")
        return out

    def project(self, X, out, int n_threads=0, float tolerance=TOLERANCE):
        """Map X (n_samples, n_outputs) to its least-squares latent variables (n_samples, n_inputs)."""
        return self.run_job(X, out, LATENT, NULL, n_threads, tolerance)

    def decode(self, latent, out, int n_threads=0):
        """Map latent (n_samples, n_inputs) to the outputs (n_samples, n_outputs)."""
        return self.run_job(latent, out, OUTPUTS, NULL, n_threads)

    def jacobian(self, latent, int n_threads=0):
        """Return (n_samples, n_outputs, n_inputs), a transposed view, for latent (n_samples, n_inputs)."""
        cdef Py_ssize_t f = self.manifold.whole.n_inputs, n = self.manifold.whole.n_outputs
        out = self.run_job(latent, np.empty((len(latent), f * n), latent.dtype), JACOBIAN, NULL, n_threads)
        return out.reshape(len(latent), f, n).transpose(0, 2, 1)

    def project_with_errors(self, X, const float[::1] inverse_thresholds not None, out, int n_threads=0):
        """Project, and append two columns: the squared error, and max(|residual| * inverse_thresholds)."""
        if inverse_thresholds.shape[0] != self.scale.shape[0]:
            raise ValueError(f"inverse_thresholds must have length n_outputs={self.scale.shape[0]}.")
        return self.run_job(X, out, LATENT_AND_ERRORS, &inverse_thresholds[0], n_threads, TRAINING_TOLERANCE)

    def compute_holdout_errors(self, X, folds, out, int n_threads=0, float tolerance=TOLERANCE):
        """Compute each cell's scaled estimate minus its value, projecting with the outputs of its fold masked.

        folds (n_outputs,) holds fold indices. The estimate is zero where the masked row is underdetermined.
        """
        cdef const float[::1] fold_indices = np.asarray(folds, np.uint8).astype(np.float32)
        if fold_indices.shape[0] != self.scale.shape[0]:
            raise ValueError(f"folds must have length n_outputs={self.scale.shape[0]}.")
        return self.run_job(X, out, HOLDOUT_ERRORS, &fold_indices[0], n_threads, tolerance)


def compute_pseudo_inverse(weights):
    """Columns that are parallel to float32 precision count as one."""
    norms = np.linalg.norm(weights, axis=0) + 1e-30
    return np.linalg.pinv(weights / norms, 1e-5) / norms[:, None]
