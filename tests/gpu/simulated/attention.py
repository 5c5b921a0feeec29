"""CPU bodies for torch's variable-length flash operators. Their autograd formula is the real one."""

import contextlib
import itertools

import torch

from tests.gpu.simulated.device import on_the_host


@contextlib.contextmanager
def flash_operators():
    """Yields a list that gets each forward call's count of queries and its dropout rate."""
    calls = []

    def forward(q, k, v, query_offsets, key_offsets, most_queries, most_keys, rate, causal, debug, **window):
        assert q.dtype == k.dtype == v.dtype != torch.float32
        assert q.ndim == 3 and k.shape == v.shape and q.shape[1:] == k.shape[1:] and q.shape[2] % 8 == 0
        assert q.stride(2) == k.stride(2) == v.stride(2) == 1 and not (causal or debug)
        for offsets, x, most in ((query_offsets, q, most_queries), (key_offsets, k, most_keys)):
            assert offsets.dtype == torch.int32 and offsets.is_contiguous() and len(offsets) == len(query_offsets)
            assert (offsets[0], offsets[-1], offsets.diff().max()) == (0, len(x), most) and offsets.diff().min() > 0
        calls.append((len(q), rate))
        seed, out = torch.randint(2**62, (2,)), torch.empty_like(q)
        with on_the_host():
            for rows, keys, shares, kept in _sequences(q, k, query_offsets, key_offsets, rate, seed, **window):
                out[rows] = torch.einsum("hqk,khd->qhd", shares * kept, v[keys].float())
        return out, torch.zeros(q.shape[1], len(q)), seed, torch.zeros(2), torch.zeros(2)

    def backward(d, q, k, v, out, log_sums, query_offsets, key_offsets, _q, _k, rate, causal, seed, unused, **window):
        d_q, d_k, d_v = map(torch.empty_like, (q, k, v))
        with on_the_host():
            for rows, keys, shares, kept in _sequences(q, k, query_offsets, key_offsets, rate, seed, **window):
                d_v[keys] = torch.einsum("hqk,qhd->khd", shares * kept, d[rows].float())
                d_shares = torch.einsum("qhd,khd->hqk", d[rows].float(), v[keys].float()) * kept
                d_scores = shares * (d_shares - (shares * d_shares).sum(2, keepdim=True)) / q.shape[2] ** 0.5
                d_q[rows] = torch.einsum("hqk,khd->qhd", d_scores, k[keys].float())
                d_k[keys] = torch.einsum("hqk,qhd->khd", d_scores, q[rows].float())
        return d_q, d_k, d_v

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls


def _sequences(q, k, query_offsets, key_offsets, rate, seed, window_size_left=None, window_size_right=None):
    """Each one's rows of queries and of keys, its softmax [heads, queries, keys], and dropout's factors for that."""
    generator = torch._C.Generator().manual_seed(int(seed[0]))
    spans = (itertools.starmap(slice, itertools.pairwise(each.tolist())) for each in (query_offsets, key_offsets))
    for rows, keys in zip(*spans, strict=True):
        scores = torch.einsum("qhd,khd->hqk", q[rows].float(), k[keys].float()) / q.shape[2] ** 0.5
        if window_size_left is not None:
            _, queries, count = scores.shape
            ahead = torch.arange(count) - torch.arange(count - queries, count)[:, None]
            scores.masked_fill_((ahead < -window_size_left) | (ahead > window_size_right), -torch.inf)
        yield rows, keys, scores.softmax(2), (torch.rand(scores.shape, generator=generator) >= rate) / (1 - rate)
