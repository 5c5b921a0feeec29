// Tiles of a matrix product, which stay in registers while their sums are taken.
#include "tiles.h"

Panels pack(float *room, const act *rows, i64 pitch, i64 depth, i64 columns, int format) {
    const i64 stride = panel_stride(depth);
    for (i64 top = 0; top < depth; top += 8)
        FOR_ROW(columns, float *panel = room + j / LANES * stride;
                for (i64 p = top; p < MIN(top + 8, depth); p++)
                    store(panel + p * LANES, rounded(load(rows + p * pitch + j, w), format), LANES));
    return (Panels){room, stride};
}

void transpose_into(float *room, i64 stride, i64 step, const act *rows, i64 pitch, i64 depth, i64 columns, int format) {
    for (i64 column = 0; column < columns; column += LANES) {
        float *panel = room + column / LANES * stride;
        FOR_ROW(depth, vec square[LANES];
                UNROLLED for (int i = 0; i < LANES; i++)
                    square[i] = column + i < columns ? load(rows + (column + i) * pitch + j, w) : splat(0);
                transpose(square);
                UNROLLED for (int i = 0; i < LANES; i++)
                    if (i < w) store(panel + (j + i) * step, rounded(square[i], format), LANES));
    }
}

typedef struct { Matrix a; Panels b; Output c; i64 rows, columns, depth; Ahead *ahead; } Tile;

// For the edges of C, where a tile is not full.
static __attribute__((noinline)) void write_edge(const Tile *t, const vec sum[TILE_ROWS][TILE_VECTORS]) {
    const Output c = t->c;
    for (i64 i = 0; i < t->rows; i++)
        FOR_ROW(t->columns, float *place = c.data + i * c.pitch + j; vec x = sum[i][j / LANES];
                if (c.bias) x += load(c.bias + j, w);
                if (c.resume) x += load(place, w);
                x = rounded(x, c.format);
                if (c.narrow) store(c.narrow + i * c.narrow_pitch + j, x, w);
                else store(place, c.add ? x + load(place, w) : x, w));
}

#define EACH_SUM UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int v = 0; v < vectors; v++)

// sum += a * b. With plain C, GCC moves the sums between registers and spills some, which costs a tenth or more.
#if defined(USE_AVX512) || defined(USE_AVX2) && defined(__FMA__)
#define MULTIPLY_ADD(sum, a, b) __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(splat(a)), "v"(b))
#else
#define MULTIPLY_ADD(sum, a, b) sum += (a) * (b)
#endif

// The same for words that hold two bf16 values each: sum += the product of the low halves + that of the high halves.
INLINE vec with_pairs(vec sum, const float *a, vec b) {
    uint32_t word;
    memcpy(&word, a, sizeof word);
    const uvec x = word + (uvec){0}, y = (uvec)b;
#ifdef USE_BF16_UNIT
    __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y));
    return sum;
#else
    return sum + (vec)(x << 16) * (vec)(y << 16) + (vec)(x & 0xffff0000u) * (vec)(y & 0xffff0000u);
#endif
}

#define STEP(p) EACH_SUM {                                                                     \
        if (paired) sum[i][v] = with_pairs(sum[i][v], a[i] + (p), ((const vec *)b[v])[p]);     \
        else MULTIPLY_ADD(sum[i][v], a[i][(p) * across], ((const vec *)b[v])[p]);              \
    }

INLINE void tile(const Tile *t, const int rows, const int vectors, const int by_rows, const int paired) {
    vec sum[TILE_ROWS][TILE_VECTORS];
    const float *a[TILE_ROWS], *b[TILE_VECTORS];
    EACH_SUM {
        sum[i][v] = splat(0), b[v] = t->b.data + v * t->b.stride;
        a[i] = t->a.data + (by_rows ? MIN(i, t->rows - 1) * t->a.down : i);
        if (v * LANES % 16 == 0 && (!paired || t->c.data)) __builtin_prefetch(t->c.data + i * t->c.pitch + v * LANES, 1);
        if (paired && v * LANES % 32 == 0 && t->c.narrow) __builtin_prefetch(t->c.narrow + i * t->c.narrow_pitch + v * LANES, 1);
    }
    const i64 across = by_rows ? 1 : t->a.across, depth = t->depth;
    Ahead *ahead = t->ahead;
    const char *at = ahead->at;
    i64 p = 0;
    for (; p + 4 <= depth; p += 4) {
        if (at < ahead->stop) __builtin_prefetch(at, 0, 2), at += 64;
        else if (ahead->count) {
            Region *region = &ahead->regions[ahead->count - 1];
            __builtin_prefetch(region->start, 0, 2);
            at = region->start + 64, ahead->stop = region->start + region->bytes;
            region->start += region->stride, ahead->count -= !--region->rows;
        }
        UNROLLED for (int step = 0; step < 4; step++) STEP(p + step);
    }
    for (; p < depth; p++) STEP(p);
    ahead->at = at;

    if (t->rows < rows || t->columns < vectors * LANES) {
        vec spilled[TILE_ROWS][TILE_VECTORS];
        EACH_SUM spilled[i][v] = sum[i][v];
        write_edge(t, spilled);
        return;
    }
    const Output c = t->c;
    if (c.bias) EACH_SUM sum[i][v] += load(c.bias + v * LANES, LANES);
    if (c.resume) EACH_SUM sum[i][v] += load(c.data + i * c.pitch + v * LANES, LANES);
    if (c.format == FP16) EACH_SUM sum[i][v] = rounded(sum[i][v], FP16);
    if (c.format == BF16) EACH_SUM sum[i][v] = rounded(sum[i][v], BF16);
    if (c.add) EACH_SUM sum[i][v] += load(c.data + i * c.pitch + v * LANES, LANES);
    if (paired && c.narrow) EACH_SUM store(c.narrow + i * c.narrow_pitch + v * LANES, sum[i][v], LANES);
    else EACH_SUM store(c.data + i * c.pitch + v * LANES, sum[i][v], LANES);
}

