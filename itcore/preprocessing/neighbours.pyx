"""Exact nearest neighbours among rows with missing values."""

import numpy as np

from libc.math cimport INFINITY

from itcore.parallel cimport Plan, run
from itcore.simd.vec cimport LANES, any_lane, is_observed_mask, keep, less, splat, vec
from itcore.tiles cimport TILE, VECS, at

from itcore.tiles import pack

cdef struct Job:
    const float* queries
    const float* references  # tiles, padded with infinities
    Py_ssize_t n_columns, n_tiles, n_neighbours
    bint has_missing_references
    Py_ssize_t* indices
    float* distances


cdef inline void compute_distances(const Job* job, const float* query, const float* tile, vec* distances,
                                   const bint has_missing) noexcept nogil:
    cdef vec counts[VECS]
    cdef vec difference
    cdef float n_observed = 0
    cdef Py_ssize_t k, v
    for v in range(VECS):
        distances[v] = counts[v] = splat(0)
    for k in range(job.n_columns):
        if query[k] == query[k]:
            n_observed += 1
            for v in range(VECS):
                difference = at(tile, k)[v] - splat(query[k])
                if has_missing:
                    counts[v] += keep(is_observed_mask(difference), splat(1))
                    difference = keep(is_observed_mask(difference), difference)
                distances[v] += difference * difference
    for v in range(VECS):
        if has_missing:
            distances[v] /= counts[v]
        else:
            distances[v] *= splat(1 / n_observed)


cdef void search_range(const void* context, Py_ssize_t start, Py_ssize_t stop, float* scratch,
                       double* _sums) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef Py_ssize_t last = job.n_neighbours - 1, row, tile, lane, rank, v
    cdef Py_ssize_t* indices
    cdef float* best
    cdef const float* query
    for row in range(start, stop):
        indices, best = job.indices + row * job.n_neighbours, job.distances + row * job.n_neighbours
        query = job.queries + row * job.n_columns
        for tile in range(job.n_tiles):
            if job.has_missing_references:
                compute_distances(job, query, job.references + tile * job.n_columns * TILE, <vec*>scratch, True)
            else:
                compute_distances(job, query, job.references + tile * job.n_columns * TILE, <vec*>scratch, False)
            for v in range(VECS):
                if not any_lane(less(at(scratch, 0)[v], splat(best[last]))):
                    continue
                for lane in range(v * LANES, (v + 1) * LANES):
                    if scratch[lane] < best[last]:
                        rank = last
                        while rank > 0 and scratch[lane] < best[rank - 1]:
                            best[rank], indices[rank] = best[rank - 1], indices[rank - 1]
                            rank -= 1
                        best[rank], indices[rank] = scratch[lane], tile * TILE + lane


def find_neighbours(queries, references, Py_ssize_t n_neighbours, int n_threads=0):
    """Return the indices of each query's nearest references and their distances, (n_queries, n_neighbours), ascending.

    A distance is the mean squared difference over the columns observed in both rows. If too few references have such
    a column, the remaining indices are 0 and their distances infinite.
    """
    cdef const float[:, ::1] query_rows = np.ascontiguousarray(queries, np.float32)
    cdef const float[:, :, ::1] tiles = pack(references, padding=INFINITY, threads=1)
    if not 0 < n_neighbours <= len(references) or not 0 < query_rows.shape[1] == tiles.shape[1] or not len(queries):
        raise ValueError(f"Cannot find n_neighbours={n_neighbours} of {np.shape(queries)} in {np.shape(references)}.")
    cdef Py_ssize_t[:, ::1] indices = np.zeros((len(queries), n_neighbours), np.intp)
    cdef float[:, ::1] distances = np.full((len(queries), n_neighbours), INFINITY, np.float32)
    cdef Job job = Job(&query_rows[0, 0], &tiles[0, 0, 0], tiles.shape[1], tiles.shape[0], n_neighbours,
                       np.isnan(references).any(), &indices[0, 0], &distances[0, 0])
    run(search_range, &job, Plan(len(queries), TILE, 0, 4.0 * np.size(references), n_threads), NULL)
    return indices.base, distances.base
