// Matrix products on AVX512-BF16, whose instruction multiplies two pairs of bf16 values in the time of one float.
//
// A 32-bit word holds the values of two consecutive depths, so the tiles are those of fp32 at half the depth. B is
// rounded while it is packed, so weights need no 16-bit copy, and sums are added to an fp32 gradient as they are.
#include "pairs.h"

#ifdef BF16_ACTIVATIONS

#define BLOCK_ROWS 96

INLINE Operand from(Operand x, i64 row, i64 column) { return x.data += (row * x.down + column * x.across) * x.size, x; }

// Part `part` of `parts` of a [rows, columns] block.
INLINE void foresee_block(Ahead *ahead, Operand x, i64 rows, i64 columns, i64 part, i64 parts) {
    const i64 lines = x.across == 1 ? rows : columns, length = x.across == 1 ? columns : rows;
    const i64 pitch = MAX(x.down, x.across) * x.size, first = lines * part / parts;
    foresee(ahead, x.data + first * pitch, lines * (part + 1) / parts - first, length * x.size, pitch);
}

// The first `w` values from element `at`, rounded, in the low halves of words.
INLINE uvec halves(const char *data, i64 at, int w, const i64 size) {
    hvec bits = {0};
    if (size == sizeof(bf16)) memcpy(&bits, (const bf16 *)data + at, w * sizeof(bf16));
    else bits = to_bf16(load((const float *)data + at, w));
    return widened(bits);
}

// A word for each of `w` columns, of row p and the next, if that is among the `depth` rows.
INLINE vec pairs_down(const char *rows, i64 pitch, i64 p, i64 depth, i64 column, int w, const i64 size) {
    const uvec low = p < depth ? halves(rows, p * pitch + column, w, size) : (uvec){0};
    return (vec)(p + 1 < depth ? low | halves(rows, (p + 1) * pitch + column, w, size) << 16 : low);
}

// The words of up to 2 * LANES consecutive values.
INLINE vec pairs_along(const char *data, i64 at, i64 count, const i64 size) {
    union { vec words; hvec halves[2]; } out = {0};
    if (size == sizeof(bf16)) {
        count >= 2 * LANES ? memcpy(&out, (const bf16 *)data + at, sizeof out) : memcpy(&out, (const bf16 *)data + at, count * sizeof(bf16));
        return out.words;
    }
    const float *x = (const float *)data + at;
    if (count >= 2 * LANES) return two_to_bf16(load(x, LANES), load(x + LANES, LANES));
    return two_to_bf16(load(x, MIN(count, LANES)), load(x + LANES, MAX(0, count - LANES)));
}

INLINE Panels pack_as(float *room, Operand b, i64 depth, i64 columns, const i64 size) {
    const i64 stride = panel_stride(ROUND_UP(words(depth), LANES));
    if (b.across == 1)
        for (i64 top = 0; top < depth; top += 8)
            FOR_ROW(columns, for (i64 p = top; p < MIN(top + 8, depth); p += 2)
                store(room + j / LANES * stride + p / 2 * LANES, pairs_down(b.data, b.down, p, depth, j, w, size), LANES));
    else
        for (i64 j = 0; j < columns; j += LANES)
            for (i64 p = 0; p < depth; p += 2 * LANES) {
                vec square[LANES];
                UNROLLED for (int i = 0; i < LANES; i++) square[i] = pairs_along(b.data, MIN(j + i, columns - 1) * b.across + p, depth - p, size);
                transpose(square);
                UNROLLED for (int i = 0; i < LANES; i++) store(room + j / LANES * stride + (p / 2 + i) * LANES, square[i], LANES);
            }
    return (Panels){room, stride, .paired = 1};
}

Panels right_pairs(float *room, Operand b, i64 depth, i64 columns) {
    return b.size == sizeof(bf16) ? pack_as(room, b, depth, columns, sizeof(bf16)) : pack_as(room, b, depth, columns, sizeof(float));
}

Matrix left_pairs(float *room, Operand a, i64 rows, i64 depth) {
    if (a.across == 1 && a.down % 2 == 0 && depth % 2 == 0) return (Matrix){(const float *)a.data, a.down / 2, 1};
    const i64 pitch = pitch_of(words(depth));
    for (i64 p = 0; p < depth; p += 2 * LANES)
        if (a.across == 1)
            for (i64 i = 0; i < rows; i++) store(room + i * pitch + p / 2, pairs_along(a.data, i * a.down + p, depth - p, sizeof(bf16)), LANES);
        else
            FOR_ROW(rows, vec square[LANES];
                    UNROLLED for (int i = 0; i < LANES; i++) square[i] = pairs_down(a.data, a.across, p + 2 * i, depth, j, w, sizeof(bf16));
                    transpose(square);
                    UNROLLED for (int i = 0; i < LANES; i++) store(room + (j + i) * pitch + p / 2, square[i], LANES));
    return (Matrix){room, pitch, 1};
}

