"""Packed targets in the coordinates of an orthonormal basis."""

import numpy as np

from libc.math cimport NAN

from itcore.network.decoder cimport (Decoder, DecoderTiles, Shape, allocate_decoder_tiles, decode,
                                     get_decoder_scratch_size)
from itcore.parallel cimport Plan, run
from itcore.simd.vec cimport is_observed_mask, lane_sum, less, splat, vec, where
from itcore.tiles cimport TILE, VECS, at, dot, product

from itcore.tiles import allocate

cdef struct Job:
    Decoder decoder
    Py_ssize_t n_directions
    const float* basis
    const float* targets
    const float* latent
    const float* row_weights
    float* compressed


cdef void compress_range(const void* context, Py_ssize_t start, Py_ssize_t stop, float* scratch,
                         double* total) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef Py_ssize_t n = job.decoder.n_outputs, m = job.n_directions, row, k, v
    cdef DecoderTiles tiles = allocate_decoder_tiles(&job.decoder, &scratch)
    cdef float* compressed
    cdef vec target, weight
    while start < stop:
        compressed = job.compressed + start * m
        for row in range(TILE):
            scratch[row] = 0 if start + row >= stop else job.row_weights[start + row] if job.row_weights else 1
        decode(&job.decoder, &tiles, job.latent + start * job.decoder.n_inputs, TILE)
        for v in range(n * VECS):
            target = at(job.targets + start * n, 0)[v]
            at(tiles.residuals, 0)[v] = where(is_observed_mask(target), target, at(tiles.residuals, 0)[v])
        product(compressed, TILE, job.basis, 1, m, tiles.residuals, TILE, m, n, TILE, False)
        product(tiles.jacobian, TILE, job.basis, m, 1, compressed, TILE, n, m, TILE, False)
        for v in range(n * VECS):
            at(tiles.residuals, 0)[v] -= at(tiles.jacobian, 0)[v]
        for v in range(VECS):
            weight = at(scratch, 0)[v]
            total[0] += lane_sum(weight * dot(tiles.residuals, tiles.residuals, n, v))
            for k in range(m):
                at(compressed, k)[v] = where(less(splat(0), weight), at(compressed, k)[v], splat(NAN))
        start += TILE


def compress_targets(Shape shape not None, weights, const float[:, ::1] basis not None, Py_ssize_t n_rows,
                     const float[:, :, ::1] targets not None, const float[:, :, ::1] latent not None,
                     const float[:, :, ::1] row_weights=None, int n_threads=0):
    """Return the tiles of targets @ basis, and the weighted squared distance of the targets from its span.

    The tiles are those of `TrainingKernel`, and basis is (n_outputs, n_directions). The network fills missing values.
    """
    cdef Py_ssize_t n_tiles = (n_rows + TILE - 1) // TILE
    cdef const float[::1] float_weights = np.asarray(weights, np.float32)
    if (n_rows < 1 or basis.shape[0] != shape.n_outputs or basis.shape[1] < 1
            or np.shape(targets) != (n_tiles, shape.n_outputs, TILE)
            or np.shape(latent) != (n_tiles, shape.n_inputs, TILE)
            or row_weights is not None and np.shape(row_weights) != (n_tiles, 1, TILE)):
        raise ValueError(f"basis, targets, latent and row_weights must match the network and n_rows={n_rows}.")
    result = allocate(n_rows, basis.shape[1])
    cdef float[:, :, ::1] compressed = result
    cdef Job job = Job(shape.bind_decoder(float_weights), basis.shape[1], &basis[0, 0], &targets[0, 0, 0],
                       &latent[0, 0, 0], NULL, &compressed[0, 0, 0])
    if row_weights is not None:
        job.row_weights = &row_weights[0, 0, 0]
    cdef Py_ssize_t scratch = get_decoder_scratch_size(&job.decoder) + TILE
    cdef double distance
    run(compress_range, &job, Plan(n_rows, scratch, 1, 3.0 * shape.n_weights, n_threads), &distance)
    return result, distance
