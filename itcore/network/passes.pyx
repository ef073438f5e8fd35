"""Fused training passes of the input-training network over packed rows. A missing target is NaN.

The loss is the sum over rows of weight * (|residual|^2 + prior |x|^2); gradients are those of half of it.

With many outputs, the Levenberg-Marquardt passes eliminate the latent variables in the span of the output weights,
which contains every Jacobian. That is exact for complete rows. For rows with a few missing values the loss stays exact,
the search is one EM step, and the Gauss-Newton matrix is a close upper bound. Other tiles use all outputs.
"""

from libc.string cimport memset

from itcore.layers cimport backward, forward, forward_tangent, scale_by_sigmoid_derivative
from itcore.network.decoder cimport (Decoder, DecoderTiles, allocate_decoder_tiles, backpropagate_nodes,
                                     compute_jacobian, compute_penalty, compute_residuals, count_hidden_weights, decode,
                                     factor_normal_matrix, get_decoder_scratch_size, get_prior,
                                     multiply_output_derivative, solve_normal_equations, zero_missing)
from itcore.network.gauss_newton cimport get_search_scratch_size, optimize_latent
from itcore.optimize.first_order cimport build_trial_step, compute_rprop_step, update_basis
from itcore.parallel cimport take
from itcore.tiles cimport (TILE, TILES_PER_SUM, VECS, add_outer, at, collect_outer, copy, dot, fill, outer_size, padded,
                           product, vectors)
from itcore.simd.vec cimport LANES, is_observed_mask, keep, lane_min, lane_sum, prefetch, splat, vec, where


cdef enum:
    OUTPUTS_PER_MISSING = 5  # a row with more missing values is not compressed


cdef struct Sums:
    float* hidden_layer
    float* output_layer
    float* extra    # a Gram matrix of the features; for LBFGS, the basis's dot products
    float* in_span  # a further term of output_layer, in the coordinates of Span.basis
    vec error, loss


cdef inline vec get_row_weights(const Job* job, Py_ssize_t start, Py_ssize_t v) noexcept nogil:
    return at(job.row_weights + start, 0)[v] if job.row_weights else splat(1)


cdef inline void backpropagate(const Decoder* decoder, const DecoderTiles* tiles, Py_ssize_t n_rows) noexcept nogil:
    """Eq. 14: compute the deltas of the output layer's inputs from the residuals."""
    multiply_output_derivative(decoder, tiles, tiles.residuals, n_rows)
    backward(decoder.output_layer, tiles.residuals, tiles.deltas, n_rows)
    if decoder.n_hidden:
        scale_by_sigmoid_derivative(tiles.deltas, tiles.features, decoder.n_hidden, n_rows)


cdef inline void update_latent(const Job* job, const DecoderTiles* tiles, Py_ssize_t start,
                               Py_ssize_t n_rows) noexcept nogil:
    """Compute the latent gradient (Eq. 13), and apply or store it as job.pass_type requires."""
    cdef Py_ssize_t f = job.decoder.n_inputs, i, v
    cdef float* x = job.latent + start * f
    cdef float* gradients = tiles.neg_gradient if job.decoder.n_hidden else tiles.deltas
    cdef vec gradient
    if job.decoder.n_hidden:
        backward(job.decoder.hidden_layer, tiles.deltas, gradients, n_rows)
    backpropagate_nodes(&job.decoder, tiles, gradients, n_rows)
    for i in range(f):
        for v in range(vectors(n_rows)):
            gradient = at(gradients, i)[v] + get_prior(&job.decoder, job.options.prior, i) * at(x, i)[v]
            if job.pass_type == DESCENT:
                at(x, i)[v] -= splat(job.rate) * gradient
            elif job.pass_type == RPROP:
                at(x, i)[v] += compute_rprop_step(gradient, at(job.state + 2 * start * f, i) + v,
                                                  at(job.state + 2 * start * f, f + i) + v)
            else:
                at(tiles.step, i)[v] = splat(job.rate) * gradient * get_row_weights(job, start, v)


