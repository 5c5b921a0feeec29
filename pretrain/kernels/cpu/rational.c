// Muon's orthogonal update, by a rational function of the Gram matrix.
//
// X, of norm 1, becomes P X, where P = constant + the sum of two terms gain * (X X^T + shift)^-1. The inverses need fp32.
// The products with X are in 16-bit integers, since P multiplies rounding errors by up to 550, too much for bf16.
#include "int16.h"

#ifndef BF16_ACTIVATIONS

#define BLOCK 48  // pivots at once: a multiple of a tile's rows, and of every vector

// `rows` is [count, 2 * BLOCK], and holds -A beside the identity. That becomes the inverse of A's Cholesky factor.
// No exact pivot is below `least`, so rounding cannot make one vanish.
static void invert_factor(float rows[BLOCK][2 * BLOCK], i64 count, float least) {
    for (i64 p = 0; p < count; p++) {
        const float inverse = 1 / MAX(-rows[p][p], least), root = sqrtf(inverse);
        const i64 from = p / LANES * LANES;
        vec pivot[BLOCK / LANES + 1];
        UNROLLED for (int v = 0; v <= BLOCK / LANES; v++) pivot[v] = load(rows[p] + from + v * LANES, LANES);
        for (i64 i = p + 1; i < count; i++) {
            const float factor = rows[p][i] * inverse;
            UNROLLED for (int v = 0; v <= BLOCK / LANES; v++)
                store(rows[i] + from + v * LANES, load(rows[i] + from + v * LANES, LANES) + factor * pivot[v], LANES);
        }
        FOR_ROW(BLOCK, store(rows[p] + BLOCK + j, load(rows[p] + BLOCK + j, w) * root, w));
    }
}

// Replaces -A by the inverse of A, which is symmetric with no eigenvalue below `least`. It reads the lower triangle, and
// writes that and the rest of the blocks on the diagonal. This is the sweep operator, on a block of pivots at a time.
static void invert(float *a, i64 n, i64 pitch, float least) {
    float *row = floats(BLOCK * pitch), *y = floats(BLOCK * pitch), *turned = floats(n * pitch_of(BLOCK));
    float *packed = floats(panel_room(BLOCK, n));
    for (i64 k = 0; k < n; k += BLOCK) {
        const i64 size = MIN(BLOCK, n - k), end = k + size;
        float pivots[BLOCK][2 * BLOCK] = {0};
        for (i64 i = 0; i < size; i++) {
            for (i64 j = 0; j <= i; j++) pivots[j][i] = a[(k + i) * pitch + k + j];
            pivots[i][BLOCK + i] = 1;
        }
        invert_factor(pivots, size, least);

        // Move the pivots' rows out of A, with the identity in place of the pivots.
        for (i64 i = 0; i < size; i++) {
            memcpy(row + i * pitch, a + (k + i) * pitch, k * sizeof(float)), memset(a + (k + i) * pitch, 0, end * sizeof(float));
            memset(row + i * pitch + k, 0, size * sizeof(float)), row[i * pitch + k + i] = 1;
        }
        transpose_into(row + end, LANES, pitch, a + end * pitch + k, pitch, size, n - end, FP32);
        for (i64 i = end; i < n; i++) FOR_ROW(size, store(a + i * pitch + k + j, splat(0), w));

        // With Y = (the factor's inverse) (those rows), all of A gains Y^T Y.
        Ahead ahead = {0};
        product(size, n, size, (Matrix){pivots[0] + BLOCK, 2 * BLOCK, 1}, pack(packed, row, pitch, size, n, FP32), (Output){y, pitch}, &ahead);
        const Panels panels = pack(packed, y, pitch, size, n, FP32);
        transpose_into(turned, LANES, pitch_of(BLOCK), y, pitch, n, size, FP32);
        for (i64 i = 0; i < n; i += BLOCK)
            product(MIN(BLOCK, n - i), MIN(i + BLOCK, n), size, (Matrix){turned + i * pitch_of(BLOCK), pitch_of(BLOCK), 1}, panels,
                    (Output){a + i * pitch, pitch, .add = 1}, &ahead);
    }
    free(row), free(y), free(turned), free(packed);
}

