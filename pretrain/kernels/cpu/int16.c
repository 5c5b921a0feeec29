// Products in 16-bit integers, for inference and for Muon. A vector unit multiplies twice as many of those as of floats.
//
// Each block of DEPTH values in a row has its own scale, which makes its norm NORM. By the Cauchy-Schwarz inequality
// the product of two blocks then fits 32 bits, whatever their values. The blocks' products are summed in fp32.
#include "int16.h"

#ifndef BF16_ACTIVATIONS

#define DEPTH 128
#define PAIRS (DEPTH / 2)
#define NORM 46300.f  // the root of 2^31, less what rounding can add
#define STEP (PAIRS + 1)  // a block, in 32-bit words: its values in pairs, and then its scale

typedef int16_t svec __attribute__((vector_size(2 * LANES)));

// sums + the product of the low halves of a and b + that of their high halves.
INLINE ivec add_products(ivec sums, ivec a, ivec b) {
#if defined(USE_AVX512) && defined(__AVX512VNNI__)
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));  // with the intrinsic, GCC copies every sum
    return sums;
#elif defined(USE_AVX512) && defined(__AVX512BW__)
    sums += (ivec)_mm512_madd_epi16((__m512i)a, (__m512i)b);
    __asm__("" : "+v"(sums));
    return sums;
#elif defined(USE_AVX2)
    sums += (ivec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
    __asm__("" : "+x"(sums));  // or GCC reorders the additions, and runs out of registers
    return sums;
#else
    return sums + ((ivec)((uvec)a << 16) >> 16) * ((ivec)((uvec)b << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
}

i64 int16_is_faster(void) {
#if (defined(USE_AVX512) && defined(__AVX512VNNI__)) || defined(USE_AVX2)
    return 1;
#else
    return 0;
#endif
}

INLINE i64 blocks_of(i64 k) { return (k + DEPTH - 1) / DEPTH; }

// Up to DEPTH values as a block. One that is not finite makes the scale so too.
INLINE void quantize(word *block, const float *x, i64 count) {
    vec squares = {0}, most = {0};
    FOR_ROW(count, const vec v = load(x + j, w); squares += v * v; most = larger(most, magnitude(v)));
    const float scale = MAX(largest(most) / 32767.f, sqrtf(total(squares)) / NORM);
    const float inverse = scale > 1e-20f ? 1 / scale : 0;
    if (count < DEPTH) memset(block, 0, PAIRS * sizeof(word));
    FOR_ROW(count,
        const ivec whole = (ivec)(load(x + j, w) * inverse + 0x1.8p23f);  // the sum's low bits are the nearest integer
        const svec halves = __builtin_convertvector(whole, svec);
        memcpy(block + j / 2, &halves, sizeof halves));
    memcpy(block + PAIRS, &scale, sizeof scale);
}

i64 int16_room(i64 n, i64 k) { return ROUND_UP(n, TILE_COLUMNS) * blocks_of(k) * STEP; }

// The layout is [n / TILE_COLUMNS, blocks, STEP, TILE_COLUMNS].
void int16_pack(word *packed, const float *weight, i64 n, i64 k) {
    const i64 blocks = blocks_of(k);
#pragma omp parallel for
    for (i64 left = 0; left < n; left += TILE_COLUMNS)
        for (i64 b = 0; b < blocks; b++) {
            word rows[TILE_COLUMNS][STEP];
            for (i64 j = 0; j < TILE_COLUMNS; j++) {
                __builtin_prefetch(weight + (left + j) * k + (b + 1) * DEPTH, 0, 2);
                quantize(rows[j], weight + MIN(left + j, n - 1) * k + b * DEPTH, MIN(DEPTH, k - b * DEPTH));
            }
            float *panel = (float *)packed + (left * blocks + b * TILE_COLUMNS) * STEP;
            transpose_into(panel, LANES, TILE_COLUMNS, (const float *)rows, STEP, STEP, TILE_COLUMNS, FP32);
        }
}

// `a` is [blocks, TILE_ROWS, STEP] and `b` is [blocks, STEP, TILE_COLUMNS]. It prefetches `blocks * LINES` cache lines.
#define LINES 16
INLINE void tile(vec sums[TILE_ROWS][TILE_VECTORS], const word *a, const word *b, i64 blocks, const char *ahead) {
    for (; blocks; blocks--, a += TILE_ROWS * STEP, b += STEP * TILE_COLUMNS) {
        ivec exact[TILE_ROWS][TILE_VECTORS] = {0}, columns[TILE_VECTORS];
        for (int p = 0; p < PAIRS; p += PAIRS / LINES, ahead += 64) {
            __builtin_prefetch(ahead, 0, 2);
            UNROLLED for (int q = p; q < p + PAIRS / LINES; q++) {
                UNROLLED for (int v = 0; v < TILE_VECTORS; v++) memcpy(&columns[v], b + q * TILE_COLUMNS + v * LANES, sizeof(ivec));
                UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
                    const ivec pair = a[i * STEP + q] + (ivec){0};
                    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) exact[i][v] = add_products(exact[i][v], pair, columns[v]);
                }
            }
        }
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) memcpy(&columns[v], b + PAIRS * TILE_COLUMNS + v * LANES, sizeof(ivec));
        UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
            const vec scale = (vec)(a[i * STEP + PAIRS] + (ivec){0});
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                sums[i][v] += __builtin_convertvector(exact[i][v], vec) * (vec)columns[v] * scale;
        }
    }
}

