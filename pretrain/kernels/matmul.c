// Matrix products. Operands are copied into cache-sized blocks, and rounded to 16 bits on the way when asked.
#include "simd.h"

#define TILE_ROWS 6
#define TILE_VECTORS (LANES == 8 ? 2 : 4)  // AVX2 has 16 registers; AVX-512 and NEON have 32
#define TILE_COLUMNS (TILE_VECTORS * LANES)
#define BLOCK_ROWS 48
#define BLOCK_DEPTH 256
#define STRIP (TILE_ROWS * BLOCK_DEPTH + 16)
#define BLOCK_COLUMNS (LANES == 16 ? 512 : 256)  // B's block fills half of the L2 cache

#define LOW(i) (i / 2 + i % 2 * LANES)
#define HIGH(i) (LOW(i) + LANES / 2)
#ifdef __clang__
#define INTERLEAVE(x, y, half) __builtin_shufflevector(x, y, EACH_LANE(half))
#else
#define INTERLEAVE(x, y, half) __builtin_shuffle(x, y, (ivec){EACH_LANE(half)})
#endif

INLINE void transpose(vec rows[LANES]) {
    _Pragma("GCC unroll 4") for (int round = 1; round < LANES; round *= 2) {
        vec next[LANES];
        _Pragma("GCC unroll 8") for (int i = 0; i < LANES / 2; i++) {
            next[2 * i] = INTERLEAVE(rows[i], rows[i + LANES / 2], LOW);
            next[2 * i + 1] = INTERLEAVE(rows[i], rows[i + LANES / 2], HIGH);
        }
        _Pragma("GCC unroll 16") for (int i = 0; i < LANES; i++) rows[i] = next[i];
    }
}

// B's block becomes strips of [depth, TILE_COLUMNS].
static void pack_b(float *packed, Matrix b, i64 depth, i64 columns, int format) {
#define PLACE(p, j) (packed + (j) / TILE_COLUMNS * TILE_COLUMNS * depth + (p) * TILE_COLUMNS + (j) % TILE_COLUMNS)
    if (b.across == 1) {
        for (i64 p = 0; p < depth; p++)
            FOR_ROW(columns, __builtin_prefetch(b.data + (p + 4) * b.down + j);
                    store(PLACE(p, j), rounded(load(b.data + p * b.down + j, w), format), LANES));
        return;
    }
    for (i64 column = 0; column < columns; column += LANES)
        FOR_ROW(depth, vec square[LANES];
                _Pragma("GCC unroll 16") for (int i = 0; i < LANES; i++) {
                    __builtin_prefetch(b.data + (column + LANES + i) * b.across + j, 0, 2);
                    square[i] = load(b.data + MIN(column + i, columns - 1) * b.across + j, w);
                }
                transpose(square);
                _Pragma("GCC unroll 16") for (int i = 0; i < LANES; i++)
                    if (i < w) store(PLACE(j + i, column), rounded(square[i], format), LANES));
}

// A's block keeps its orientation. By rows it becomes [TILE_ROWS, BLOCK_DEPTH], and by columns strips of
// [depth, TILE_ROWS], where each store's spare lanes are overwritten by the next.
static void pack_a(float *packed, Matrix a, i64 rows, i64 depth, int format) {
    if (a.across == 1) {
        for (i64 i = 0; i < rows; i++)
            FOR_ROW(depth, store(packed + i * BLOCK_DEPTH + j, rounded(load(a.data + i * a.down + j, w), format), LANES));
        return;
    }
    for (i64 p = 0; p < depth; p++)
        for (i64 i = 0; i < rows; i += TILE_ROWS) {
            const float *from = a.data + p * a.across + i;
            float *to = packed + i / TILE_ROWS * STRIP + p * TILE_ROWS;
            // Whole vectors may run on into the next column, but not past the last.
            if (LANES >= TILE_ROWS && (p + 1 < depth ? a.across : 0) + rows - i >= LANES) store(to, rounded(load(from, LANES), format), LANES);
            else FOR_ROW(MIN(TILE_ROWS, rows - i), store(to + j, rounded(load(from + j, w), format), LANES));
        }
}

