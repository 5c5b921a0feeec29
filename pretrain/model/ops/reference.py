"""The operations that a model is made of, in plain torch: the kernels' reference, and their stand-in where none run.

Fused operations add a weight's gradient straight into its `.grad`, through `gradient_of`, and give autograd None. The
allreduce sends a gradient once autograd's hook for that weight has fired, which it does after every function that took
the weight as an input has run backward. So an operation must take each weight that it writes to as an input of its
autograd function, and finish writing by the end of its `backward`.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.model.inputs import Layout
from pretrain.model.ops import torch_attention


class Rotation(NamedTuple):
    """Of rotary positions: [tokens, half a head]."""

    cos: Tensor
    sin: Tensor


class Loss(NamedTuple):
    total: Tensor  # summed over a micro-batch, and detached
    scaled: Tensor  # where the backward pass starts, with a gradient of 1

    @classmethod
    def of(cls, total: Tensor, scale: float | Tensor) -> "Loss":
        return cls(total.detach(), total * scale)


class _WordLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ops: "Ops", *arguments: Any) -> Tensor:
        loss, *ctx.gradients = ops.cross_entropy_and_gradients(*arguments)
        return loss

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        (d_features, d_bias), ctx.gradients = ctx.gradients, None
        return None, d_features, None, d_bias, None, None


class Ops:
    """The caller provides autocast, or its CPU equivalent. `dtype` is what that computes in."""

    rounds_itself = False  # whether 16-bit arithmetic needs no context from the caller
    replayable = False  # whether a CUDA graph of them serves all inputs of one shape, and negative labels are ignored
    logit_rows = 2048  # targets whose logits exist at once
    bytes_a_logit = 14  # at the loss's peak

    def __init__(self, dtype: torch.dtype = torch.float32, *, flash: bool = False) -> None:
        self.dtype = dtype
        self._flash = flash

    def describe(self) -> str:
        return f"plain torch with {'variable-length flash attention' if self._flash else 'SDPA on length buckets'}"

    def holding_weights(self, have_changed: bool) -> AbstractContextManager[None]:
        """Around a micro-batch's passes, in which no weight changes. Unless they `have_changed` since the last, what
        was made of the weights then may be used again."""
        return nullcontext()

    def embed(self, ids: Tensor, table: nn.Embedding) -> Tensor:
        return F.embedding(ids, table.weight)

    def linear(self, x: Tensor, layer: nn.Linear) -> Tensor:
        return F.linear(x, layer.weight, layer.bias)

    def linears(self, x: Tensor, *layers: nn.Linear) -> tuple[Tensor, ...]:
        """Projections of one input, of equal width, for `attend`. They come apart or side by side, as is faster."""
        return tuple(self.linear(x, layer) for layer in layers)

    def linear_gelu(self, x: Tensor, layer: nn.Linear, gated: bool = False) -> Tensor:
        """When `gated`, the first half of the layer's output takes the GELU, and the second multiplies it."""
        if not gated:
            return F.gelu(self.linear(x, layer))
        x, gate = self.linear(x, layer).chunk(2, dim=-1)
        return F.gelu(x) * gate

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        return torch_attention.dropout(x, rate)

    def norm(self, x: Tensor, norm: nn.LayerNorm, residual: Tensor | None = None, rate: float = 0.0) -> Tensor:
        """norm(dropout(x) + residual)."""
        x = self.dropout(x, rate)
        return F.layer_norm(
            x if residual is None else x + residual, norm.weight.shape, norm.weight, norm.bias, norm.eps
        )

    def linear_norm(self, x: Tensor, layer: nn.Linear, norm: nn.LayerNorm, residual: Tensor, rate: float) -> Tensor:
        """The end of a post-norm block."""
        return self.norm(self.linear(x, layer), norm, residual, rate)

    def add_norm(self, x: Tensor, norm: nn.LayerNorm, stream: Tensor, rate: float = 0.0) -> tuple[Tensor, Tensor]:
        """Between pre-norm blocks: adds dropout(x) to the residual stream. Returns that normalised, and itself."""
        stream = stream + self.dropout(x, rate)
        return self.norm(stream, norm), stream

    def rotate(self, projected: Tensor, rotation: Rotation) -> tuple[Tensor, ...]:
        """Turns queries and keys by their positions. `projected` holds them and the values, and may be overwritten."""
        q, k, v = projected.chunk(3, dim=-1)
        cos, sin = (x.unsqueeze(-2) for x in rotation)

        def turned(x: Tensor) -> Tensor:
            first, second = x.reshape(*x.shape[:-1], -1, 2 * cos.shape[-1]).chunk(2, dim=-1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).reshape(x.shape).to(x.dtype)

        return turned(q), turned(k), v

    def attend(
        self, projected: Sequence[Tensor], layout: Layout, heads: int, rate: float, window: int | None = None
    ) -> Tensor:
        """`projected` holds queries, keys and values. With a `window` every token is a query, and sees that far."""
        q, k, v = (x.unflatten(1, (heads, -1)) for x in split_qkv(projected))
        attention = torch_attention.flash if self._flash else torch_attention.bucketed
        return attention(q, k, v, layout, rate, window).flatten(1)

    def word_loss(self, features: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, scale: float | Tensor) -> Loss:
        """Cross-entropy over the vocabulary. Its gradients are made with it, so that full logits never exist."""
        total = run(_WordLoss, self, features, weight, bias, labels, scale)
        return Loss(total.detach(), total)

    def cross_entropy_and_gradients(
        self, features: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, scale: float | Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, and the gradients of `scale` times it for `features` and `bias`. That of `weight` is added."""
        words, dtype = len(weight), self.dtype if weight.is_cuda else torch.float32
        spare = -words % 64  # tensor cores want aligned rows; a spare word's logit is far below any other
        table, offsets = F.pad(weight.to(dtype), (0, 0, 0, spare)), F.pad(bias.to(dtype), (0, spare), value=-3e4)
        loss, d_bias, d_features = bias.new_zeros(()), torch.zeros_like(bias), []
        for x, right in zip(features.to(dtype).split(self.logit_rows), labels.split(self.logit_rows), strict=True):
            log_p, right = torch.addmm(offsets, x, table.t()).log_softmax(1, dtype=torch.float32), right[:, None]
            of_right = log_p.gather(1, right)
            loss -= of_right.sum()
            d_logits = log_p.exp_().scatter_(1, right, of_right.expm1()).mul_(scale)
            d_bias += d_logits.sum(0)[:words]
            d_logits = d_logits.to(dtype)
            d_features.append(d_logits @ table)
            if weight.requires_grad:
                gradient_of(weight).add_((d_logits.t() @ x)[:words])
        return loss, torch.cat(d_features).to(features.dtype), d_bias

    def word_logits(self, features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """For evaluation, without autograd."""
        return F.linear(features, weight, bias).float()


def split_qkv(projected: Sequence[Tensor]) -> list[Tensor]:
    """Queries, keys and values, as views."""
    width = sum(x.shape[-1] for x in projected) // 3
    return [part for x in projected for part in ([x] if x.shape[-1] == width else x.split(width, dim=-1))]


def gradient_of(parameter: Tensor) -> Tensor:
    """Where to add a gradient in place. Under a trainer this is the flat buffer."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


def run(function: Any, *arguments: Any) -> Tensor:
    """Apply an autograd function."""
    out: Tensor = function.apply(*arguments)
    return out