typedef struct { float constant, gains[2], shifts[2]; } Settings;

// Replaces the lower triangle of X X^T by all of P / (X's norm), whose rows are then `n` apart.
static void to_factor(float *gram, float *spare, i64 n, Settings s) {
    const i64 pitch = pitch_of(n);
    double trace = 0;
    for (i64 i = 0; i < n; i++) trace += gram[i * pitch + i];
    const float scale = 1 / sqrt(MAX(trace, 1e-24)), negated = -scale * scale;
    for (i64 i = 0; i < n; i++) {
        float *first = gram + i * pitch, *second = spare + i * pitch;
        FOR_ROW(MIN(ROUND_UP(i + 1, BLOCK), pitch), const vec g = pick(lanes() + (int)j <= (int)i, load(first + j, w), splat(0)) * negated;
                store(first + j, g, w); store(second + j, g, w));
        first[i] -= s.shifts[0], second[i] -= s.shifts[1];
    }
    invert(gram, n, pitch, s.shifts[0]), invert(spare, n, pitch, s.shifts[1]);
    for (i64 i = 0; i < n; i++) {
        float *sum = spare + i * pitch;
        FOR_ROW(MIN(ROUND_UP(i + 1, BLOCK), n),
                store(sum + j, (load(gram + i * pitch + j, w) * s.gains[0] + load(sum + j, w) * s.gains[1]) * scale, w));
        sum[i] += s.constant * scale;
    }
    for (i64 k = BLOCK; k < n; k += BLOCK) transpose_into(spare + k, LANES, pitch, spare + k * pitch, pitch, k, MIN(BLOCK, n - k), FP32);
    for (i64 i = 0; i < n; i++) memcpy(gram + i * n, spare + i * pitch, n * sizeof(float));
}

// `transpose_into` writes whole vectors, so the last columns are left to a plain loop.
static void transpose_matrix(float *out, const float *x, i64 rows, i64 columns) {
    const i64 whole = rows / LANES * LANES;
    transpose_into(out, LANES, rows, x, columns, columns, whole, FP32);
    for (i64 j = 0; j < columns; j++)
        for (i64 i = whole; i < rows; i++) out[j * rows + i] = x[i * columns + j];
}

static void orthogonalise(float *x, i64 rows, i64 columns, Settings s) {
    const i64 n = MIN(rows, columns), k = MAX(rows, columns), pitch = pitch_of(n), is_wide = rows < columns;
    float *turned = floats(n * k), *square = floats(n * pitch), *spare = floats(n * pitch);
    word *packed = (word *)floats(MAX(int16_room(n, k), int16_room(k, n)));
    transpose_matrix(turned, x, rows, columns);
    const float *wide = is_wide ? x : turned;
    int16_pack(packed, wide, n, k);
    int16_multiply(square, pitch, wide, packed, NULL, k, (Rectangle){0, 0, n, n}, 1);
    to_factor(square, spare, n, s);
    int16_pack(packed, is_wide ? turned : square, columns, n);
    int16_multiply(x, columns, is_wide ? square : x, packed, NULL, n, (Rectangle){0, 0, rows, columns}, 0);
    free(turned), free(square), free(spare), free(packed);
}

// In place, for each row of `table`: where a matrix starts, its rows and its columns. A matrix stays on one thread, so
// their count changes no result.
void rational(float *matrices, const i64 *table, i64 count, double constant, double gain, double shift, double other_gain, double other_shift) {
    const Settings settings = {constant, {gain, other_gain}, {shift, other_shift}};
#pragma omp parallel for schedule(dynamic)
    for (i64 i = 0; i < 3 * count; i += 3) orthogonalise(matrices + table[i], table[i + 1], table[i + 2], settings);
}

#endif