cdef inline float* get_lbfgs_state(const Job* job, Py_ssize_t start) noexcept nogil:
    return job.state + start * job.decoder.n_inputs * (2 * job.trial.memory + 2)


cdef inline void apply_lbfgs_step(const Job* job, float* x, Py_ssize_t start) noexcept nogil:
    cdef Py_ssize_t f = job.decoder.n_inputs, v
    cdef float* origin = get_lbfgs_state(job, start)
    cdef const float* step = build_trial_step(job.trial, origin + f * TILE, f * TILE)
    if job.trial.accepted_slot >= 0:
        copy(x, f, origin)
    for v in range(f * VECS):
        at(x, 0)[v] = at(origin, 0)[v] + splat(job.rate) * at(step, 0)[v]


cdef void compute_directional_derivative(const Decoder* decoder, const Decoder* direction, const DecoderTiles* tiles,
                                         Py_ssize_t n_rows) noexcept nogil:
    """Overwrite tiles.residuals with the outputs' derivative along `direction`."""
    forward(direction.output_layer, tiles.features, tiles.residuals, n_rows)
    if decoder.n_hidden:
        forward(direction.hidden_layer, tiles.nodes, tiles.deltas, n_rows)
        scale_by_sigmoid_derivative(tiles.deltas, tiles.features, decoder.n_hidden, n_rows)
        forward_tangent(decoder.output_layer, tiles.deltas, tiles.residuals, n_rows, True)
    multiply_output_derivative(decoder, tiles, tiles.residuals, n_rows)


cdef void eliminate_latent(const Decoder* decoder, const DecoderTiles* tiles, float prior, const float* x,
                           Py_ssize_t n_rows) noexcept nogil:
    """Remove from each residual the part that the row's latent variables can fit: a per-row Schur complement."""
    cdef Py_ssize_t f = decoder.n_inputs, n = decoder.n_outputs, i, k, v
    cdef float* residuals = tiles.residuals
    cdef const float* derivative
    cdef vec step
    for v in range(vectors(n_rows)):
        for i in range(f):
            at(tiles.step, i)[v] = dot(tiles.jacobian + i * n * TILE, residuals, n, v)
            if x:
                at(tiles.step, i)[v] += get_prior(decoder, prior, i) * at(x, i)[v]
    solve_normal_equations(tiles.cholesky, f, tiles.step, n_rows)
    for v in range(vectors(n_rows)):
        for i in range(f):
            step, derivative = at(tiles.step, i)[v], tiles.jacobian + i * n * TILE
            for k in range(n):
                at(residuals, k)[v] -= step * at(derivative, k)[v]


cdef inline void scale_rows(float* tile, Py_ssize_t n_columns, const float* weights, Py_ssize_t n_rows) noexcept nogil:
    cdef Py_ssize_t k, v
    for k in range(n_columns):
        for v in range(vectors(n_rows)):
            at(tile, k)[v] *= at(weights, 0)[v]


cdef inline void prefetch_third(const float* tile, Py_ssize_t n_columns, Py_ssize_t third) noexcept nogil:
    cdef Py_ssize_t line
    for line in range(n_columns * third, n_columns * (third + 1)):
        prefetch(tile + 16 * line)


cdef inline void prefetch_next_tile(const Job* job, Py_ssize_t start, Py_ssize_t third) noexcept nogil:
    """Prefetch one third of the next tile, to overlap memory access with arithmetic."""
    prefetch_third(job.targets + (start + TILE) * job.decoder.n_outputs, job.decoder.n_outputs, third)
    if job.pass_type == LBFGS:
        prefetch_third(get_lbfgs_state(job, start + TILE), job.decoder.n_inputs * (2 * job.trial.memory + 2), third)


