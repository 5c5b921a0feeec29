// Matrix products of any size. Operands are cut into blocks for the cache, and rounded to 16 bits when asked.
#include "tiles.h"

#ifndef BF16_ACTIVATIONS  // that build has matmul_bf16.c

#define BLOCK_ROWS 48
#define BLOCK_DEPTH (LANES == 16 ? MOST_DEPTH : 256)  // CPUs with AVX-512 have the larger L2 cache

INLINE Matrix from(Matrix x, i64 row, i64 column) { return (Matrix){x.data + row * x.down + column * x.across, x.down, x.across}; }

// Part `part` of `parts` of a [rows, columns] block.
INLINE void foresee_block(Ahead *ahead, Matrix x, i64 rows, i64 columns, i64 part, i64 parts) {
    const i64 lines = x.across == 1 ? rows : columns, length = x.across == 1 ? columns : rows, pitch = MAX(x.down, x.across);
    const i64 first = lines * part / parts;
    foresee(ahead, x.data + first * pitch, lines * (part + 1) / parts - first, length * sizeof(float), pitch * sizeof(float));
}

// A's rows are read where they lie, unless they must be rounded. Its columns lie too far apart for that.
static Matrix block_of_a(float *room, Matrix a, i64 rows, i64 depth, int format) {
    if (a.across == 1 && format == FP32) return a;
    const i64 pitch = pitch_of(depth);
    if (a.across != 1) transpose_into(room, LANES, pitch, a.data, a.across, rows, depth, format);
    else for (i64 i = 0; i < rows; i++)
        FOR_ROW(depth, store(room + i * pitch + j, rounded(load(a.data + i * a.down + j, w), format), LANES));
    return (Matrix){room, pitch, 1};
}

void multiply(i64 m, i64 n, i64 k, Matrix a, Matrix b, Output c) {
    static _Thread_local float *room_a, *room_b;
    if (!room_a) room_a = floats(BLOCK_ROWS * pitch_of(MOST_DEPTH)), room_b = floats(2 * CACHED_FLOATS);
    const i64 most_depth = k <= MOST_DEPTH ? MAX(k, 1) : BLOCK_DEPTH;
    const i64 blocks = (n * MAX(most_depth, 64) - 1) / CACHED_FLOATS + 1;
    const i64 most_columns = ROUND_UP((n + blocks - 1) / blocks, TILE_COLUMNS), row_blocks = (m - 1) / BLOCK_ROWS + 1;
    for (i64 j = 0; j < n; j += most_columns)
        for (i64 p = 0; p == 0 || p < k; p += most_depth) {
            const i64 columns = MIN(most_columns, n - j), depth = MIN(most_depth, k - p);
            const i64 next_p = p + depth < k ? p + depth : 0, next_j = next_p ? j : j + columns;
            const Panels panels = b.across == 1 ? pack(room_b, from(b, p, j).data, b.down, depth, columns, c.format)
                                                : pack_transposed(room_b, from(b, p, j).data, b.across, depth, columns, c.format);
            for (i64 block = 0; block < row_blocks; block++) {
                const i64 i = block * BLOCK_ROWS, rows = MIN(BLOCK_ROWS, m - i), next_i = i + rows < m ? i + rows : 0;
                const i64 late = MIN(row_blocks, 4), part = block - (row_blocks - late);
                Ahead ahead = {0};
                if (next_j < n && part >= 0)  // B's next block would evict this one if it were prefetched earlier
                    foresee_block(&ahead, from(b, next_p, next_j), MIN(most_depth, k - next_p), MIN(most_columns, n - next_j), part, late);
                foresee_block(&ahead, from(a, next_i, next_i ? p : next_p), MIN(BLOCK_ROWS, m - next_i), depth, 0, 1);
                const Output out = {c.data + i * c.pitch + j, c.pitch, c.bias && !p ? c.bias + j : NULL, p > 0,
                                    next_p ? FP32 : c.format, c.add && !p};
                product(rows, columns, depth, block_of_a(room_a, from(a, i, p), rows, depth, c.format), panels, out, &ahead);
            }
        }
}

// C = A B (+ bias), or C += A B. Threads take separate rectangles of C, so their number does not change the result.
void matmul(i64 m, i64 n, i64 k, const float *a, i64 a_down, i64 a_across, const float *b, i64 b_down, i64 b_across,
            float *c, i64 pitch, const float *bias, i64 add, i64 format) {
#pragma omp parallel if (m * n * k > 1 << 20)
    {
        const Rectangle mine = my_rectangle(m, n);
        const Matrix rows = from((Matrix){a, a_down, a_across}, mine.top, 0), columns = from((Matrix){b, b_down, b_across}, 0, mine.left);
        float *out = c + mine.top * pitch + mine.left;
        const float *offsets = bias ? bias + mine.left : NULL;
        if (add && format != FP32 && k > MOST_DEPTH && mine.rows && mine.columns) {  // rounded whole, and then added
            float *whole = floats(mine.rows * mine.columns);
            multiply(mine.rows, mine.columns, k, rows, columns, (Output){whole, mine.columns, offsets, .format = format});
            for (i64 i = 0; i < mine.rows; i++)
                FOR_ROW(mine.columns, store(out + i * pitch + j, load(out + i * pitch + j, w) + load(whole + i * mine.columns + j, w), w));
            free(whole);
        } else if (mine.rows && mine.columns)
            multiply(mine.rows, mine.columns, k, rows, columns, (Output){out, pitch, offsets, .format = format, .add = add});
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

#endif
