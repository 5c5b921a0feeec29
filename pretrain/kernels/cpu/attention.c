// Attention over sequences laid end to end, with dropout. Scores exist for one block of queries at a time, and the
// backward pass computes them again. A sequence's query i sees its keys i - window to i + window.
//
// Queries are [all queries, heads * size], and keys and values [all keys, the same], with rows `q_pitch` and `k_pitch`
// apart, so that they may lie side by side. A head's rows lie far apart, so they are first packed.
#include "pairs.h"

#define QUERY_BLOCK 132  // a multiple of the product's tile, and length 128 is one block
#define LOCAL_BLOCK 44   // under a window, a shorter block has fewer keys that it does not need

typedef struct {
    const i64 *cu_seqlens_q, *cu_seqlens_k;
    i64 sequences, heads, size, q_pitch, k_pitch, window;
    double rate;
    uint64_t seed;
} Shape;

// One head of one sequence. `q`, `k` and `out` are where it starts among the queries, the keys and the outputs.
typedef struct { i64 queries, keys, first_query, number, q, k, out; } Head;

// Some of a head's queries, from `top`, with the keys that they see, from `left`.
typedef struct { i64 top, rows, left, keys, pitch; } Block;

INLINE Head head_of(const Shape *s, i64 task) {
    if (task >= s->sequences * s->heads) return (Head){0};
    const i64 *q = s->cu_seqlens_q + task / s->heads, *k = s->cu_seqlens_k + task / s->heads, number = task % s->heads;
    const i64 column = number * s->size;
    return (Head){q[1] - q[0], k[1] - k[0], q[0], number, q[0] * s->q_pitch + column, k[0] * s->k_pitch + column,
                  q[0] * s->heads * s->size + column};
}

INLINE Block block_at(const Shape *s, Head h, i64 top) {
    const i64 rows = MIN(s->window + LOCAL_BLOCK < h.keys ? LOCAL_BLOCK : QUERY_BLOCK, h.queries - top);
    const i64 first = MAX(0, top - s->window) / LANES * LANES, keys = MIN(h.keys, top + rows + s->window) - first;
    return (Block){top, rows, first, keys, pitch_of(keys)};
}

INLINE i64 most_keys(const Shape *s) {
    i64 most = 0;
    for (i64 i = 0; i < s->sequences; i++) most = MAX(most, s->cu_seqlens_k[i + 1] - s->cu_seqlens_k[i]);
    return most;
}

// The dropout of query i of a block. Its columns count from the first key that the query's QUERY_BLOCK sees.
INLINE Dropout dropout_of_query(const Shape *s, Head h, Block b, i64 i) {
    Dropout dropout = dropout_of_row(s->rate, s->seed, (h.first_query + b.top + i) * s->heads + h.number);
    dropout.offset += b.left - MAX(0, b.top / QUERY_BLOCK * QUERY_BLOCK - s->window);
    return dropout;
}

// Also masks the padding in the last vector.
INLINE void hide_far_keys(float *scores, const Shape *s, Block b, i64 i) {
    const i64 from = b.top + i - s->window - b.left, to = MIN(b.keys, b.top + i + s->window + 1 - b.left);
    for (int j = 0; j < from; j += LANES)
        store(scores + j, pick(lanes() + j < (int)from, splat(-INFINITY), load(scores + j, LANES)), LANES);
    for (int j = to / LANES * LANES; j < b.keys; j += LANES)
        store(scores + j, pick(lanes() + j >= (int)to, splat(-INFINITY), load(scores + j, LANES)), LANES);
}

INLINE void foresee_head(Ahead *ahead, const Shape *s, const act *start, i64 rows, i64 pitch) {
    foresee(ahead, start, MIN(rows, 2 * QUERY_BLOCK), s->size * sizeof(act), pitch * sizeof(act));
}

// The products' operands, from a head's rows or from a block's probabilities, which replace its scores in place. With
// PAIRED they stay bf16, for the unit that matmul_bf16.c uses. Otherwise they become floats.
#ifdef PAIRED
typedef bf16 probability;
INLINE Operand lying(const void *rows, i64 down, i64 across) { return (Operand){rows, down, across, sizeof(bf16)}; }
INLINE i64 steps(i64 depth) { return words(depth); }
INLINE i64 right_room(i64 depth, i64 columns) { return pairs_room(depth, columns); }
INLINE Matrix left(float *room, const act *rows, i64 pitch, i64 count, i64 size) { return left_pairs(room, lying(rows, pitch, 1), count, size); }
INLINE Matrix left_turned(float *room, const float *rows, Block b) { return left_pairs(room, lying(rows, 1, 2 * b.pitch), b.keys, b.rows); }
INLINE Panels right(float *room, const act *rows, i64 pitch, i64 count, i64 size) { return right_pairs(room, lying(rows, pitch, 1), count, size); }
INLINE Panels right_turned(float *room, const act *rows, i64 pitch, i64 count, i64 size) { return right_pairs(room, lying(rows, 1, pitch), size, count); }
#else
typedef float probability;
INLINE i64 steps(i64 depth) { return depth; }
INLINE i64 right_room(i64 depth, i64 columns) { return panel_room(depth, columns); }
INLINE Matrix left(float *room, const act *rows, i64 pitch, i64 count, i64 size) {
    for (i64 i = 0; i < count; i++) FOR_ROW(size, store(room + i * size + j, load(rows + i * pitch + j, w), w));
    return (Matrix){room, size, 1};
}
INLINE Matrix left_turned(float *room, const float *rows, Block b) { return (Matrix){rows, 1, b.pitch}; }
INLINE Panels right(float *room, const act *rows, i64 pitch, i64 count, i64 size) { return pack(room, rows, pitch, count, size, FP32); }
INLINE Panels right_turned(float *room, const act *rows, i64 pitch, i64 count, i64 size) { return pack_transposed(room, rows, pitch, size, count, FP32); }
#endif

