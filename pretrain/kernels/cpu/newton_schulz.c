// Muon's orthogonal update, by Newton-Schulz iteration on the Gram matrix.
//
// A round takes X to P X, where P = a + b G + c G^2 and G = X X^T. So it takes G to P G P, and X itself is needed only
// at the start and at the end. All that lies between is square, as small as X's shorter side, and symmetric, so only a
// triangle of each product is worked out. G squares X's condition number, which needs fp32 and not 16 bits.
#include "tiles.h"

#ifndef BF16_ACTIVATIONS

// out = A B, which is [n, n] and known to be symmetric.
static void symmetric_product(float *out, i64 n, i64 k, Matrix a, Matrix b) {
    const i64 pitch = pitch_of(n), strip = ROUND_UP((n + 7) / 8, 2 * LANES);
    for (i64 j = 0; j < n; j += strip) {
        const i64 columns = MIN(strip, n - j);
        multiply(j + columns, columns, k, a, (Matrix){b.data + j * b.across, b.down, b.across}, (Output){out + j, pitch});
        transpose_into(out + j * pitch, LANES, pitch, out + j, pitch, columns, j, FP32);
    }
}

// Both operands are [n, n] and symmetric, and they commute.
INLINE void commuting_product(float *out, i64 n, const float *a, const float *b) {
    symmetric_product(out, n, n, (Matrix){a, pitch_of(n), 1}, (Matrix){b, pitch_of(n), 1});
}

// out = x_gain * x + y_gain * y, of [n, n] matrices.
INLINE void combine(float *out, i64 n, float x_gain, const float *x, float y_gain, const float *y) {
    for (i64 at = 0; at < n * pitch_of(n); at += pitch_of(n))
        FOR_ROW(n, store(out + at + j, x_gain * load(x + at + j, w) + y_gain * load(y + at + j, w), w));
}

typedef struct { float a, b, c; i64 rounds; } Settings;

static void orthogonalise(float *matrix, i64 rows, i64 columns, Settings s) {
    const i64 n = MIN(rows, columns), k = MAX(rows, columns), pitch = pitch_of(n), wide = rows <= columns;
    float *room = floats(4 * n * pitch + n * k), *gram = room, *factor = gram + n * pitch, *all = factor + n * pitch, *spare = all + n * pitch;
    const float *x = memcpy(spare + n * pitch, matrix, n * k * sizeof(float));
    const Matrix upright = {x, columns, 1}, turned = {x, 1, columns};
    symmetric_product(gram, n, k, wide ? upright : turned, wide ? turned : upright);
    double trace = 0;
    for (i64 i = 0; i < n; i++) trace += gram[i * pitch + i];
    trace = MAX(trace, 1e-24);
    combine(gram, n, 1 / trace, gram, 0, gram);

    for (i64 round = 0; round < s.rounds; round++) {
        float *p = round ? factor : all;  // `all` is the product of the rounds' factors
        commuting_product(p, n, gram, gram);
        combine(p, n, s.c, p, s.b, gram);
        for (i64 i = 0; i < n; i++) p[i * pitch + i] += s.a;
        if (round + 1 < s.rounds) commuting_product(spare, n, p, gram), commuting_product(gram, n, spare, p);
        if (round) {
            float *earlier = all;
            commuting_product(spare, n, p, earlier), all = spare, spare = earlier;
        }
    }

    combine(all, n, 1 / sqrt(trace), all, 0, all);
    const Matrix square = {all, pitch, 1};
    multiply(rows, columns, n, wide ? square : upright, wide ? upright : square, (Output){matrix, columns});
    free(room);
}

// In place, for each row of `table`: where a matrix starts, its rows and its columns. A matrix stays on one thread, so
// their count changes no result.
void newton_schulz(float *matrices, const i64 *table, i64 count, double a, double b, double c, i64 rounds) {
#pragma omp parallel for schedule(dynamic)
    for (i64 i = 0; i < 3 * count; i += 3) orthogonalise(matrices + table[i], table[i + 1], table[i + 2], (Settings){a, b, c, rounds});
}

#endif
