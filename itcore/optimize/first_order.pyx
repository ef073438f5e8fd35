"""The arithmetic of the first-order solvers, on parameter-sized vectors."""

import numpy as np

from libc.math cimport sqrt
from libc.string cimport memset

from itcore.tiles cimport padded, vectors
from itcore.simd.vec cimport LANES, lane_sum, splat, vec


def add_decay_gradient(const double[::1] weights not None, const double[::1] decay not None,
                       double[::1] gradient not None):
    """Add decay * weights to `gradient`, and return the penalty sum(decay * weights**2)."""
    if not weights.shape[0] == decay.shape[0] == gradient.shape[0]:
        raise ValueError(f"decay and gradient must have the length of weights, {weights.shape[0]}.")
    cdef double penalty = 0
    cdef Py_ssize_t i
    for i in range(weights.shape[0]):
        gradient[i] += decay[i] * weights[i]
        penalty += decay[i] * weights[i] * weights[i]
    return penalty


cdef class RpropSteps:
    """The step size and previous gradient of each weight."""
    cdef float[:, ::1] state
    cdef Py_ssize_t n_weights

    def __init__(self, Py_ssize_t n_weights, float initial_step):
        self.n_weights = n_weights
        self.state = np.zeros((3, padded(n_weights + 1)), np.float32)
        self.state[1, :] = initial_step

    def update_weights(self, double[::1] weights not None, const double[::1] gradient not None):
        """Apply one RPROP step to `weights` in place."""
        if not weights.shape[0] == gradient.shape[0] == self.n_weights:
            raise ValueError(f"weights and gradient must have length n_weights={self.n_weights}.")
        cdef float* steps = &self.state[0, 0]
        cdef vec* sizes = <vec*>&self.state[1, 0]
        cdef vec* previous_gradients = <vec*>&self.state[2, 0]
        cdef Py_ssize_t i
        for i in range(self.n_weights):
            steps[i] = <float>gradient[i]
        for i in range(vectors(self.n_weights)):
            (<vec*>steps)[i] = compute_rprop_step((<vec*>steps)[i], sizes + i, previous_gradients + i)
        for i in range(self.n_weights):
            weights[i] += steps[i]