void int16_multiply(float *out, i64 pitch, const float *x, const word *packed, const float *bias, i64 k, Rectangle part, int lower) {
    const i64 blocks = blocks_of(k), of_tile = blocks * TILE_ROWS * STEP, of_panel = blocks * STEP * TILE_COLUMNS;
    const i64 most_rows = MAX(1, CACHED_FLOATS * 3 / 4 / of_tile) * TILE_ROWS, parts = MAX(1, (part.rows + most_rows - 1) / most_rows);
    const i64 at_once = ROUND_UP((part.rows + parts - 1) / parts, TILE_ROWS), right = part.left + part.columns;
    word *room = (word *)floats(MAX(1, at_once / TILE_ROWS) * of_tile);
    for (i64 top = part.top; top < part.top + part.rows && part.columns; top += at_once) {
        const i64 rows = MIN(at_once, part.top + part.rows - top);
        for (i64 i = 0; i < ROUND_UP(rows, TILE_ROWS); i++)
            for (i64 b = 0; b < blocks; b++)
                quantize(room + i / TILE_ROWS * of_tile + (b * TILE_ROWS + i % TILE_ROWS) * STEP,
                         x + (top + MIN(i, rows - 1)) * k + b * DEPTH, MIN(DEPTH, k - b * DEPTH));
        for (i64 left = part.left; left < right; left += TILE_COLUMNS) {
            const word *panel = packed + left * blocks * STEP;
            for (i64 i = lower ? MAX(0, left - top) / TILE_ROWS * TILE_ROWS : 0; i < rows; i += TILE_ROWS) {
                vec sums[TILE_ROWS][TILE_VECTORS] = {0};
                const i64 fetched = MIN(i / TILE_ROWS * blocks * LINES * 16, of_panel - blocks * LINES * 16);
                for (i64 r = i; r < MIN(rows, i + TILE_ROWS); r++)
                    for (int v = 0; v < TILE_COLUMNS; v += 16) __builtin_prefetch(out + (top + r) * pitch + left + v, 1, 2);
                tile(sums, room + i / TILE_ROWS * of_tile, panel, blocks, (const char *)(panel + of_panel + fetched));
                for (i64 r = i; r < MIN(rows, i + TILE_ROWS); r++)
                    FOR_ROW(MIN(TILE_COLUMNS, right - left),
                        const vec sum = sums[r - i][j / LANES];
                        store(out + (top + r) * pitch + left + j, bias ? sum + load(bias + left + j, w) : sum, w));
            }
        }
    }
    free(room);
}

// out = x W^T + bias, for x of [m, k]. A row's result depends neither on the other rows nor on the number of threads.
void int16_linear(float *out, const float *x, const word *packed, const float *bias, i64 m, i64 n, i64 k) {
#pragma omp parallel if (m * n * k > 1 << 20)
    int16_multiply(out, n, x, packed, bias, k, my_rectangle(m, n), 0);
}

#endif
