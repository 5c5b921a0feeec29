// Cross-entropy over the vocabulary with its three products, a block of words at a time.
//
// The first sweep makes a block's logits and, while they are in the cache, their exponentials. The second turns those
// into the gradient and multiplies it out. So the logits cross the memory bus once in each direction, overlapped with
// arithmetic. They lie as [word, target], so that the word table is never transposed and each lane has its own softmax.
#include <float.h>

#include "tiles.h"

#ifndef BF16_ACTIVATIONS  // in that build the products are separate

#define WORDS 192  // in a block

typedef struct {
    const float *weight, *bias;
    const i64 *labels;
    i64 targets, words, width, pitch;
    int format;
    float scale;
    float *exps;          // [words, pitch]: e^(logit - its block's maximum), and later the gradient
    float *tops, *sums;   // [blocks, pitch]
    float *top, *gain;    // [pitch]: the largest logit of all, and scale / the softmax's denominator
    float *right;         // [pitch]: the label's logit
} Loss;

INLINE i64 words_in(const Loss *l, i64 block) { return MIN(WORDS, l->words - block * WORDS); }

// `rows` of [words, length] that belong to a block.
INLINE void foresee_rows(Ahead *ahead, const Loss *l, i64 block, const float *rows, i64 length) {
    foresee(ahead, rows + block * WORDS * length, words_in(l, block), length * sizeof(float), length * sizeof(float));
}

INLINE void exponentiate_as(const Loss *l, i64 block, const int format) {
    const i64 words = words_in(l, block), pitch = l->pitch;
    const float *bias = l->bias + block * WORDS;
    float *logits = l->exps + block * WORDS * pitch;
    for (i64 t = 0; t < l->targets; t++) {
        const i64 word = l->labels[t] - block * WORDS;
        if (0 <= word && word < words) l->right[t] = rounded(splat(logits[word * pitch + t] + bias[word]), format)[0];
    }
    for (i64 t = 0; t < l->targets; t += LANES) {
        vec top = splat(-FLT_MAX), other = top, sum = splat(0);
        for (i64 i = 0; i < words; i++) {  // two running maxima, to halve the chain of dependencies
            const vec next = larger(load(logits + i * pitch + t, LANES) + bias[i], other);
            other = top, top = next;
        }
        top = rounded(larger(top, other), format);
        _Pragma("GCC unroll 4") for (i64 i = 0; i < words; i++) {
            const vec e = exp_negative(rounded(load(logits + i * pitch + t, LANES) + bias[i], format) - top);
            store(logits + i * pitch + t, e, LANES), sum += e;
        }
        store(l->tops + block * pitch + t, top, LANES), store(l->sums + block * pitch + t, sum, LANES);
    }
}

static void exponentiate(const Loss *l, i64 block) {
    l->format == FP32 ? exponentiate_as(l, block, FP32) : exponentiate_as(l, block, l->format);
}

// Joins the blocks' softmaxes, for the targets from `t` that fill a vector.
static void join_blocks(const Loss *l, float *losses, i64 t) {
    const i64 end = (l->words + WORDS - 1) / WORDS * l->pitch, real = MIN(LANES, l->targets - t);
    vec top = splat(-FLT_MAX), whole = splat(0);
    for (i64 at = t; at < end; at += l->pitch) top = larger(load(l->tops + at, LANES), top);
    for (i64 at = t; at < end; at += l->pitch) whole += load(l->sums + at, LANES) * exp_negative(load(l->tops + at, LANES) - top);
    store(l->top + t, top, LANES), store(l->gain + t, first(real, l->scale / whole, 0), LANES);
    for (i64 i = 0; i < real; i++) losses[t + i] = logf(whole[i]) + (top[i] - l->right[t + i]);
}

// Replaces a block's exponentials by the gradient of its logits.
static void differentiate(const Loss *l, i64 block, float *d_bias) {
    const i64 words = words_in(l, block), pitch = l->pitch, targets = l->targets;
    const int format = l->format;
    float *exps = l->exps + block * WORDS * pitch, factor[MOST_DEPTH], least[MOST_DEPTH], at_label[MOST_DEPTH];
    for (i64 t = 0; t < targets; t += LANES) {
        const vec ratio = exp_negative(load(l->tops + block * pitch + t, LANES) - load(l->top + t, LANES));
        store(factor + t, ratio * load(l->gain + t, LANES), LANES);
        store(least + t, 1e-26f / ratio, LANES);  // as in exp_negative, what is smaller would end in denormals
    }
    for (i64 t = 0; t < targets; t++) {
        const i64 word = l->labels[t] - block * WORDS;
        if (0 <= word && word < words) at_label[t] = exps[word * pitch + t] * factor[t] - l->scale;
    }
    for (i64 i = 0; i < words; i++) {
        vec sum = splat(0), other = sum;
        for (i64 t = 0; t < targets; t += LANES) {
            const vec e = load(exps + i * pitch + t, LANES);
            const vec d = pick(e < load(least + t, LANES), splat(0), e) * load(factor + t, LANES), next = other + d;
            store(exps + i * pitch + t, rounded(d, format), LANES), other = sum, sum = next;
        }
        d_bias[block * WORDS + i] += total(sum + other);
    }
    for (i64 t = 0; t < targets; t++) {
        const i64 word = l->labels[t] - block * WORDS;
        if (0 <= word && word < words) exps[word * pitch + t] = rounded(splat(at_label[t]), format)[0], d_bias[l->labels[t]] -= l->scale;
    }
}

