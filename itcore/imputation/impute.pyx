"""Impute a table in one pass.

Each row is copied to the output. Incomplete rows are standardized and buffered until they fill a tile. The tile's
outliers are masked, it is projected onto the network, and each sensor group's ensemble estimates its missing values.
"""

import numpy as np

from cython cimport floating
from libc.math cimport INFINITY, NAN, fabs, nextafterf, sqrt
from libc.string cimport memcpy

from itcore.imputation.ensemble cimport (GroupData, GroupEnsemble, TileProjection, get_ensemble_scratch_size,
                                         predict_ensemble, stack_cell)
from itcore.imputation.mixture cimport MAX_ESTIMATORS, BasePredictions
from itcore.imputation.rounding cimport compute_rounding_step, get_rounding_scratch_size
from itcore.imputation.tail_model cimport apply_tail_estimate, detect_tail_values
from itcore.linalg.conditioning cimport (Batch, count_missing, get_batch_scratch_size, impute_batch, init_batch,
                                         insert_sorted, load_batch)
from itcore.linalg.symmetric cimport take_doubles
from itcore.network.decoder cimport (DecoderTiles, allocate_decoder_tiles, compute_jacobian, decode,
                                     get_decoder_scratch_size)
from itcore.network.projection cimport Manifold, Projector, get_projection_scratch_size, project_rows
from itcore.parallel cimport Plan, run, take
from itcore.preprocessing.outliers cimport get_outlier_scratch_size, mask_tile_outliers
from itcore.preprocessing.sentinels cimport SENTINEL_Z_SCORE, is_known_sentinel
from itcore.simd.vec cimport DLANES, is_observed_mask, splat, where
from itcore.tiles cimport TILE, Matrix, at, load_rows, matrix_of, padded, quantize_tile, vectors

cdef enum Counter:
    INFINITE_ROWS, EMPTY_ROWS, N_COUNTERS

cdef struct Column:
    double centre, scale, inverse_scale, low, high
    double fallback_std  # standardized; for a column in no group
    Py_ssize_t index

cdef struct Model:
    Py_ssize_t n_features, n_columns, n_groups
    const Column* columns   # the groups' n_features columns come first, in order
    const double* centres   # (n_features,), as in `columns`; contiguous for vectorization
    const double* inverse_scales
    bint is_in_order        # whether the features are all columns, in order
    const GroupData* groups
    const Manifold* manifold  # NULL if no group uses the network
    const double* input_centre
    const double* input_inverse_scale
    TileProjection projection
    bint has_tail_model

cdef struct Job:
    const Model* model
    Matrix X, out, std  # std.data may be NULL
    unsigned char* is_empty_row
    bint impute_empty_rows
    BasePredictions* base_predictions  # if not NULL, the only output: one per missing value
    Py_ssize_t* next_prediction        # per row: an index into base_predictions
    const double* network_offsets      # (n_rows, n_features), added to the network's reconstruction; may be NULL

cdef struct RowBuffer:  # up to TILE incomplete rows
    Py_ssize_t count
    Py_ssize_t indices[TILE]
    double* values       # (TILE, n_features), standardized
    double* tail_values  # the same before outliers are masked; later imputed by the tail model


