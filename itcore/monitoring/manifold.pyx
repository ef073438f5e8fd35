"""One row against a net's manifold, under a full noise covariance, while sensors are excluded one at a time.

A row is b + W h(x) + e, with x ~ N(0, I) and e ~ N(0, P⁻¹), where the features h are the sigmoid units and then x
itself. These join the sensors as extra variables of one Sweep, with the matrix [I W]' P [I W]. Whichever sensors are
excluded, the distance at x is then

    distance - 2 c'h + h'G h + x'x

where c and G are the features' part of the swept weighted residual and matrix. So the cost of a Gauss-Newton step on x
does not grow with the sensors. At the minimum the Jacobian's directions are eliminated too, so that a sensor's z-score
allows for the move along the manifold that would follow its exclusion. With no features this is a plain Gaussian.
"""

cimport cython
from libc.math cimport INFINITY, fabs
from libc.string cimport memcpy

from itcore.linalg.cholesky cimport factorize_cholesky, solve_cholesky
from itcore.linalg.reductions cimport compute_padded_dot
from itcore.linalg.sweep cimport Precision, Sweep, add_scaled, allocate_matrix, get_padded_size, multiply_rows
from itcore.simd.vec cimport LANES, sigmoid, vec

import numpy as np

cdef int MAX_STEPS = 12
cdef double MIN_REDUCTION = 1.0  # a step that predicts less, in squared standard deviations, is not checked
cdef double MAX_CURVATURE = 0.25
cdef double MAX_INITIAL_REDUCTION = 200  # a guess that predicts a larger reduction may be near another minimum


def create_joint_precision(precision, output_weights):
    """Return [I W]' P [I W], with the sensors padded to whole vectors. einsum avoids a threaded BLAS."""
    cdef Py_ssize_t n = len(precision), width = get_padded_size(n)
    weights = output_weights[:len(output_weights) - 1]
    joint = np.zeros((width + len(weights),) * 2)
    joint[:n, :n] = precision
    joint[width:, :n] = np.einsum("hi,ij->hj", weights, precision)
    joint[:n, width:] = joint[width:, :n].T
    joint[width:, width:] = np.einsum("gi,hi->gh", joint[width:, :n], weights)
    return Precision(joint)


