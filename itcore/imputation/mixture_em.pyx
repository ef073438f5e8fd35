"""The passes that fit a mixture to some `rows` of a matrix: k-means, assignment to components, and their moments."""

import numpy as np

from cython cimport floating
from libc.math cimport INFINITY, sqrt
from libc.string cimport memset

from itcore.imputation.mixture cimport STUDENT_DOF, compute_student_variance_factor
from itcore.linalg.conditioning cimport Batch, get_batch_scratch_size, init_batch
from itcore.linalg.missing_cells cimport (CellIndex, MissingCells, PanelSums, augment_precision, condition_panel,
                                          estimate_conditioning_work)
from itcore.linalg.symmetric cimport add_lower_product, get_panel_width, load_panel, take_doubles
from itcore.parallel cimport Plan, run, take
from itcore.simd.vec cimport less, mask, splat, vec, vlog, where
from itcore.tiles cimport TILE, VECS, at, dot, fill, product

cdef enum:
    WHITENING_ROWS = 8  # per product with the triangular matrix

cdef struct ClusterJob:
    Py_ssize_t n_columns, n_features, n_clusters
    const float* points
    const Py_ssize_t* rows
    const Py_ssize_t* features
    const float* centres
    Py_ssize_t* labels

cdef struct AssignmentJob:
    Py_ssize_t n_features, n_components
    const double* X
    const Py_ssize_t* rows
    const double* means
    const float* whitening
    const double* log_scales
    Py_ssize_t* labels
    double* distances

cdef struct MomentsJob:
    Py_ssize_t n_features, n_components
    const double* X
    const CellIndex* missing
    const Py_ssize_t* rows     # sorted by component
    const Py_ssize_t* offsets  # of each component's rows
    const double* distances    # in the order of `rows`; NULL for unweighted moments of X as it is
    const double* precisions
    double* means
    double* scatters


cdef int check_indices(name, const Py_ssize_t[::1] indices, Py_ssize_t limit) except -1:
    cdef Py_ssize_t i
    cdef bint is_valid = indices.shape[0] > 0
    for i in range(indices.shape[0]):
        is_valid &= <size_t>indices[i] < <size_t>limit
    if not is_valid:
        raise ValueError(f"{name} is {np.asarray(indices)}; expected at least one index, and all below {limit}.")
    return 0


cdef inline void gather_tile(const floating* X, Py_ssize_t n_columns, const Py_ssize_t* rows, Py_ssize_t n_rows,
                             const Py_ssize_t* features, Py_ssize_t n_features, float* tile) noexcept nogil:
    """Load the listed rows and `features` (NULL for all). The rest of the tile repeats the last row."""
    cdef Py_ssize_t i, j
    cdef const floating* row
    for i in range(TILE):
        row = X + rows[min(i, n_rows - 1)] * n_columns
        for j in range(n_features):
            tile[j * TILE + i] = <float>row[features[j] if features else j]


cdef inline void update_minimum(float* best, Py_ssize_t v, vec cost, Py_ssize_t label, vec distance) noexcept nogil:
    """`best` is a tile with each row's minimum cost, and the label and distance that belong to it."""
    cdef mask is_lower = less(cost, at(best, 0)[v])
    at(best, 0)[v] = where(is_lower, cost, at(best, 0)[v])
    at(best, 1)[v] = where(is_lower, splat(label), at(best, 1)[v])
    at(best, 2)[v] = where(is_lower, distance, at(best, 2)[v])


cdef void cluster_range(const void* context, Py_ssize_t start, Py_ssize_t stop, float* scratch,
                        double* sums) noexcept nogil:
    cdef const ClusterJob* job = <const ClusterJob*>context
    cdef Py_ssize_t n = job.n_features, n_rows, k, i, j
    cdef float* best = take(&scratch, 3 * TILE)
    cdef float* tile = take(&scratch, (n + 1) * TILE)
    fill(tile + n * TILE, 1, 1)
    while start < stop:
        n_rows = min(TILE, stop - start)
        gather_tile(job.points, job.n_columns, job.rows + start, n_rows, job.features, n, tile)
        product(scratch, TILE, job.centres, n + 1, 1, tile, TILE, job.n_clusters, n + 1, TILE, False)
        fill(best, 1, INFINITY)
        fill(best + TILE, 2, 0)
        for k in range(job.n_clusters):
            for i in range(VECS):
                update_minimum(best, i, -at(scratch, k)[i], k, splat(0))
        for i in range(n_rows):
            k = job.labels[start + i] = <Py_ssize_t>best[TILE + i]
            for j in range(n + 1):
                sums[k * (n + 1) + j] += tile[j * TILE + i]
        start += TILE


