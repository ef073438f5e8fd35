# Projected L-BFGS for a few bounded parameters, without the GIL.
#
# A parameter is held at its bound while the gradient points outwards. The line search only backtracks; Powell's
# damping keeps the curvature positive, and lengthens the steps where the objective is linear or concave.

from libc.math cimport fabs
from libc.string cimport memcpy

from itcore.linalg.cholesky cimport compute_dot

cdef enum:
    HISTORY_SIZE = 12
    MAX_BACKTRACKS = 5
    LBFGS_VECTORS = 2 * HISTORY_SIZE + 4  # the scratch holds this many values for each parameter

cdef struct Objective:
    void* context
    double (*compute_loss)(void* context, const double* parameters) noexcept nogil
    void (*compute_gradient)(void* context, double* gradient) noexcept nogil  # where the loss was last computed
    const double* lower
    const double* upper
    const double* units  # changes of the parameters that have similar effects on the loss
    Py_ssize_t size
    double gradient_tolerance, max_step  # per unit, and in units
    double initial_scale                 # of the inverse Hessian, in squared units


cdef inline void add_scaled(double* target, double factor, const double* source, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(size):
        target[i] += factor * source[i]


cdef inline void apply_inverse_hessian(const Objective* objective, const double* history, Py_ssize_t n_pairs,
                                       double scale, double* vector) noexcept nogil:
    """The two-loop recursion. `history` is a ring of (step, change of the gradient) pairs."""
    cdef Py_ssize_t size = objective.size, count = min(n_pairs, <Py_ssize_t>HISTORY_SIZE), age, i
    cdef const double* step
    cdef double weights[HISTORY_SIZE]
    cdef double curvatures[HISTORY_SIZE]
    for age in range(count):
        step = history + (n_pairs - 1 - age) % HISTORY_SIZE * 2 * size
        curvatures[age] = compute_dot(step, step + size, size)
        weights[age] = compute_dot(step, vector, size) / curvatures[age]
        add_scaled(vector, -weights[age], step + size, size)
    for i in range(size):
        vector[i] *= scale * objective.units[i] * objective.units[i]
    for age in reversed(range(count)):
        step = history + (n_pairs - 1 - age) % HISTORY_SIZE * 2 * size
        add_scaled(vector, weights[age] - compute_dot(step + size, vector, size) / curvatures[age], step, size)


cdef inline bint is_blocked(const Objective* objective, const double* parameters, Py_ssize_t i,
                            double change) noexcept nogil:
    return parameters[i] <= objective.lower[i] if change < 0 else parameters[i] >= objective.upper[i]


cdef inline double minimize_bounded(const Objective* objective, double* parameters, Py_ssize_t max_evaluations,
                                    double* scratch) noexcept nogil:
    """Improve `parameters`, which must lie within the bounds, and return their loss."""
    cdef Py_ssize_t size = objective.size, n_pairs = 0, n_evaluations = 1, i
    cdef double* gradient = scratch
    cdef double* descent = scratch + size  # minus the gradient of the free parameters
    cdef double* direction = scratch + 2 * size
    cdef double* trial = scratch + 3 * size
    cdef double* history = scratch + 4 * size
    cdef double* step
    cdef double* change
    cdef double loss = objective.compute_loss(objective.context, parameters)
    cdef double trial_loss = 0, slope = 0, scale = 0, length, largest, curvature, expected, squares
    objective.compute_gradient(objective.context, gradient)
    while n_evaluations < max_evaluations:
        largest = 0
        for i in range(size):
            descent[i] = 0 if is_blocked(objective, parameters, i, -gradient[i]) else -gradient[i]
            largest = max(largest, fabs(descent[i]) * objective.units[i])
        if not largest > objective.gradient_tolerance:
            break
        memcpy(direction, descent, size * sizeof(double))
        apply_inverse_hessian(objective, history, n_pairs, scale or min(objective.initial_scale, 1 / largest),
                              direction)
        length = 1
        for i in range(size):
            if descent[i] == 0 or is_blocked(objective, parameters, i, direction[i]):
                direction[i] = 0
            length = min(length, objective.max_step * objective.units[i] / fabs(direction[i]))
        for _ in range(MAX_BACKTRACKS):
            for i in range(size):
                trial[i] = min(max(parameters[i] + length * direction[i], objective.lower[i]), objective.upper[i])
            slope = compute_dot(gradient, trial, size) - compute_dot(gradient, parameters, size)
            trial_loss, n_evaluations = objective.compute_loss(objective.context, trial), n_evaluations + 1
            if trial_loss < loss + 1e-4 * slope and slope < 0:
                break
            length *= min(max(-slope / (2 * (trial_loss - loss - slope)), 0.15), 0.5)
        else:
            break
        step = history + n_pairs % HISTORY_SIZE * 2 * size
        change, loss = step + size, trial_loss
        for i in range(size):
            step[i], parameters[i] = trial[i] - parameters[i], trial[i]
        if n_evaluations >= max_evaluations:
            break
        objective.compute_gradient(objective.context, trial)
        for i in range(size):
            change[i], gradient[i] = trial[i] - gradient[i] if step[i] else 0, trial[i]
        curvature, expected = compute_dot(step, change, size), -length * slope
        if curvature < 0.2 * expected:
            for i in range(size):
                change[i] += (0.2 * expected - curvature) / (expected - curvature) * (length * descent[i] - change[i])
            curvature = 0.2 * expected
        squares = 0
        for i in range(size):
            squares += (change[i] * objective.units[i]) * (change[i] * objective.units[i])
        scale, n_pairs = curvature / squares, n_pairs + 1
    return loss