@cython.final
cdef class Manifold:
    def __init__(self, Precision joint not None, input_weights, output_weights, encoder, codebook):
        """The weights are (n_latent + 1, sigmoids) and (sigmoids + n_latent + 1, n_sensors), each with its bias last.

        `encoder`, (n_sensors + 1, n_latent), gives a linear guess at a complete row's latent variables.
        """
        cdef Py_ssize_t i, k, n = len(encoder) - 1, h = len(output_weights) - 1, f = len(input_weights) - 1
        shapes = np.shape(input_weights), np.shape(output_weights), np.shape(encoder), np.shape(codebook)[1:]
        if min(f, h) < 0 or shapes != ((f + 1, h - f), (h + 1, n), (n + 1, f), (f,)) \
                or joint.size != get_padded_size(n) + h or (h and not (f and len(codebook))):
            raise ValueError(f"weights and codebook of shapes {shapes} do not make a net with {n} outputs")
        self.n_sensors, self.n_features, self.n_latent, self.n_vectors = n, h, f, len(codebook)
        self.sensor_width, self.feature_width = get_padded_size(n), get_padded_size(h)
        self.codebook_width = get_padded_size(self.n_vectors)
        self.sweep = Sweep(joint, n)
        gram = np.empty((h, h))
        cdef double[:, ::1] entries = gram
        for i in range(h):
            for k in range(h):
                entries[i, k] = joint.matrix[(self.sensor_width + i) * self.sweep.width + self.sensor_width + k]
        features = 0.5 + 0.5 * np.tanh(0.5 * (np.einsum("kf,fh->kh", codebook, input_weights[:f]) + input_weights[f]))
        features = np.hstack([features, codebook])
        costs = (np.einsum("kh,hg->kg", features, gram) * features).sum(axis=1) + np.square(codebook).sum(axis=1)

        arrays = self.arrays = []
        self.offset = allocate_matrix(arrays, 1, self.sensor_width, output_weights[h])
        self.input_weights = allocate_matrix(arrays, f + 1, self.feature_width,
                                             np.hstack([input_weights, np.eye(f + 1, f)]))
        self.encoder = allocate_matrix(arrays, f, self.sensor_width, encoder[:n].T)
        self.encoder_bias = allocate_matrix(arrays, 1, f,
                                            encoder[n] + np.einsum("j,jf->f", output_weights[h], encoder[:n]))
        self.codebook = allocate_matrix(arrays, self.n_vectors, f, codebook)
        self.codebook_features = allocate_matrix(arrays, h, self.codebook_width, features.T)
        self.initial_codebook_costs = allocate_matrix(arrays, 1, self.codebook_width, costs)
        self.codebook_costs = allocate_matrix(arrays, 1, self.codebook_width)
        self.codebook_scratch = allocate_matrix(arrays, 1, self.codebook_width)
        self.initial_gram = allocate_matrix(arrays, h, self.feature_width, gram)
        self.swept_gram = allocate_matrix(arrays, h, self.feature_width)
        self.residual = allocate_matrix(arrays, 1, self.sensor_width)
        self.latent = allocate_matrix(arrays, 1, f + 1, np.ones(f + 1))
        self.previous_latent = allocate_matrix(arrays, 1, f)
        self.gradient, self.step = allocate_matrix(arrays, 1, f), allocate_matrix(arrays, 1, f)
        self.curvature, self.factor = allocate_matrix(arrays, f, f), allocate_matrix(arrays, f, f)
        self.features = allocate_matrix(arrays, 1, self.feature_width)
        self.feature_gradient = allocate_matrix(arrays, 1, self.feature_width)
        self.jacobian = allocate_matrix(arrays, f, self.feature_width)
        self.scratch = allocate_matrix(arrays, 1, self.sensor_width + self.feature_width)
        self.sums = <float*>allocate_matrix(arrays, 1, self.feature_width + LANES)
        self.weighted_residual = allocate_matrix(arrays, 1, self.sensor_width) if h else self.sweep.weighted_residual
        self.diagonal = allocate_matrix(arrays, 1, self.sensor_width) if h else self.sweep.diagonal

    cdef void start_row(self, const double* row) noexcept nogil:
        """Start a row. Toggle sensors on `sweep`, then `optimize_latent`."""
        cdef Py_ssize_t k
        for k in range(self.n_sensors):
            self.residual[k] = row[k] - self.offset[k]
        self.sweep.start_row(self.residual, self.n_sensors)
        self.gram, self.n_gram_updates, self.n_codebook_updates = self.initial_gram, 0, 0

    cdef void optimize_latent(self, Initialization initialization) noexcept nogil:
        """Find the best latent variables, from a new guess or from where they are, and each sensor's error there."""
        cdef Py_ssize_t i, k, _, f = self.n_latent, width = self.feature_width
        cdef double cost = 0, trial, reduction, length
        cdef double* update
        cdef double* derivative
        if self.n_features == 0:
            self.distance = self.sweep.distance
            return
        if self.n_gram_updates == 0 and self.sweep.count:
            self.gram = <double*>memcpy(self.swept_gram, self.initial_gram, self.n_features * width * sizeof(double))
        for k in range(self.n_gram_updates, self.sweep.count):
            update = self.sweep.updates + k * self.sweep.width + self.sensor_width
            for i in range(self.n_features):
                add_scaled(self.gram + i * width, -self.sweep.weights[k] * update[i], update, width)
        self.n_gram_updates = self.sweep.count

        reduction = INFINITY
        if initialization == ENCODER:
            for i in range(f):
                self.latent[i] = self.encoder_bias[i] + compute_padded_dot(
                    self.encoder + i * self.sensor_width, self.residual, self.sensor_width)
        if initialization != CODEBOOK:
            cost, reduction = self.compute_distance(), self.compute_step()
        if initialization != CURRENT and not reduction < MAX_INITIAL_REDUCTION:
            self.initialize_from_codebook()
            cost, reduction = self.compute_distance(), self.compute_step()
        for _ in range(MAX_STEPS):
            if reduction < MIN_REDUCTION + 0.03 * cost or self.is_nearly_linear(reduction):
                break
            memcpy(self.previous_latent, self.latent, f * sizeof(double))
            length = 1
            while True:
                for i in range(f):
                    self.latent[i] = self.previous_latent[i] + length * self.step[i]
                trial = self.compute_distance()
                if trial < cost or length < 0.02:
                    break
                length *= 0.3
            cost, reduction = trial, self.compute_step()
            if length < 0.02:
                break

        self.distance = cost - reduction
        for i in range(f):
            add_scaled(self.features, self.step[i], self.jacobian + i * width, width)
        self.multiply_cross_block(self.features)
        for k in range(self.sensor_width):
            self.weighted_residual[k] = self.sweep.weighted_residual[k] - self.scratch[k]
        memcpy(self.diagonal, self.sweep.diagonal, self.sensor_width * sizeof(double))
        for i in range(f):
            derivative = self.jacobian + i * width
            for k in range(i):
                add_scaled(derivative, -self.factor[k * f + i], self.jacobian + k * width, width)
            for k in range(width):
                derivative[k] *= self.factor[i * f + i]
            self.multiply_cross_block(derivative)
            for k in range(self.sensor_width):
                self.diagonal[k] -= self.scratch[k] * self.scratch[k]

    cdef bint is_nearly_linear(self, double reduction) noexcept nogil:
        """Return whether the step bends the manifold by well under a standard deviation."""
        cdef Py_ssize_t k, sigmoids = self.n_features - self.n_latent, width = self.feature_width
        cdef double move = 0
        multiply_rows(self.scratch, self.step, self.input_weights, self.n_latent, width, width)
        for k in range(sigmoids):
            move = max(move, fabs(self.scratch[k]))
        return reduction * move * move < MAX_CURVATURE

    cdef void initialize_from_codebook(self) noexcept nogil:
        cdef Py_ssize_t k, vector, best = 0, width = self.codebook_width
        cdef double* products = self.codebook_scratch
        cdef double* costs = self.codebook_costs
        cdef double weight, cost, lowest = INFINITY
        if self.n_codebook_updates == 0:
            memcpy(costs, self.initial_codebook_costs, width * sizeof(double))
        for k in range(self.n_codebook_updates, self.sweep.count):
            multiply_rows(products, self.sweep.updates + k * self.sweep.width + self.sensor_width,
                          self.codebook_features, self.n_features, width, width)
            weight = self.sweep.weights[k]
            for vector in range(width):
                costs[vector] -= weight * products[vector] * products[vector]
        self.n_codebook_updates = self.sweep.count
        multiply_rows(products, self.sweep.weighted_residual + self.sensor_width, self.codebook_features,
                      self.n_features, width, width)
        for vector in range(self.n_vectors):
            cost = costs[vector] - 2 * products[vector]
            if cost < lowest:
                lowest, best = cost, vector
        memcpy(self.latent, self.codebook + best * self.n_latent, self.n_latent * sizeof(double))

    cdef double compute_distance(self) noexcept nogil:
        """Return the distance at `latent`. Leave h in `features`, and c - G h in `feature_gradient`."""
        cdef Py_ssize_t k, width = self.feature_width, sigmoids = self.n_features - self.n_latent
        cdef double* weighted_residual = self.sweep.weighted_residual + self.sensor_width
        cdef double cost = self.sweep.distance
        multiply_rows(self.features, self.latent, self.input_weights, self.n_latent + 1, width, width)
        for k in range(width):
            self.sums[k] = <float>self.features[k]
        for k in range((width + LANES - 1) // LANES):
            (<vec*>self.sums)[k] = sigmoid((<vec*>self.sums)[k])
        for k in range(width):
            self.features[k] = self.sums[k] if k < sigmoids else self.features[k]
        multiply_rows(self.scratch, self.features, self.gram, self.n_features, width, width)
        for k in range(width):
            self.feature_gradient[k] = weighted_residual[k] - self.scratch[k]
            self.scratch[k] = weighted_residual[k] + self.feature_gradient[k]
        for k in range(self.n_latent):
            cost += self.latent[k] * self.latent[k]
        return cost - compute_padded_dot(self.features, self.scratch, width)

    cdef double compute_step(self) noexcept nogil:
        """Set the Gauss-Newton step from the point last evaluated, and return its predicted reduction."""
        cdef Py_ssize_t i, j, k, f = self.n_latent, width = self.feature_width
        cdef double* derivative
        cdef double reduction = 0
        for i in range(f):
            derivative = self.jacobian + i * width
            for k in range(width):
                derivative[k] = self.features[k] * (1 - self.features[k]) * self.input_weights[i * width + k]
            derivative[self.n_features - f + i] = 1
            multiply_rows(self.scratch, derivative, self.gram, self.n_features, width, width)
            for j in range(i + 1):
                self.curvature[j * f + i] = (i == j) + compute_padded_dot(
                    self.scratch, self.jacobian + j * width, width)
            self.gradient[i] = compute_padded_dot(derivative, self.feature_gradient, width) - self.latent[i]
        memcpy(self.factor, self.curvature, f * f * sizeof(double))
        memcpy(self.step, self.gradient, f * sizeof(double))
        factorize_cholesky(self.factor, f, self.curvature)
        solve_cholesky(self.factor, f, self.step)
        for i in range(f):
            reduction += self.step[i] * self.gradient[i]
        return reduction

    cdef void multiply_cross_block(self, const double* features) noexcept nogil:
        """scratch = the swept matrix's sensors-by-features block, times `features`."""
        cdef Py_ssize_t k, stride = self.sweep.width, width = self.sensor_width
        cdef double* update
        cdef double product
        multiply_rows(self.scratch, features, self.sweep.matrix + width * stride, self.n_features, stride, width)
        for k in range(self.sweep.count):
            update = self.sweep.updates + k * stride
            product = compute_padded_dot(update + width, features, self.feature_width)
            add_scaled(self.scratch, -self.sweep.weights[k] * product, update, width)