cdef inline char* get_cell_pointer(const Matrix* matrix, Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    return matrix.data + row * matrix.row_step + column * matrix.column_step


cdef inline void write_cell(const Matrix* matrix, Py_ssize_t row, Py_ssize_t column, double value) noexcept nogil:
    if matrix.is_double:
        (<double*>get_cell_pointer(matrix, row, column))[0] = value
    else:
        (<float*>get_cell_pointer(matrix, row, column))[0] = <float>value


cdef inline double clip_to_bounds(const Column* column, double value, bint is_double) noexcept nogil:
    value = column.low if value < column.low else column.high if value > column.high else value
    if is_double:
        return value
    cdef float rounded = <float>value  # rounding may cross a bound
    if rounded < column.low or rounded > column.high:
        return nextafterf(rounded, INFINITY if rounded < column.low else -INFINITY)
    return rounded


cdef inline void write_estimate(const Job* job, Py_ssize_t row, const Column* column, double estimate,
                                double std) noexcept nogil:
    """Write a standardized estimate and std, unless the cell is a masked outlier, which is returned unchanged."""
    cdef char* cell = get_cell_pointer(&job.out, row, column.index)
    cdef double value = (<double*>cell)[0] if job.out.is_double else (<float*>cell)[0]
    if value == value:
        return
    if job.impute_empty_rows or not job.is_empty_row[row]:
        estimate = clip_to_bounds(column, column.centre + column.scale * estimate, job.out.is_double)
        write_cell(&job.out, row, column.index, estimate)
    else:
        std = NAN
    if job.std.data:
        write_cell(&job.std, row, column.index, column.scale * std)


cdef void project_buffer(const Job* job, const RowBuffer* buffer, TileProjection* projection,
                         float** scratch) noexcept nogil:
    """A row with too few observed values to be projected gets the prior mean.

    The search is in float32, on values rounded to a grid, so that a tiny change of a value leaves its results the same
    rather than noisy. The derivative comes from a float64 step of the latent variables: the one that a single group's
    ensemble takes anyway, or else `compute_rounding_step`.
    """
    cdef const Model* model = job.model
    cdef Py_ssize_t n = model.n_features, n_rows = buffer.count, k, v, row
    cdef Matrix table = Matrix(<char*>buffer.values, n_rows, n, n * sizeof(double), sizeof(double), True)
    cdef float* x = take(scratch, projection.n_latent * TILE)
    cdef float* targets = take(scratch, n * TILE)
    cdef double* steps = take_doubles(scratch, projection.n_latent * TILE)
    cdef float* workspace = scratch[0]
    load_rows(&table, 0, n_rows, model.input_centre, model.input_inverse_scale, targets, workspace)
    quantize_tile(targets, n)
    project_rows(model.manifold, targets, n_rows, x, workspace)
    for k in range(projection.n_latent):
        for v in range(vectors(n_rows)):
            at(x, k)[v] = where(is_observed_mask(at(x, k)[v]), at(x, k)[v], splat(projection.prior[k]))
    cdef DecoderTiles s = allocate_decoder_tiles(&model.manifold.whole, scratch)
    decode(&model.manifold.whole, &s, x, n_rows)
    cdef bint corrects_rounding = job.X.is_double and not (projection.updates_latent or job.base_predictions)
    if projection.updates_latent or corrects_rounding:
        compute_jacobian(&model.manifold.whole, &s, NULL, n_rows)
    if corrects_rounding:
        compute_rounding_step(projection, buffer.values, n_rows, model.input_centre, model.input_inverse_scale, targets,
                              s.jacobian, steps, scratch[0])
        projection.latent_step = steps
    for row in range(n_rows if job.network_offsets else 0):
        for k in range(n):
            s.residuals[k * TILE + row] += job.network_offsets[buffer.indices[row] * n + k] / projection.scale[k]
    projection.latent, projection.output, projection.jacobian = x, s.residuals, s.jacobian


cdef inline void write_prediction(const Job* job, const GroupData* group, Py_ssize_t row, Py_ssize_t feature,
                                  const BasePredictions* cell, const double* tail_row) noexcept nogil:
    cdef const Column* column = job.model.columns + group.start + feature
    cdef double estimate, variance
    if job.base_predictions:
        job.base_predictions[job.next_prediction[row]] = cell[0]
        job.next_prediction[row] += 1
        return
    estimate = stack_cell(cell, group.weights + feature * group.n_estimators, group.n_estimators, &variance)
    if tail_row:
        apply_tail_estimate(group.tail, feature, tail_row[feature], &estimate, &variance)
    write_estimate(job, row, column, estimate, sqrt(variance) * group.std_factors[feature] if job.std.data else 0)


cdef void impute_group(const Job* job, const GroupData* group, const RowBuffer* buffer,
                       const TileProjection* projection, float* scratch) noexcept nogil:
    cdef Py_ssize_t n = group.n_features, stride = job.model.n_features, n_incomplete = 0, n_tail_rows = 0
    cdef Py_ssize_t n_missing, row, k, lane, a
    cdef const double* values = buffer.values + group.start
    cdef double* tail_values = buffer.tail_values + group.start
    cdef Py_ssize_t incomplete_rows[TILE]  # sorted by missing_counts
    cdef Py_ssize_t missing_counts[TILE]
    cdef Py_ssize_t tail_rows[TILE]
    cdef bint is_tail[TILE]
    cdef Batch batch
    init_batch(&batch, n, n + projection.n_latent, &scratch)
    cdef BasePredictions* predictions = <BasePredictions*>take(&scratch, 4 * MAX_ESTIMATORS * DLANES * n)
    for row in range(buffer.count):
        n_missing = count_missing(values + row * stride, n)
        if n_missing:
            insert_sorted(incomplete_rows, missing_counts, n_incomplete, row, n_missing)
            is_tail[row] = group.tail and detect_tail_values(group.tail, values + row * stride,
                                                             tail_values + row * stride)
            tail_rows[n_tail_rows] = row
            n_incomplete, n_tail_rows = n_incomplete + 1, n_tail_rows + is_tail[row]
    for k in range((n_tail_rows + DLANES - 1) // DLANES):
        load_batch(&batch, tail_values, stride, tail_rows + k * DLANES, n_tail_rows - k * DLANES)
        impute_batch(&batch, group.tail.mean, group.tail.precision, tail_values, stride)
    for k in range((n_incomplete + DLANES - 1) // DLANES):
        load_batch(&batch, values, stride, incomplete_rows + k * DLANES, n_incomplete - k * DLANES)
        predict_ensemble(group, projection, &batch, predictions, scratch)
        for lane in range(batch.n_rows):
            row = batch.row_indices[lane]
            for a in range(batch.n_missing[lane]):
                write_prediction(job, group, buffer.indices[row], batch.missing_columns[lane * n + a],
                                 predictions + lane * n + a, tail_values + row * stride if is_tail[row] else NULL)


cdef void flush_buffer(const Job* job, RowBuffer* buffer, float* scratch, double* counters) noexcept nogil:
    """Impute the buffered rows and empty the buffer."""
    cdef const Model* model = job.model
    cdef Py_ssize_t n = model.n_features, k, j
    cdef TileProjection projection = model.projection
    if model.has_tail_model:
        memcpy(buffer.tail_values, buffer.values, buffer.count * n * sizeof(double))
    if not job.base_predictions:
        for k in range(model.n_groups):
            mask_tile_outliers(model.groups[k].outlier_filter, buffer.values + model.groups[k].start, n, buffer.count,
                               NULL, scratch)
        for k in range(buffer.count):
            if n and count_missing(buffer.values + k * n, n) == n:
                job.is_empty_row[buffer.indices[k]] = True
                counters[<int>EMPTY_ROWS] += 1
            for j in range(n, model.n_columns):
                write_estimate(job, buffer.indices[k], model.columns + j, 0, model.columns[j].fallback_std)
    if model.manifold:
        project_buffer(job, buffer, &projection, &scratch)
    for k in range(model.n_groups):
        impute_group(job, model.groups + k, buffer, &projection, scratch)
    buffer.count = 0


cdef inline bint copy_row(const floating* source, Py_ssize_t source_step, floating* target, Py_ssize_t target_step,
                          Py_ssize_t n) noexcept nogil:
    """Return whether any value is not finite."""
    cdef Py_ssize_t j
    cdef int has_non_finite = 0
    for j in range(n):
        target[j * target_step] = source[j * source_step]
        has_non_finite |= source[j * source_step] - source[j * source_step] != 0
    return has_non_finite


cdef inline bint standardize_row(const Model* model, const floating* row, double* out) noexcept nogil:
    """Return whether a value is far enough out to be infinite or a sentinel."""
    cdef const double* centres = model.centres
    cdef const double* inverse_scales = model.inverse_scales
    cdef Py_ssize_t n_extreme = 0, j
    for j in range(model.n_features):
        out[j] = (row[j] - centres[j]) * inverse_scales[j]
        n_extreme += <Py_ssize_t>(fabs(out[j]) > SENTINEL_Z_SCORE)
    return n_extreme > 0


cdef inline bint ingest_row(const Job* job, Py_ssize_t row, floating* source, double* standardized,
                            double* counters) noexcept nogil:
    """Copy a row to the output. If it needs imputation, also standardize it and return True."""
    cdef Py_ssize_t n = job.model.n_columns, size = sizeof(floating), j
    cdef Py_ssize_t source_step = job.X.column_step // size, target_step = job.out.column_step // size
    cdef floating* target = <floating*>get_cell_pointer(&job.out, row, 0)
    cdef const Column* columns = job.model.columns
    cdef int has_infinity = 0
    if not (copy_row(source, 1, target, 1, n) if source_step == target_step == 1
            else copy_row(source, source_step, target, target_step, n)):
        return False
    if job.model.is_in_order and target_step == 1 and not standardize_row(job.model, target, standardized):
        return True
    for j in range(n):
        has_infinity |= abs(target[j * target_step]) == INFINITY
    counters[<int>INFINITE_ROWS] += has_infinity
    for j in range(job.model.n_features):
        standardized[j] = (target[columns[j].index * target_step] - columns[j].centre) * columns[j].inverse_scale
        if abs(standardized[j]) > SENTINEL_Z_SCORE and is_known_sentinel(target[columns[j].index * target_step]):
            standardized[j] = standardized[j] if job.base_predictions else NAN
    return not has_infinity


cdef void impute_range(const void* context, Py_ssize_t start, Py_ssize_t stop, float* scratch,
                       double* counters) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef Py_ssize_t n = job.model.n_features, row
    cdef RowBuffer buffer
    cdef char* source
    buffer.count, buffer.values = 0, <double*>take(&scratch, 2 * TILE * n)
    buffer.tail_values = <double*>take(&scratch, 2 * TILE * n)
    for row in range(start, stop):
        source, buffer.indices[buffer.count] = get_cell_pointer(&job.X, row, 0), row
        if job.X.is_double:
            buffer.count += ingest_row(job, row, <double*>source, buffer.values + buffer.count * n, counters)
        else:
            buffer.count += ingest_row(job, row, <float*>source, buffer.values + buffer.count * n, counters)
        if buffer.count == TILE or (buffer.count and row == stop - 1):
            flush_buffer(job, &buffer, scratch, counters)


cdef class ImputationKernel:
    """A compiled, thread-safe noise model.

    The `groups` cover `feature_columns` in order. `centre` and `scale` (n_columns) standardize the columns, and
    `bounds` (2, n_columns) clips their estimates. A column in no group gets its centre and its `fallback_std`.
    `projector` is the network on the standardized features, and `prior` (4, n_latent) holds the mean, precision,
    training minimum and training maximum of its latent variables.
    """

    cdef Model model
    cdef Py_ssize_t scratch_size
    cdef double cost_per_row
    cdef list references

    def __init__(self, groups, feature_columns, centre, scale, bounds, fallback_std, Projector projector=None,
                 prior=None):
        cdef Py_ssize_t n_columns = len(centre), k, j
        counts = np.bincount(np.asarray(feature_columns, np.intp), minlength=n_columns)
        if not n_columns or len(counts) != n_columns or counts.max() > 1:
            raise ValueError(f"feature_columns is {feature_columns}; expected distinct indices below {n_columns}.")
        cdef const double[:, :] table = np.vstack([centre, scale, bounds[0], bounds[1], fallback_std], dtype=float)
        if table.shape[0] != 5:
            raise ValueError(f"centre, scale, both bounds and fallback_std must each have shape ({n_columns},).")
        self.references = [tuple(groups), projector]
        cdef Column* columns = <Column*>self.allocate_bytes(n_columns * sizeof(Column))
        for k, j in enumerate(np.append(feature_columns, np.flatnonzero(counts == 0)).astype(np.intp)):
            columns[k] = Column(table[0, j], table[1, j], 1 / table[1, j], table[2, j], table[3, j],
                                table[4, j] / table[1, j], j)
        self.model.columns, self.model.n_columns, self.model.n_features = columns, n_columns, len(feature_columns)
        cdef double* scaling = <double*>self.allocate_bytes(2 * n_columns * sizeof(double))
        self.model.centres, self.model.inverse_scales = scaling, scaling + n_columns
        self.model.is_in_order = self.model.n_features == n_columns
        for k in range(n_columns):
            scaling[k], scaling[n_columns + k] = columns[k].centre, columns[k].inverse_scale
            self.model.is_in_order &= columns[k].index == k
        self.scratch_size, self.cost_per_row = 4 * TILE * len(feature_columns), 10 * n_columns
        if projector is not None:
            self.set_network(projector, prior)
        self.set_groups(self.references[0])

    cdef void* allocate_bytes(self, Py_ssize_t size) except NULL:
        cdef double[::1] memory = np.zeros(size // sizeof(double) + 1)
        self.references.append(memory)
        return &memory[0]

    cdef set_network(self, Projector projector, const double[:, ::1] prior):
        cdef const Manifold* manifold = &projector.manifold
        cdef Py_ssize_t n = manifold.whole.n_outputs, n_latent = manifold.whole.n_inputs
        if n != self.model.n_features:
            raise ValueError(f"projector has {n} outputs; expected n_features={self.model.n_features}.")
        if np.shape(prior) != (4, n_latent):
            raise ValueError(f"prior has shape {np.shape(prior)}; expected (4, {n_latent}).")
        self.references.append(prior)
        self.model.manifold = manifold
        self.model.input_centre, self.model.input_inverse_scale = &projector.load_centre[0], &projector.inverse_scale[0]
        self.model.projection = TileProjection(n_latent, n, False, &projector.centre[0], &projector.scale[0],
                                               &prior[0, 0], NULL, NULL, NULL, NULL)
        self.scratch_size += (3 * n_latent + n + padded(n)) * TILE + max(
            get_projection_scratch_size(manifold),
            get_decoder_scratch_size(&manifold.whole) + get_rounding_scratch_size(n, n_latent))
        self.cost_per_row += 1000 + 4 * n_latent * n * manifold.whole.output_layer.inputs

    cdef set_groups(self, tuple ensembles):
        cdef GroupData* groups = <GroupData*>self.allocate_bytes(len(ensembles) * sizeof(GroupData))
        cdef Py_ssize_t n_latent = self.model.projection.n_latent, start = 0, max_size = 0, size, k, n
        for k, ensemble in enumerate(ensembles):
            if not isinstance(ensemble, GroupEnsemble) or (<GroupEnsemble>ensemble).data.n_features < 1:
                raise TypeError(f"groups[{k}] is {ensemble!r}; expected an initialised GroupEnsemble.")
            groups[k] = (<GroupEnsemble>ensemble).data
            groups[k].start, n = start, groups[k].n_features
            if groups[k].residual_mean and not self.model.manifold:
                raise ValueError(f"groups[{k}] has residuals, which require a projector.")
            start += n
            self.model.has_tail_model |= groups[k].tail != NULL
            size = get_batch_scratch_size(n, n + n_latent) + get_ensemble_scratch_size(groups + k, n_latent)
            max_size = max(max_size, get_outlier_scratch_size(groups[k].outlier_filter),
                           size + 4 * MAX_ESTIMATORS * DLANES * n)
            self.cost_per_row += (groups[k].mixtures.n_components + 4) * (n * n + 100)
        if start != self.model.n_features:
            raise ValueError(f"groups cover {start} features; expected n_features={self.model.n_features}.")
        self.model.groups, self.model.n_groups = groups, len(ensembles)
        self.model.projection.updates_latent = len(ensembles) == 1
        self.scratch_size += max_size

    cdef Py_ssize_t run_job(self, Job* job, X, out, int n_threads) except -1:
        """Return the number of empty rows."""
        cdef double counters[<int>N_COUNTERS]
        job.model, job.X = &self.model, matrix_of(X, -1, self.model.n_columns, False)
        job.out = matrix_of(out, len(X), self.model.n_columns, True)
        if job.out.is_double != job.X.is_double:
            raise ValueError(f"out has dtype {out.dtype}; expected that of X, {X.dtype}.")
        run(impute_range, job, Plan(len(X), self.scratch_size, N_COUNTERS, self.cost_per_row, n_threads), counters)
        if counters[<int>INFINITE_ROWS]:
            raise OverflowError("X contains infinity.")
        return <Py_ssize_t>counters[<int>EMPTY_ROWS]

    def impute_rows(self, X, out, std, bint impute_empty_rows, int n_threads=0):
        """Write the imputed X to `out`, which may be X, and the estimates' standard deviations to `std`, if not None.

        Return the indices of the rows with no usable observed value, or None if there are none. These rows get the
        prior mean if `impute_empty_rows`, and otherwise stay NaN. `std` is not written at observed values.
        """
        is_empty_row = bytearray(len(X))
        cdef Job job
        job.is_empty_row, job.impute_empty_rows = is_empty_row, impute_empty_rows
        job.base_predictions, job.network_offsets, job.std.data = NULL, NULL, NULL
        if std is not None:
            job.std = matrix_of(std, len(X), self.model.n_columns, True)
        return np.frombuffer(is_empty_row, bool).nonzero()[0] if self.run_job(&job, X, out, n_threads) else None

    def compute_base_predictions(self, X, const double[:, ::1] network_offsets=None, int n_threads=0):
        """Return the base estimators' standardized estimates and variances, without masking outliers.

        The result is (n_missing, 2, MAX_ESTIMATORS), by row and then by feature, and is defined for the estimators of
        the feature's group. `network_offsets` (n_samples, n_features) is added to the network's reconstruction.
        """
        cdef Py_ssize_t n = self.model.n_features
        if n != self.model.n_columns:
            raise ValueError(f"The groups cover {n} features; expected all n_columns={self.model.n_columns}.")
        if network_offsets is not None and (network_offsets.shape[0], network_offsets.shape[1]) != (len(X), n):
            raise ValueError(f"network_offsets has shape {np.shape(network_offsets)}; expected {(len(X), n)}.")
        cdef Py_ssize_t[::1] starts = np.append(0, np.count_nonzero(np.isnan(X), axis=1).cumsum())
        cdef double[:, :, ::1] predictions = np.empty((starts[len(X)], 2, MAX_ESTIMATORS))
        cdef Job job
        if predictions.shape[0]:
            job.base_predictions, job.next_prediction = <BasePredictions*>&predictions[0, 0, 0], &starts[0]
            job.network_offsets = NULL
            if network_offsets is not None:
                job.network_offsets = &network_offsets[0, 0]
            self.run_job(&job, X, np.empty_like(X), n_threads)
        return predictions.base
