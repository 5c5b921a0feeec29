// Products in 16-bit integers. int16.c describes the format.
#pragma once
#include "tiles.h"

typedef int32_t word __attribute__((may_alias));

// The words that `int16_pack` makes of a weight of [n, k].
i64 int16_room(i64 n, i64 k);
void int16_pack(word *packed, const float *weight, i64 n, i64 k);

// A part of x W^T + bias on the calling thread. If the part has whole rows, `out` may be `x`. With `lower`, it may leave
// out what is above the diagonal.
void int16_multiply(float *out, i64 pitch, const float *x, const word *packed, const float *bias, i64 k, Rectangle part, int lower);
