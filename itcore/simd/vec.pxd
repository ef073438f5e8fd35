# Cython treats `vec` as a float and `mask` as an int, so kernels are plain loops. Broadcast a scalar with `splat`.

cdef extern from "vec.h" nogil:
    enum: LANES
    enum: REGISTERS
    ctypedef float vec
    ctypedef int mask
    void prefetch(const float* address)  # any address is safe
    vec splat(float x)
    mask bits_of(vec a)
    vec from_bits(mask bits)
    mask less(vec a, vec b)
    mask equal(vec a, vec b)
    vec where(mask m, vec a, vec b)
    vec keep(mask m, vec a)  # zero elsewhere
    vec at_most(vec a, vec limit)  # a NaN in `a` stays, as in at_least
    vec at_least(vec a, vec limit)
    vec vabs(vec a)
    vec vsqrt(vec a)
    bint any_lane(mask m)
    double lane_sum(vec a)
    float lane_min(vec a)
    vec with_low_byte(vec a, mask byte)
    vec as_exponent(vec rounded)
    vec zip_low(vec a, vec b)
    vec zip_high(vec a, vec b)
    enum: QUAD  # a quad is four neighbouring lanes, or the only one
    vec repeat(const float* quad)
    vec quad_sums(vec a, vec b, vec c, vec d)  # each quad holds its own sum in a, in b, in c and in d
    enum: DLANES
    ctypedef double dvec
    dvec dsplat(double x)
    dvec dsqrt(dvec a)


cdef inline mask is_observed_mask(vec a) noexcept nogil:
    return equal(a, a)


cdef inline vec clip(vec a, float limit) noexcept nogil:
    return at_least(at_most(a, splat(limit)), splat(-limit))


cdef inline vec vexp(vec a) noexcept nogil:
    """e to the power of `a`, which must lie within 87 of zero. The relative error is about 1e-7 (2 + |a|)."""
    cdef vec shift = splat(12583039.0)  # adding 1.5 * 2^23 rounds to a whole number, and 127 is the exponent's bias
    cdef vec power = a * splat(1.44269504), rounded = power + shift
    cdef vec r = power - (rounded - shift)
    cdef vec series = splat(1.330026e-3) * r + splat(9.669705e-3)
    series = series * r + splat(5.550559e-2)
    series = series * r + splat(2.402228e-1)
    series = series * r + splat(6.931472e-1)
    return (series * r + splat(1.0)) * as_exponent(rounded)


cdef inline vec vlog(vec a) noexcept nogil:
    """Logarithm of a > 0: reduce the mantissa to [0.707, 1.414], then sum the atanh series."""
    cdef mask bits = bits_of(a) + (0x3F800000 - 0x3F3504F3)
    cdef vec power = from_bits(bits >> 23 | 0x4B000000) - splat(8388608 + 127)
    cdef vec rest = from_bits((bits & 0x7FFFFF) + 0x3F3504F3)
    cdef vec s = (rest - splat(1)) / (rest + splat(1)), square = s * s
    cdef vec series = ((splat(0.2974) * square + splat(0.39978)) * square + splat(0.6666678)) * square + splat(2)
    return power * splat(0.69314718) + s * series


cdef inline float lane_sum_float32(vec a) noexcept nogil:
    """Sum the lanes in float32."""
    cdef float total = 0
    cdef Py_ssize_t quad
    a = quad_sums(a, a, a, a)
    for quad in range(LANES // QUAD):
        total += (<float*>&a)[quad * QUAD]
    return total


cdef inline vec sigmoid(vec a) noexcept nogil:
    # Clipped at 30, so that products of tiny activations never become subnormal.
    return splat(1.0) / (splat(1.0) + vexp(-clip(a, 30.0)))
