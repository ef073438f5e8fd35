"""Train the gating network of gating.pyx by Adam, in float32.

The loss of a cell is its weight times the absolute error of the stacked estimate, plus the pinball loss of the last
output as a quantile of the logarithm of that error. A barrier, minus the mean logarithm of the stacking weights, keeps
the softmax from saturating before the hidden layer has learned anything.
"""

import numpy as np

from libc.math cimport sqrtf
from libc.string cimport memset

from itcore.parallel cimport take
from itcore.simd.memory cimport allocate_aligned
from itcore.simd.vec cimport at_least, keep, less, splat, vabs, vec, vexp, vlog, where
from itcore.temporal.gating cimport ESTIMATES, FEATURES
from itcore.tiles cimport TILE, VECS, at, padded, product, transpose

cdef enum:  # the columns of `table`, after the features
    ERRORS = FEATURES                 # of each base estimate
    LOSS_WEIGHT = ERRORS + ESTIMATES
    OPTIMISM = LOSS_WEIGHT + 1        # a factor on the error whose quantile is fitted
    N_COLUMNS = OPTIMISM + 1

cdef float MOMENTUM_RATE = 0.1, VARIANCE_RATE = 0.01

cdef struct GateWeights:
    Py_ssize_t n_hidden
    const float* hidden_weights
    const float* output_weights
    const float* biases

cdef struct Batch:
    const float* table
    const Py_ssize_t* sensors
    const Py_ssize_t* cells
    Py_ssize_t n_tiles
    float quantile, barrier


cdef void compute_activations(const GateWeights* gate, const float* features, const Py_ssize_t* sensors,
                              float* activations) noexcept nogil:
    """Write a tile of the hidden units and then the outputs, for TILE cells."""
    cdef Py_ssize_t n_hidden = gate.n_hidden, n_units = n_hidden + ESTIMATES + 1, cell, k
    for cell in range(TILE):
        for k in range(n_units):
            activations[k * TILE + cell] = gate.biases[sensors[cell] * n_units + k]
    product(activations, TILE, gate.hidden_weights, FEATURES, 1, features, TILE, n_hidden, FEATURES, TILE, True)
    for k in range(n_hidden * VECS):
        at(activations, 0)[k] = at_least(at(activations, 0)[k], splat(0))
    product(activations + n_hidden * TILE, TILE, gate.output_weights, n_hidden, 1, activations, TILE, ESTIMATES + 1,
            n_hidden, TILE, True)


cdef vec combine_estimates(const float* estimates, float* outputs, Py_ssize_t v) noexcept nogil:
    """Replace vector `v` of the logits in `outputs` by their softmax, and return the weighted estimate."""
    cdef vec largest = at(outputs, 0)[v], total_weight = splat(0), total = splat(0)
    cdef Py_ssize_t k
    for k in range(1, ESTIMATES):
        largest = at_least(at(outputs, k)[v], largest)
    for k in range(ESTIMATES):
        at(outputs, k)[v] = vexp(at_least(at(outputs, k)[v] - largest, splat(-40)))
        total_weight += at(outputs, k)[v]
    for k in range(ESTIMATES):
        at(outputs, k)[v] *= splat(1) / total_weight
        total += at(outputs, k)[v] * at(estimates, k)[v]
    return total


cdef inline void compute_output_deltas(const float* cells, float* outputs, Batch batch) noexcept nogil:
    """Replace the tile of `outputs` by the derivatives of the loss with respect to them."""
    cdef Py_ssize_t v, k
    cdef vec error, factor, weight, log_error
    for v in range(VECS):
        error = combine_estimates(cells + ERRORS * TILE, outputs, v)
        factor = where(less(error, splat(0)), -at(cells, LOSS_WEIGHT)[v], at(cells, LOSS_WEIGHT)[v])
        for k in range(ESTIMATES):
            weight = at(outputs, k)[v]
            at(outputs, k)[v] = (weight * factor * (at(cells, ERRORS + k)[v] - error)
                                 + splat(batch.barrier) * (weight - splat(1 / <float>ESTIMATES)))
        log_error = vlog(vabs(error) * at(cells, OPTIMISM)[v] + splat(1e-6))
        at(outputs, ESTIMATES)[v] = keep(less(log_error, at(outputs, ESTIMATES)[v]), splat(1)) - splat(batch.quantile)


