"""CPU feature detection. Built for the baseline, so it is safe to import anywhere."""

cdef extern from *:
    """
    #if defined(__x86_64__) && defined(__GNUC__)
    #define HAS(feature) (__builtin_cpu_supports(feature) != 0)
    #else
    #define HAS(feature) 0
    #endif
    #define HAS_AVX2 (HAS("avx2") && HAS("fma"))
    #define HAS_AVX512 (HAS("avx512f") && HAS("avx512dq") && HAS("avx512vl") && HAS("avx512bw"))
    """
    const bint HAS_AVX2, HAS_AVX512


def get_instruction_sets():
    """Return the instruction sets that this processor supports, narrowest first."""
    supported = {"baseline": True, "avx2": HAS_AVX2, "avx512": HAS_AVX512}
    return [name for name, usable in supported.items() if usable]
