"""Kernels are compiled for whatever GPU is there, so each job first compares them with plain torch.

The test runs every variant that training and evaluation will, so that none is first compiled when it is too late to
fall back: with and without dropout, and with the tiles for long and for short sequences.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from pretrain.data.arrays import offsets_of, ranges
from pretrain.data.batch import Batch
from pretrain.model.config import ModelConfig
from pretrain.model.encoder import Encoder
from pretrain.model.families.table import build_model, parse_config
from pretrain.model.inputs import Inputs, Layout
from pretrain.model.ops.reference import Ops, split_qkv

_TOLERANCE = 0.1  # of a gradient's norm; bf16's rounding comes to about 0.02
LENGTHS = ((133, 70, 5), (9, 4, 7))
_WORD = 0xFFFFFFFF


def disagreement(ops: Ops, config: ModelConfig, device: torch.device) -> str | None:
    """What is first wrong under `ops`, in two layers of this shape."""
    shape = {"num_hidden_layers": 2, "layer_types": None, "initializer_range": config.hidden_size**-0.5}
    config = parse_config(config.model_dump() | shape)
    generator, rng = torch.Generator(device).manual_seed(0), np.random.default_rng(0)
    with device, torch.no_grad():
        model = build_model(config)
        model.init_weights(generator)
    for lengths in np.minimum(LENGTHS, config.max_length):
        ids, positions = rng.integers(config.vocab_size, size=lengths.sum()), ranges(0, lengths)
        targets = np.flatnonzero(positions % 2)
        batch = Batch(ids, 0 * ids, positions, offsets_of(lengths), targets, ids[targets - 1], ids[:0])
        expected, found = (_results(model, Inputs.of(batch, device), each) for each in (_SameDropout(ops.dtype), ops))
        floor = 1e-3 * max(float(tensor.norm()) for tensor in expected.values())  # a key's bias has none but noise
        for name, tensor in expected.items():
            if not (found[name] - tensor).norm() <= _TOLERANCE * tensor.norm() + floor:
                return name
    return None


@torch.enable_grad()
def _results(model: Encoder, inputs: Inputs, ops: Ops) -> dict[str, Tensor]:
    device = inputs.input_ids.device
    model.train().zero_grad()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(0)
        model.word_loss(model(inputs, ops), inputs, ops, 1.0).scaled.backward()
    with torch.no_grad():
        output = model.eval()(inputs, ops)
    gradients = {f"gradient for {name}": each.grad for name, each in model.named_parameters() if each.grad is not None}
    return gradients | {"output in evaluation": output}


class _SameDropout(Ops):
    """Plain torch in fp32, which drops the same elements as the kernels."""

    def __init__(self, kernels_dtype: torch.dtype) -> None:
        super().__init__()
        self._kernels_dtype = kernels_dtype

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        return x * super().dropout(torch.ones_like(x, dtype=self._kernels_dtype), rate) if rate else x

    def norm(self, x: Tensor, norm: nn.LayerNorm, residual: Tensor | None = None, rate: float = 0.0) -> Tensor:
        return super().norm(_hash_dropout(x, rate), norm, residual)

    def add_norm(self, x: Tensor, norm: nn.LayerNorm, stream: Tensor, rate: float = 0.0) -> tuple[Tensor, Tensor]:
        return super().add_norm(_hash_dropout(x, rate), norm, stream)

    def attend(
        self, projected: Sequence[Tensor], layout: Layout, heads: int, rate: float, window: int | None = None
    ) -> Tensor:
        q, k, v = (x.unflatten(1, (heads, -1)).transpose(0, 1) for x in split_qkv(projected))  # [heads, tokens, size]
        askers, owners = (
            np.repeat(np.arange(len(each) - 1), np.diff(each)) for each in (layout.cu_seqlens_q, layout.cu_seqlens_k)
        )
        seen, places = askers[:, None] == owners, ranges(0, np.diff(layout.cu_seqlens_k))
        if window is not None:
            seen &= np.abs(places[:, None] - places) <= window
        scores = (q @ k.mT * q.shape[2] ** -0.5).masked_fill(~torch.tensor(seen, device=q.device), -torch.inf)
        probs = _hash_dropout(scores.softmax(2).flatten(0, 1), rate, torch.tensor(places, device=q.device))
        return torch.matmul(probs.view_as(scores), v).transpose(0, 1).flatten(1)


def _hash_dropout(x: Tensor, rate: float, columns: Tensor | None = None) -> Tensor:
    """The hash of kernels/gpu/dropout.py, on a matrix."""
    if not rate:
        return x

    def scrambled(index: Tensor, offset: int, flip: int) -> Tensor:
        bits = (index + (offset & _WORD)) * 0x9E3779B1 & _WORD
        bits = (bits ^ bits >> 16 ^ flip & _WORD) * 0x85EBCA6B & _WORD
        bits = (bits ^ bits >> 13) * 0xC2B2AE35 & _WORD
        return bits ^ bits >> 16

    seed, rows = int(torch.randint(2**62, (), device=x.device)), torch.arange(len(x), device=x.device)[:, None]
    columns = torch.arange(x.shape[1], device=x.device) if columns is None else columns
    bits = (scrambled(rows, seed, seed >> 32) ^ scrambled(columns, seed >> 32, ~seed)) * 0x9E3779B1 & _WORD
    return x * (bits >= int(rate * 2**32)) / (1 - rate)