INLINE i64 left_room(i64 rows, i64 depth) { return ROUND_UP(rows, LANES) * pitch_of(steps(depth)); }

INLINE void scatter(act *rows, i64 pitch, const float *room, i64 count, i64 size, int format) {
    for (i64 i = 0; i < count; i++) FOR_ROW(size, store(rows + i * pitch + j, rounded(load(room + i * size + j, w), format), w));
}

// `lse` is [all queries, heads]: the logarithm of each softmax's denominator.
void attention(act *out, float *lse, const act *q, const act *k, const act *v, const i64 *cu_seqlens_q,
               const i64 *cu_seqlens_k, i64 sequences, i64 heads, i64 size, i64 q_pitch, i64 k_pitch, i64 window,
               double rate, uint64_t seed, i64 format) {
    const Shape shape = {cu_seqlens_q, cu_seqlens_k, sequences, heads, size, q_pitch, k_pitch, window, rate, seed}, *s = &shape;
    const i64 longest = most_keys(s), width = heads * size;
    const float scale = 1 / sqrtf(size);
#pragma omp parallel
    {
        float *scores = floats(QUERY_BLOCK * pitch_of(longest)), *room_q = floats(left_room(QUERY_BLOCK, 2 * size));
        float *room_k = floats(right_room(size, longest)), *room_v = floats(right_room(longest, size)), gains[QUERY_BLOCK];
#pragma omp for schedule(dynamic)
        for (i64 task = 0; task < sequences * heads; task++) {
            const Head h = head_of(s, task), next = head_of(s, task + omp_get_num_threads());
            const Panels keys = right_turned(room_k, k + h.k, k_pitch, h.keys, size);
            const Panels values = right(room_v, v + h.k, k_pitch, h.keys, size);
            Ahead ahead = {0};
            foresee_head(&ahead, s, q + next.q, next.queries, q_pitch), foresee_head(&ahead, s, v + next.k, next.keys, k_pitch);
            foresee_head(&ahead, s, k + next.k, next.keys, k_pitch), foresee_head(&ahead, s, out + h.out, h.queries, width);
            for (Block b = block_at(s, h, 0); b.rows; b = block_at(s, h, b.top + b.rows)) {
                // Scores stay in fp32, as in flash attention.
                const Matrix queries = left(room_q, q + h.q + b.top * q_pitch, q_pitch, b.rows, size);
                product(b.rows, ROUND_UP(b.keys, LANES), steps(size), queries, panels_from(keys, 0, b.left), (Output){scores, b.pitch}, &ahead);
                for (i64 i = 0; i < b.rows; i++) {
                    float *row = scores + i * b.pitch;
                    const Dropout dropout = dropout_of_query(s, h, b, i);
                    hide_far_keys(row, s, b, i);
                    vec tops = splat(-INFINITY), sum = splat(0);
                    for (i64 j = 0; j < b.keys; j += LANES) tops = larger(tops, load(row + j, LANES));
                    const float top = largest(tops) * scale;
                    for (i64 j = 0; j < b.keys; j += LANES) {
                        const vec e = exp_negative(load(row + j, LANES) * scale - top);
                        sum += e, store((probability *)row + j, dropped(e, dropout, j), LANES);
                    }
                    const float whole = total(sum);
                    gains[i] = 1 / whole, lse[(h.first_query + b.top + i) * heads + h.number] = top + logf(whole);
                }
                product(b.rows, size, steps(b.keys), (Matrix){scores, b.pitch, 1}, panels_from(values, steps(b.left), 0),
                        (Output){room_q, size}, &ahead);
                for (i64 i = 0; i < b.rows; i++)
                    FOR_ROW(size, store(out + h.out + (b.top + i) * width + j, rounded(load(room_q + i * size + j, w) * gains[i], format), w));
            }
        }
        free(scores), free(room_q), free(room_k), free(room_v);
    }
}