cdef void add_gradient(const GateWeights* gate, Batch batch, float* weight_sums, float* bias_sums,
                       float* scratch) noexcept nogil:
    """`weight_sums` is (FEATURES + n_hidden, padded units): each input's gradient for every unit that it may feed."""
    cdef Py_ssize_t n_hidden = gate.n_hidden, n_units = n_hidden + ESTIMATES + 1, width = padded(n_units), tile, i, k
    cdef float* cells = take(&scratch, N_COLUMNS * TILE)
    cdef float* hidden = take(&scratch, n_units * TILE)
    cdef float* deltas = take(&scratch, n_units * TILE)
    cdef float* delta_rows = scratch
    cdef float* output_deltas = deltas + n_hidden * TILE
    cdef Py_ssize_t sensors[TILE]
    for tile in range(batch.n_tiles):
        for i in range(TILE):
            sensors[i] = batch.sensors[batch.cells[tile * TILE + i]]
            for k in range(N_COLUMNS):
                cells[k * TILE + i] = batch.table[batch.cells[tile * TILE + i] * N_COLUMNS + k]
        compute_activations(gate, cells, sensors, hidden)
        for k in range((ESTIMATES + 1) * VECS):
            at(output_deltas, 0)[k] = at(hidden, n_hidden)[k]
        compute_output_deltas(cells, output_deltas, batch)
        product(deltas, TILE, gate.output_weights, 1, n_hidden, output_deltas, TILE, n_hidden, ESTIMATES + 1, TILE,
                False)
        for k in range(n_hidden * VECS):
            at(deltas, 0)[k] = keep(less(splat(0), at(hidden, 0)[k]), at(deltas, 0)[k])
        transpose(deltas, n_units, TILE, delta_rows)
        product(weight_sums, width, cells, TILE, 1, delta_rows, width, FEATURES, TILE, n_units, True)
        product(weight_sums + FEATURES * width, width, hidden, TILE, 1, delta_rows, width, n_hidden, TILE, n_units,
                True)
        for i in range(TILE):
            for k in range(n_units):
                bias_sums[sensors[i] * n_units + k] += delta_rows[i * width + k]


