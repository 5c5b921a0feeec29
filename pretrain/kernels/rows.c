// What happens between the matrix products, each in one pass over its rows.
#include "simd.h"

#define WORTH_THREADS(count) ((count) > 1 << 15)

// out[j] += the sum of x[:, j].
void add_column_sums(float *out, const float *x, i64 rows, i64 columns) {
#pragma omp parallel if (WORTH_THREADS(rows * columns))
    {
        i64 from, to;
        share(columns, 16, &from, &to);
        for (i64 top = 0; top < rows; top += 8)
            FOR_ROW(to - from, vec sum = splat(0);
                    for (i64 i = top; i < MIN(top + 8, rows); i++) sum += load(x + i * columns + from + j, w);
                    store(out + from + j, load(out + from + j, w) + sum, w));
    }
}

// The same after x *= factor, which spares the gradient of a GELU a pass of its own.
void scale_and_add_column_sums(float *out, float *x, const float *factor, i64 rows, i64 columns) {
#pragma omp parallel if (WORTH_THREADS(rows * columns))
    {
        i64 from, to;
        share(columns, 16, &from, &to);
        for (i64 at = from; at < rows * columns; at += columns)
            FOR_ROW(to - from, vec v = load(x + at + j, w) * load(factor + at + j, w);
                    store(x + at + j, v, w); store(out + from + j, load(out + from + j, w) + v, w));
    }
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

// Replaces x by its GELU and, if `slope` is given, writes the derivative there.
void gelu(float *x, float *slope, i64 count) {
#pragma omp parallel if (WORTH_THREADS(count))
    {
        i64 from, to;
        share(count, LANES, &from, &to);
        FOR_ROW(to - from, vec rise; store(x + from + j, gelu_and_slope(load(x + from + j, w), &rise), w);
                if (slope) store(slope + from + j, rise, w));
    }
}

// x is [rows, 2, columns], and out = gelu(x[:, 0]) * x[:, 1]. Replaces x by the derivatives of out.
void gated_gelu(float *out, float *x, i64 rows, i64 columns) {
#pragma omp parallel for schedule(static) if (WORTH_THREADS(rows * columns))
    for (i64 i = 0; i < rows; i++) {
        float *inputs = x + 2 * i * columns, *gates = inputs + columns;
        FOR_ROW(columns, vec rise, v = gelu_and_slope(load(inputs + j, w), &rise), gate = load(gates + j, w);
                store(out + i * columns + j, v * gate, w); store(inputs + j, rise * gate, w); store(gates + j, v, w));
    }
}

void gated_gelu_backward(float *slopes, const float *d_out, i64 rows, i64 columns) {
#pragma omp parallel for schedule(static) if (WORTH_THREADS(rows * columns))
    for (i64 i = 0; i < 2 * rows; i++)
        FOR_ROW(columns, float *at = slopes + i * columns + j; store(at, load(at, w) * load(d_out + i / 2 * columns + j, w), w));
}

// Splits `joined`, [rows, 3, width], into q, k and v, and turns the halves of each head of q and k by the row's
// angles, [rows, half]. With `back`, it turns the other way and joins, which is the gradient.
void rotate(float *joined, float *q, float *k, float *v, const float *cos, const float *sin, i64 rows, i64 width,
            i64 half, i64 back) {
#pragma omp parallel for schedule(static) if (WORTH_THREADS(rows * width))
    for (i64 i = 0; i < rows; i++)
        for (int part = 0; part < 3; part++) {
            float *together = joined + (3 * i + part) * width, *apart = (float *[]){q, k, v}[part] + i * width;
            float *from = back ? apart : together, *to = back ? together : apart;
            if (part == 2) memcpy(to, from, width * sizeof(float));
            else for (i64 at = 0; at < width; at += 2 * half)
                FOR_ROW(half, vec c = load(cos + i * half + j, w), s = load(sin + i * half + j, w) * (back ? -1.0f : 1.0f);
                        vec a = load(from + at + j, w), b = load(from + at + half + j, w);
                        store(to + at + j, a * c - b * s, w); store(to + at + half + j, b * c + a * s, w));
        }
}

// out = norm(dropout(x) + residual). For the backward pass, `unit` (which may be x) gets the rows before weight and
// bias, and `spread` the reciprocals of their deviations.
void add_norm(float *out, float *unit, float *spread, const float *x, const float *residual, const float *weight,
              const float *bias, i64 rows, i64 columns, double epsilon, double rate, uint64_t seed) {
#pragma omp parallel for schedule(static) if (WORTH_THREADS(rows * columns))
    for (i64 i = 0; i < rows; i++) {
        const Dropout dropout = dropout_of_row(rate, seed, i);
        const i64 at = i * columns;
        vec sum = splat(0), squares = splat(0);
        FOR_ROW(columns, vec v = dropped(load(x + at + j, w), dropout, j);
                if (residual) v += load(residual + at + j, w);
                store(unit + at + j, v, w); sum += v);
        const float mean = total(sum) / columns;
        FOR_ROW(columns, vec v = first(w, load(unit + at + j, w) - mean, 0); squares += v * v);
        const float scale = spread[i] = 1 / sqrtf(total(squares) / columns + (float)epsilon);
        FOR_ROW(columns, vec v = (load(unit + at + j, w) - mean) * scale;
                store(unit + at + j, v, w);
                store(out + at + j, v * load(weight + j, w) + (bias ? load(bias + j, w) : splat(0)), w));
    }
}

// `d_sum` gets the residual's gradient and `d_x` that of the dropped input. The other two are added to.
void add_norm_backward(float *d_sum, float *d_x, float *d_weight, float *d_bias, const float *d_out, const float *unit,
                       const float *spread, const float *weight, i64 rows, i64 columns, double rate, uint64_t seed) {
    const i64 threads = omp_get_max_threads(), size = 2 * threads * columns;
    float *partial = memset(floats(size), 0, size * sizeof(float));
#pragma omp parallel for schedule(static) if (WORTH_THREADS(rows * columns))
    for (i64 i = 0; i < rows; i++) {
        float *my_weight = partial + omp_get_thread_num() * columns, *my_bias = my_weight + threads * columns;
        const Dropout dropout = dropout_of_row(rate, seed, i);
        const i64 at = i * columns;
        vec sum = splat(0), along = splat(0);
        FOR_ROW(columns, vec d = load(d_out + at + j, w), u = load(unit + at + j, w);
                store(my_weight + j, load(my_weight + j, w) + d * u, w);
                store(my_bias + j, load(my_bias + j, w) + d, w);
                d *= load(weight + j, w); sum += d; along += d * u);
        const float mean = total(sum) / columns, mean_along = total(along) / columns;
        FOR_ROW(columns, vec d = load(d_out + at + j, w) * load(weight + j, w);
                d = (d - mean - load(unit + at + j, w) * mean_along) * spread[i];
                store(d_sum + at + j, d, w);
                store(d_x + at + j, dropped(d, dropout, j), w));
    }
    add_column_sums(d_weight, partial, threads, columns);
    add_column_sums(d_bias, partial + threads * columns, threads, columns);
    free(partial);
}

void dropout(float *out, const float *x, i64 rows, i64 columns, double rate, uint64_t seed) {
#pragma omp parallel for schedule(static) if (WORTH_THREADS(rows * columns))
    for (i64 i = 0; i < rows; i++) {
        const Dropout row = dropout_of_row(rate, seed, i);
        FOR_ROW(columns, store(out + i * columns + j, dropped(load(x + i * columns + j, w), row, j), w));
    }
}

// Writes each row's loss, and replaces the logits by the gradient of `scale` times it, whose rows join `d_bias`.
void cross_entropy(float *losses, float *logits, float *d_bias, const i64 *labels, i64 rows, i64 columns, double scale) {
    const i64 threads = omp_get_max_threads();
    float *partial = memset(floats(threads * columns), 0, threads * columns * sizeof(float));
#pragma omp parallel for schedule(static) if (WORTH_THREADS(rows * columns))
    for (i64 i = 0; i < rows; i++) {
        float *row = logits + i * columns, *my_bias = partial + omp_get_thread_num() * columns;
        const float right = row[labels[i]];
        vec tops = splat(-INFINITY), sum = splat(0);
        FOR_ROW(columns, tops = larger(tops, first(w, load(row + j, w), -INFINITY)));
        const float top = largest(tops);
        FOR_ROW(columns, __builtin_prefetch(row + columns + j, 1, 2);
                vec e = first(w, exp_negative(load(row + j, w) - top), 0); store(row + j, e, w); sum += e);
        const float whole = total(sum), gain = scale / whole;
        FOR_ROW(columns, vec d = load(row + j, w) * gain; store(row + j, d, w); store(my_bias + j, load(my_bias + j, w) + d, w));
        row[labels[i]] -= scale, my_bias[labels[i]] -= scale;
        losses[i] = logf(whole) + (top - right);
    }
    add_column_sums(d_bias, partial, threads, columns);
    free(partial);
}

// table[ids[i]] += x[i]: an embedding's gradient, which touches only the rows that were looked up.
void add_rows(float *table, const float *x, const i64 *ids, i64 rows, i64 columns) {
#pragma omp parallel if (WORTH_THREADS(rows * columns))
    {
        i64 from, to;
        share(columns, 16, &from, &to);
        for (i64 i = 0; i < rows; i++) {
            float *row = table + ids[i] * columns + from;
            FOR_ROW(to - from, store(row + j, load(row + j, w) + load(x + i * columns + from + j, w), w));
        }
    }
}
