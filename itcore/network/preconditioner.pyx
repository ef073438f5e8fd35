"""An approximate inverse of the reduced Gauss-Newton matrix, from a sample of the latent variables.

With features a = [sigmoid(V [x, 1]), 1] and z[j, m] = sigmoid'[j] [x, 1][m], a change of the weights moves a row's
outputs by  dW a + sum over j, m of W[:, j] dV[j, m] z[j, m].  So for complete rows the Gauss-Newton matrix needs only
W'W and the sums  A = sum a a',  C = sum a z',  Z = sum z z'.

Eliminating a row's latent variables subtracts g g' for each column q of its orthonormalised Jacobian, where
g = [(W'q) z, q (x) a]. Each q lies in the span of W, and mostly in its few leading directions U. With
dW = U B + dW_rest:

- dW_rest is orthogonal to every q. Its block is I (x) A, and it is eliminated in closed form;
- the remainder, in (dV, B), is small and dense, and is factored.

For complete rows and the whole span this is the reduced matrix itself. Missing values, row weights, sigmoid outputs,
sampling and a truncated span make it inexact, which conjugate gradients on the exact matrix correct.
"""

import numpy as np

from libc.string cimport memcpy

from itcore.linalg.cholesky cimport solve_cholesky
from itcore.linalg.dense cimport (Block, add_product, factorize_blocked, get_row, invert_regularized, set_product,
                                  transpose_block, view_block, view_matrix)
from itcore.network.decoder cimport Shape, count_hidden_weights, is_circular

from itcore.network.curvature import compute_reduced_matrix

ROUNDING = 3e-7  # of the float32 sums, relative to their diagonal
MAX_COUPLING_WORK = 4e6  # n_inputs times the entries of the dense matrix; above it, the g g' terms are omitted


def limit_directions(Shape shape not None, Py_ssize_t count):
    """Return the largest affordable number of columns of U up to `count`; 1 if the g g' terms must be omitted."""
    while count > 1 and not _is_coupled(shape, count):
        count -= 1
    return count


def _is_coupled(Shape shape, Py_ssize_t n_directions):
    size = count_hidden_weights(&shape.decoder) + n_directions * (shape.decoder.output_layer.inputs + 1)
    return shape.n_inputs * size**2 / 2 < MAX_COUPLING_WORK and n_directions >= min(shape.n_inputs, shape.n_outputs)