#define TILES(name, rows, ...)                                                   \
    static __attribute__((noinline)) void name(const Tile *t) {                  \
        const i64 vectors = (t->columns + LANES - 1) / LANES;                    \
        if (vectors >= TILE_VECTORS) tile(t, rows, TILE_VECTORS, __VA_ARGS__);   \
        else if (vectors <= 1) tile(t, rows, 1, __VA_ARGS__);                    \
        else if (vectors == 2) tile(t, rows, 2, __VA_ARGS__);                    \
        else tile(t, rows, MIN(3, TILE_VECTORS), __VA_ARGS__);                   \
    }
TILES(tile_of_rows, TILE_ROWS, 1, 0)
TILES(tile_of_columns, TILE_ROWS, 0, 0)
TILES(short_tile_of_rows, 4, 1, 0)
TILES(short_tile_of_columns, 4, 0, 0)
#ifdef BF16_ACTIVATIONS
TILES(tile_of_pairs, TILE_ROWS, 1, 1)
TILES(short_tile_of_pairs, 4, 1, 1)
#endif

// Six rows of A stay in the L1 cache while a block of B streams past them from the L2 cache.
void product_of_blocks(i64 m, i64 n, i64 k, Matrix a, Panels b, Output c, Ahead *ahead) {
    Tile t = {.a = a, .c = c, .depth = k, .ahead = ahead};
    for (i64 i = 0; i < m; i += t.rows) {
        t.rows = m - i == 7 || m - i == 8 ? 4 : MIN(TILE_ROWS, m - i), t.a.data = a.data + i * a.down;
        void (*run)(const Tile *) = a.across == 1 ? (t.rows > 4 ? tile_of_rows : short_tile_of_rows)
                                                  : (t.rows > 4 ? tile_of_columns : short_tile_of_columns);
#ifdef BF16_ACTIVATIONS
        if (b.paired) run = t.rows > 4 ? tile_of_pairs : short_tile_of_pairs;
#endif
        for (i64 j = 0; j < n; j += TILE_COLUMNS) {
            t.b = panels_from(b, 0, j), t.columns = MIN(TILE_COLUMNS, n - j);
            t.c.data = c.data ? c.data + i * c.pitch + j : NULL, t.c.bias = c.bias ? c.bias + j : NULL;
            t.c.narrow = c.narrow ? c.narrow + i * c.narrow_pitch + j : NULL;
            run(&t);
        }
    }
}

void product(i64 m, i64 n, i64 k, Matrix a, Panels b, Output c, Ahead *ahead) {
    const i64 most = k <= MOST_DEPTH ? MAX(k, 1) : 256, blocks = (n * most - 1) / (CACHED_FLOATS * 5 / 4) + 1;
    const i64 columns = ROUND_UP((n + blocks - 1) / MAX(blocks, 1), TILE_COLUMNS);
    for (i64 j = 0; j < n; j += columns)
        for (i64 p = 0; p == 0 || p < k; p += most) {
            const Output part = {c.data + j, c.pitch, c.bias && !p ? c.bias + j : NULL, c.resume || p,
                                 p + most >= k ? c.format : FP32, c.add && !p};
            product_of_blocks(m, MIN(columns, n - j), MIN(most, k - p), (Matrix){a.data + p * a.across, a.down, a.across},
                              panels_from(b, p, j), part, ahead);
        }
}

Rectangle my_rectangle(i64 m, i64 n) {
    i64 threads = omp_get_num_threads(), me = omp_get_thread_num(), bands = 1;
    for (i64 option = 2; option <= threads; option++)  // the squarest rectangles read the least
        if (threads % option == 0 && m / option + n * option / threads < m / bands + n * bands / threads) bands = option;
    const i64 stacks = threads / bands, tiles = (m + TILE_ROWS - 1) / TILE_ROWS, strips = (n + TILE_COLUMNS - 1) / TILE_COLUMNS;
    const i64 top = tiles * (me / stacks) / bands * TILE_ROWS, bottom = tiles * (me / stacks + 1) / bands * TILE_ROWS;
    const i64 left = strips * (me % stacks) / stacks * TILE_COLUMNS, right = strips * (me % stacks + 1) / stacks * TILE_COLUMNS;
    return (Rectangle){top, left, MAX(0, MIN(m, bottom) - top), MAX(0, MIN(n, right) - left)};
}

i64 vector_lanes(void) { return LANES; }

i64 has_pair_products(void) {
#ifdef USE_BF16_UNIT
    return 1;
#else
    return 0;
#endif
}
