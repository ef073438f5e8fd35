# Conditions a Gaussian on the observed values of DLANES rows at once.
#
# A row is  mean + e,  with e ~ N(0, P⁻¹). Let r be row - mean, with zeros or any estimates for the missing values, and
# u the corrections to those. With D holding a unit vector for each, e = r + D u, and the most probable u minimizes
#
#     (r + D u)' P (r + D u)  =  r'Pr + 2 b'u + u'A u.
#
# So u = -A⁻¹b, its covariance is A⁻¹, and the minimum is the row's squared Mahalanobis distance. A has one row per
# missing value. Vector lanes hold rows, which differ only in the entries of P that they gather, so distinct missingness
# patterns cost no more than a shared one. Collinear columns make P ill-conditioned, hence float64.

from itcore.simd.vec cimport DLANES, dsplat, dvec

cdef struct Batch:  # one row per lane
    Py_ssize_t n_rows  # lanes in use
    Py_ssize_t n_columns
    Py_ssize_t max_missing  # over all lanes
    Py_ssize_t row_indices[8]  # per lane
    Py_ssize_t n_missing[8]  # per lane
    Py_ssize_t* missing_columns  # (DLANES, n_columns)
    dvec* values  # (n_columns + 2,): zero if missing; then the constants 1 and 0
    dvec* observed  # (n_columns,): 1 or 0
    dvec* residual  # (n_columns,): r
    dvec* weighted_residual  # (n_columns,): Pr
    dvec* column  # (n_unknowns + 1,): scratch for `sweep`
    dvec* system  # the packed lower triangle of [[r'Pr, b'], [b, A]]; unknown k has index k + 1


cdef inline double* as_lanes(const dvec* vector) noexcept nogil:
    return <double*>vector


cdef inline Py_ssize_t packed_size(Py_ssize_t size) noexcept nogil:
    return size * (size + 1) >> 1


cdef inline dvec* get_entry(const dvec* packed, Py_ssize_t i, Py_ssize_t j) noexcept nogil:
    """Return the address of element (i, j), i >= j, of a packed lower triangle."""
    return <dvec*>packed + packed_size(i) + j


cdef inline dvec* take_vectors(float** scratch, Py_ssize_t count) noexcept nogil:
    scratch[0] += 2 * DLANES * count
    return <dvec*>scratch[0] - count


cdef inline Py_ssize_t get_batch_scratch_size(Py_ssize_t n_columns, Py_ssize_t n_unknowns) noexcept nogil:
    """Return the scratch size of a batch, in floats."""
    return 2 * DLANES * (5 * n_columns + n_unknowns + 3 + packed_size(n_unknowns + 1))


cdef inline void init_batch(Batch* batch, Py_ssize_t n_columns, Py_ssize_t n_unknowns,
                            float** scratch) noexcept nogil:
    batch.n_columns = n_columns
    batch.missing_columns = <Py_ssize_t*>take_vectors(scratch, n_columns)
    batch.values = take_vectors(scratch, n_columns + 2)
    batch.observed = take_vectors(scratch, n_columns)
    batch.residual = take_vectors(scratch, n_columns)
    batch.weighted_residual = take_vectors(scratch, n_columns)
    batch.column = take_vectors(scratch, n_unknowns + 1)
    batch.system = take_vectors(scratch, packed_size(n_unknowns + 1))
    batch.values[n_columns], batch.values[n_columns + 1] = dsplat(1), dsplat(0)


cdef inline void load_batch(Batch* batch, const double* matrix, Py_ssize_t row_step, const Py_ssize_t* indices,
                            Py_ssize_t count) noexcept nogil:
    """Load the first min(count, DLANES) rows listed in `indices`. Unused lanes repeat the last row."""
    cdef Py_ssize_t n = batch.n_columns, lane, j, n_found
    cdef const double* row
    cdef Py_ssize_t* missing
    batch.n_rows, batch.max_missing = min(count, DLANES), 0
    for j in range(n):
        batch.observed[j] = dsplat(1)
    for lane in range(DLANES):
        batch.row_indices[lane] = indices[min(lane, count - 1)]
        row, missing, n_found = matrix + batch.row_indices[lane] * row_step, batch.missing_columns + lane * n, 0
        for j in range(n):  # branchless, as missing values are unpredictable
            as_lanes(batch.values + j)[lane], missing[n_found] = row[j], j
            n_found += row[j] != row[j]
        for j in range(n_found):
            as_lanes(batch.values + missing[j])[lane] = as_lanes(batch.observed + missing[j])[lane] = 0
        batch.n_missing[lane], batch.max_missing = n_found, max(batch.max_missing, n_found)


