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

#if defined(__AVX512F__)
#define LANES 16
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#elif defined(__AVX2__)
#define LANES 8
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define LANES 4
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#endif

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define SAME(i) i

typedef int64_t i64;
typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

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
INLINE vec larger(vec a, vec b) { return pick(a > b, a, b); }
INLINE vec magnitude(vec x) { return (vec)((uvec)x & 0x7fffffffu); }
INLINE vec first(int w, vec x, float rest) { return w == LANES ? x : pick(lanes() < w, x, splat(rest)); }

#if defined(__AVX512F__)
#include <immintrin.h>
INLINE vec load(const float *p, int w) { return w == LANES ? _mm512_loadu_ps(p) : _mm512_maskz_loadu_ps((1 << w) - 1, p); }
INLINE void store(float *p, vec x, int w) { w == LANES ? _mm512_storeu_ps(p, x) : _mm512_mask_storeu_ps(p, (1 << w) - 1, x); }
INLINE float total(vec x) { return _mm512_reduce_add_ps(x); }
INLINE float largest(vec x) { return _mm512_reduce_max_ps(x); }
#else
typedef vec unaligned __attribute__((aligned(4)));
INLINE vec load(const float *p, int w) {
    if (w == LANES) return *(const unaligned *)p;
    vec x = {0};
    for (int i = 0; i < w; i++) x[i] = p[i];
    return x;
}
INLINE void store(float *p, vec x, int w) {
    if (w == LANES) *(unaligned *)p = x;
    else for (int i = 0; i < w; i++) p[i] = x[i];
}
INLINE float total(vec x) { float sum = 0; for (int i = 0; i < LANES; i++) sum += x[i]; return sum; }
INLINE float largest(vec x) { float top = x[0]; for (int i = 1; i < LANES; i++) top = MAX(top, x[i]); return top; }
#endif

// e^x for x <= 0, to fp32's precision. It gives 0 below -60, which keeps slow denormals out of what follows.
INLINE vec exp_negative(vec x) {
    vec shifted = x * 1.44269504f + 12582912.0f;  // the nearest integer n to x / ln 2, in the low bits
    vec n = shifted - 12582912.0f;
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts
    vec series = splat(1.0f / 5040);
    series = series * r + 1.0f / 720, series = series * r + 1.0f / 120, series = series * r + 1.0f / 24;
    series = series * r + 1.0f / 6, series = series * r + 0.5f, series = series * r + 1, series = series * r + 1;
    return pick(x < -60.0f, splat(0), series * (vec)(((uvec)shifted << 23) + 0x3f800000u));
}

enum { FP32, FP16, BF16 };

// The nearest 16-bit value, ties to even, with fp16's overflow to infinity and its gradual underflow.
INLINE vec rounded(vec x, int format) {
    if (format == FP32) return x;
    if (format == BF16) return pick(x == x, (vec)(((uvec)x + 0x7fff + ((uvec)x >> 16 & 1)) & 0xffff0000u), x);
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
    // Adding 2^13 times the leading power of two pushes out the 13 bits that fp16 lacks.
    vec size = magnitude(x), leading = larger((vec)((uvec)x & 0x7f800000u), splat(0x1p-14f));
    vec pusher = pick(leading > 0x1p16f, splat(0x1p16f), leading) * 8192.0f;
    size = (size + pusher) - pusher;
    return (vec)((uvec)pick(size > 65504.0f, splat(INFINITY), size) | ((uvec)x & 0x80000000u));
#endif
}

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

// A matrix whose rows or columns are contiguous: element (i, j) is data[i * down + j * across].
typedef struct { const float *data; i64 down, across; } Matrix;

// C = A B (+ bias), or C += A B, on the calling thread. A is [m, k] and B is [k, n].
void multiply(i64 m, i64 n, i64 k, Matrix a, Matrix b, float *c, i64 ldc, const float *bias, int add, int format);
