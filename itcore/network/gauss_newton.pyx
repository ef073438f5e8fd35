"""Damped Gauss-Newton optimisation of each row's latent variables, with the weights fixed."""

from libc.math cimport INFINITY

from itcore.network.decoder cimport (compute_jacobian, compute_penalty, compute_residuals, decode,
                                     factor_normal_matrix, get_prior, solve_normal_equations)
from itcore.parallel cimport take
from itcore.tiles cimport TILE, VECS, at, copy, dot, fill, padded, vectors
from itcore.simd.vec cimport any_lane, at_least, at_most, is_observed_mask, keep, less, mask, splat, vec, vsqrt, where

cdef enum:  # the columns of SearchState.scalars
    LOSS, DAMPING
    REDUCTION   # the predicted reduction of the pending step
    STEP_SCALE  # the best length along the last step, in Gauss-Newton steps
    BACKTRACK   # the fraction of a rejected step to try next; zero after an acceptance
    ACTIVE      # one or zero
    ROW_INDEX   # in the caller's tile
    N_SCALARS

cdef struct SearchState:  # contiguous tiles, so that one loop moves a row to another lane
    float* scalars
    float* best
    float* trial
    float* step
    float* targets


cdef Py_ssize_t get_search_scratch_size(const Decoder* decoder) noexcept nogil:
    return (N_SCALARS + 3 * decoder.n_inputs + decoder.n_outputs) * TILE


cdef inline void freeze_at_bound(const Decoder* decoder, const DecoderTiles* tiles, vec trial, Py_ssize_t i,
                                 Py_ssize_t v, float low, float high) noexcept nogil:
    """Exclude latent variable `i` from the next step in the rows where a bound on it is active."""
    cdef vec neg_gradient = at(tiles.neg_gradient, i)[v]
    cdef mask free = less(splat(low), trial) | less(splat(0), neg_gradient)
    cdef Py_ssize_t k
    free &= less(trial, splat(high)) | less(neg_gradient, splat(0))
    if any_lane(~free):
        at(tiles.neg_gradient, i)[v] = keep(free, neg_gradient)
        for k in range(i * decoder.n_outputs, (i + 1) * decoder.n_outputs):
            at(tiles.jacobian, k)[v] = keep(free, at(tiles.jacobian, k)[v])


cdef inline void evaluate_trial(const Decoder* decoder, SearchState state, Py_ssize_t v, vec error,
                                SearchOptions options) noexcept nogil:
    """Accept the trial point in the rows where it lowers the loss."""
    cdef Py_ssize_t i
    cdef float* scalars = state.scalars
    cdef vec old_loss = at(scalars, LOSS)[v], reduction = at(scalars, REDUCTION)[v]
    cdef vec loss = error + compute_penalty(decoder, options.prior, state.trial, v)
    cdef mask improved = less(splat(0), at(scalars, ACTIVE)[v]) & less(loss, old_loss)
    cdef mask is_first = ~less(old_loss, splat(INFINITY))
    # The minimum of the parabola through the old loss, its derivative and the trial loss.
    cdef vec minimizer = reduction / at_least(loss - old_loss + reduction + reduction,
                                              splat(0.25) * reduction + splat(1e-30))
    cdef vec step_scale = at_least(at_most(at(scalars, STEP_SCALE)[v] * minimizer, splat(2)), splat(0.5))
    at(scalars, BACKTRACK)[v] = keep(~improved, at_least(keep(is_observed_mask(minimizer), minimizer), splat(0.1)))
    at(scalars, STEP_SCALE)[v] = where(improved & ~is_first, step_scale, splat(1))
    at(scalars, DAMPING)[v] = where(improved, splat(0.25) * at(scalars, DAMPING)[v],
                                    splat(4) * at(scalars, DAMPING)[v] + splat(0.01))
    at(scalars, LOSS)[v] = where(improved, loss, old_loss)
    for i in range(decoder.n_inputs):
        at(state.best, i)[v] = where(improved, at(state.trial, i)[v], at(state.best, i)[v])


cdef inline void compute_gradient(const Decoder* decoder, const DecoderTiles* tiles, SearchState state, Py_ssize_t v,
                                  SearchOptions options) noexcept nogil:
    """Set tiles.neg_gradient at the trial point."""
    cdef Py_ssize_t f = decoder.n_inputs, n = decoder.n_outputs, i
    cdef vec prior, trial
    for i in range(f):
        prior, trial = get_prior(decoder, options.prior, i), at(state.trial, i)[v]
        at(tiles.neg_gradient, i)[v] = -dot(tiles.jacobian + i * n * TILE, tiles.residuals, n, v) - prior * trial
        if options.bounds:
            freeze_at_bound(decoder, tiles, trial, i, v, options.bounds[i], options.bounds[f + i])


