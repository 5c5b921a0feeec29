// The product of blocks that lie in the cache, from which all the kernels that multiply are built.
#pragma once
#include "simd.h"

#define TILE_ROWS 6
#ifdef USE_NEON
#define TILE_VECTORS 3  // NEON has 32 registers, but GCC holds all six of A's values in them
#else
#define TILE_VECTORS (LANES == 16 ? 4 : 2)  // AVX-512 has 32 registers, and SSE and AVX2 have 16
#endif
#define TILE_COLUMNS (TILE_VECTORS * LANES)
#define MOST_DEPTH 384  // of a product that is computed in one call
#define CACHED_FLOATS (LANES == 16 ? 131072 : 65536)  // half of the L2 cache

// A matrix whose rows or columns are contiguous: element (i, j) is data[i * down + j * across].
typedef struct { const float *data; i64 down, across; } Matrix;

// The right operand, in panels of LANES columns: (p, j) is data[j / LANES * stride + p * LANES + j % LANES].
// If it is `paired`, each of its words and of A's holds the bf16 values of two depths, and A lies by rows.
typedef struct { const float *data; i64 stride; int paired; } Panels;

INLINE i64 panel_stride(i64 depth) { return ROUND_UP(depth * LANES, 32) + 16; }  // an odd number of cache lines
INLINE i64 panel_room(i64 depth, i64 columns) { return ROUND_UP(columns, LANES) / LANES * panel_stride(depth); }
INLINE i64 pitch_of(i64 columns) { return ROUND_UP(columns, 16) | 16; }  // rows that fall in different sets of the cache

// `column` is a multiple of LANES.
INLINE Panels panels_from(Panels b, i64 row, i64 column) {
    return (Panels){b.data + column / LANES * b.stride + row * LANES, b.stride, b.paired};
}

#define LOW(i) (i / 2 + i % 2 * LANES)
#define HIGH(i) (LOW(i) + LANES / 2)

INLINE void transpose(vec rows[LANES]) {
    UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
        vec next[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            next[2 * i] = SHUFFLE(rows[i], rows[i + LANES / 2], LOW);
            next[2 * i + 1] = SHUFFLE(rows[i], rows[i + LANES / 2], HIGH);
        }
        UNROLLED for (int i = 0; i < LANES; i++) rows[i] = next[i];
    }
}

// Copy a [depth, columns] matrix, or the transpose of a [columns, depth] one, into `room`, and round it on the way.
Panels pack(float *room, const act *rows, i64 pitch, i64 depth, i64 columns, int format);
void transpose_into(float *room, i64 stride, i64 step, const act *rows, i64 pitch, i64 depth, i64 columns, int format);
INLINE Panels pack_transposed(float *room, const act *rows, i64 pitch, i64 depth, i64 columns, int format) {
    transpose_into(room, panel_stride(depth), LANES, rows, pitch, depth, columns, format);
    return (Panels){room, panel_stride(depth)};
}

// Memory that will soon be needed. A product fetches it line by line while it multiplies, so that nothing waits for it.
typedef struct { const char *start; i64 rows, bytes, stride; } Region;
typedef struct { const char *at, *stop; int count; Region regions[8]; } Ahead;

// The region that was named last is fetched first.
INLINE void foresee(Ahead *ahead, const void *start, i64 rows, i64 bytes, i64 stride) {
    if (rows <= 0 || bytes <= 0) return;
    ahead->regions[ahead->count++] = bytes == stride ? (Region){start, 1, rows * bytes, 0} : (Region){start, rows, bytes, stride};
}

typedef struct {
    float *data;
    i64 pitch;
    const float *bias;
    int resume;  // it holds an earlier part of this product, which is rounded with the rest
    int format;  // the product is rounded to this
    int add;     // the rounded product is added to what it holds. With a 16-bit format, k must not exceed MOST_DEPTH
    bf16 *narrow;  // of a paired product: it takes the result in place of `data`
    i64 narrow_pitch;
} Output;

// C = A B on the calling thread, for A of [m, k] and B of [k, n]. An A whose columns are contiguous is read up to
// three elements past their ends. Each element's sum has the same order, however m and n are cut up.
void product(i64 m, i64 n, i64 k, Matrix a, Panels b, Output c, Ahead *ahead);

// The same for a B that fits the L2 cache.
void product_of_blocks(i64 m, i64 n, i64 k, Matrix a, Panels b, Output c, Ahead *ahead);

// The same for operands of any size, as they lie in memory.
void multiply(i64 m, i64 n, i64 k, Matrix a, Matrix b, Output c);

typedef struct { i64 top, left, rows, columns; } Rectangle;

// This thread's share of an [m, n] output.
Rectangle my_rectangle(i64 m, i64 n);