cdef class GateTrainer:
    """The parameters are one flat vector: hidden weights, output weights, shared biases, then each sensor's biases.

    `table` is (n_cells, N_FEATURES + N_ESTIMATES + 2): features, errors of the base estimates, loss weight, optimism.
    """

    cdef readonly object parameters
    cdef const float[:, ::1] table
    cdef const Py_ssize_t[::1] sensors
    cdef float[::1] values, biases, weight_sums, scratch
    cdef float[:, ::1] state  # the gradient, and Adam's two averages
    cdef Py_ssize_t n_hidden, n_units, n_weights, n_steps
    cdef float quantile

    def __init__(self, table, sensors, Py_ssize_t n_sensors, Py_ssize_t n_hidden, float quantile):
        if np.shape(table) != (len(sensors), N_COLUMNS) or not 0 <= sensors.min() <= sensors.max() < n_sensors:
            raise ValueError(f"table has shape {np.shape(table)}; expected {(len(sensors), N_COLUMNS)}, "
                             f"with sensors below n_sensors={n_sensors}.")
        self.table, self.sensors, self.quantile, self.n_hidden = table, sensors, quantile, n_hidden
        self.n_units, self.n_weights = n_hidden + ESTIMATES + 1, n_hidden * (FEATURES + ESTIMATES + 1)
        self.values = self.parameters = np.zeros(self.n_weights + (n_sensors + 1) * self.n_units, np.float32)
        self.state = np.zeros((3, len(self.parameters)), np.float32)
        self.biases = np.zeros(n_sensors * self.n_units, np.float32)
        self.weight_sums = allocate_aligned(((FEATURES + n_hidden) * padded(self.n_units),), np.float32)
        self.scratch = allocate_aligned(((N_COLUMNS + 3 * padded(self.n_units)) * TILE,), np.float32)

    cdef void update_gradient(self, const Py_ssize_t* cells, Py_ssize_t n_tiles, float barrier) noexcept nogil:
        cdef Py_ssize_t n_hidden = self.n_hidden, n_units = self.n_units, width = padded(n_units), i, k
        cdef const float* shared_biases = &self.values[self.n_weights]
        cdef float* gradient = &self.state[0, 0]
        cdef GateWeights gate = GateWeights(n_hidden, &self.values[0], &self.values[n_hidden * FEATURES],
                                            &self.biases[0])
        for i in range(self.biases.shape[0] // n_units):
            for k in range(n_units):
                self.biases[i * n_units + k] = shared_biases[k] + shared_biases[(i + 1) * n_units + k]
        memset(gradient, 0, self.values.shape[0] * sizeof(float))
        memset(&self.weight_sums[0], 0, self.weight_sums.shape[0] * sizeof(float))
        add_gradient(&gate, Batch(&self.table[0, 0], &self.sensors[0], cells, n_tiles, self.quantile, barrier),
                     &self.weight_sums[0], gradient + self.n_weights + n_units, &self.scratch[0])
        for i in range(n_hidden):
            for k in range(FEATURES):
                gradient[i * FEATURES + k] = self.weight_sums[k * width + i]
            for k in range(ESTIMATES + 1):
                gradient[(FEATURES + k) * n_hidden + i] = self.weight_sums[(FEATURES + i) * width + n_hidden + k]
        gradient += self.n_weights
        for i in range(self.biases.shape[0] // n_units):
            for k in range(n_units):
                gradient[k] += gradient[(i + 1) * n_units + k]

    def run_steps(self, const Py_ssize_t[:, ::1] batches not None, const double[::1] rates not None,
                  const double[::1] barriers not None, float bias_decay):
        """Take a step for each row of `batches`, which lists cells in whole tiles. Return the last gradient.

        `rates` and `barriers` hold each step's learning rate and barrier weight. Each step multiplies the sensors'
        biases by 1 - rate * bias_decay.
        """
        if not (rates.shape[0] == barriers.shape[0] == batches.shape[0] and batches.shape[1] % TILE == 0
                and 0 <= np.min(batches) <= np.max(batches) < self.table.shape[0]):
            raise ValueError(f"batches has shape {np.shape(batches)}; expected {rates.shape[0]} rows of a multiple of "
                             f"{TILE} indices below {self.table.shape[0]}.")
        cdef float* values = &self.values[0]
        cdef float* gradient = &self.state[0, 0]
        cdef float* momentum = &self.state[1, 0]
        cdef float* variance = &self.state[2, 0]
        cdef float rate, variance_rate
        cdef Py_ssize_t step, i
        with nogil:
            for step in range(batches.shape[0]):
                self.update_gradient(&batches[step, 0], batches.shape[1] // TILE, <float>barriers[step])
                self.n_steps += 1
                rate, variance_rate = <float>rates[step], max(VARIANCE_RATE, 1 / <float>self.n_steps)
                for i in range(self.values.shape[0]):
                    momentum[i] += MOMENTUM_RATE * (gradient[i] - momentum[i])
                    variance[i] += variance_rate * (gradient[i] * gradient[i] - variance[i])
                    values[i] -= rate * momentum[i] / (sqrtf(variance[i]) + <float>1e-6)
                for i in range(self.n_weights + self.n_units, self.values.shape[0]):
                    values[i] *= 1 - rate * bias_decay
        return np.array(self.state[0])
