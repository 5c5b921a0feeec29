"""Attention in plain torch, where our kernels cannot run. Tensors are [tokens, heads, head size]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.model.inputs import Layout


def flash_fits(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    return (
        device.type == "cuda"
        and dtype != torch.float32
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and head_size % 8 == 0
        and head_size <= 128
    )


def flash(q: Tensor, k: Tensor, v: Tensor, layout: Layout, rate: float, window: int | None) -> Tensor:
    """Variable-length flash attention. torch's public `varlen_attn` calls the same operator, but without dropout."""
    query_offsets, key_offsets = (offsets.int() for offsets in layout.offsets)
    operator = torch.ops.aten._flash_attention_forward
    reach = {} if window is None else {"window_size_left": window, "window_size_right": window}
    out: Tensor = operator(q, k, v, query_offsets, key_offsets, *layout.longest, rate, False, False, **reach)[0]
    return out


def bucketed(q: Tensor, k: Tensor, v: Tensor, layout: Layout, rate: float, window: int | None) -> Tensor:
    """SDPA on groups of sequences of similar length."""

    def padded(x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows.flatten()).view(*rows.shape, *x.shape[1:]).transpose(1, 2)

    buckets, places = layout.buckets
    outs = []
    for bucket in buckets:
        operands = padded(q, bucket.queries), padded(k, bucket.keys), padded(v, bucket.keys)
        seen = bucket.real_keys
        if window is not None and bucket.keys.shape[1] > window + 1:
            near = (bucket.queries[:, None, :, None] - bucket.keys[:, None, None, :]).abs() <= window
            seen = near if seen is None else near & seen
        if q.is_cpu and rate:  # SDPA would fall back to torch's own dropout
            scores = operands[0] @ operands[1].mT * q.shape[-1] ** -0.5
            if seen is not None:
                scores = scores.masked_fill(~seen, -torch.inf)
            out = dropout(scores.softmax(-1), rate) @ operands[2]
        else:
            out = F.scaled_dot_product_attention(*operands, attn_mask=seen, dropout_p=rate)
        outs.append(out.transpose(1, 2).flatten(0, 1))
    return torch.cat(outs).index_select(0, places)


def dropout(x: Tensor, rate: float) -> Tensor:
    """On a CPU torch spends a random number on each element. This one serves four."""
    if not x.is_cpu or not rate:
        return F.dropout(x, rate)
    bits = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    dropped = min(round(rate * 65536), 65535)
    return x * (bits[: x.numel()].view(x.shape) >= dropped - 32768) * (65536 / (65536 - dropped))