typedef struct {
    const float *a, *b, *bias, *upcoming;  // `upcoming` is A's next block, which the tiles fetch a little each
    float *c;
    i64 ldc, rows, columns, depth, upcoming_stride, upcoming_count;
    int resume, add, format;  // resume: C holds this product's earlier blocks. add: C holds something else.
} Tile;

INLINE void tile(const Tile *t, const int vectors, const i64 down, const i64 across) {
    vec sum[TILE_ROWS][TILE_VECTORS];
    _Pragma("GCC unroll 6") for (int i = 0; i < TILE_ROWS; i++)
        _Pragma("GCC unroll 4") for (int v = 0; v < vectors; v++) {
            sum[i][v] = splat(0);
            __builtin_prefetch(t->c + i * t->ldc + v * LANES, 1);
        }
    for (i64 i = 0; i < t->upcoming_count; i++) __builtin_prefetch(t->upcoming + i * t->upcoming_stride, 0, 2);
    const float *a = t->a, *b = t->b;
    _Pragma("GCC unroll 2") for (i64 p = t->depth; p > 0; p--, a += across, b += TILE_COLUMNS, __builtin_prefetch(b + 128))
        _Pragma("GCC unroll 6") for (int i = 0; i < TILE_ROWS; i++)
            _Pragma("GCC unroll 4") for (int v = 0; v < vectors; v++)
                sum[i][v] += a[i * down] * ((const vec *)b)[v];

    float *c = t->c;
    const float *bias = t->bias;
    const i64 ldc = t->ldc, rows = t->rows, last = t->columns - (vectors - 1) * LANES;
    const int resume = t->resume, add = t->add, format = t->format;
    _Pragma("GCC unroll 6") for (int i = 0; i < TILE_ROWS; i++)
        _Pragma("GCC unroll 4") for (int v = 0; v < vectors; v++) {
            if (i >= rows) return;
            const int w = v == vectors - 1 ? last : LANES;
            float *place = c + i * ldc + v * LANES;
            vec x = sum[i][v];
            if (bias) x += load(bias + v * LANES, w);
            if (resume) x += load(place, w);
            x = rounded(x, format);
            store(place, add ? x + load(place, w) : x, w);
        }
}

#define TILES(name, down, across)                                       \
    static __attribute__((noinline)) void name(const Tile *t) {         \
        i64 vectors = (t->columns + LANES - 1) / LANES;                 \
        if (vectors == TILE_VECTORS) tile(t, TILE_VECTORS, down, across); \
        else if (vectors == 1) tile(t, 1, down, across);                \
        else if (vectors == 2) tile(t, 2, down, across);                \
        else tile(t, MIN(3, TILE_VECTORS), down, across);               \
    }
TILES(tile_of_rows, BLOCK_DEPTH, 1)
TILES(tile_of_columns, 1, TILE_ROWS)

