"""Estimate missing values from mixtures of Student-t components.

Each component is conditioned on the row's observed values as in linalg/conditioning.pxd. With o observed values at
squared distance d, a component with ν degrees of freedom has the log density

    log weight + (log det P - log det A) / 2 - (ν + o) log(1 + d / ν) / 2  +  a term common to all components,

and scales the conditional variances by (ν + d) / (ν + o). Components are averaged in proportion to their densities,
after each one's ratio to the highest in its mixture is raised to the power 1 / temperature.

Each SIMD lane holds one component, so all lanes have the same missing values. (x - mean)' P (x - mean) is written as
[x, 1]' Q [x, 1], so that lanes also share x. The rows of a batch are the innermost loop of every step, which hides the
latency of the short sums. All arithmetic is in float64, so that finite differences of an estimate are meaningful.
"""

import numpy as np

from libc.math cimport INFINITY, fabs
from libc.string cimport memset

from itcore.linalg.conditioning cimport as_lanes, packed_size, take_vectors
from itcore.linalg.reductions cimport sum_lanes
from itcore.linalg.symmetric cimport take_doubles
from itcore.simd.float64 cimport MAX_EXPONENT, clip_above, compute_exp
from itcore.simd.logarithm cimport compute_log
from itcore.simd.memory cimport allocate_aligned
from itcore.simd.vec cimport DLANES, dsplat, dvec

cdef enum:
    ROWS = DLANES        # of a batch
    MAX_FEATURES = 4096  # so that byte offsets in a form fit an int
    PIVOTS_PER_LOG = 32  # their product must fit a double
    # A row's `results` are arrays over the components: the negative log densities, then two fields per missing value.
    ESTIMATE = 1
    VARIANCE = 2
    N_FIELDS = 2

cdef struct Systems:  # a batch's linear systems for one vector of components; the last axis of each array is the row
    Py_ssize_t size     # the unknowns; rows with fewer missing values are padded with the identity
    int* columns        # (size, ROWS): of Q
    int* entries        # (packed_size(size), ROWS): the index in Q of each entry of A
    dvec* equation      # (size + 1, ROWS): a row of [[A, b], [b', r'Pr]]
    dvec* multipliers   # (size, ROWS)
    dvec* inverse       # (packed_size(size + 1), ROWS): L⁻¹ of that matrix's L D L', with D⁻¹ on the diagonal

DEGREES_OF_FREEDOM = STUDENT_DOF


cdef inline Py_ssize_t get_form_size(Py_ssize_t n_features) noexcept nogil:
    """A final row of the identity lets rows of Q be processed in pairs, and pads the linear systems."""
    return packed_size(n_features + 2)


cdef Py_ssize_t get_mixture_scratch_size(const MixtureData* model) noexcept nogil:
    cdef Py_ssize_t n = model.n_features
    return 2 * (ROWS * (1 + N_FIELDS * n) * model.stride + (MAX_ESTIMATORS + 2) * model.stride + model.n_mixtures
                + DLANES * (ROWS + 1) * (packed_size(n + 1) + 3 * n + 1))


cdef inline void evaluate_forms(const dvec* form, const double* x, Py_ssize_t n, dvec* totals) noexcept nogil:
    """Set totals[row] = [x, 1]' Q [x, 1]. The rows share each load of Q."""
    cdef dvec upper[ROWS]
    cdef dvec lower[ROWS]
    cdef dvec sums[ROWS]
    cdef Py_ssize_t i, j, row
    for row in range(ROWS):
        sums[row] = dsplat(0)
    for i in range(0, n + 1, 2):
        for row in range(ROWS):
            upper[row], lower[row] = dsplat(0), form[2 * i + 2] * dsplat(x[(i + 1) * ROWS + row])
        for j in range(i + 1):
            for row in range(ROWS):
                upper[row] += form[j] * dsplat(x[j * ROWS + row])
                lower[row] += form[i + 1 + j] * dsplat(x[j * ROWS + row])
        for row in range(ROWS):
            sums[row] += upper[row] * dsplat(x[i * ROWS + row])
            sums[row] += lower[row] * dsplat(x[(i + 1) * ROWS + row])
        form += 2 * i + 3
    for row in range(ROWS):
        totals[row] = sums[row] + sums[row]