cdef inline float count_max_missing(const float* targets, Py_ssize_t n_columns, Py_ssize_t n_rows) noexcept nogil:
    cdef vec counts[VECS]
    cdef float maximum = 0
    cdef Py_ssize_t k, v
    fill(<float*>counts, 1, 0)
    for k in range(n_columns):
        for v in range(VECS):
            counts[v] -= keep(~is_observed_mask(at(targets, k)[v]), splat(1))
    for v in range(vectors(n_rows)):
        maximum = max(maximum, -lane_min(counts[v]))
    return maximum


cdef inline void add_loss(const Job* job, const DecoderTiles* tiles, const float* x, Py_ssize_t start,
                          Py_ssize_t n_rows, Sums* sums) noexcept nogil:
    """Decode `x`, and leave the residuals in tiles.residuals."""
    cdef vec errors[VECS]
    cdef vec weight
    cdef Py_ssize_t v
    decode(&job.decoder, tiles, x, n_rows)
    compute_residuals(&job.decoder, tiles, job.targets + start * job.decoder.n_outputs, n_rows, errors)
    for v in range(vectors(n_rows)):
        weight = get_row_weights(job, start, v)
        sums.error += weight * errors[v]
        sums.loss += weight * (errors[v] + compute_penalty(&job.decoder, job.options.prior, x, v))


cdef inline void add_gradient(const Job* job, const DecoderTiles* tiles, const float* residuals, const float* in_span,
                              Py_ssize_t start, Py_ssize_t n_rows, Sums* sums, float* scratch) noexcept nogil:
    """Eq. 15, from tiles.deltas and from the sum of `residuals` and `in_span`, either of which may be NULL."""
    cdef const Decoder* decoder = &job.decoder
    cdef Py_ssize_t width = decoder.output_layer.inputs + 1
    cdef float* weighted = tiles.features
    if job.row_weights:
        weighted = take(&scratch, width * TILE)
        copy(tiles.features, width, weighted)
        scale_rows(weighted, width, job.row_weights + start, n_rows)
        scale_rows(tiles.deltas, decoder.n_hidden, job.row_weights + start, n_rows)
    prefetch_next_tile(job, start, 2)
    if residuals:
        add_outer(residuals, decoder.n_outputs, weighted, width, n_rows, sums.output_layer, scratch)
    if in_span:
        add_outer(in_span, width, weighted, width, n_rows, sums.in_span, scratch)
    if job.pass_type == OPTIMIZE or not residuals:
        add_outer(tiles.features, width, weighted, width, n_rows, sums.extra, scratch)
    if decoder.n_hidden:
        add_outer(tiles.deltas, decoder.n_hidden, tiles.nodes, decoder.hidden_layer.inputs + 1, n_rows,
                  sums.hidden_layer, scratch)


cdef inline void train_first_order(const Job* job, const DecoderTiles* tiles, Py_ssize_t start, Py_ssize_t n_rows,
                                   Sums* sums, float* scratch) noexcept nogil:
    cdef Py_ssize_t f = job.decoder.n_inputs
    if job.pass_type == LBFGS:
        apply_lbfgs_step(job, job.latent + start * f, start)
        fill(tiles.step, f, 0)
    prefetch_next_tile(job, start, 0)
    add_loss(job, tiles, job.latent + start * f, start, n_rows, sums)
    prefetch_next_tile(job, start, 1)
    backpropagate(&job.decoder, tiles, n_rows)
    update_latent(job, tiles, start, n_rows)
    if job.pass_type == LBFGS:
        update_basis(job.trial, get_lbfgs_state(job, start) + f * TILE, tiles.step, f * TILE, sums.extra)
    add_gradient(job, tiles, tiles.residuals, NULL, start, n_rows, sums, scratch)


