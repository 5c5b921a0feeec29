"""Flash attention over sequences laid end to end, with dropout and an optional window.

q, k and v are columns of wider matrices, whose rows are Q_PITCH and K_PITCH apart, and so are their gradients. A
program has one block of one head of one sequence. `lse`, in base 2, and `delta` are [HEADS, all queries].
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pretrain.kernels.gpu.dropout import dropped, read_seed

_RUN_TIME = ["queries", "blocks"]


@triton.jit
def _task(cu_seqlens_q: tensor, cu_seqlens_k: tensor, blocks: tensor, HEADS: constexpr) -> tensor:
    """The block and head, then the sequence's first query and their count, and the same of its keys."""
    task = tl.program_id(0)
    sequence = task // blocks // HEADS
    q_first, k_first = tl.load(cu_seqlens_q + sequence), tl.load(cu_seqlens_k + sequence)
    q_count, k_count = tl.load(cu_seqlens_q + sequence + 1) - q_first, tl.load(cu_seqlens_k + sequence + 1) - k_first
    return task % blocks, task // blocks % HEADS, q_first.to(tl.int64), q_count, k_first.to(tl.int64), k_count


@triton.jit
def _reach(start: tensor, count: tensor, WINDOW: constexpr, BLOCK: constexpr) -> tensor:
    """The range of keys that a block of queries attends to, or of queries that attend to a block of keys."""
    if WINDOW is None:
        return 0, count
    else:  # noqa: RET505 - Triton compiles what follows a return
        return tl.maximum(start - WINDOW, 0), tl.minimum(start + BLOCK + WINDOW, count)


@triton.jit
def _read(x: tensor, rows: tensor, count: tensor, PITCH: constexpr, SIZE: constexpr, PADDED: constexpr) -> tensor:
    columns = tl.arange(0, PADDED)[None, :]
    return tl.load(x + rows[:, None] * PITCH + columns, (rows[:, None] < count) & (columns < SIZE), 0.0)


@triton.jit
def _write(x: tensor, values: tensor, rows: tensor, count: tensor, PITCH: constexpr, SIZE: constexpr) -> None:
    columns = tl.arange(0, values.shape[1])[None, :]
    tl.store(x + rows[:, None] * PITCH + columns, values, (rows[:, None] < count) & (columns < SIZE))


@triton.jit
def _scores(a: tensor, b: tensor, rows: tensor, columns: tensor, count: tensor, WINDOW: constexpr) -> tensor:
    seen = columns[None, :] < count
    if WINDOW is not None:
        seen &= tl.abs(rows[:, None] - columns[None, :]) <= WINDOW
    return tl.where(seen, tl.dot(a, tl.trans(b)), float("-inf"))