cdef inline void multiply_form_rows(const MixtureData* model, const dvec* form, const int* columns, const double* x,
                                    dvec* out) noexcept nogil:
    """Set out[row] = Q[columns[row]] [x, 1]."""
    cdef Py_ssize_t n = model.n_features, j, row
    cdef const int* offsets[ROWS]
    cdef dvec sums[ROWS]
    cdef dvec odd_sums[ROWS]
    for row in range(ROWS):
        offsets[row], sums[row] = model.byte_offsets + columns[row] * (n + 2), dsplat(0)
        odd_sums[row] = dsplat(0)
    for j in range(0, n + 1, 2):
        for row in range(ROWS):
            sums[row] += (<const dvec*>(<const char*>form + offsets[row][j]))[0] * dsplat(x[j * ROWS + row])
            odd_sums[row] += (<const dvec*>(<const char*>form + offsets[row][j + 1]))[0] * dsplat(
                x[(j + 1) * ROWS + row])
    for row in range(ROWS):
        out[row] = sums[row] + odd_sums[row]


cdef inline void add_equation(const Systems* systems, Py_ssize_t k, dvec* pivots) noexcept nogil:
    """Compute row k of L⁻¹ and `pivots`, D[k], from `equation` and the earlier rows."""
    cdef const dvec* equation = systems.equation
    cdef const dvec* entry = systems.inverse
    cdef dvec* multipliers = systems.multipliers
    cdef dvec* inverse = systems.inverse
    cdef dvec sums[ROWS]
    cdef dvec multiplier
    cdef Py_ssize_t i, j, row
    for row in range(ROWS):
        pivots[row] = equation[k * ROWS + row]
    for i in range(k):
        for row in range(ROWS):
            sums[row] = equation[i * ROWS + row]
        for j in range(i):
            for row in range(ROWS):
                sums[row] += entry[j * ROWS + row] * equation[j * ROWS + row]
        for row in range(ROWS):
            multipliers[i * ROWS + row] = multiplier = -sums[row] * entry[i * ROWS + row]
            pivots[row] += sums[row] * multiplier
        entry += (i + 1) * ROWS
    for j in range(k):
        entry = inverse + (packed_size(j + 1) + j) * ROWS
        for row in range(ROWS):
            sums[row] = multipliers[j * ROWS + row]
        for i in range(j + 1, k):
            for row in range(ROWS):
                sums[row] += multipliers[i * ROWS + row] * entry[row]
            entry += (i + 1) * ROWS
        for row in range(ROWS):
            inverse[(packed_size(k) + j) * ROWS + row] = sums[row]


cdef void add_logarithms(const double* values, Py_ssize_t count, double* totals) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        totals[i] += compute_log(values[i])


cdef inline void factorize_systems(const Systems* systems, const dvec* form, dvec* log_determinants) noexcept nogil:
    """Compute the first `size` rows of `inverse`, which belong to A, and add its log determinant."""
    cdef const int* entries = systems.entries
    cdef dvec* equation = systems.equation
    cdef dvec* inverse = systems.inverse
    cdef dvec pivots[ROWS]
    cdef dvec products[ROWS]
    cdef Py_ssize_t k, i, row
    for k in range(systems.size):
        for i in range(k):
            for row in range(ROWS):
                equation[i * ROWS + row] = form[entries[i * ROWS + row]]
        for row in range(ROWS):
            equation[k * ROWS + row] = dsplat(2) * form[entries[k * ROWS + row]]
        entries += (k + 1) * ROWS
        add_equation(systems, k, pivots)
        for row in range(ROWS):
            inverse[(packed_size(k) + k) * ROWS + row] = dsplat(1) / pivots[row]
            products[row] = products[row] * pivots[row] if k % PIVOTS_PER_LOG else pivots[row]
        if (k + 1) % PIVOTS_PER_LOG == 0 or k + 1 == systems.size:
            add_logarithms(as_lanes(products), ROWS * DLANES, as_lanes(log_determinants))


