from libc.stdint cimport uint64_t
from libc.string cimport memcpy


cdef inline double compute_log(double x) noexcept nogil:
    """Return the logarithm of x > 0, accurate to rounding. It has no branches, so loops over it are vectorized."""
    cdef uint64_t bits, exponent_bits, root_half = 0x3FE6A09E667F3BCDULL
    cdef double exponent, mantissa
    memcpy(&bits, &x, 8)
    bits += 0x3FF0000000000000ULL - root_half  # reduces the mantissa to [0.707, 1.414)
    exponent_bits, bits = bits >> 52 | 0x4330000000000000ULL, (bits & 0xFFFFFFFFFFFFFULL) + root_half
    memcpy(&exponent, &exponent_bits, 8)
    memcpy(&mantissa, &bits, 8)
    cdef double s = (mantissa - 1) / (mantissa + 1), square = s * s, fourth = square * square
    cdef double even = 2.0 / 5 + fourth * (2.0 / 9 + fourth * (2.0 / 13 + fourth * (2.0 / 17)))
    cdef double odd = 2.0 / 3 + fourth * (2.0 / 7 + fourth * (2.0 / 11 + fourth * (2.0 / 15)))
    return (exponent - 4503599627371519.0) * 0.6931471805599453 + s * (2 + square * odd + fourth * even)