cdef LineSearchStep parse_plan(tuple plan) except *:
    """Convert `LbfgsSteps.plan`. The result points into `plan`, which must outlive it."""
    cdef const float[::1] coefficients = plan[0]
    cdef LineSearchStep trial = LineSearchStep(&coefficients[0], coefficients.shape[0] // 2, plan[1], plan[2])
    cdef bint valid_slots = 0 <= trial.slot < trial.memory and -1 <= trial.accepted_slot < trial.memory
    if coefficients.shape[0] % 2 == 0 or not valid_slots:
        raise ValueError(f"plan has slots {plan[1:]}, which do not match its {coefficients.shape[0]} coefficients.")
    return trial


cdef inline vec* get_basis_vector(const float* basis, Py_ssize_t index, Py_ssize_t size) noexcept nogil:
    return <vec*>(basis + index * size)


cdef const float* build_trial_step(LineSearchStep trial, float* basis, Py_ssize_t size) noexcept nogil:
    """Write the linear combination of the basis to trial.slot, and return it."""
    cdef Py_ssize_t m = trial.memory, j, v
    cdef vec* step = get_basis_vector(basis, trial.slot, size)
    cdef vec factor = splat(trial.coefficients[trial.slot])
    if trial.accepted_slot >= 0:
        for v in range(size // LANES):
            get_basis_vector(basis, 2 * m, size)[v] += get_basis_vector(basis, m + trial.accepted_slot, size)[v]
    for v in range(size // LANES):
        step[v] = factor * step[v] if trial.coefficients[trial.slot] != 0 else splat(0)
    for j in range(2 * m + 1):
        if j != trial.slot and trial.coefficients[j] != 0:  # a rejected trial may have left NaN
            factor = splat(trial.coefficients[j])
            for v in range(size // LANES):
                step[v] += factor * get_basis_vector(basis, j, size)[v]
    return <float*>step


cdef void update_basis(LineSearchStep trial, float* basis, const float* gradient, Py_ssize_t size,
                       float* dots) noexcept nogil:
    """Store the gradient difference, and add the basis's per-lane products with its three new vectors to `dots`."""
    cdef Py_ssize_t m = trial.memory, j, v
    cdef const vec* step = get_basis_vector(basis, trial.slot, size)
    cdef const vec* new_gradient = <const vec*>gradient
    cdef const vec* other
    cdef vec* change = get_basis_vector(basis, m + trial.slot, size)
    cdef vec* sums = <vec*>dots
    cdef vec with_step, with_change, with_gradient
    for v in range(size // LANES):
        change[v] = new_gradient[v] - get_basis_vector(basis, 2 * m, size)[v]
    for j in range(2 * m + 1):
        other = new_gradient if j == 2 * m else get_basis_vector(basis, j, size)
        with_step = with_change = with_gradient = splat(0)
        for v in range(size // LANES):
            with_step += other[v] * step[v]
            with_change += other[v] * change[v]
            with_gradient += other[v] * new_gradient[v]
        sums[3 * j] += with_step
        sums[3 * j + 1] += with_change
        sums[3 * j + 2] += with_gradient


cdef class LbfgsSteps:
    """The weights' part of the L-BFGS basis, and the dot products of the whole basis, including the shards' parts.

    The two-loop recursion needs only the dot products, so per-row vectors stay in their shards, which apply `plan`.
    """
    cdef float[:, ::1] basis, sums
    cdef float[::1] coefficients, gradient
    cdef double[:, ::1] dots
    cdef double[::1] direction
    cdef object coefficient_array
    cdef list slots  # of the pairs in use, oldest first
    cdef Py_ssize_t n_weights
    cdef LineSearchStep trial

    def __init__(self, Py_ssize_t n_weights, Py_ssize_t memory):
        size = 2 * memory + 1
        self.n_weights, self.slots = n_weights, []
        self.basis = np.zeros((size, padded(n_weights)), np.float32)
        self.gradient = np.zeros(padded(n_weights), np.float32)
        self.dots, self.sums = np.zeros((size, size)), np.zeros((3 * size, LANES), np.float32)
        self.direction = np.zeros(size)
        self.coefficients = self.coefficient_array = np.zeros(size, np.float32)
        self.trial = parse_plan((self.coefficient_array, 0, -1))

    @property
    def plan(self):
        return self.coefficient_array, self.trial.slot, self.trial.accepted_slot

    def clear_history(self):
        """Discard all correction pairs, and plan a zero step."""
        self.slots.clear()
        self.coefficients[:] = 0

    def compute_direction(self):
        """Plan the quasi-Newton step, and return its dot product with the gradient."""
        cdef Py_ssize_t m = self.trial.memory, slot, j
        cdef double scale = 0.1 / sqrt(self.dots[2 * m, 2 * m] + 1e-60)
        self.direction[:] = 0
        self.direction[2 * m] = -1
        for slot in reversed(self.slots):
            self.direction[m + slot] = -self.dot_direction(slot) / self.dots[slot, m + slot]
        if self.slots:
            slot = self.slots[len(self.slots) - 1]
            scale = self.dots[slot, m + slot] / self.dots[m + slot, m + slot]
        for j in range(2 * m + 1):
            self.direction[j] *= scale
        for slot in self.slots:
            correction = self.dot_direction(m + slot) / self.dots[slot, m + slot]
            self.direction[slot] = -self.direction[m + slot] / scale - correction
        for j in range(2 * m + 1):
            self.coefficients[j] = <float>self.direction[j]
        self.trial.slot = self.slots.pop(0) if len(self.slots) == m else min(set(range(m)).difference(self.slots))
        return self.dot_direction(2 * m)

    cdef double dot_direction(self, Py_ssize_t index) noexcept:
        cdef double total = 0
        cdef Py_ssize_t j
        for j in range(self.direction.shape[0]):
            total += self.dots[index, j] * self.direction[j]
        return total

    def shrink_step(self, float factor):
        """Plan `factor` times the last trial step."""
        self.coefficients[:] = 0
        self.coefficients[self.trial.slot] = factor

    def compute_trial_weights(self, const double[::1] weights not None):
        """Return `weights` plus the planned step. Read `plan` before calling this."""
        if weights.shape[0] != self.n_weights:
            raise ValueError(f"weights has length {weights.shape[0]}; expected n_weights={self.n_weights}.")
        cdef const float* step = build_trial_step(self.trial, &self.basis[0, 0], self.basis.shape[1])
        cdef Py_ssize_t i
        result = np.empty(self.n_weights)
        cdef double[::1] trial_weights = result
        for i in range(self.n_weights):
            trial_weights[i] = weights[i] + step[i]
        self.trial.accepted_slot = -1
        return result

    def accept_step(self, const double[::1] gradient not None, const double[::1] row_dots):
        """Accept the last trial step, given its gradient and the shards' part of the new dot products, or None."""
        cdef Py_ssize_t m = self.trial.memory, slot = self.trial.slot, i, j, k
        if gradient.shape[0] != self.n_weights or (row_dots is not None and row_dots.shape[0] != self.sums.shape[0]):
            raise ValueError(f"gradient must have length {self.n_weights}, and row_dots {self.sums.shape[0]}.")
        for i in range(self.n_weights):
            self.gradient[i] = <float>gradient[i]
        memset(&self.sums[0, 0], 0, self.sums.shape[0] * sizeof(vec))
        update_basis(self.trial, &self.basis[0, 0], &self.gradient[0], self.basis.shape[1], &self.sums[0, 0])
        for i in range(self.sums.shape[0]):
            j, k = i // 3, 2 * m if i % 3 == 2 else slot + i % 3 * m
            self.dots[j, k] = lane_sum((<vec*>&self.sums[i, 0])[0]) + (0 if row_dots is None else row_dots[i])
            self.dots[k, j] = self.dots[j, k]
        self.trial.accepted_slot = slot
        if self.dots[slot, m + slot] > 1e-7 * sqrt(self.dots[slot, slot] * self.dots[m + slot, m + slot]):
            self.slots.append(slot)  # only pairs of positive curvature guarantee a descent direction
