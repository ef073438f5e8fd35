# Restores the derivative of a projection whose targets were rounded to a grid.

from libc.string cimport memcpy, memset

from itcore.imputation.ensemble cimport TileProjection
from itcore.linalg.cholesky cimport factorize_cholesky, solve_cholesky
from itcore.linalg.symmetric cimport take_doubles
from itcore.parallel cimport take
from itcore.simd.vec cimport is_observed_mask, keep, splat, vec
from itcore.tiles cimport TILE, at, vectors


cdef inline Py_ssize_t get_rounding_scratch_size(Py_ssize_t n_outputs, Py_ssize_t n_latent) noexcept nogil:
    return (n_latent * n_latent + 2 * n_outputs) * TILE + 4 * n_latent * n_latent


cdef inline void compute_rounding_step(const TileProjection* projection, const double* rows, Py_ssize_t n_rows,
                                       const double* centre, const double* inverse_scale, const float* targets,
                                       const float* jacobian, double* steps, float* scratch) noexcept nogil:
    """Write each row's least-squares change of latent variables for (rows - centre) * inverse_scale - targets."""
    cdef Py_ssize_t n = projection.n_outputs, n_latent = projection.n_latent, row, j, a, b, v
    cdef float* normal_matrices = take(&scratch, n_latent * n_latent * TILE)
    cdef double* errors = take_doubles(&scratch, n * TILE)
    cdef double* matrix = take_doubles(&scratch, 2 * n_latent * n_latent)
    cdef double totals[TILE]
    cdef double error, damping = 1e-5  # relative; above the error of the float32 normal matrix
    cdef vec total
    for row in range(TILE):
        for j in range(n):
            error = 0 if row >= n_rows else (
                (rows[row * n + j] - centre[j]) * inverse_scale[j]
                - targets[j * TILE + row])
            errors[j * TILE + row] = error if error == error else 0
    for a in range(n_latent):
        memset(totals, 0, sizeof(totals))
        for j in range(n):
            for row in range(n_rows):
                totals[row] += jacobian[(a * n + j) * TILE + row] * errors[j * TILE + row]
        for row in range(n_rows):
            steps[row * n_latent + a] = totals[row]
        for b in range(a + 1):
            for v in range(vectors(n_rows)):
                total = splat(0)
                for j in range(n):
                    total += keep(is_observed_mask(at(targets, j)[v]),
                                  at(jacobian, a * n + j)[v] * at(jacobian, b * n + j)[v])
                at(normal_matrices, b * n_latent + a)[v] = total
    for row in range(n_rows):
        for a in range(n_latent):
            for b in range(a + 1):
                matrix[b * n_latent + a] = normal_matrices[(b * n_latent + a) * TILE + row]
            matrix[a * n_latent + a] *= 1 + damping
            matrix[a * n_latent + a] += damping * projection.prior[n_latent + a] + 1e-30
        memcpy(matrix + n_latent * n_latent, matrix, n_latent * n_latent * sizeof(double))
        factorize_cholesky(matrix, n_latent, matrix + n_latent * n_latent)
        solve_cholesky(matrix, n_latent, steps + row * n_latent)
