// Vectors of the widest kind that this CPU has, in the extension that GCC and Clang share.
#pragma once
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef _OPENMP
#include <omp.h>
#else
static inline int omp_get_thread_num(void) { return 0; }
static inline int omp_get_num_threads(void) { return 1; }
static inline int omp_get_max_threads(void) { return 1; }
#endif

// Tests define LANES, to run a width that their CPU lacks in portable code.
#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#define USE_AVX512
#ifdef __AVX512BF16__
#define USE_BF16_UNIT
#endif
#elif defined(__AVX2__)
#define LANES 8
#define USE_AVX2
#elif defined(__aarch64__)
#define LANES 4
#define USE_NEON
#else
#define LANES 4
#endif
#endif

#if defined(USE_AVX512) || defined(USE_AVX2)
#include <immintrin.h>
#elif defined(USE_NEON)
#include <arm_neon.h>
#endif

#if LANES == 16
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#elif LANES == 8
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#endif

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define ROUND_UP(count, unit) (((count) + (unit) - 1) / (unit) * (unit))
#define SAME(i) i
#define UNROLLED _Pragma("GCC unroll 16")
#ifdef __clang__
#define SHUFFLE(x, y, place) __builtin_shufflevector(x, y, EACH_LANE(place))
#else
#define SHUFFLE(x, y, place) __builtin_shuffle(x, y, (ivec){EACH_LANE(place)})
#endif

typedef int64_t i64;
typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef uint16_t bf16;
typedef bf16 hvec __attribute__((vector_size(2 * LANES)));

// What matrix products take and give. The kernels are built a second time for a CPU's bf16 unit.
#ifdef BF16_ACTIVATIONS
typedef bf16 act;
#else
typedef float act;
#endif

// Runs the statements for each vector of a row: `j` is its first column and `w` its width. The body is compiled
// twice, so that whole vectors pay nothing for the short one at the end.
#define FOR_ROW(length, ...)                                                          \
    do {                                                                              \
        i64 j = 0;                                                                    \
        for (; j + LANES <= (length); j += LANES) { const int w = LANES; __VA_ARGS__; } \
        if (j < (length)) { const int w = (length) - j; __VA_ARGS__; }                \
    } while (0)

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE ivec lanes(void) { return (ivec){EACH_LANE(SAME)}; }
INLINE vec pick(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE vec magnitude(vec x) { return (vec)((uvec)x & 0x7fffffffu); }
INLINE vec first(int w, vec x, float rest) { return w == LANES ? x : pick(lanes() < w, x, splat(rest)); }

#if defined(USE_AVX512)
INLINE vec load_floats(const float *p, int w) { return w == LANES ? _mm512_loadu_ps(p) : _mm512_maskz_loadu_ps((1 << w) - 1, p); }
INLINE void store_floats(float *p, vec x, int w) { w == LANES ? _mm512_storeu_ps(p, x) : _mm512_mask_storeu_ps(p, (1 << w) - 1, x); }
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE float total(vec x) { return _mm512_reduce_add_ps(x); }
INLINE float largest(vec x) { return _mm512_reduce_max_ps(x); }
#else
typedef vec unaligned __attribute__((aligned(4)));
INLINE vec load_floats(const float *p, int w) {
    if (w == LANES) return *(const unaligned *)p;
#ifdef USE_AVX2
    return _mm256_maskload_ps(p, (__m256i)(lanes() < w));
#else
    vec x = {0};
    for (int i = 0; i < w; i++) x[i] = p[i];
    return x;
#endif
}
INLINE void store_floats(float *p, vec x, int w) {
    if (w == LANES) *(unaligned *)p = x;
#ifdef USE_AVX2
    else _mm256_maskstore_ps(p, (__m256i)(lanes() < w), x);
#else
    else for (int i = 0; i < w; i++) p[i] = x[i];
#endif
}
#ifdef USE_AVX2
INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }
#else
INLINE vec larger(vec a, vec b) { return pick(a > b, a, b); }
#endif
#define ACROSS_1(i) (i ^ 1)
#define ACROSS_2(i) (i ^ 2)
#define ACROSS_4(i) (i ^ 4) % LANES
#define ACROSS_8(i) (i ^ 8) % LANES
INLINE float total(vec x) {
    if (LANES > 8) x += SHUFFLE(x, x, ACROSS_8);
    if (LANES > 4) x += SHUFFLE(x, x, ACROSS_4);
    x += SHUFFLE(x, x, ACROSS_2);
    return (x + SHUFFLE(x, x, ACROSS_1))[0];
}
INLINE float largest(vec x) {
    if (LANES > 8) x = larger(x, SHUFFLE(x, x, ACROSS_8));
    if (LANES > 4) x = larger(x, SHUFFLE(x, x, ACROSS_4));
    x = larger(x, SHUFFLE(x, x, ACROSS_2));
    return larger(x, SHUFFLE(x, x, ACROSS_1))[0];
}
#endif

