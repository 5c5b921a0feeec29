"""Dropout as a hash of (seed, row, column), so the backward pass draws it again and no mask is stored."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def _scrambled(index: tensor, offset: tensor, flip: tensor) -> tensor:
    bits = (index.to(tl.uint32) + offset.to(tl.uint32)) * 0x9E3779B1
    bits = (bits ^ (bits >> 16) ^ flip.to(tl.uint32)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def read_seed(place: tensor) -> tensor:
    """Seeds are in the GPU's memory, where a CUDA graph can draw new ones. Without dropout there is none."""
    if place is None:
        return 0
    else:  # noqa: RET505 - Triton compiles what follows a return
        return tl.load(place)


@triton.jit
def dropped(x: tensor, rows: tensor, columns: tensor, seed: tensor, RATE: constexpr) -> tensor:
    """`rows` and `columns` broadcast to x. Each is hashed once, which leaves three operations for an element."""
    if RATE > 0:
        high = seed >> 32
        bits = (_scrambled(rows, seed, high) ^ _scrambled(columns, high, ~seed)) * 0x9E3779B1
        x = tl.where(bits >= tl.full([], RATE * 4294967296.0, tl.float32).to(tl.uint32), x * (1 / (1 - RATE)), 0.0)
    return x
