// Norms, activations and the loss, each fused into one pass over its rows.
#include "simd.h"

#define WORTH_THREADS(count) ((count) > 1 << 15)

// Sums over rows are taken in groups of rows, and then over the groups, so that threads do not change their order.
typedef struct { i64 rows, count, columns; float *sums; } Groups;

INLINE Groups groups_of(i64 rows, i64 columns) {
    const i64 each = MAX(32, (rows + 63) / 64), count = (rows + each - 1) / each;
    return (Groups){each, count, columns, floats(count * columns)};
}

// Runs the statements on all threads for each `i` of the caller's `rows`, with the `sums` of its one of `groups`.
#define FOR_GROUPED_ROWS(...)                                                                            \
    _Pragma("omp parallel for schedule(static) if (WORTH_THREADS(rows * columns))")                      \
    for (i64 group = 0; group < groups.count; group++) {                                                 \
        float *sums = memset(groups.sums + group * groups.columns, 0, groups.columns * sizeof(float));   \
        for (i64 i = group * groups.rows; i < MIN(rows, (group + 1) * groups.rows); i++) { __VA_ARGS__; }\
    }

INLINE void add_to(float *place, vec x, int w) { store(place, load(place, w) + x, w); }

// Adds the sums of `columns` columns, from `left`, to `out` if that is given.
static void add_groups(float *out, Groups groups, i64 left, i64 columns) {
    for (i64 group = 0; out && group < groups.count; group++)
        FOR_ROW(columns, add_to(out + j, load(groups.sums + group * groups.columns + left + j, w), w));
}

// out[j] += the sum of x[:, j].
void add_column_sums(float *out, const act *x, i64 rows, i64 columns) {
    const Groups groups = groups_of(rows, columns);
    FOR_GROUPED_ROWS(FOR_ROW(columns, add_to(sums + j, load(x + i * columns + j, w), w)));
    add_groups(out, groups, 0, columns), free(groups.sums);
}