cdef inline void compute_next_trial(const Decoder* decoder, const DecoderTiles* tiles, SearchState state, Py_ssize_t v,
                                    SearchOptions options) noexcept nogil:
    """Set the next trial point: along the Gauss-Newton step after an acceptance, or else by backtracking."""
    cdef Py_ssize_t f = decoder.n_inputs, i
    cdef float* scalars = state.scalars
    cdef vec backtrack = at(scalars, BACKTRACK)[v], squared_norm = dot(tiles.step, tiles.step, f, v), step, trial
    cdef mask improved = ~less(splat(0), backtrack)
    cdef vec length = at_most(splat(options.max_step_norm) / vsqrt(squared_norm + splat(1e-30)),
                              at(scalars, STEP_SCALE)[v])
    cdef vec reduction = where(improved, length * dot(tiles.step, tiles.neg_gradient, f, v),
                               backtrack * at(scalars, REDUCTION)[v])
    cdef vec negligible = splat(options.tolerance) * at(scalars, LOSS)[v] + splat(1e-11 * decoder.n_outputs)
    cdef mask active = less(splat(0), at(scalars, ACTIVE)[v]) & less(negligible, reduction)
    # The loss cannot resolve the final step, so accept it untested, unless it is long and thus ill-conditioned.
    cdef vec max_final_step = splat(1e-3 * options.max_step_norm * options.max_step_norm)
    cdef mask converged = improved & ~active & less(squared_norm, max_final_step)
    for i in range(f):
        step = where(improved, length * at(tiles.step, i)[v], backtrack * at(state.step, i)[v])
        at(state.best, i)[v] += keep(converged, step)
        trial = at(state.best, i)[v] + keep(active, step)
        if options.bounds:
            trial = at_most(at_least(trial, splat(options.bounds[i])), splat(options.bounds[f + i]))
        at(state.step, i)[v], at(state.trial, i)[v] = step, trial
    at(scalars, REDUCTION)[v], at(scalars, ACTIVE)[v] = reduction, keep(active, splat(1))


cdef inline void store_result(SearchState state, Py_ssize_t n_inputs, Py_ssize_t lane, float* x) noexcept nogil:
    cdef Py_ssize_t row_index = <Py_ssize_t>state.scalars[ROW_INDEX * TILE + lane], i
    for i in range(n_inputs):
        x[i * TILE + row_index] = state.best[i * TILE + lane]


cdef inline void compact_lanes(const Decoder* decoder, SearchState state, Py_ssize_t width, Py_ssize_t new_width,
                               float* x) noexcept nogil:
    """Move the active rows into the first `new_width` lanes, and store the converged rows that they displace."""
    cdef const float* active = state.scalars + ACTIVE * TILE
    cdef Py_ssize_t n_columns = get_search_scratch_size(decoder) // TILE, free_lane = 0, lane, k
    for lane in range(new_width, width):
        if active[lane]:
            while active[free_lane]:
                free_lane += 1
            store_result(state, decoder.n_inputs, free_lane, x)
            for k in range(n_columns):
                state.scalars[k * TILE + free_lane] = state.scalars[k * TILE + lane]
        else:
            store_result(state, decoder.n_inputs, lane, x)


cdef void optimize_latent(const Decoder* decoder, const DecoderTiles* tiles, const float* targets, float* x,
                          const float* selected, Py_ssize_t n_rows, SearchOptions options,
                          float* scratch) noexcept nogil:
    """Minimise each row's loss over the latent tile `x`, in place, where the column `selected` is 1 or is NULL.

    Rows converge independently. Active rows are compacted, so that a few slow ones do not cost a whole tile.
    """
    cdef Py_ssize_t f = decoder.n_inputs, width = padded(n_rows), lane, v, evaluation
    cdef int n_active
    cdef vec errors[VECS]
    cdef SearchState state
    state.scalars = take(&scratch, N_SCALARS * TILE)
    state.best, state.trial, state.step = scratch, scratch + f * TILE, scratch + 2 * f * TILE
    state.targets = scratch + 3 * f * TILE
    fill(state.scalars, N_SCALARS, 0)
    fill(state.scalars + LOSS * TILE, 1, INFINITY)
    for lane in range(width):
        state.scalars[ROW_INDEX * TILE + lane] = lane
        state.scalars[ACTIVE * TILE + lane] = 0 if lane >= n_rows else selected[lane] if selected else 1
    copy(x, f, state.best)
    copy(x, f, state.trial)
    fill(state.step, f, 0)
    for evaluation in range(options.max_evaluations):
        n_active = 0
        for lane in range(width):
            n_active += <int>state.scalars[ACTIVE * TILE + lane]
        if n_active == 0:
            break
        if padded(n_active) < width:
            if targets != state.targets:
                copy(targets, decoder.n_outputs, state.targets)
            compact_lanes(decoder, state, width, padded(n_active), x)
            targets, width = state.targets, padded(n_active)
        decode(decoder, tiles, state.trial, width)
        compute_residuals(decoder, tiles, targets, width, errors)
        for v in range(vectors(width)):
            evaluate_trial(decoder, state, v, errors[v], options)
        if evaluation + 1 == options.max_evaluations:
            break
        compute_jacobian(decoder, tiles, targets, width)
        for v in range(vectors(width)):
            compute_gradient(decoder, tiles, state, v, options)
        factor_normal_matrix(decoder, tiles, width, options.prior, state.scalars + DAMPING * TILE)
        copy(tiles.neg_gradient, f, tiles.step)
        solve_normal_equations(tiles.cholesky, f, tiles.step, width)
        for v in range(vectors(width)):
            compute_next_trial(decoder, tiles, state, v, options)
    for lane in range(width):
        store_result(state, f, lane, x)