cdef inline Py_ssize_t count_missing(const double* row, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t count = 0, j
    for j in range(n):
        count += row[j] != row[j]
    return count


cdef inline void insert_sorted(Py_ssize_t* indices, Py_ssize_t* keys, Py_ssize_t count, Py_ssize_t index,
                               Py_ssize_t key) noexcept nogil:
    """One insertion-sort step. Rows are sorted by missing count, as a batch costs as much as its largest count."""
    while count > 0 and keys[count - 1] > key:
        indices[count], keys[count] = indices[count - 1], keys[count - 1]
        count -= 1
    indices[count], keys[count] = index, key


cdef inline void multiply_block(const double* matrix, const dvec* vector, Py_ssize_t n, dvec* out,
                                const int width) noexcept nogil:
    cdef dvec sums[8]
    cdef Py_ssize_t k
    cdef int j
    for j in range(width):
        sums[j] = dsplat(0)
    for k in range(n):
        for j in range(width):
            sums[j] += dsplat(matrix[k * n + j]) * vector[k]
    for j in range(width):
        out[j] = sums[j]


cdef inline void multiply(const double* symmetric, const dvec* vector, Py_ssize_t n, dvec* out) noexcept nogil:
    cdef Py_ssize_t j = 0
    while n - j > 4 and n >= 8:
        j = min(j, n - 8)  # the last block overlaps the one before
        multiply_block(symmetric + j, vector, n, out + j, 8)
        j += 8
    while j < n and n >= 4:
        j = min(j, n - 4)
        multiply_block(symmetric + j, vector, n, out + j, 4)
        j += 4
    while j < n:
        multiply_block(symmetric + j, vector, n, out + j, 1)
        j += 1


cdef inline dvec dot(const dvec* a, const dvec* b, Py_ssize_t n) noexcept nogil:
    cdef dvec total = dsplat(0)
    cdef Py_ssize_t j
    for j in range(n):
        total += a[j] * b[j]
    return total


cdef inline void gather_precision(Batch* batch, const double* precision, Py_ssize_t row_step) noexcept nogil:
    """Set A, and clear b. Lanes with fewer missing values are padded with the identity."""
    cdef Py_ssize_t lane, a, b
    cdef const Py_ssize_t* missing
    cdef const double* source
    cdef dvec* row
    for a in range(batch.max_missing):
        row = batch.system + packed_size(a + 1)
        for b in range(a + 1):
            row[b] = dsplat(0)
        row[a + 1] = dsplat(1)
    for lane in range(DLANES):
        missing = batch.missing_columns + lane * batch.n_columns
        for a in range(batch.n_missing[lane]):
            row, source = batch.system + packed_size(a + 1), precision + missing[a] * row_step
            for b in range(a + 1):
                as_lanes(row + b + 1)[lane] = source[missing[b]]


cdef inline void build_system(Batch* batch, const double* precision) noexcept nogil:
    """Compute Pr and the system from r."""
    cdef Py_ssize_t n = batch.n_columns, lane, a
    gather_precision(batch, precision, n)
    multiply(precision, batch.residual, n, batch.weighted_residual)
    batch.system[0] = dot(batch.residual, batch.weighted_residual, n)
    for lane in range(DLANES):
        for a in range(batch.n_missing[lane]):
            as_lanes(get_entry(batch.system, a + 1, 0))[lane] = as_lanes(
                batch.weighted_residual + batch.missing_columns[lane * n + a])[lane]


cdef inline dvec sweep(dvec* system, dvec* column, Py_ssize_t k, Py_ssize_t size) noexcept nogil:
    """Goodnight's sweep operator on index k. Returns the pivot.

    Once all unknowns are swept, the system holds [[r'Pr - b'A⁻¹b, (A⁻¹b)'], [A⁻¹b, -A⁻¹]].
    """
    cdef Py_ssize_t a, b
    cdef dvec pivot = get_entry(system, k, k)[0], inverse = dsplat(1) / pivot, factor
    cdef dvec* row = system
    for a in range(size):
        column[a] = get_entry(system, max(a, k), min(a, k))[0]
    for a in range(size):
        factor = column[a] * inverse
        for b in range(a + 1):
            row[b] -= factor * column[b]
        row += a + 1
    for a in range(size):
        get_entry(system, max(a, k), min(a, k))[0] = column[a] * inverse
    get_entry(system, k, k)[0] = -inverse
    return pivot


cdef inline void solve_system(Batch* batch, Py_ssize_t n_unknowns) noexcept nogil:
    cdef Py_ssize_t k
    for k in range(n_unknowns):
        sweep(batch.system, batch.column, k + 1, n_unknowns + 1)


cdef inline void add_conditional_covariance(const Batch* batch, double* total) noexcept nogil:
    """Add the conditional covariances to the lower triangle of `total` (n_columns, n_columns)."""
    cdef Py_ssize_t n = batch.n_columns, lane, a, b
    cdef const Py_ssize_t* missing
    for lane in range(batch.n_rows):
        missing = batch.missing_columns + lane * n
        for a in range(batch.n_missing[lane]):
            for b in range(a + 1):
                total[missing[a] * n + missing[b]] -= as_lanes(get_entry(batch.system, a + 1, b + 1))[lane]


cdef inline void impute_batch(Batch* batch, const double* mean, const double* precision, double* matrix,
                              Py_ssize_t row_step) noexcept nogil:
    """Write the conditional means of the batch's missing values into its rows of `matrix`."""
    cdef Py_ssize_t n = batch.n_columns, lane, j, a
    for j in range(n):
        batch.residual[j] = (batch.values[j] - dsplat(mean[j])) * batch.observed[j]
    build_system(batch, precision)
    solve_system(batch, batch.max_missing)
    for lane in range(batch.n_rows):
        for a in range(batch.n_missing[lane]):
            j = batch.missing_columns[lane * n + a]
            matrix[batch.row_indices[lane] * row_step + j] = mean[j] - as_lanes(get_entry(batch.system, a + 1, 0))[lane]