// As `multiply` in matmul.c. If C is bf16, the sums over its earlier blocks of depth are kept in fp32 beside it.
static void multiply_pairs(i64 m, i64 n, i64 k, Operand a, Operand b, Output c) {
    static _Thread_local float *room_a, *room_b;
    if (!room_a) room_a = floats(BLOCK_ROWS * pitch_of(MOST_DEPTH)), room_b = floats(2 * CACHED_FLOATS);
    const i64 deepest = a.across == 1 ? 2 * MOST_DEPTH : MOST_DEPTH;  // more columns of A would evict each other
    const i64 passes = (k - 1) / deepest + 1, most_depth = ROUND_UP((k + passes - 1) / passes, 2 * LANES);
    const i64 blocks = (n * MAX(words(most_depth), 64) - 1) / CACHED_FLOATS + 1;
    const i64 most_columns = ROUND_UP((n + blocks - 1) / blocks, TILE_COLUMNS), row_blocks = (m - 1) / BLOCK_ROWS + 1;
    const i64 most_rows = ROUND_UP((m + row_blocks - 1) / row_blocks, TILE_ROWS);
    float *sums = c.narrow && passes > 1 ? floats(m * most_columns) : NULL;
    for (i64 j = 0; j < n; j += most_columns)
        for (i64 p = 0; p < k; p += most_depth) {
            const i64 columns = MIN(most_columns, n - j), depth = MIN(most_depth, k - p);
            const i64 next_p = p + depth < k ? p + depth : 0, next_j = next_p ? j : j + columns;
            const Panels panels = right_pairs(room_b, from(b, p, j), depth, columns);
            for (i64 block = 0; block < row_blocks; block++) {
                const i64 i = block * most_rows, rows = MIN(most_rows, m - i), next_i = i + rows < m ? i + rows : 0;
                const i64 late = MIN(row_blocks, 4), part = block - (row_blocks - late);
                Ahead ahead = {0};
                if (next_j < n && part >= 0)
                    foresee_block(&ahead, from(b, next_p, next_j), MIN(most_depth, k - next_p), MIN(most_columns, n - next_j), part, late);
                foresee_block(&ahead, from(a, next_i, next_i ? p : next_p), MIN(most_rows, m - next_i), depth, 0, 1);
                Output out = {.bias = c.bias && !p ? c.bias + j : NULL, .resume = p > 0 || c.add};
                if (c.data) out.data = c.data + i * c.pitch + j, out.pitch = c.pitch;
                if (sums) out.data = sums + i * most_columns, out.pitch = most_columns;
                if (c.narrow && !next_p) out.narrow = c.narrow + i * c.narrow_pitch + j, out.narrow_pitch = c.narrow_pitch;
                product_of_blocks(rows, columns, words(depth), left_pairs(room_a, from(a, i, p), rows, depth), panels, out, &ahead);
            }
        }
    free(sums);
}

// C = A B (+ bias), into `wide` or `narrow`, or `wide` += A B. B's values have `b_size` bytes, and k is not 0.
void matmul_bf16(i64 m, i64 n, i64 k, const bf16 *a, i64 a_down, i64 a_across, const void *b, i64 b_down, i64 b_across,
                 i64 b_size, float *wide, bf16 *narrow, const float *bias, i64 add) {
#pragma omp parallel if (m * n * k > 1 << 20)
    {
        const Rectangle mine = my_rectangle(m, n);
        const i64 corner = mine.top * n + mine.left;
        const Output c = {wide ? wide + corner : NULL, n, bias ? bias + mine.left : NULL, .add = add,
                          .narrow = narrow ? narrow + corner : NULL, .narrow_pitch = n};
        if (mine.rows && mine.columns)
            multiply_pairs(mine.rows, mine.columns, k, from((Operand){(const char *)a, a_down, a_across, sizeof(bf16)}, mine.top, 0),
                           from((Operand){b, b_down, b_across, b_size}, 0, mine.left), c);
    }
}

#endif