@triton.jit(do_not_specialize=_RUN_TIME)
def forward(
    out: tensor, lse: tensor, q: tensor, k: tensor, v: tensor,
    cu_seqlens_q: tensor, cu_seqlens_k: tensor, queries: tensor, blocks: tensor, seed: tensor,
    Q_PITCH: constexpr, K_PITCH: constexpr, HEADS: constexpr, SIZE: constexpr, PADDED: constexpr, SCALE: constexpr,
    WINDOW: constexpr, RATE: constexpr, BLOCK: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    block, head, q_first, q_count, k_first, k_count = _task(cu_seqlens_q, cu_seqlens_k, blocks, HEADS)
    if block * BLOCK >= q_count:
        return
    rng = read_seed(seed)
    rows, k_at = block * BLOCK + tl.arange(0, BLOCK), k_first * K_PITCH + head * SIZE
    ids = head * queries + q_first + rows
    query = _read(q + q_first * Q_PITCH + head * SIZE, rows, q_count, Q_PITCH, SIZE, PADDED)
    top, whole = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    mixed = tl.zeros([BLOCK, PADDED], tl.float32)
    low, high = _reach(block * BLOCK, k_count, WINDOW, BLOCK)
    for start in range(low, high, STEP):
        columns = start + tl.arange(0, STEP)
        key = _read(k + k_at, columns, k_count, K_PITCH, SIZE, PADDED)
        value = _read(v + k_at, columns, k_count, K_PITCH, SIZE, PADDED)
        scores = _scores(query, key, rows, columns, k_count, WINDOW)
        higher = tl.maximum(top, tl.max(scores, 1) * (SCALE * 1.44269504))
        probs, fade = tl.exp2(scores * (SCALE * 1.44269504) - higher[:, None]), tl.exp2(top - higher)
        top, whole = higher, whole * fade + tl.sum(probs, 1)
        probs = dropped(probs, ids[:, None], columns[None, :], rng, RATE)
        mixed = tl.dot(probs.to(value.dtype), value, mixed * fade[:, None])
    whole = tl.where(rows < q_count, whole, 1.0)
    _write(out + (q_first * HEADS + head) * SIZE, mixed * (1 / whole)[:, None], rows, q_count, HEADS * SIZE, SIZE)
    tl.store(lse + ids, top + tl.log2(whole), rows < q_count)


@triton.jit(do_not_specialize=_RUN_TIME)
def backward_to_queries(
    d_q: tensor, delta: tensor, d_out: tensor, out: tensor, lse: tensor, q: tensor, k: tensor, v: tensor,
    cu_seqlens_q: tensor, cu_seqlens_k: tensor, queries: tensor, blocks: tensor, seed: tensor,
    Q_PITCH: constexpr, K_PITCH: constexpr, HEADS: constexpr, SIZE: constexpr, PADDED: constexpr, SCALE: constexpr,
    WINDOW: constexpr, RATE: constexpr, BLOCK: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Also writes `delta`, each query's d_out . out, which `backward_to_keys` reads."""
    block, head, q_first, q_count, k_first, k_count = _task(cu_seqlens_q, cu_seqlens_k, blocks, HEADS)
    if block * BLOCK >= q_count:
        return
    rng = read_seed(seed)
    rows, k_at = block * BLOCK + tl.arange(0, BLOCK), k_first * K_PITCH + head * SIZE
    ids, q_at = head * queries + q_first + rows, q_first * Q_PITCH + head * SIZE
    out_at = (q_first * HEADS + head) * SIZE
    query = _read(q + q_at, rows, q_count, Q_PITCH, SIZE, PADDED)
    d = _read(d_out + out_at, rows, q_count, HEADS * SIZE, SIZE, PADDED)
    mean = tl.sum(d.to(tl.float32) * _read(out + out_at, rows, q_count, HEADS * SIZE, SIZE, PADDED).to(tl.float32), 1)
    tl.store(delta + ids, mean, rows < q_count)
    row_lse, d_query = tl.load(lse + ids, rows < q_count, 0.0), tl.zeros([BLOCK, PADDED], tl.float32)
    low, high = _reach(block * BLOCK, k_count, WINDOW, BLOCK)
    for start in range(low, high, STEP):
        columns = start + tl.arange(0, STEP)
        key = _read(k + k_at, columns, k_count, K_PITCH, SIZE, PADDED)
        value = _read(v + k_at, columns, k_count, K_PITCH, SIZE, PADDED)
        probs = tl.exp2(_scores(query, key, rows, columns, k_count, WINDOW) * (SCALE * 1.44269504) - row_lse[:, None])
        d_probs = dropped(tl.dot(d, tl.trans(value)), ids[:, None], columns[None, :], rng, RATE)
        d_query = tl.dot((probs * (d_probs - mean[:, None])).to(key.dtype), key, d_query)
    _write(d_q + q_at, d_query * SCALE, rows, q_count, Q_PITCH, SIZE)


@triton.jit(do_not_specialize=_RUN_TIME)
def backward_to_keys(
    d_k: tensor, d_v: tensor, delta: tensor, d_out: tensor, lse: tensor, q: tensor, k: tensor, v: tensor,
    cu_seqlens_q: tensor, cu_seqlens_k: tensor, queries: tensor, blocks: tensor, seed: tensor,
    Q_PITCH: constexpr, K_PITCH: constexpr, HEADS: constexpr, SIZE: constexpr, PADDED: constexpr, SCALE: constexpr,
    WINDOW: constexpr, RATE: constexpr, BLOCK: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Here rows are keys and columns are queries."""
    block, head, q_first, q_count, k_first, k_count = _task(cu_seqlens_q, cu_seqlens_k, blocks, HEADS)
    if block * BLOCK >= k_count:
        return
    rng = read_seed(seed)
    rows, k_at = block * BLOCK + tl.arange(0, BLOCK), k_first * K_PITCH + head * SIZE
    key = _read(k + k_at, rows, k_count, K_PITCH, SIZE, PADDED)
    value = _read(v + k_at, rows, k_count, K_PITCH, SIZE, PADDED)
    d_key, d_value = tl.zeros([BLOCK, PADDED], tl.float32), tl.zeros([BLOCK, PADDED], tl.float32)
    low, high = _reach(block * BLOCK, q_count, WINDOW, BLOCK)
    for start in range(low, high, STEP):
        columns = start + tl.arange(0, STEP)
        ids = head * queries + q_first + columns
        query = _read(q + q_first * Q_PITCH + head * SIZE, columns, q_count, Q_PITCH, SIZE, PADDED)
        d = _read(d_out + (q_first * HEADS + head) * SIZE, columns, q_count, HEADS * SIZE, SIZE, PADDED)
        row_lse, mean = tl.load(lse + ids, columns < q_count, 0.0), tl.load(delta + ids, columns < q_count, 0.0)
        probs = tl.exp2(_scores(key, query, rows, columns, q_count, WINDOW) * (SCALE * 1.44269504) - row_lse[None, :])
        kept = dropped(probs, ids[None, :], rows[:, None], rng, RATE)
        d_value = tl.dot(kept.to(d.dtype), d, d_value)
        d_scores = kept * tl.dot(value, tl.trans(d)) - probs * mean[None, :]
        d_key = tl.dot(d_scores.to(query.dtype), query, d_key)
    _write(d_k + k_at, d_key * SCALE, rows, k_count, K_PITCH, SIZE)
    _write(d_v + k_at, d_value, rows, k_count, K_PITCH, SIZE)
