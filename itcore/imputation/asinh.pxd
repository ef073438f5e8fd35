# y = offset + gain asinh((x - centre) / width), extrapolated linearly outside the training range.

from libc.math cimport sqrt

from itcore.simd.float64 cimport compute_exp

cdef struct AsinhParameters:
    double centre, width  # width == 0 selects the identity
    double low, high      # the training range of (x - centre) / width
    double gain, offset
    double asinh_low, asinh_high, inverse_width, inverse_gain


cdef class AsinhTransform:
    cdef const double[:, ::1] parameters  # each row is one feature's AsinhParameters


cdef Py_ssize_t get_asinh_scratch_size(Py_ssize_t n_features) noexcept nogil
cdef void apply_asinh(const AsinhParameters* parameters, Py_ssize_t n_features, double* values, Py_ssize_t n_rows,
                      Py_ssize_t row_step, Py_ssize_t feature_step, float* scratch) noexcept nogil


cdef inline void invert_asinh(const AsinhParameters* p, double* estimate, double* variance) noexcept nogil:
    """Map a mean and a variance of y to those of x, in place, to first order in the variance."""
    # A variance above 1 indicates a row far from the training data. Shrink its estimate, which sinh would amplify.
    cdef double shrunk = estimate[0] / sqrt(variance[0]) if variance[0] > 1 else estimate[0]
    cdef double y = (shrunk - p.offset) * p.inverse_gain, clipped = min(max(y, p.asinh_low), p.asinh_high)
    cdef double y_variance = variance[0] * p.inverse_gain * p.inverse_gain, correction = 1 + min(y_variance, 1.0) / 2
    cdef double half_exp = compute_exp(clipped) / 2, half_inverse_exp = 0.25 / half_exp
    cdef double derivative = p.width * (half_exp + half_inverse_exp)
    estimate[0] = p.centre + p.width * (half_exp - half_inverse_exp) * correction + derivative * (y - clipped)
    variance[0] = y_variance * (derivative * correction) * (derivative * correction)