void attention_backward(act *d_q, act *d_k, act *d_v, const act *d_out, const act *out, const float *lse, const act *q,
                        const act *k, const act *v, const i64 *cu_seqlens_q, const i64 *cu_seqlens_k, i64 sequences,
                        i64 heads, i64 size, i64 q_pitch, i64 k_pitch, i64 window, double rate, uint64_t seed, i64 format) {
    const Shape shape = {cu_seqlens_q, cu_seqlens_k, sequences, heads, size, q_pitch, k_pitch, window, rate, seed}, *s = &shape;
    const i64 longest = most_keys(s), width = heads * size, score_room = QUERY_BLOCK * pitch_of(longest) + 16;
    const i64 turned_room = right_room(size, longest);
    const float scale = 1 / sqrtf(size);
#pragma omp parallel
    {
        float *probs = zeros(2 * score_room), *d_scores = probs + score_room, *sums = floats(2 * longest * size);
        float *room_turned = floats(2 * turned_room), *room_k = floats(right_room(longest, size));
        float *room = floats(MAX(left_room(QUERY_BLOCK, 2 * size), right_room(QUERY_BLOCK, size)));  // for queries and outputs in turn
        float *room_p = floats(left_room(longest, QUERY_BLOCK));
#pragma omp for schedule(dynamic)
        for (i64 task = 0; task < sequences * heads; task++) {
            const Head h = head_of(s, task), next = head_of(s, task + omp_get_num_threads());
            const Panels keys_turned = right_turned(room_turned, k + h.k, k_pitch, h.keys, size);
            const Panels values_turned = right_turned(room_turned + turned_room, v + h.k, k_pitch, h.keys, size);
            const Panels keys = right(room_k, k + h.k, k_pitch, h.keys, size);
            float *d_keys = sums, *d_values = sums + h.keys * size;
            const int adds = !h.queries || block_at(s, h, 0).keys < h.keys;  // or else the first block writes them all
            if (adds) memset(sums, 0, 2 * h.keys * size * sizeof(float));
            Ahead ahead = {0};
            foresee_head(&ahead, s, d_out + next.out, next.queries, width), foresee_head(&ahead, s, q + next.q, next.queries, q_pitch);
            foresee_head(&ahead, s, v + next.k, next.keys, k_pitch), foresee_head(&ahead, s, k + next.k, next.keys, k_pitch);
            foresee_head(&ahead, s, d_v + h.k, h.keys, k_pitch), foresee_head(&ahead, s, d_k + h.k, h.keys, k_pitch);
            foresee_head(&ahead, s, d_q + h.q, h.queries, q_pitch), foresee_head(&ahead, s, out + h.out, h.queries, width);
            for (Block b = block_at(s, h, 0); b.rows; b = block_at(s, h, b.top + b.rows)) {
                const act *queries = q + h.q + b.top * q_pitch, *d_outs = d_out + h.out + b.top * width;
                const i64 columns = ROUND_UP(b.keys, LANES);
                product(b.rows, columns, steps(size), left(room, queries, q_pitch, b.rows, size), panels_from(keys_turned, 0, b.left),
                        (Output){probs, b.pitch}, &ahead);
                product(b.rows, columns, steps(size), left(room, d_outs, width, b.rows, size), panels_from(values_turned, 0, b.left),
                        (Output){d_scores, b.pitch}, &ahead);
                for (i64 i = 0; i < b.rows; i++) {
                    float *prob = probs + i * b.pitch, *d_score = d_scores + i * b.pitch;
                    const Dropout dropout = dropout_of_query(s, h, b, i);
                    hide_far_keys(prob, s, b, i);
                    vec products = splat(0);
                    FOR_ROW(size, products += load(d_outs + i * width + j, w) * load(out + h.out + (b.top + i) * width + j, w));
                    const float delta = total(products), row_lse = lse[(h.first_query + b.top + i) * heads + h.number];
                    for (i64 j = 0; j < b.keys; j += LANES) {
                        const vec p = exp_negative(load(prob + j, LANES) * scale - row_lse), kept = dropped(p, dropout, j);
                        store((probability *)d_score + j, (kept * load(d_score + j, LANES) - p * delta) * scale, LANES);
                        store((probability *)prob + j, kept, LANES);
                    }
                }
                product(b.keys, size, steps(b.rows), left_turned(room_p, probs, b), right(room, d_outs, width, b.rows, size),
                        (Output){d_values + b.left * size, size, .add = adds || b.top}, &ahead);
                product(b.keys, size, steps(b.rows), left_turned(room_p, d_scores, b), right(room, queries, q_pitch, b.rows, size),
                        (Output){d_keys + b.left * size, size, .add = adds || b.top}, &ahead);
                product(b.rows, size, steps(b.keys), (Matrix){d_scores, b.pitch, 1}, panels_from(keys, steps(b.left), 0),
                        (Output){room, size}, &ahead);
                scatter(d_q + h.q + b.top * q_pitch, q_pitch, room, b.rows, size, format);
            }
            scatter(d_k + h.k, k_pitch, d_keys, h.keys, size, format), scatter(d_v + h.k, k_pitch, d_values, h.keys, size, format);
        }
        free(probs), free(sums), free(room_turned), free(room_k), free(room), free(room_p);
    }
}