// e^x for x <= 0, to fp32's precision. It gives 0 below -60, which keeps slow denormals out of what follows.
INLINE vec exp_negative(vec x) {
    vec shifted = x * 1.44269504f + 12583039.0f;  // the low bits hold 127 + the nearest integer n to x / ln 2
    vec n = shifted - 12583039.0f;
#ifdef __FP_FAST_FMAF
    vec r = x - n * 0.693147182f;
#else
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts
#endif
    vec series = (((0.00829022953f * r + 0.0418983906f) * r + 0.166676401f) * r + 0.499991461f) * r + 0.999999705f;  // minimax
    return pick(x < -60.0f, splat(0), (series * r + 1) * (vec)((uvec)shifted << 23));
}

enum { FP32, FP16, BF16 };

// The nearest 16-bit value, ties to even, with fp16's overflow to infinity and its gradual underflow.
INLINE vec rounded(vec x, int format) {
    if (format == FP32) return x;
    if (format == BF16) return pick(x == x, (vec)(((uvec)x + 0x7fff + ((uvec)x >> 16 & 1)) & 0xffff0000u), x);
#if defined(USE_AVX512)
    return _mm512_cvtph_ps(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(USE_AVX2) && defined(__F16C__)
    return _mm256_cvtph_ps(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(USE_NEON)
    return vcvt_f32_f16(vcvt_f16_f32(x));
#else
    // Adding 2^13 times the leading power of two pushes out the 13 bits that fp16 lacks.
    vec size = magnitude(x), leading = larger((vec)((uvec)x & 0x7f800000u), splat(0x1p-14f));
    vec pusher = pick(leading > 0x1p16f, splat(0x1p16f), leading) * 8192.0f;
    size = (size + pusher) - pusher;
    return (vec)((uvec)pick(size > 65504.0f, splat(INFINITY), size) | ((uvec)x & 0x80000000u));
#endif
}

INLINE uvec widened(hvec bits) {
#ifdef USE_AVX512
    return (uvec)_mm512_cvtepu16_epi32((__m256i)bits);  // GCC would convert each half apart
#else
    return __builtin_convertvector(bits, uvec);
#endif
}

INLINE vec load_bf16(const bf16 *p, int w) {
    hvec bits = {0};
    memcpy(&bits, p, w * sizeof(bf16));
    return (vec)(widened(bits) << 16);
}

#ifdef USE_BF16_UNIT  // which takes denormals for zero
INLINE hvec to_bf16(vec x) { return (hvec)_mm512_cvtneps_pbh(x); }
INLINE vec two_to_bf16(vec first, vec second) { return (vec)_mm512_cvtne2ps_pbh(second, first); }
#else
INLINE hvec to_bf16(vec x) { return __builtin_convertvector((uvec)rounded(x, BF16) >> 16, hvec); }
INLINE vec two_to_bf16(vec first, vec second) {
    return (union { hvec halves[2]; vec words; }){{to_bf16(first), to_bf16(second)}}.words;
}
#endif

INLINE void store_bf16(bf16 *p, vec x, int w) {
    const hvec bits = to_bf16(x);
    memcpy(p, &bits, w * sizeof(bf16));
}

// The first `w` lanes, from or to either type. A load leaves the other lanes zero.
#define load(p, w) _Generic(*(p), bf16: load_bf16, float: load_floats)(p, w)
#define store(p, x, w) _Generic(*(p), bf16: store_bf16, float: store_floats)(p, x, w)

// Dropout is a hash of (seed, row, column), so the backward pass draws it again and no mask is stored.
typedef struct { uint32_t offset, flip, threshold; float gain; } Dropout;

INLINE Dropout dropout_of_row(double rate, uint64_t seed, uint64_t row) {
    uint64_t key = seed + row * 0x9e3779b97f4a7c15u;  // SplitMix64
    key = (key ^ key >> 30) * 0xbf58476d1ce4e5b9u, key = (key ^ key >> 27) * 0x94d049bb133111ebu, key ^= key >> 31;
    return (Dropout){key, key >> 32, rate * 4294967296.0, 1 / (1 - rate)};
}

INLINE vec dropped(vec x, Dropout dropout, i64 column) {
    if (!dropout.threshold) return x;
    uvec bits = ((uvec)lanes() + (uint32_t)(column + dropout.offset)) * 0x9e3779b1u;
    bits = (bits ^ bits >> 16 ^ dropout.flip) * 0x85ebca6bu;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
    return x * pick(bits >= dropout.threshold, splat(dropout.gain), splat(0));
}

// This thread's even share of `count` things, cut at multiples of `unit`.
INLINE void share(i64 count, i64 unit, i64 *from, i64 *to) {
    i64 units = (count + unit - 1) / unit, me = omp_get_thread_num(), all = omp_get_num_threads();
    *from = MIN(count, units * me / all * unit), *to = MIN(count, units * (me + 1) / all * unit);
}

INLINE float *floats(i64 count) {
    float *memory = aligned_alloc(64, (count + 16) / 16 * 64);
    if (!memory) abort();
    return memory;
}

INLINE float *zeros(i64 count) { return memset(floats(count), 0, count * sizeof(float)); }
