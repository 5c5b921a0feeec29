// Operands whose 32-bit words each hold the bf16 values of two consecutive depths. matmul_bf16.c makes them.
#pragma once
#include "tiles.h"

// A `Matrix` of bf16 or of floats, whose values have `size` bytes.
typedef struct { const char *data; i64 down, across, size; } Operand;

INLINE i64 words(i64 depth) { return (depth + 1) / 2; }
INLINE i64 pairs_room(i64 depth, i64 columns) { return panel_room(ROUND_UP(words(depth), LANES), columns); }

// The right operand, rounded, in `pairs_room` floats.
Panels right_pairs(float *room, Operand b, i64 depth, i64 columns);

// The left one, which is bf16. Its rows are read where they lie, if they are whole words. Otherwise they are copied into
// `room`, of [rows rounded up to LANES, pitch_of(words(depth))].
Matrix left_pairs(float *room, Operand a, i64 rows, i64 depth);
