"""Norms, activations and the loss, each fused into one pass. Matrices are contiguous, and the arithmetic is fp32.

An argument that is None removes its term when the kernel is compiled. Sums over rows are left as one partial sum for
each program.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pretrain.kernels.gpu.dropout import dropped, read_seed


@triton.jit
def _tile(block: tensor, count: tensor, start: tensor, WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr) -> tensor:
    """The rows, the columns, and a mask of the elements that are inside the matrix."""
    rows = (block.to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (start + tl.arange(0, COLUMNS))[None, :]
    return rows, columns, (rows < count) & (columns < WIDTH)


@triton.jit
def _read(pointers: tensor, real: tensor) -> tensor:
    return tl.load(pointers, real, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def add_norm(
    out: tensor, x_hat: tensor, rstd: tensor, total: tensor,
    x: tensor, x_bias: tensor, residual: tensor, weight: tensor, bias: tensor, count: tensor, seed: tensor,
    EPSILON: constexpr, RATE: constexpr, WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """total = dropout(x + x_bias) + residual, and out = norm(total).

    For the backward pass, `x_hat` gets the rows before weight and bias, and `rstd` their reciprocal deviations.
    """
    rows, columns, real = _tile(tl.program_id(0), count, 0, WIDTH, ROWS, COLUMNS)
    at = rows * WIDTH + columns
    v = _read(x + at, real)
    if x_bias is not None:
        v += _read(x_bias + columns, columns < WIDTH)
    v = dropped(v, rows, columns, read_seed(seed), RATE)
    if residual is not None:
        v += _read(residual + at, real)
    if total is not None:
        tl.store(total + at, v, real)
    v = tl.where(real, v - tl.sum(v, 1, keep_dims=True) / WIDTH, 0.0)
    scale = tl.rsqrt(tl.sum(v * v, 1, keep_dims=True) / WIDTH + EPSILON)
    v *= scale
    tl.store(rstd + rows, scale, rows < count)
    tl.store(x_hat + at, v, real)
    v *= _read(weight + columns, columns < WIDTH)
    if bias is not None:
        v += _read(bias + columns, columns < WIDTH)
    tl.store(out + at, v, real)


@triton.jit(do_not_specialize=["count"])
def add_norm_backward(
    d_x: tensor, d_residual: tensor, partial: tensor,
    d_out: tensor, d_total: tensor, x_hat: tensor, rstd: tensor, weight: tensor, count: tensor, seed: tensor,
    RATE: constexpr, WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """`partial` is [programs, 3, WIDTH]: the gradients of weight, bias and x_bias."""
    d_weight, d_bias = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    d_x_bias, each = tl.zeros([ROWS, COLUMNS], tl.float32), tl.arange(0, COLUMNS)
    gain, rng = _read(weight + each, each < WIDTH)[None, :], read_seed(seed)
    for block in range(tl.program_id(0), tl.cdiv(count, ROWS), tl.num_programs(0)):
        rows, columns, real = _tile(tl.cast(block, tl.int32), count, 0, WIDTH, ROWS, COLUMNS)
        at = rows * WIDTH + columns
        d, u = _read(d_out + at, real), _read(x_hat + at, real)
        d_weight += d * u
        d_bias += d
        d *= gain
        d -= (tl.sum(d, 1, keep_dims=True) + u * tl.sum(d * u, 1, keep_dims=True)) / WIDTH
        d *= _read(rstd + rows, rows < count)
        if d_total is not None:
            d += _read(d_total + at, real)
        if d_residual is not None:
            tl.store(d_residual + at, d, real)
        d = dropped(d, rows, columns, rng, RATE)
        tl.store(d_x + at, d, real)
        d_x_bias += d
    mine = partial + tl.program_id(0) * 3 * WIDTH + each
    tl.store(mine, tl.sum(d_weight, 0), each < WIDTH)
    tl.store(mine + WIDTH, tl.sum(d_bias, 0), each < WIDTH)
    tl.store(mine + 2 * WIDTH, tl.sum(d_x_bias, 0), each < WIDTH)


@triton.jit
def _gelu_and_slope(x: tensor) -> tensor:
    """The normal tail is Abramowitz and Stegun's 7.1.26, whose error is below 1e-7."""
    bell = tl.exp2(x * x * -0.72134752)
    t = tl.rsqrt(1.0 + tl.abs(x) * (0.3275911 * 0.70710678))
    t *= t  # cheaper than a division
    tail = ((((0.5307027145 * t - 0.7265760135) * t + 0.7107068705) * t - 0.142248368) * t + 0.127414796) * t * bell
    below = tl.where(x < 0, tail, 1.0 - tail)
    return x * below, below + x * bell * 0.39894228