cdef void train_in_span(const Job* job, const DecoderTiles* tiles, float* x, bint has_missing, Py_ssize_t start,
                        Py_ssize_t n_rows, Sums* sums, float* scratch) noexcept nogil:
    """A complete tile of SCHUR_PRODUCT adds only to the Gram matrix, which the caller multiplies by span.off_span."""
    cdef const Span* span = &job.span
    cdef const float* targets = job.targets + start * job.decoder.n_outputs
    cdef Py_ssize_t n = job.decoder.n_outputs, width = span.decoder.n_outputs, v
    cdef DecoderTiles compact = tiles[0]
    compact.residuals = take(&scratch, width * TILE)
    cdef float* in_span = take(&scratch, width * TILE)
    if job.pass_type == OPTIMIZE:
        if has_missing:
            decode(&job.direction, tiles, x, n_rows)
            for v in range(n * VECS):
                at(tiles.residuals, 0)[v] = where(is_observed_mask(at(targets, 0)[v]), at(targets, 0)[v],
                                                  at(tiles.residuals, 0)[v])
            targets = tiles.residuals
        product(in_span, TILE, span.basis, 1, width, targets, TILE, width, n, n_rows, False)
        optimize_latent(&span.decoder, &compact, in_span, x, NULL, n_rows, job.options, scratch)
        add_loss(job, tiles, x, start, n_rows, sums)
    else:
        decode(&span.decoder, &compact, x, n_rows)
    compute_jacobian(&span.decoder, &compact, NULL, n_rows)
    factor_normal_matrix(&span.decoder, &compact, n_rows, job.options.prior, NULL)
    if job.pass_type == SCHUR_PRODUCT:
        compute_directional_derivative(&span.decoder, &span.direction, &compact, n_rows)
        eliminate_latent(&span.decoder, &compact, job.options.prior, NULL, n_rows)
        if not has_missing:
            backpropagate(&span.decoder, &compact, n_rows)
            add_gradient(job, tiles, NULL, compact.residuals, start, n_rows, sums, scratch)
            return
        # Mask the remainder and eliminate again, which keeps the matrix symmetric.
        forward(span.off_span, tiles.features, tiles.residuals, n_rows)
        product(tiles.residuals, TILE, span.basis, width, 1, compact.residuals, TILE, n, width, n_rows, True)
        zero_missing(&job.decoder, targets, tiles.residuals, n_rows)
        x = tiles.neg_gradient
        for v in range(job.decoder.n_inputs * VECS):
            at(x, 0)[v] = -at(tiles.step, 0)[v]
    product(in_span, TILE, span.basis, 1, width, tiles.residuals, TILE, width, n, n_rows, False)
    copy(in_span, width, compact.residuals)
    eliminate_latent(&span.decoder, &compact, job.options.prior, x, n_rows)
    backpropagate(&span.decoder, &compact, n_rows)
    for v in range(width * VECS):
        at(in_span, 0)[v] = at(compact.residuals, 0)[v] - at(in_span, 0)[v]
    add_gradient(job, tiles, tiles.residuals, in_span, start, n_rows, sums, scratch)


cdef void train_second_order(const Job* job, const DecoderTiles* tiles, Py_ssize_t start, Py_ssize_t n_rows,
                             Sums* sums, float* scratch) noexcept nogil:
    cdef const Decoder* decoder = &job.decoder
    cdef const float* targets = job.targets + start * decoder.n_outputs
    cdef float* x = job.latent + start * decoder.n_inputs
    if job.pass_type == OPTIMIZE:
        copy(x, decoder.n_inputs, job.state + start * decoder.n_inputs)
        x = job.state + start * decoder.n_inputs
    cdef float n_missing = count_max_missing(targets, decoder.n_outputs, n_rows)
    cdef bint is_free = start + TILE > job.n_anchored
    if is_free and job.span.basis and OUTPUTS_PER_MISSING * n_missing < decoder.n_outputs:
        train_in_span(job, tiles, x, n_missing > 0, start, n_rows, sums, scratch)
        return
    if job.pass_type == OPTIMIZE:
        if is_free:
            optimize_latent(decoder, tiles, targets, x, NULL, n_rows, job.options, scratch)
        add_loss(job, tiles, x, start, n_rows, sums)
    else:
        decode(decoder, tiles, x, n_rows)
        compute_directional_derivative(decoder, &job.direction, tiles, n_rows)
        zero_missing(decoder, targets, tiles.residuals, n_rows)
    if is_free:
        compute_jacobian(decoder, tiles, targets if n_missing else NULL, n_rows)
        factor_normal_matrix(decoder, tiles, n_rows, job.options.prior, NULL)
        eliminate_latent(decoder, tiles, job.options.prior, x if job.pass_type == OPTIMIZE else NULL, n_rows)
    backpropagate(decoder, tiles, n_rows)
    add_gradient(job, tiles, tiles.residuals, NULL, start, n_rows, sums, scratch)