INLINE vec gelu_and_slope(vec x, vec *slope) {
    // The normal tail by Abramowitz and Stegun's 7.1.26, whose error is below 1e-7.
    vec bell = exp_negative(x * x * -0.5f), t = 1.0f / (1.0f + magnitude(x) * (0.3275911f * 0.70710678f));
    vec tail = (((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f;
    tail *= 0.5f * t * bell;
    vec below = pick(x < 0.0f, tail, 1.0f - tail);
    *slope = below + x * bell * 0.39894228f;
    return x * below;
}

// Replaces x by gelu(x + bias) and, if `slope` is given, writes the derivative there.
void gelu(act *x, act *slope, const float *bias, i64 rows, i64 columns) {
#pragma omp parallel for schedule(static) if (WORTH_THREADS(rows * columns))
    for (i64 at = 0; at < rows * columns; at += columns)
        FOR_ROW(columns, vec rise, v = load(x + at + j, w) + (bias ? load(bias + j, w) : splat(0));
                store(x + at + j, gelu_and_slope(v, &rise), w);
                if (slope) store(slope + at + j, rise, w));
}

// Replaces `slope` by the gradient of x, whose rows are added to `d_bias` if that is given.
void gelu_backward(act *slope, float *d_bias, const act *d_out, i64 rows, i64 columns) {
    const Groups groups = groups_of(rows, columns);
    FOR_GROUPED_ROWS(FOR_ROW(columns, vec d = load(slope + i * columns + j, w) * load(d_out + i * columns + j, w);
                             store(slope + i * columns + j, d, w); add_to(sums + j, d, w)));
    add_groups(d_bias, groups, 0, columns), free(groups.sums);
}

// x is [rows, 2, columns], and out = gelu(x[:, 0]) * x[:, 1]. Replaces x by the derivatives of out.
void gated_gelu(act *out, act *x, i64 rows, i64 columns) {
#pragma omp parallel for schedule(static) if (WORTH_THREADS(rows * columns))
    for (i64 i = 0; i < rows; i++) {
        act *inputs = x + 2 * i * columns, *gates = inputs + columns;
        FOR_ROW(columns, vec rise, v = gelu_and_slope(load(inputs + j, w), &rise), gate = load(gates + j, w);
                store(out + i * columns + j, v * gate, w); store(inputs + j, rise * gate, w); store(gates + j, v, w));
    }
}

void gated_gelu_backward(act *slopes, const act *d_out, i64 rows, i64 columns) {
#pragma omp parallel for schedule(static) if (WORTH_THREADS(rows * columns))
    for (i64 i = 0; i < 2 * rows; i++)
        FOR_ROW(columns, act *at = slopes + i * columns + j; store(at, load(at, w) * load(d_out + i / 2 * columns + j, w), w));
}

// `joined` is [rows, 3, width]. Rotates each head's halves, in queries and keys, by the row's angles, [rows, half].
// With a `sign` of -1 it rotates the other way, which is the gradient.
void rotate(act *joined, const float *cos, const float *sin, i64 rows, i64 width, i64 half, double sign) {
#pragma omp parallel for schedule(static) if (WORTH_THREADS(rows * width))
    for (i64 i = 0; i < rows; i++)
        for (act *head = joined + 3 * i * width; head < joined + (3 * i + 2) * width; head += 2 * half)
            FOR_ROW(half, vec c = load(cos + i * half + j, w), s = load(sin + i * half + j, w) * (float)sign;
                    vec a = load(head + j, w), b = load(head + half + j, w);
                    __builtin_prefetch(head + 3 * width + 2 * j, 1);
                    store(head + j, a * c - b * s, w); store(head + half + j, b * c + a * s, w));
}

// sum = dropout(x + x_bias) + residual, and out = norm(sum). `sum` may be x. `moments` is [rows, 2]: each row's mean, and
// the reciprocal of its deviation. Biases and the residual may be absent.
void add_norm(float *out, float *sum, float *moments, const act *x, const float *x_bias, const float *residual,
              const float *weight, const float *bias, i64 rows, i64 columns, double epsilon, double rate, uint64_t seed) {
#pragma omp parallel for schedule(static) if (WORTH_THREADS(rows * columns))
    for (i64 i = 0; i < rows; i++) {
        const Dropout dropout = dropout_of_row(rate, seed, i);
        const i64 at = i * columns;
        vec values = splat(0), squares = splat(0);
        FOR_ROW(columns, vec v = dropped(load(x + at + j, w) + (x_bias ? load(x_bias + j, w) : splat(0)), dropout, j);
                if (residual) v += load(residual + at + j, w);
                __builtin_prefetch(out + at + columns + j, 1);
                store(sum + at + j, v, w); values += v);
        const float mean = moments[2 * i] = total(values) / columns;
        FOR_ROW(columns, vec v = first(w, load(sum + at + j, w) - mean, 0); squares += v * v);
        const float rstd = moments[2 * i + 1] = 1 / sqrtf(total(squares) / columns + (float)epsilon);
        FOR_ROW(columns, vec x_hat = (load(sum + at + j, w) - mean) * rstd;
                store(out + at + j, x_hat * load(weight + j, w) + (bias ? load(bias + j, w) : splat(0)), w));
    }
}

// `d_residual` and `d_x`, which may be the same, are written. `d_sum` is the gradient from the sum's other uses.
// It may be absent, as may the three gradients of parameters, which are added to.
void add_norm_backward(float *d_residual, act *d_x, float *d_x_bias, float *d_weight, float *d_bias, const float *d_out,
                       const float *d_sum, const float *sum, const float *moments, const float *weight, i64 rows,
                       i64 columns, double rate, uint64_t seed) {
    const Groups groups = groups_of(rows, 3 * columns);
    FOR_GROUPED_ROWS(
        const Dropout dropout = dropout_of_row(rate, seed, i);
        const i64 at = i * columns;
        const float mean = moments[2 * i], rstd = moments[2 * i + 1];
        vec values = splat(0), along = splat(0);
        FOR_ROW(columns, vec d = load(d_out + at + j, w), x_hat = (load(sum + at + j, w) - mean) * rstd;
                add_to(sums + j, d * x_hat, w); add_to(sums + columns + j, d, w);
                d *= load(weight + j, w); values += d; along += d * x_hat);
        const float d_mean = total(values) / columns, d_along = total(along) / columns * rstd;
        FOR_ROW(columns, vec d = load(d_out + at + j, w) * load(weight + j, w);
                d = (d - d_mean - (load(sum + at + j, w) - mean) * d_along) * rstd;
                if (d_sum) d += load(d_sum + at + j, w);
                store(d_residual + at + j, d, w);
                d = dropped(d, dropout, j);
                store(d_x + at + j, d, w); add_to(sums + 2 * columns + j, d, w)));
    add_groups(d_weight, groups, 0, columns), add_groups(d_bias, groups, columns, columns);
    add_groups(d_x_bias, groups, 2 * columns, columns), free(groups.sums);
}

void dropout(act *out, const act *x, i64 rows, i64 columns, double rate, uint64_t seed) {
#pragma omp parallel for schedule(static) if (WORTH_THREADS(rows * columns))
    for (i64 i = 0; i < rows; i++) {
        const Dropout row = dropout_of_row(rate, seed, i);
        FOR_ROW(columns, store(out + i * columns + j, dropped(load(x + i * columns + j, w), row, j), w));
    }
}

// For logits that torch has made. Writes each row's loss, and replaces the logits by the gradient of `scale` times it,
// whose rows are added to `d_bias`. The logits, once they have their bias, and the gradient are rounded to `format`.
void cross_entropy(float *losses, act *logits, float *d_bias, const float *bias, const i64 *labels, i64 rows, i64 columns,
                   double scale, i64 format) {
    const i64 threads = omp_get_max_threads();
    const Groups groups = {.count = threads, .columns = columns, .sums = zeros(threads * columns)};
#pragma omp parallel if (WORTH_THREADS(rows * columns))
    {
        float *row = floats(columns), *sums = groups.sums + omp_get_thread_num() * columns;
#pragma omp for schedule(static)
        for (i64 i = 0; i < rows; i++) {
            act *given = logits + i * columns;
            vec tops = splat(-INFINITY), sum = splat(0);
            FOR_ROW(columns, vec z = first(w, rounded(load(given + j, w) + load(bias + j, w), format), -INFINITY);
                    store(row + j, z, LANES); tops = larger(tops, z));
            const float top = largest(tops), right = row[labels[i]];
            for (i64 j = 0; j < columns; j += LANES) {
                const vec e = exp_negative(load(row + j, LANES) - top);
                __builtin_prefetch(given + columns + j, 1, 2), store(row + j, e, LANES), sum += e;
            }
            const float whole = total(sum), gain = scale / whole;
            row[labels[i]] -= whole;
            FOR_ROW(columns, vec d = load(row + j, w) * gain; store(given + j, rounded(d, format), w); add_to(sums + j, d, w));
            losses[i] = logf(whole) + (top - right);
        }
        free(row);
    }
    add_groups(d_bias, groups, 0, columns), free(groups.sums);
}

// table[ids[i]] += x[i]: an embedding's gradient, which touches only the rows that were looked up.
void add_rows(float *table, const float *x, const i64 *ids, i64 rows, i64 columns) {
#pragma omp parallel if (WORTH_THREADS(rows * columns))
    {
        i64 from, to;
        share(columns, 16, &from, &to);
        for (i64 i = 0; i < rows; i++) {
            float *row = table + ids[i] * columns + from;
            FOR_ROW(to - from, add_to(row + j, load(x + i * columns + from + j, w), w));
        }
    }
}

void add_values(float *total, const act *x, i64 count) {
#pragma omp parallel if (WORTH_THREADS(count))
    {
        i64 from, to;
        share(count, LANES, &from, &to);
        FOR_ROW(to - from, add_to(total + from + j, load(x + from + j, w), w));
    }
}
