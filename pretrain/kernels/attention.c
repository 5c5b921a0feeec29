// Attention over sequences laid end to end, with dropout. Scores exist for one block of queries at a time, and the
// backward pass computes them again. Queries are [all queries, heads * size]; keys and values are [all keys, the same].
// A sequence's query i sees its keys i - window to i + window.
#include "simd.h"

#define QUERY_BLOCK 132  // a multiple of the product's tile, and length 128 is one block

INLINE i64 longest(const i64 *offsets, i64 sequences) {
    i64 most = 0;
    for (i64 s = 0; s < sequences; s++) most = MAX(most, offsets[s + 1] - offsets[s]);
    return most;
}

INLINE i64 padded(i64 length) { return (length + 15) / 16 * 16; }

// A head's rows lie far apart, which the CPU does not foresee. The softmax has time to fetch the next head's.
INLINE void fetch_next_head(const float *row, i64 size) {
    for (i64 j = size; j < 2 * size; j += 16) __builtin_prefetch(row + j, 0, 2);
}

INLINE void hide_far_keys(float *scores, i64 keys, i64 own, i64 window) {
    for (i64 j = 0; j < own - window; j++) scores[j] = -INFINITY;
    for (i64 j = own + window + 1; j < keys; j++) scores[j] = -INFINITY;
}

// `log_sums` is [all queries, heads]: the logarithm of each softmax's denominator.
void attention(float *out, float *log_sums, const float *q, const float *k, const float *v, const i64 *q_offsets,
               const i64 *k_offsets, i64 sequences, i64 heads, i64 size, i64 window, double rate, uint64_t seed, i64 format) {
    const i64 width = heads * size, room = QUERY_BLOCK * padded(longest(k_offsets, sequences));
    const float scale = 1 / sqrtf(size);
#pragma omp parallel
    {
        float *scores = floats(room);
#pragma omp for schedule(dynamic)
        for (i64 task = 0; task < sequences * heads; task++) {
            const i64 s = task / heads, head = task % heads, all_keys = k_offsets[s + 1] - k_offsets[s];
            const i64 head_at = k_offsets[s] * width + head * size;
            for (i64 query = q_offsets[s]; query < q_offsets[s + 1]; query += QUERY_BLOCK) {
                const i64 rows = MIN(QUERY_BLOCK, q_offsets[s + 1] - query), q_at = query * width + head * size;
                const i64 place = query - q_offsets[s], skipped = MAX(0, place - window), k_at = head_at + skipped * width;
                const i64 keys = MIN(all_keys, place + rows + window) - skipped, pitch = padded(keys);
                // Scores stay in fp32, as in flash attention.
                multiply(rows, keys, size, (Matrix){q + q_at, width, 1}, (Matrix){k + k_at, 1, width}, scores, pitch, NULL, 0, FP32);
                for (i64 i = 0; i < rows; i++) {
                    float *row = scores + i * pitch;
                    const i64 id = (query + i) * heads + head;
                    const Dropout dropout = dropout_of_row(rate, seed, id);
                    const i64 at = q_at + i * width, key_at = head_at + (place + i) * width;
                    fetch_next_head(q + at, size), fetch_next_head(out + at, size);
                    fetch_next_head(k + key_at, size), fetch_next_head(v + key_at, size);
                    hide_far_keys(row, keys, place + i - skipped, window);
                    vec tops = splat(-INFINITY), sum = splat(0);
                    FOR_ROW(keys, tops = larger(tops, first(w, load(row + j, w), -INFINITY)));
                    const float top = largest(tops) * scale;
                    FOR_ROW(keys, vec e = first(w, exp_negative(load(row + j, w) * scale - top), 0);
                            sum += e; store(row + j, dropped(e, dropout, j), LANES));
                    const float whole = total(sum), gain = 1 / whole;
                    FOR_ROW(keys, store(row + j, load(row + j, LANES) * gain, LANES); (void)w);
                    log_sums[id] = top + logf(whole);
                }
                multiply(rows, size, keys, (Matrix){scores, pitch, 1}, (Matrix){v + k_at, width, 1}, out + q_at, width, NULL, 0, format);
            }
        }
        free(scores);
    }
}