@triton.jit(do_not_specialize=["count"])
def gelu(
    out: tensor, x: tensor, bias: tensor, count: tensor,
    GATED: constexpr, WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """out = gelu(x + bias). When GATED, x is twice as wide, and its second half multiplies the result."""
    across: constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    task = tl.program_id(0)
    rows, columns, real = _tile(task // across, count, task % across * COLUMNS, WIDTH, ROWS, COLUMNS)
    at = x + rows * (WIDTH * (1 + GATED)) + columns
    v = _read(at, real)
    if bias is not None:
        v += _read(bias + columns, columns < WIDTH)
    v, _ = _gelu_and_slope(v)
    if GATED:
        v *= _read(at + WIDTH, real)
    tl.store(out + rows * WIDTH + columns, v, real)


@triton.jit(do_not_specialize=["count"])
def bias_backward(
    partial: tensor, x: tensor, bias: tensor, d_out: tensor, count: tensor,
    GATED: constexpr, WIDTH: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """Sums d_out's rows into `partial`. Given `gelu`'s x, first goes back through it and leaves the gradient in x."""
    sums, start = tl.zeros([ROWS, COLUMNS], tl.float32), tl.program_id(0) * COLUMNS
    for block in range(tl.program_id(1), tl.cdiv(count, ROWS), tl.num_programs(1)):
        rows, columns, real = _tile(tl.cast(block, tl.int32), count, start, WIDTH, ROWS, COLUMNS)
        d = _read(d_out + rows * WIDTH + columns, real)
        if x is not None:
            at = x + rows * (WIDTH * (1 + GATED)) + columns
            v = _read(at, real)
            if bias is not None:
                v += _read(bias + columns, columns < WIDTH)
            v, slope = _gelu_and_slope(v)
            if GATED:
                slope *= _read(at + WIDTH, real)
                tl.store(at + WIDTH, d * v, real)
            d *= slope
            tl.store(at, d, real)
        sums += d
    each = start + tl.arange(0, COLUMNS)
    tl.store(partial + tl.program_id(1) * WIDTH + each, tl.sum(sums, 0), each < WIDTH)


@triton.jit
def rotate(
    x: tensor, cos: tensor, sin: tensor, SIGN: constexpr, HEADS: constexpr, HALF: constexpr, ROWS: constexpr,
    COLUMNS: constexpr,
) -> None:  # fmt: skip
    """Rotates the queries and keys of one token in place. x is [tokens, 3, HEADS, 2, HALF], and cos [tokens, HALF]."""
    token, heads, columns = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    at, real = x + (token * 3 * HEADS + heads) * 2 * HALF + columns, (heads < 2 * HEADS) & (columns < HALF)
    first, second, angle = _read(at, real), _read(at + HALF, real), token * HALF + columns
    c, s = _read(cos + angle, columns < HALF), _read(sin + angle, columns < HALF) * SIGN
    tl.store(at, first * c - second * s, real)
    tl.store(at + HALF, second * c + first * s, real)


@triton.jit
def cross_entropy(
    losses: tensor, logits: tensor, bias: tensor, labels: tensor, scale: tensor,
    WORDS: constexpr, WIDTH: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """Writes the loss of one row of logits + bias, and replaces the row by the gradient of `scale` times it.

    Both are 0 for a negative label.
    """
    number = tl.program_id(0).to(tl.int64)
    row, label = logits + number * WIDTH, tl.load(labels + number).to(tl.int32)
    real = (label >= 0) & (label < WORDS)
    top, whole, right = -1e30, 0.0, _read(row + label, real) + _read(bias + label, real)
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        v = _read(row + columns, columns < WIDTH) + tl.load(bias + columns, columns < WIDTH, -1e30)
        higher = tl.maximum(top, tl.max(v))
        top, whole = higher, whole * tl.exp(top - higher) + tl.sum(tl.exp(v - higher))
    row_lse, gain = top + tl.log(whole), tl.where(real, tl.load(scale), 0.0)
    tl.store(losses + number, tl.where(real, row_lse - right, 0.0))
    tl.debug_barrier()  # every thread has read the right word's logit
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        v = _read(row + columns, columns < WIDTH) + tl.load(bias + columns, columns < WIDTH, -1e30)
        tl.store(row + columns, (tl.exp(v - row_lse) - (columns == label).to(tl.float32)) * gain, columns < WIDTH)