void multiply(i64 m, i64 n, i64 k, Matrix a, Matrix b, float *c, i64 ldc, const float *bias, int add, int format) {
    if (m <= 0 || n <= 0) return;
    if (add && format != FP32 && k > BLOCK_DEPTH) {  // the product is rounded whole, before it joins the fp32 sum
        float *product = floats(m * n);
        multiply(m, n, k, a, b, product, n, bias, 0, format);
        for (i64 i = 0; i < m; i++)
            FOR_ROW(n, store(c + i * ldc + j, load(c + i * ldc + j, w) + load(product + i * n + j, w), w));
        free(product);
        return;
    }
    static _Thread_local float *packed_a, *packed_b;
    if (!packed_a) {
        packed_a = memset(floats(BLOCK_ROWS / TILE_ROWS * STRIP), 0, BLOCK_ROWS / TILE_ROWS * STRIP * sizeof(float));
        packed_b = floats(BLOCK_DEPTH * BLOCK_COLUMNS);
    }
    const int by_rows = a.across == 1;
    for (i64 column = 0; column < n; column += BLOCK_COLUMNS) {
        const i64 columns = MIN(BLOCK_COLUMNS, n - column), strips = (columns + TILE_COLUMNS - 1) / TILE_COLUMNS;
        for (i64 p = 0; p == 0 || p < k; p += BLOCK_DEPTH) {
            const i64 depth = MIN(BLOCK_DEPTH, k - p);
            pack_b(packed_b, (Matrix){b.data + p * b.down + column * b.across, b.down, b.across}, depth, columns, format);
            Tile t = {.ldc = ldc, .depth = depth, .resume = p > 0, .add = add && p == 0};
            t.format = p + depth == k ? format : FP32;
            const i64 block_rows = by_rows ? TILE_ROWS : BLOCK_ROWS;
            for (i64 row = 0; row < m; row += block_rows) {
                const i64 rows = MIN(block_rows, m - row);
                const float *block = a.data + row * a.down + p * a.across, *next = block + block_rows * a.down;
                pack_a(packed_a, (Matrix){block, a.down, a.across}, rows, depth, format);
                i64 turn = 0;
                for (i64 i = 0; i < rows; i += TILE_ROWS)
                    for (i64 strip = 0; strip < strips; strip++, turn++) {
                        const i64 j = column + strip * TILE_COLUMNS;
                        t.a = packed_a + i / TILE_ROWS * STRIP, t.b = packed_b + strip * TILE_COLUMNS * depth;
                        t.c = c + (row + i) * ldc + j, t.bias = bias && p == 0 ? bias + j : NULL;
                        t.rows = rows - i, t.columns = MIN(TILE_COLUMNS, n - j);
                        if (by_rows) {
                            t.upcoming = next + turn * a.down, t.upcoming_stride = 16;
                            t.upcoming_count = turn < TILE_ROWS ? depth / 16 : 0;
                            tile_of_rows(&t);
                        } else {
                            t.upcoming = next + turn / 3 * 32 * a.across + turn % 3 * 16, t.upcoming_stride = a.across;
                            t.upcoming_count = turn / 3 * 32 < depth ? 32 : 0;
                            tile_of_columns(&t);
                        }
                    }
            }
        }
    }
}

// Threads take separate rectangles of C, so their number does not change the result.
void matmul(i64 m, i64 n, i64 k, const float *a, i64 a_down, i64 a_across, const float *b, i64 b_down, i64 b_across,
            float *c, i64 ldc, const float *bias, i64 add, i64 format) {
#pragma omp parallel if (m * n * k > 1 << 20)
    {
        i64 threads = omp_get_num_threads(), me = omp_get_thread_num(), bands = 1;
        for (i64 option = 2; option <= threads; option++)  // the squarest rectangles copy the least
            if (threads % option == 0 && m / option + n * option / threads < m / bands + n * bands / threads) bands = option;
        i64 stacks = threads / bands, tiles = (m + TILE_ROWS - 1) / TILE_ROWS, strips = (n + TILE_COLUMNS - 1) / TILE_COLUMNS;
        i64 top = tiles * (me / stacks) / bands * TILE_ROWS, bottom = tiles * (me / stacks + 1) / bands * TILE_ROWS;
        i64 left = strips * (me % stacks) / stacks * TILE_COLUMNS, right = strips * (me % stacks + 1) / stacks * TILE_COLUMNS;
        multiply(MIN(m, bottom) - top, MIN(n, right) - left, k, (Matrix){a + top * a_down, a_down, a_across},
                 (Matrix){b + left * b_across, b_down, b_across}, c + top * ldc + left, ldc, bias ? bias + left : NULL, add, format);
    }
}

void round_values(float *out, const float *x, i64 count, i64 format) {
#pragma omp parallel if (count > 1 << 16)
    {
        i64 from, to;
        share(count, LANES, &from, &to);
        FOR_ROW(to - from, store(out + from + j, rounded(load(x + from + j, w), format), w));
    }
}

i64 vector_lanes(void) { return LANES; }