// Adds a block's share to a rectangle of the features' gradient, which the last block rounds.
static void add_to_features(const Loss *l, i64 block, float *d_features, Rectangle part, float *room, Ahead *ahead) {
    const i64 words = words_in(l, block), first = block * WORDS;
    const Panels table = pack(room, l->weight + first * l->width + part.left, l->width, words, part.columns, l->format);
    const Output out = {d_features + part.top * l->width + part.left, l->width, .resume = block > 0,
                        .format = first + words == l->words ? l->format : FP32};
    product(part.rows, part.columns, words, (Matrix){l->exps + first * l->pitch + part.top, 1, l->pitch}, table, out, ahead);
}

// How many floats `word_loss` needs as `room`.
i64 word_loss_room(i64 targets, i64 words) { return (words + (words + WORDS - 1) / WORDS * 2 + 3) * pitch_of(targets); }

// Writes each target's loss and `d_features`, and adds to `d_bias` and, if given, `d_weight`: the gradients of `scale`
// times the sum. There are at most MOST_DEPTH targets. The number of threads does not change the result.
void word_loss(float *losses, float *d_features, float *d_weight, float *d_bias, float *room, const float *features,
               const float *weight, const float *bias, const i64 *labels, i64 targets, i64 words, i64 width, double scale,
               i64 format) {
    const i64 pitch = pitch_of(targets), blocks = (words + WORDS - 1) / WORDS;
    float *tops = room + words * pitch, *sums = tops + blocks * pitch, *top = sums + blocks * pitch;
    const Loss loss = {weight, bias, labels, targets, words, width, pitch, format, scale, room, tops, sums, top, top + pitch, top + 2 * pitch}, *l = &loss;
    float *packed = floats(panel_room(width, targets) + panel_room(targets, width));
    const Panels turned = pack_transposed(packed, features, width, width, targets, format);
    const Panels upright = pack(packed + panel_room(width, targets), features, width, targets, width, format);
#pragma omp parallel if (targets * words * width > 1 << 20)
    {
        float *table = floats(panel_room(WORDS, width));
        const int alone = omp_get_num_threads() == 1;
        i64 from, to;
        share(blocks, 1, &from, &to);
        for (i64 block = from; block < to; block++) {
            Ahead ahead = {0};
            foresee_rows(&ahead, l, block + 1, room, pitch), foresee_rows(&ahead, l, block + 1, weight, width);
            const float *rows = weight + block * WORDS * width;
            if (format != FP32) {
                FOR_ROW(words_in(l, block) * width, store(table + j, rounded(load(rows + j, w), format), w));
                rows = table;
            }
            const Output out = {room + block * WORDS * pitch, pitch};
            product(words_in(l, block), ROUND_UP(targets, LANES), width, (Matrix){rows, width, 1}, turned, out, &ahead);
            exponentiate(l, block);
        }
#pragma omp barrier
#pragma omp for schedule(static)
        for (i64 t = 0; t < targets; t += LANES) join_blocks(l, losses, t);

        for (i64 block = from; block < to; block++) {
            differentiate(l, block, d_bias);
            Ahead ahead = {0};
            if (alone) foresee_rows(&ahead, l, block + 1, d_weight ? d_weight : weight, width);
            foresee_rows(&ahead, l, block + 1, room, pitch);
            if (alone) foresee_rows(&ahead, l, block, weight, width);
            if (d_weight) {
                const Output out = {d_weight + block * WORDS * width, width, .format = format, .add = 1};
                product(words_in(l, block), width, targets, (Matrix){room + block * WORDS * pitch, pitch, 1}, upright, out, &ahead);
            }
            if (alone) add_to_features(l, block, d_features, (Rectangle){0, 0, targets, width}, table, &ahead);
        }
        // Several threads would add to the same features, so each takes a rectangle of them through all the blocks.
#pragma omp barrier
        const Rectangle mine = my_rectangle(targets, width);
        for (i64 block = 0; !alone && mine.rows && mine.columns && block < blocks; block++) {
            Ahead ahead = {0};
            const i64 next = (block + 1) * WORDS, count = words_in(l, block + 1);
            foresee(&ahead, room + next * pitch + mine.top, count, mine.rows * sizeof(float), pitch * sizeof(float));
            foresee(&ahead, weight + next * width + mine.left, count, mine.columns * sizeof(float), width * sizeof(float));
            add_to_features(l, block, d_features, mine, table, &ahead);
        }
        free(table);
    }
    free(packed);
}

#endif