def cluster_rows(const float[:, ::1] points not None, const Py_ssize_t[::1] rows not None,
                 const Py_ssize_t[::1] features not None, centres, int n_threads=0):
    """Run one k-means step on `features` of the `rows` of `points`, from `centres` (n_clusters, len(features)).

    Return the rows' labels for the updated centres. A centre counts as one point, so clusters may be empty.
    """
    check_indices("rows", rows, points.shape[0])
    check_indices("features", features, points.shape[1])
    cdef Py_ssize_t n = features.shape[0], count = len(centres), k, j, _step
    if not count or np.shape(centres) != (count, n):
        raise ValueError(f"centres has shape {np.shape(centres)}; expected (n_clusters, {n}).")
    cdef float[:, ::1] terms = np.zeros((count, n + 1), np.float32)  # each centre, then minus half its squared norm
    cdef double[:, ::1] sums = np.zeros((count, n + 1))
    cdef Py_ssize_t[::1] labels = np.empty(rows.shape[0], np.intp)
    terms.base[:, :n] = centres
    cdef ClusterJob job = ClusterJob(points.shape[1], n, count, &points[0, 0], &rows[0], &features[0], &terms[0, 0],
                                     &labels[0])
    for _step in range(2):
        for k in range(count):
            terms[k, n] = 0
            for j in range(n):
                terms[k, j] = (terms[k, j] + sums[k, j]) / (1 + sums[k, n])
                terms[k, n] -= terms[k, j] * terms[k, j] / 2
        run(cluster_range, &job, Plan(rows.shape[0], (n + count + 4) * TILE, count * (n + 1), (n + 8) * (count + 50),
                                      n_threads), &sums[0, 0])
    return labels.base


cdef void assign_range(const void* context, Py_ssize_t start, Py_ssize_t stop, float* scratch,
                       double* _sums) noexcept nogil:
    cdef const AssignmentJob* job = <const AssignmentJob*>context
    cdef Py_ssize_t n = job.n_features, n_rows, height, k, i, j
    cdef float* best = take(&scratch, 3 * TILE)
    cdef float* tile = take(&scratch, n * TILE)
    cdef float* centred = take(&scratch, n * TILE)
    cdef float* whitened = scratch
    cdef vec distance, cost
    while start < stop:
        n_rows = min(TILE, stop - start)
        gather_tile(job.X, n, job.rows + start, n_rows, NULL, n, tile)
        fill(best, 1, INFINITY)
        fill(best + TILE, 2, 0)
        for k in range(job.n_components):
            for j in range(n):
                for i in range(VECS):
                    at(centred, j)[i] = at(tile, j)[i] - splat(<float>job.means[k * n + j])
            j = 0
            while j < n:
                height = min(WHITENING_ROWS, n - j)
                product(whitened + j * TILE, TILE, job.whitening + (k * n + j) * n, n, 1, centred, TILE, height,
                        j + height, TILE, False)
                j += height
            for i in range(VECS):
                distance = dot(whitened, whitened, n, i)
                cost = splat((<float>STUDENT_DOF + n) / 2) * vlog(splat(1) + distance * splat(1.0 / <float>STUDENT_DOF))
                update_minimum(best, i, cost - splat(<float>job.log_scales[k]), k, distance)
        for i in range(n_rows):
            job.labels[start + i], job.distances[start + i] = <Py_ssize_t>best[TILE + i], best[2 * TILE + i]
        start += TILE


def assign_components(
    const double[:, ::1] X not None,            # (n_samples, n_features), complete
    const Py_ssize_t[::1] rows not None,
    const double[:, ::1] means not None,        # (n_components, n_features)
    const float[:, :, ::1] whitening not None,  # (n_components, n_features, n_features): lower triangular, P = W'W
    const double[::1] log_scales not None,      # (n_components,): log weight + log det P / 2
    int n_threads=0,
):
    """Return each row's Student-t component of highest density, and its squared Mahalanobis distance from it."""
    cdef Py_ssize_t count = log_scales.shape[0], n = X.shape[1]
    check_indices("rows", rows, X.shape[0])
    if not (0 < count == means.shape[0] == whitening.shape[0]
            and 0 < n == means.shape[1] == whitening.shape[1] == whitening.shape[2]):
        raise ValueError(f"means and whitening have shapes {np.shape(means)} and {np.shape(whitening)}; "
                         f"expected non-empty {(count, n)} and {(count, n, n)}.")
    cdef Py_ssize_t[::1] labels = np.empty(rows.shape[0], np.intp)
    cdef double[::1] distances = np.empty(rows.shape[0])
    cdef AssignmentJob job = AssignmentJob(n, count, &X[0, 0], &rows[0], &means[0, 0], &whitening[0, 0, 0],
                                           &log_scales[0], &labels[0], &distances[0])
    run(assign_range, &job, Plan(rows.shape[0], 3 * (n + 1) * TILE, 0, count * (n + 10) * (n + 10), n_threads), NULL)
    return labels.base, distances.base