cdef inline Py_ssize_t get_extra_scratch_size(const Job* job) noexcept nogil:
    cdef Py_ssize_t width = job.decoder.output_layer.inputs + 1
    return 2 * outer_size(width, width) if job.pass_type >= OPTIMIZE else count_extra_sums(job) * LANES


cdef inline Py_ssize_t get_sums_scratch_size(const Job* job) noexcept nogil:
    cdef const Decoder* decoder = &job.decoder
    return (outer_size(decoder.n_hidden, decoder.hidden_layer.inputs + 1) + get_extra_scratch_size(job)
            + outer_size(decoder.n_outputs, decoder.output_layer.inputs + 1))


cdef Py_ssize_t get_pass_scratch_size(const Job* job) noexcept nogil:
    cdef const Decoder* decoder = &job.decoder
    cdef Py_ssize_t max_width = max(decoder.n_outputs, decoder.n_hidden + 1, decoder.hidden_layer.inputs + 1)
    return (get_sums_scratch_size(job) + get_decoder_scratch_size(decoder) + 4 * padded(max_width) * TILE
            + get_search_scratch_size(decoder))


cdef void train_range(const void* context, Py_ssize_t start, Py_ssize_t stop, float* scratch,
                      double* total) noexcept nogil:
    """Add the squared error, the loss, the weight gradient and the extra sums to `total`, in that order."""
    cdef const Job* job = <const Job*>context
    cdef const Decoder* decoder = &job.decoder
    cdef Py_ssize_t width = decoder.output_layer.inputs + 1, i, _tile
    cdef double* last_total = total + 2 + count_hidden_weights(decoder)
    cdef double* extra_total = last_total + decoder.n_outputs * width
    cdef Sums sums
    memset(scratch, 0, get_sums_scratch_size(job) * sizeof(float))
    sums.hidden_layer = take(&scratch, outer_size(decoder.n_hidden, decoder.hidden_layer.inputs + 1))
    sums.output_layer = take(&scratch, outer_size(decoder.n_outputs, width))
    sums.extra = take(&scratch, get_extra_scratch_size(job))
    sums.in_span = sums.extra + get_extra_scratch_size(job) // 2
    cdef DecoderTiles tiles = allocate_decoder_tiles(decoder, &scratch)
    while start < stop:
        sums.error = sums.loss = splat(0)
        for _tile in range(min(TILES_PER_SUM, (stop - start + TILE - 1) // TILE)):
            if job.pass_type < OPTIMIZE:
                train_first_order(job, &tiles, start, min(TILE, stop - start), &sums, scratch)
            else:
                train_second_order(job, &tiles, start, min(TILE, stop - start), &sums, scratch)
            start += TILE
        total[0] += lane_sum(sums.error)
        total[1] += lane_sum(sums.loss)
        collect_outer(sums.hidden_layer, decoder.n_hidden, decoder.hidden_layer.inputs + 1, total + 2)
        collect_outer(sums.output_layer, decoder.n_outputs, width, last_total)
        if job.pass_type >= OPTIMIZE:
            collect_outer(sums.extra, width, width, extra_total)
            collect_outer(sums.in_span, width, width, extra_total + width * width)
        elif job.pass_type == LBFGS:
            for i in range(count_extra_sums(job)):
                extra_total[i] += lane_sum(at(sums.extra, 0)[i])
                at(sums.extra, 0)[i] = splat(0)
