// The optimizers' passes over memory. They also unscale and clip the gradient, and leave it zero for the next step.
#include "simd.h"

INLINE vec root(vec x) {
    for (int i = 0; i < LANES; i++) x[i] = sqrtf(x[i]);
    return x;
}

// target = keep * weight - rate * mean / (sqrt(square) * boost + epsilon). Target and weight may be the same.
void adam(float *target, const float *weight, float *gradient, float *mean, float *square, i64 count, double gain,
          double beta1, double beta2, double keep, double rate, double boost, double epsilon) {
    const float g_gain = gain, b1 = beta1, b2 = beta2, rest1 = 1 - beta1, rest2 = 1 - beta2;
    const float w_keep = keep, step = rate, v_boost = boost, eps = epsilon;
#pragma omp parallel if (count > 1 << 15)
    {
        i64 from, to;
        share(count, 16, &from, &to);
        FOR_ROW(to - from, const i64 at = from + j;
                vec g = load(gradient + at, w) * g_gain;
                vec m = load(mean + at, w) * b1 + g * rest1, v = load(square + at, w) * b2 + g * g * rest2;
                // The moments of an unused row decay for ever, and arithmetic on denormals is slow.
                m = pick(magnitude(m) < 1e-30f, splat(0), m), v = pick(v < 1e-36f, splat(0), v);
                store(target + at, load(weight + at, w) * w_keep - step * m / (root(v) * v_boost + eps), w);
                store(mean + at, m, w); store(square + at, v, w); store(gradient + at, splat(0), w));
    }
}

// Muon's first pass, which replaces the gradient by its Nesterov momentum.
void nesterov(float *gradient, float *momentum, i64 count, double gain, double beta) {
    const float g_gain = gain, keep = beta, rest = 1 - beta;
#pragma omp parallel if (count > 1 << 15)
    {
        i64 from, to;
        share(count, 16, &from, &to);
        FOR_ROW(to - from, const i64 at = from + j;
                const vec g = load(gradient + at, w) * g_gain * rest, m = load(momentum + at, w) * keep + g;
                store(momentum + at, m, w); store(gradient + at, m * keep + g, w));
    }
}

// Its last: weight = keep * weight - rate * direction.
void descend(float *weight, float *direction, i64 count, double keep, double rate) {
    const float w_keep = keep, step = rate;
#pragma omp parallel if (count > 1 << 15)
    {
        i64 from, to;
        share(count, 16, &from, &to);
        FOR_ROW(to - from, const i64 at = from + j;
                store(weight + at, load(weight + at, w) * w_keep - step * load(direction + at, w), w);
                store(direction + at, splat(0), w));
    }
}

// sums[i] is that of the squares of x's i-th `length` values. Adding them all in fp32 would lose digits.
void sums_of_squares(float *sums, const float *x, i64 count, i64 length) {
#pragma omp parallel for schedule(static) if (count > 1 << 16)
    for (i64 at = 0; at < count; at += length) {
        vec sum = splat(0), other = sum;  // two running sums, to halve the chain of dependencies
        FOR_ROW(MIN(length, count - at), const vec v = load(x + at + j, w), next = other + v * v; other = sum, sum = next);
        sums[at / length] = total(sum + other);
    }
}