cdef void condition_components(const MixtureData* model, const Batch* batch, Systems systems, Py_ssize_t vector,
                               double* results) noexcept nogil:
    """Write one vector of each array in every row's `results`."""
    cdef Py_ssize_t n = model.n_features, size = systems.size, step = model.stride // DLANES, j, k, row
    cdef Py_ssize_t row_step = (1 + N_FIELDS * size) * step
    cdef const dvec* form = model.forms + vector * get_form_size(n)
    cdef const dvec* entry
    cdef dvec* out = <dvec*>results + vector
    cdef dvec logarithms[2][ROWS]  # of det A, and of the distance term 1 + d / ν
    cdef dvec factors[ROWS]
    cdef dvec sums[ROWS]
    cdef dvec distances[ROWS]
    cdef double posterior_dof
    for row in range(ROWS):
        logarithms[0][row] = logarithms[1][row] = dsplat(0)
    evaluate_forms(form, as_lanes(batch.values), n, systems.equation + size * ROWS)
    factorize_systems(&systems, form, logarithms[0])
    for k in range(size):
        multiply_form_rows(model, form, systems.columns + k * ROWS, as_lanes(batch.values), systems.equation + k * ROWS)
    add_equation(&systems, size, distances)  # the last row of L⁻¹ is -A⁻¹b, and its pivot the distance
    for k in range(ROWS * DLANES):
        as_lanes(factors)[k] = 1 + fabs(as_lanes(distances)[k]) / <double>STUDENT_DOF  # rounding can make d negative
    add_logarithms(as_lanes(factors), ROWS * DLANES, as_lanes(logarithms[1]))
    for row in range(ROWS):
        posterior_dof = <double>STUDENT_DOF + n - batch.n_missing[row]
        out[row * row_step] = (dsplat(0.5) * (logarithms[0][row] + dsplat(posterior_dof) * logarithms[1][row])
                               - (<const dvec*>model.log_scales)[vector])
        factors[row] *= dsplat(<double>STUDENT_DOF / posterior_dof)
    for j in range(size):
        for row in range(ROWS):
            sums[row] = systems.inverse[(packed_size(j) + j) * ROWS + row]
        for k in range(j + 1, size):
            entry = systems.inverse + packed_size(k) * ROWS
            for row in range(ROWS):
                sums[row] += entry[j * ROWS + row] * entry[j * ROWS + row] * entry[k * ROWS + row]
        for row in range(ROWS):
            out[row * row_step + (N_FIELDS * j + ESTIMATE) * step] = systems.inverse[
                (packed_size(size) + j) * ROWS + row]
            out[row * row_step + (N_FIELDS * j + VARIANCE) * step] = sums[row] * factors[row]


cdef Systems allocate_systems(const MixtureData* model, const Batch* batch, float** scratch) noexcept nogil:
    cdef Py_ssize_t n = model.n_features, size = batch.max_missing, column, k, i, row
    cdef Systems systems
    systems.size, systems.inverse = size, take_vectors(scratch, packed_size(size + 1) * ROWS)
    systems.equation, systems.multipliers = take_vectors(scratch, (size + 1) * ROWS), take_vectors(scratch, size * ROWS)
    systems.columns, systems.entries = <int*>take_vectors(scratch, size), <int*>take_vectors(scratch, packed_size(size))
    for row in range(ROWS):
        for k in range(size):
            column = batch.missing_columns[row * n + k] if k < batch.n_missing[row] else n + 1
            systems.columns[k * ROWS + row] = column
            for i in range(k):
                systems.entries[(packed_size(k) + i) * ROWS + row] = packed_size(column) + min(
                    systems.columns[i * ROWS + row], n)
            systems.entries[(packed_size(k) + k) * ROWS + row] = packed_size(column) + column
    return systems


cdef inline double compute_exponents(const double* nll, Py_ssize_t count, double factor, double limit,
                                     double* out) noexcept nogil:
    """Write `nll` minus a reference, with the excess over its minimum multiplied by `factor`.

    Return the reference, which is the lower of that minimum and `limit`.
    """
    cdef double minimum = INFINITY
    cdef Py_ssize_t k
    for k in range(count):
        minimum = nll[k] if nll[k] < minimum else minimum
    limit = min(minimum, limit)
    for k in range(count):
        out[k] = (nll[k] - minimum) * factor + (minimum - limit)
    return limit