// Every sequence must have a query, or its rows of `d_k` and `d_v` are not written.
void attention_backward(float *d_q, float *d_k, float *d_v, const float *d_out, const float *out, const float *log_sums,
                        const float *q, const float *k, const float *v, const i64 *q_offsets, const i64 *k_offsets,
                        i64 sequences, i64 heads, i64 size, i64 window, double rate, uint64_t seed, i64 format) {
    const i64 width = heads * size, room = QUERY_BLOCK * padded(longest(k_offsets, sequences));
    const float scale = 1 / sqrtf(size);
#pragma omp parallel
    {
        float *weights = floats(2 * room), *d_scores = weights + room;
#pragma omp for schedule(dynamic)
        for (i64 task = 0; task < sequences * heads; task++) {
            const i64 s = task / heads, head = task % heads, all_keys = k_offsets[s + 1] - k_offsets[s];
            const i64 head_at = k_offsets[s] * width + head * size;
            for (i64 query = q_offsets[s]; query < q_offsets[s + 1]; query += QUERY_BLOCK) {
                const i64 rows = MIN(QUERY_BLOCK, q_offsets[s + 1] - query), q_at = query * width + head * size;
                const i64 place = query - q_offsets[s], skipped = MAX(0, place - window), k_at = head_at + skipped * width;
                const i64 keys = MIN(all_keys, place + rows + window) - skipped, pitch = padded(keys);
                const Matrix queries = {q + q_at, width, 1}, d_outs = {d_out + q_at, width, 1};
                multiply(rows, keys, size, queries, (Matrix){k + k_at, 1, width}, weights, pitch, NULL, 0, FP32);
                multiply(rows, keys, size, d_outs, (Matrix){v + k_at, 1, width}, d_scores, pitch, NULL, 0, FP32);
                for (i64 i = 0; i < rows; i++) {
                    float *weight = weights + i * pitch, *d_score = d_scores + i * pitch;
                    const i64 id = (query + i) * heads + head, at = q_at + i * width;
                    const Dropout dropout = dropout_of_row(rate, seed, id);
                    const i64 key_at = head_at + (place + i) * width;
                    fetch_next_head(q + at, size), fetch_next_head(out + at, size), fetch_next_head(d_out + at, size);
                    fetch_next_head(k + key_at, size), fetch_next_head(v + key_at, size), fetch_next_head(d_q + at, size);
                    fetch_next_head(d_k + key_at, size), fetch_next_head(d_v + key_at, size);
                    hide_far_keys(weight, keys, place + i - skipped, window);
                    vec products = splat(0);
                    FOR_ROW(size, products += load(d_out + at + j, w) * load(out + at + j, w));
                    const float expected = total(products), log_sum = log_sums[id];
                    FOR_ROW(keys, vec p = exp_negative(load(weight + j, w) * scale - log_sum), kept = dropped(p, dropout, j);
                            store(d_score + j, (kept * load(d_score + j, w) - p * expected) * scale, w);
                            store(weight + j, kept, w));
                }
                const int add = place > 0;
                if (!add)  // keys beyond the first block's window are only ever added to
                    for (i64 at = head_at + keys * width; at < head_at + all_keys * width; at += width)
                        memset(d_k + at, 0, size * sizeof(float)), memset(d_v + at, 0, size * sizeof(float));
                multiply(keys, size, rows, (Matrix){weights, 1, pitch}, d_outs, d_v + k_at, width, NULL, add, format);
                multiply(keys, size, rows, (Matrix){d_scores, 1, pitch}, queries, d_k + k_at, width, NULL, add, format);
                multiply(rows, size, keys, (Matrix){d_scores, pitch, 1}, (Matrix){k + k_at, width, 1}, d_q + q_at, width, NULL, 0, format);
            }
        }
        free(weights);
    }
}