cdef class Preconditioner:
    """`directions` (n_outputs, n_directions) is U, and `output_gain` (n_outputs,) each output's typical derivative.

    Call `update_matrix` for new weights, then `factorize` for each damping, then `solve`.
    """
    cdef Shape shape, compact_shape
    cdef list arrays
    cdef const double[::1] output_gain
    cdef const double[:, ::1] matrix
    cdef double[::1] floor
    cdef bint is_coupled
    cdef Py_ssize_t n_hidden_weights
    cdef Block directions, outputs, in_span, off_span, off_span_gram
    cdef Block inverse_gram, regression, factor, per_unit, solution

    def __init__(self, Shape shape not None, directions, const double[::1] output_gain not None):
        cdef Py_ssize_t n = shape.n_outputs, h = shape.n_hidden, k = shape.decoder.output_layer.inputs + 1
        cdef Py_ssize_t r = np.shape(directions)[1], v = count_hidden_weights(&shape.decoder)
        if len(directions) != n or output_gain.shape[0] != n:
            raise ValueError(f"directions and output_gain must have length n_outputs={n}.")
        self.shape, self.output_gain, self.n_hidden_weights, self.arrays = shape, output_gain, v, []
        self.is_coupled, self.floor = _is_coupled(shape, r), np.zeros(v + r * k)
        # One more output, with zero weights and dot products of 1, has the blocks C and A.
        circular = tuple([i for i in range(shape.n_inputs) if is_circular(&shape.decoder, i)])
        self.compact_shape = Shape(shape.n_inputs, h, r + 1, shape.decoder.sigmoid_inputs, None, circular)
        self.directions = self.allocate_block(n, r, directions)
        self.outputs, self.in_span = self.allocate_block(n, k), self.allocate_block(r, k)
        self.off_span, self.off_span_gram = self.allocate_block(n, h), self.allocate_block(h, h)
        self.inverse_gram, self.regression = self.allocate_block(k, k), self.allocate_block(k, v)
        self.factor, self.per_unit = self.allocate_block(v + r * k, v + r * k), self.allocate_block(h, k)
        self.solution = self.allocate_block(1, v + r * k)

    cdef Block allocate_block(self, Py_ssize_t n_rows, Py_ssize_t n_columns, values=None) except *:
        array = np.zeros(n_rows * n_columns + 1)
        if values is not None:
            array[:n_rows * n_columns] = np.ravel(values)
        self.arrays.append(array)
        cdef double[::1] data = array
        return view_matrix(&data[0], n_rows, n_columns)

    cdef void check_length(self, const double[::1] vector) except *:
        if vector.shape[0] != self.shape.n_weights:
            raise ValueError(f"Got {vector.shape[0]} values; expected n_weights={self.shape.n_weights}.")

    cdef void split_output_layer(self, const double* output_layer, bint divide, Block in_span) noexcept nogil:
        """Scale `output_layer` by the gains or their inverses. Set `in_span` to B, and self.outputs to the rest."""
        cdef Py_ssize_t k = self.outputs.n_columns, i, j
        cdef double gain
        for i in range(self.outputs.n_rows):
            gain = 1 / self.output_gain[i] if divide else self.output_gain[i]
            for j in range(k):
                get_row(self.outputs, i)[j] = output_layer[i * k + j] * gain
        set_product(in_span, transpose_block(self.directions), self.outputs)
        add_product(self.outputs, -1, self.directions, in_span)

    def update_matrix(self, const double[::1] weights not None, latent, double n_rows, float prior, int n_threads=0,
                      Py_ssize_t n_anchored=0):
        """Form the matrix of `n_rows` rows from their sample `latent` (n_samples, n_inputs), of which the first
        `n_anchored` are not eliminated."""
        self.check_length(weights)
        cdef Py_ssize_t h = self.shape.n_hidden, p = self.shape.n_nodes + 1, v = self.n_hidden_weights, i, j, m
        cdef Py_ssize_t r = self.in_span.n_rows, k = self.in_span.n_columns
        cdef float[::1] compact_weights = np.zeros(self.compact_shape.n_weights, np.float32)
        cdef float[:, ::1] unit_gram = np.ones((h + r + 1, h + r + 1), np.float32)
        cdef double total
        self.split_output_layer(&weights[v], False, self.in_span)
        for i in range(self.outputs.n_rows):
            memcpy(get_row(self.off_span, i), get_row(self.outputs, i), h * sizeof(double))
        set_product(self.off_span_gram, transpose_block(self.off_span), self.off_span)
        for i in range(v + r * k):
            compact_weights[i] = <float>(weights[i] if i < v else self.in_span.data[i - v])
        for i in range(h):
            for j in range(i, h):
                total = get_row(self.off_span_gram, i)[j]
                for m in range(r):
                    total += get_row(self.in_span, m)[i] * get_row(self.in_span, m)[j]
                unit_gram[i, j] = <float>total
        for m in range(r):
            for i in range(h + r):
                unit_gram[i, h + m] = <float>get_row(self.in_span, m)[i] if i < h else i == h + m
        self.matrix = compute_reduced_matrix(self.compact_shape, compact_weights, unit_gram, latent, prior,
                                             n_anchored if self.is_coupled else len(latent), n_rows / len(latent),
                                             n_threads)
        # The diagonal before the elimination; for the hidden layer, an estimate from sigmoid' <= 1/4.
        cdef Py_ssize_t size = v + r * k
        cdef double rounding = ROUNDING
        for i in range(v):
            self.floor[i] = rounding * unit_gram[i // p, i // p] * self.matrix[i // p * p + p - 1, size + k - 1] / 4
        for i in range(r * k):
            self.floor[v + i] = rounding * self.matrix[size + i % k, size + i % k]

    def factorize(self, const double[::1] ridge not None):
        """Factorize the matrix plus diag(ridge). `ridge` (n_weights,) must be the same for every output unit."""
        self.check_length(ridge)
        if self.matrix is None:
            raise ValueError("Call update_matrix before factorize.")
        cdef double inflation = 1
        with nogil:
            while inflation < 1e30 and not self.try_factorize(&ridge[0], inflation):
                inflation *= 10
        if inflation >= 1e30:
            raise FloatingPointError("training diverged: the Gauss-Newton matrix cannot be factorized")

    cdef bint try_factorize(self, const double* ridge, double inflation) noexcept nogil:
        cdef Py_ssize_t v = self.n_hidden_weights, p = self.shape.n_nodes + 1, k = self.in_span.n_columns
        cdef Py_ssize_t size = self.factor.n_rows, unit, i, j
        cdef Block cross = view_block(&self.matrix[0, size], v, k, size + k)
        cdef double* diagonal = self.solution.data
        cdef double* row
        cdef const double* source
        cdef double coupling
        for i in range(size):
            diagonal[i] = ridge[i if i < v else v + (i - v) % k] + inflation * self.floor[i] + 1e-13 * (inflation - 1)
        if not invert_regularized(self.inverse_gram, view_block(&self.matrix[size, size], k, k, size + k), diagonal + v,
                                  self.factor.data):
            return False
        for i in range(v):
            for j in range(k):
                self.factor.data[j * v + i] = get_row(cross, i)[j]
        set_product(self.regression, self.inverse_gram, view_matrix(self.factor.data, k, v))
        set_product(view_block(self.factor.data, v, v, size), cross, self.regression)
        for i in range(size):
            row, source = get_row(self.factor, i), &self.matrix[i, 0]
            for unit in range(i // p, self.shape.n_hidden if i < v else 0):
                coupling = get_row(self.off_span_gram, i // p)[unit]
                for j in range(unit * p, unit * p + p):
                    row[j] = source[j] - coupling * row[j]
            j = max(v, i)
            memcpy(row + j, source + j, (size - j) * sizeof(double))
            row[i] += diagonal[i]
        return factorize_blocked(self.factor)

    def solve(self, const double[::1] vector not None):
        """Return the factorized matrix's inverse times `vector` (n_weights,)."""
        self.check_length(vector)
        result = np.empty(vector.shape[0])
        cdef double[::1] out = result
        with nogil:
            self.solve_into(&vector[0], &out[0])
        return result

    cdef void solve_into(self, const double* vector, double* out) noexcept nogil:
        cdef Py_ssize_t v = self.n_hidden_weights, p = self.shape.n_nodes + 1, k = self.in_span.n_columns, unit, i, j
        cdef double* x = self.solution.data
        cdef Block in_span = view_matrix(x + v, self.in_span.n_rows, k)
        cdef Block output_layer = view_matrix(out + v, self.outputs.n_rows, k)
        cdef double total
        memcpy(x, vector, v * sizeof(double))
        self.split_output_layer(vector + v, True, in_span)
        set_product(self.per_unit, transpose_block(self.off_span), self.outputs)
        for j in range(k):
            for unit in range(self.shape.n_hidden):
                for i in range(unit * p, unit * p + p):
                    x[i] -= get_row(self.regression, j)[i] * get_row(self.per_unit, unit)[j]
        solve_cholesky(self.factor.data, self.factor.n_rows, x)
        for j in range(k):
            for unit in range(self.shape.n_hidden):
                total = 0
                for i in range(unit * p, unit * p + p):
                    total += get_row(self.regression, j)[i] * x[i]
                get_row(self.per_unit, unit)[j] = total
        memcpy(out, x, v * sizeof(double))
        set_product(output_layer, self.directions, in_span)
        add_product(output_layer, 1, self.outputs, self.inverse_gram)
        add_product(output_layer, -1, self.off_span, self.per_unit)
        for i in range(output_layer.n_rows):
            total = 1 / self.output_gain[i]
            for j in range(k):
                get_row(output_layer, i)[j] *= total