cdef inline double sum_values(const double* values, Py_ssize_t count) noexcept nogil:
    cdef dvec sums = dsplat(0)
    cdef Py_ssize_t k
    for k in range(count // DLANES):
        sums += (<const dvec*>values)[k]
    cdef double total = sum_lanes(sums) if count >= DLANES else 0
    for k in range(count - count % DLANES, count):
        total += values[k]
    return total


cdef void compute_weights(const MixtureData* model, const double* nll, Py_ssize_t n_leading, double* weights,
                          double* leading_weights) noexcept nogil:
    """Set each component's weight in its estimator, and that of the first `n_leading` components in every estimator."""
    cdef Py_ssize_t n_shared = model.offsets[0], last = model.n_estimators - 1, m, start, stop, k
    cdef Py_ssize_t n_weights = model.stride + model.n_mixtures + -model.n_mixtures % <size_t>DLANES
    cdef double* odds = weights + model.stride  # each mixture's factor on the weights of the shared components
    cdef double shared_minimum = compute_exponents(nll, n_shared, 1, INFINITY, weights), normalizer
    for k in range(model.n_components, n_weights):
        weights[k] = 0
    for m in range(model.n_mixtures):
        start, stop = model.offsets[m], model.offsets[m + 1]
        odds[m] = shared_minimum - compute_exponents(nll + start, stop - start, model.inverse_temperature,
                                                     shared_minimum, weights + start)
    clip_above(weights, n_weights, MAX_EXPONENT)
    for k in range(n_weights):
        weights[k] = compute_exp(-weights[k])
    for k in range(model.n_components, model.stride):
        weights[k] = 0
    memset(leading_weights, 0, n_leading * MAX_ESTIMATORS * sizeof(double))
    cdef double shared_total = sum_values(weights, n_shared)
    for m in range(model.n_mixtures):
        start, stop = model.offsets[m], model.offsets[m + 1]
        normalizer = 1 / ((sum_values(weights + start, stop - start) + odds[m] * shared_total)
                          * (1 if m < last else model.n_mixtures - last))
        for k in range(n_shared):
            leading_weights[k * MAX_ESTIMATORS + min(m, last)] += odds[m] * normalizer * weights[k]
        for k in range(start, stop):
            weights[k] *= normalizer
        for k in range(start, min(stop, n_leading)):
            leading_weights[k * MAX_ESTIMATORS + min(m, last)] = weights[k]


cdef void average_components(const MixtureData* model, const double* results, Py_ssize_t n_missing,
                             BasePredictions* predictions, float* scratch) noexcept nogil:
    """The last estimator alone has weight on the components after the leading ones, which fill whole vectors."""
    cdef Py_ssize_t last = model.n_estimators - 1, n_leading = (model.offsets[last] + DLANES - 1) // DLANES * DLANES
    cdef double* leading_weights = take_doubles(&scratch, n_leading * MAX_ESTIMATORS)
    cdef double* weights = <double*>scratch
    compute_weights(model, results, n_leading, weights, leading_weights)
    cdef const double* estimates
    cdef const double* variances
    cdef double first[MAX_ESTIMATORS]  # the moments about `origin`
    cdef double second[MAX_ESTIMATORS]
    cdef double origin, shift
    cdef dvec first_sums, second_sums, shifts
    cdef Py_ssize_t a, k, e
    for a in range(n_missing):
        estimates = results + (N_FIELDS * a + ESTIMATE) * model.stride
        variances = results + (N_FIELDS * a + VARIANCE) * model.stride
        origin = estimates[model.offsets[0]]
        for e in range(MAX_ESTIMATORS):
            first[e] = second[e] = 0
        for k in range(n_leading):
            shift = estimates[k] - origin
            for e in range(MAX_ESTIMATORS - 1):
                first[e] += leading_weights[k * MAX_ESTIMATORS + e] * shift
                second[e] += leading_weights[k * MAX_ESTIMATORS + e] * (shift * shift + variances[k])
        if n_leading < model.stride:
            first_sums = second_sums = dsplat(0)
            for k in range(n_leading // DLANES, model.stride // DLANES):
                shifts = (<const dvec*>estimates)[k] - dsplat(origin)
                first_sums += (<const dvec*>weights)[k] * shifts
                second_sums += (<const dvec*>weights)[k] * (shifts * shifts + (<const dvec*>variances)[k])
            first[last] += sum_lanes(first_sums)
            second[last] += sum_lanes(second_sums)
        for e in range(model.n_estimators):
            predictions[a].estimates[e] = origin + first[e]
            predictions[a].variances[e] = max(second[e] - first[e] * first[e], 1e-12 * second[e])


cdef void predict_mixtures(const MixtureData* model, const Batch* batch, BasePredictions* predictions,
                           float* scratch) noexcept nogil:
    """Set the first n_estimators entries of predictions[row * n_features + a], for each row's a-th missing value."""
    cdef Py_ssize_t row_step = (1 + N_FIELDS * batch.max_missing) * model.stride, k
    cdef double* results = take_doubles(&scratch, ROWS * row_step)
    cdef Systems systems = allocate_systems(model, batch, &scratch)
    for k in range(model.stride // DLANES):
        condition_components(model, batch, systems, k, results)
    for k in range(batch.n_rows):
        average_components(model, results + k * row_step, batch.n_missing[k], predictions + k * model.n_features,
                           scratch)


cdef void write_form(const double* mean, const double* precision, Py_ssize_t n, double* form) noexcept nogil:
    """Write Q = [[P, -P mean, 0], [-mean'P, mean'P mean, 0], [0, 0, 1]] into one lane of zeros."""
    cdef Py_ssize_t i, j
    cdef double* last_row = form + packed_size(n) * DLANES
    cdef double weighted_mean
    for i in range(n):
        weighted_mean = precision[i * n + i] * mean[i]
        form[(packed_size(i) + i) * DLANES] = precision[i * n + i] / 2
        for j in range(i):
            form[(packed_size(i) + j) * DLANES] = precision[i * n + j]
            weighted_mean += precision[i * n + j] * mean[j]
            last_row[j * DLANES] -= precision[i * n + j] * mean[i]
        last_row[i * DLANES] = -weighted_mean
    for i in range(n):
        last_row[n * DLANES] -= last_row[i * DLANES] * mean[i] / 2
    form[(get_form_size(n) - 1) * DLANES] = 0.5


cdef class StudentMixtures:
    """Thread-safe mixtures of Student-t components.

    Mixture m has the components offsets[m]:offsets[m + 1], and all mixtures share those before offsets[0]. Each mixture
    is one base estimator, except that the last of the `n_estimators` averages all remaining mixtures.
    """

    def __init__(
        self,
        const double[:, ::1] means not None,          # (n_components, n_features)
        const double[:, :, ::1] precisions not None,  # (n_components, n_features, n_features)
        const double[::1] log_scales not None,        # (n_components,): log weight + log det P / 2
        offsets,                                      # (n_mixtures + 1,)
        Py_ssize_t n_estimators=1,
        double temperature=1,
    ):
        cdef Py_ssize_t count = means.shape[0], n = means.shape[1], stride = (count + DLANES - 1) // DLANES * DLANES
        if not (0 < n == precisions.shape[1] == precisions.shape[2]
                and count == precisions.shape[0] == log_scales.shape[0]):
            raise ValueError(f"precisions and log_scales have shapes {np.shape(precisions)} and "
                             f"{np.shape(log_scales)}; expected non-empty {(count, n, n)} and {(count,)}.")
        if n > MAX_FEATURES:
            raise ValueError(f"means has {n} features; expected at most {MAX_FEATURES}.")
        cdef const Py_ssize_t[::1] starts = np.array(offsets, np.intp)
        if not 0 < n_estimators < min(MAX_ESTIMATORS, len(starts)):
            raise ValueError(f"n_estimators is {n_estimators}; expected 1 to {min(MAX_ESTIMATORS, len(starts)) - 1}.")
        if starts[0] < 0 or starts[len(starts) - 1] != count or min(np.diff(starts)) < 1:
            raise ValueError(f"offsets is {offsets}; expected increasing indices that end at n_components={count}.")
        cdef Py_ssize_t size = get_form_size(n), source, k, j
        cdef double[::1] memory = allocate_aligned((stride * (size + 1),), np.float64)
        cdef int[:, ::1] byte_offsets = np.empty((n + 2, n + 2), np.intc)
        for k in range(stride):
            source = min(k, count - 1)  # padding lanes repeat the last component
            write_form(&means[source, 0], &precisions[source, 0, 0], n, &memory[(k - k % DLANES) * size + k % DLANES])
            memory[stride * size + k] = log_scales[source]
        for k in range(n + 2):
            for j in range(k + 1):
                byte_offsets[k, j] = byte_offsets[j, k] = (packed_size(k) + j) * sizeof(dvec)
        self.buffers = [starts, memory, byte_offsets]
        self.data = MixtureData(n, count, len(starts) - 1, n_estimators, stride, 1 / temperature, &starts[0],
                                <dvec*>&memory[0], &byte_offsets[0, 0], &memory[stride * size])
