from itcore.simd.vec cimport at_least, at_most, keep, less, mask, splat, vec, where

# Each owner of parameters holds its own part of the L-BFGS basis: m steps, m gradient differences, then the
# gradient, each `size` floats of whole vectors. A trial overwrites one slot's step and difference, so accepting it
# needs no second pass.
cdef struct LineSearchStep:
    const float* coefficients  # the step is this combination of the basis vectors
    Py_ssize_t memory, slot
    Py_ssize_t accepted_slot   # of the previous trial; -1 if that was rejected

cdef LineSearchStep parse_plan(tuple plan) except *
cdef const float* build_trial_step(LineSearchStep trial, float* basis, Py_ssize_t size) noexcept nogil
cdef void update_basis(LineSearchStep trial, float* basis, const float* gradient, Py_ssize_t size,
                       float* dots) noexcept nogil


cdef inline vec compute_rprop_step(vec gradient, vec* step_size, vec* previous_gradient) noexcept nogil:
    """iRPROP-: grow the step while the gradient keeps its sign; on a sign change, halve it and skip one update."""
    cdef vec zero = splat(0), product_sign = gradient * previous_gradient[0]
    cdef mask flipped = less(product_sign, zero)
    step_size[0] *= where(flipped, splat(0.5), where(less(zero, product_sign), splat(1.2), splat(1)))
    step_size[0] = at_least(at_most(step_size[0], splat(1)), splat(1e-7))
    previous_gradient[0] = keep(~flipped, gradient)
    return (keep(less(previous_gradient[0], zero), step_size[0])
            - keep(less(zero, previous_gradient[0]), step_size[0]))
