/* Vector primitives. A `vec` is LANES floats and supports + - * /; a `mask` is a boolean per lane and supports & | ~. */
#ifndef ITCORE_VEC_H
#define ITCORE_VEC_H
#include <math.h>
#include <stdint.h>
#include <string.h>

#define ZIP4(k) k, k + LANES, k + 1, k + 1 + LANES
#define PAIR4(k) k, k + 2, k + LANES, k + 2 + LANES
#if ITCORE_ONE_LANE || !defined(__GNUC__)
#define LANES 1
#elif defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define ZIP(k) ZIP4(k), ZIP4(k + 2), ZIP4(k + 4), ZIP4(k + 6)
#define PAIR(k) PAIR4(k), PAIR4(k + 4), PAIR4(k + 8), PAIR4(k + 12)
#define X86(name) _mm512_##name
#define repeat(quad) _mm512_broadcast_f32x4(_mm_loadu_ps(quad))
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES 8
#define ZIP(k) ZIP4(k), ZIP4(k + 2)
#define PAIR(k) PAIR4(k), PAIR4(k + 4)
#define X86(name) _mm256_##name
#define repeat(quad) _mm256_broadcast_ps((const __m128*)(quad))
#else
#define LANES 4
#define ZIP ZIP4
#define PAIR PAIR4
#endif
#if LANES <= 4
#define repeat(quad) (*(const vec*)(quad))
#endif

#if LANES == 16 || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

#ifdef __GNUC__ /* The blocked product keeps its sums in registers only when inlined at constant sizes. */
#undef CYTHON_INLINE
#define CYTHON_INLINE inline __attribute__((always_inline))
#endif

#if LANES == 1
typedef float vec;
typedef int32_t mask;
#define TRUTH(test) (-(test))
#define zip_low(a, b) (a)
#define zip_high(a, b) (b)
#define QUAD 1
#define quad_sums(a, b, c, d) (a)
#else
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t mask __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#define TRUTH(test) (test)
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (mask){__VA_ARGS__})
#endif
static inline vec zip_low(vec a, vec b) { return SHUFFLE(a, b, ZIP(0)); }
static inline vec zip_high(vec a, vec b) { return SHUFFLE(a, b, ZIP(LANES / 2)); }
#define QUAD 4
static inline vec pair_sums(vec a, vec b) { return SHUFFLE(a, b, PAIR(0)) + SHUFFLE(a, b, PAIR(1)); }
static inline vec quad_sums(vec a, vec b, vec c, vec d) { return pair_sums(pair_sums(a, b), pair_sums(c, d)); }
#endif

/* A `dvec` is DLANES doubles, for the sums that need them. */
#if LANES == 1
#define DLANES 1
typedef double dvec;
#else
#define DLANES (LANES / 2)
typedef double dvec __attribute__((vector_size(8 * DLANES), aligned(8), may_alias));
#endif
static inline dvec dsplat(double x) { dvec zero = {0}; return x - zero; }
static inline dvec dsqrt(dvec a) { double x[DLANES]; memcpy(x, &a, sizeof a); for (int i = 0; i < DLANES; i++) x[i] = sqrt(x[i]); memcpy(&a, x, sizeof a); return a; }

#ifdef __GNUC__
#define prefetch(address) __builtin_prefetch(address, 0, 2)
#else
#define prefetch(address)
#endif

#define EACH_LANE for (int i = 0; i < LANES; i++)
static inline mask bits_of(vec a) { mask m; memcpy(&m, &a, sizeof m); return m; }
static inline vec from_bits(mask m) { vec a; memcpy(&a, &m, sizeof a); return a; }
static inline vec splat(float x) { vec zero = {0}; return x - zero; }
static inline mask less(vec a, vec b) { return TRUTH(a < b); }
static inline mask equal(vec a, vec b) { return TRUTH(a == b); }
static inline vec where(mask m, vec a, vec b) { return from_bits((m & bits_of(a)) | (~m & bits_of(b))); }
static inline vec keep(mask m, vec a) { return from_bits(m & bits_of(a)); }
#ifdef X86
static inline vec at_most(vec a, vec limit) { return X86(min_ps)(limit, a); }
static inline vec at_least(vec a, vec limit) { return X86(max_ps)(limit, a); }
#else
static inline vec at_most(vec a, vec limit) { return where(less(limit, a), limit, a); }
static inline vec at_least(vec a, vec limit) { return where(less(a, limit), limit, a); }
#endif
static inline vec vabs(vec a) { return from_bits(bits_of(a) & 0x7fffffff); }
static inline vec vsqrt(vec a) { float x[LANES]; memcpy(x, &a, sizeof a); EACH_LANE x[i] = sqrtf(x[i]); memcpy(&a, x, sizeof a); return a; }
static inline int any_lane(mask m) { int32_t x[LANES], any = 0; memcpy(x, &m, sizeof m); EACH_LANE any |= x[i]; return any != 0; }
static inline double lane_sum(vec a) { float x[LANES]; double sum = 0; memcpy(x, &a, sizeof a); EACH_LANE sum += x[i]; return sum; }
static inline float lane_min(vec a) { float x[LANES], least; memcpy(x, &a, sizeof a); least = x[0]; EACH_LANE least = x[i] < least ? x[i] : least; return least; }
static inline vec with_low_byte(vec a, mask byte) { return from_bits((bits_of(a) & ~0xff) | byte); }
/* The float whose exponent field is the low byte of `rounded`. */
static inline vec as_exponent(vec rounded) { return from_bits((bits_of(rounded) & 0xff) << 23); }
#endif