cdef void update_component(const MomentsJob* job, Py_ssize_t component, float* scratch) noexcept nogil:
    cdef Py_ssize_t n = job.n_features, width = get_panel_width(n + 1), n_rows, n_missing, i, j
    cdef Py_ssize_t start = job.offsets[component], stop = job.offsets[component + 1], count = stop - start
    cdef double* sums = take_doubles(&scratch, width * width)
    cdef double* precision = take_doubles(&scratch, n * width)
    cdef double* panel = take_doubles(&scratch, TILE * width)
    cdef double* mean = job.means + component * n
    cdef double* scatter = job.scatters + component * n * n
    cdef double weights[TILE]
    cdef Batch batch
    init_batch(&batch, n, n, &scratch)
    memset(sums, 0, width * width * sizeof(double))
    if job.distances:
        augment_precision(mean, job.precisions + component * n * n, n, precision)
    while start < stop:
        n_rows = min(TILE, stop - start)
        load_panel(panel, job.X, n, job.rows + start, n_rows)
        if job.distances:
            for i in range(n_rows):
                weights[i] = job.distances[start + i]
            condition_panel(job.missing, job.rows + start, n_rows, panel, precision, &batch,
                            PanelSums(scatter, NULL, &weights[0]))
            # Rows get the square root of the Student-t weight: the full weight would discard rare but valid extremes.
            for i in range(n_rows):
                n_missing = job.missing.offsets[job.rows[start + i] + 1] - job.missing.offsets[job.rows[start + i]]
                weights[i] = sqrt(1 / sqrt(compute_student_variance_factor(weights[i], n - n_missing)))
            for i in range(n_rows):
                for j in range(width):
                    panel[i * width + j] *= weights[i]
        add_lower_product(sums, panel, panel, n_rows, width)
        start += TILE
    cdef double normalizer = 1 / sums[n * width + n]
    for i in range(n):
        mean[i] = sums[n * width + i] * normalizer
        for j in range(i + 1):
            scatter[i * n + j] += count * (sums[i * width + j] * normalizer - mean[i] * mean[j])
            scatter[j * n + i] = scatter[i * n + j]


cdef void update_range(const void* context, Py_ssize_t start, Py_ssize_t stop, float* scratch,
                       double* _sums) noexcept nogil:
    """Update the components whose middle row is in the range, which balances the threads' work."""
    cdef const MomentsJob* job = <const MomentsJob*>context
    cdef Py_ssize_t k
    for k in range(job.n_components):
        if job.offsets[k] < job.offsets[k + 1] and start <= (job.offsets[k] + job.offsets[k + 1]) // 2 < stop:
            update_component(job, k, scratch)


def compute_component_moments(
    const double[:, ::1] X not None,          # (n_samples, n_features), with estimates in its missing cells
    MissingCells missing not None,
    const Py_ssize_t[::1] rows not None,
    const Py_ssize_t[::1] labels not None,    # one per row
    means,                                    # (n_components, n_features)
    const double[:, :, ::1] precisions=None,  # (n_components, n_features, n_features)
    const double[::1] distances=None,         # one per row, from `assign_components`
    int n_threads=0,
):
    """Return each component's row count, updated mean and scatter matrix (covariance times row count).

    With `precisions` and `distances` this is an EM step, which estimates the missing cells again and downweights
    distant rows. Without, it gives the moments of X as it is.
    """
    cdef double[:, ::1] new_means = np.array(means, float, order="C")
    cdef Py_ssize_t count = new_means.shape[0], n = X.shape[1], n_rows = rows.shape[0], i, index
    cdef bint is_em_step = precisions is not None
    check_indices("rows", rows, X.shape[0])
    check_indices("labels", labels, count)
    shapes = (missing.index.n_rows, missing.index.n_columns), labels.shape[0], new_means.shape[1]
    expected = (X.shape[0], max(n, 1)), n_rows, n
    if is_em_step:
        shapes, expected = (*shapes, np.shape(precisions), np.shape(distances)), (*expected, (count, n, n), (n_rows,))
    if shapes != expected:
        raise ValueError(f"missing, labels, means, precisions and distances have sizes {shapes}; expected {expected}.")
    sizes = np.bincount(labels, minlength=count)
    cdef Py_ssize_t[::1] offsets = np.concatenate([(0, 0), sizes.cumsum()]), sorted_rows = np.empty(n_rows, np.intp)
    cdef double[::1] sorted_distances = np.empty(n_rows)
    for i in range(n_rows):  # a counting sort, which advances offsets[k + 1] from the start of component k to its end
        index = offsets[labels[i] + 1]
        offsets[labels[i] + 1] += 1
        sorted_rows[index], sorted_distances[index] = rows[i], distances[i] if is_em_step else 0
    cdef double[:, :, ::1] scatters = np.zeros((count, n, n))
    cdef MomentsJob job = MomentsJob(n, count, &X[0, 0], &missing.index, &sorted_rows[0], &offsets[0], NULL, NULL,
                                     &new_means[0, 0], &scatters[0, 0, 0])
    cdef Py_ssize_t width = get_panel_width(n + 1)
    cdef double work = 3 * width * (width + 20)
    if is_em_step:
        job.distances, job.precisions = &sorted_distances[0], &precisions[0, 0, 0]
        work += estimate_conditioning_work(n, len(missing.cells) / <double>X.shape[0])
    run(update_range, &job, Plan(n_rows, 2 * width * (width + n + TILE) + get_batch_scratch_size(n, n), 0, work,
                                 n_threads), NULL)
    return sizes, new_means.base, scatters.base
