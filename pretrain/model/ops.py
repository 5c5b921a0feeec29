"""The operations that a model is made of, in plain torch. This is the GPU's path, and the CPU kernels' reference."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.model import attention
from pretrain.model.inputs import Layout

Block = TypeVar("Block", bound=Callable[..., Any])


def gradient_of(parameter: Tensor) -> Tensor:
    """Where to add a gradient in place. Under a trainer this is the flat buffer."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


class Ops:
    """The caller provides autocast, or its CPU equivalent. `dtype` is what that computes in."""

    rounds_itself = False  # whether 16-bit arithmetic needs no context from the caller
    logit_rows = 4096  # targets whose logits exist at once

    def __init__(self, dtype: torch.dtype = torch.float32, *, flash: bool = False, compiler: str | None = None) -> None:
        self.dtype = dtype
        self._flash = flash
        self._compiler = compiler
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}

    def describe(self) -> str:
        kind = "variable-length flash attention" if self._flash else "SDPA on length buckets"
        return f"{kind}, {'compiled' if self._compiler else 'eager'} torch"

    def fused(self, block: Block) -> Block:
        """`block`, compiled once for all layers and token counts where compiling is on."""
        if self._compiler is None:
            return block
        if block not in self._compiled:
            compiled = torch.compile(block, backend=self._compiler)

            def with_any_token_count(*arguments: Any) -> Any:
                for argument in arguments:
                    if isinstance(argument, Tensor):
                        torch._dynamo.maybe_mark_dynamic(argument, 0)
                return compiled(*arguments)

            self._compiled[block] = with_any_token_count
        return cast(Block, self._compiled[block])

    def embed(self, ids: Tensor, table: nn.Embedding) -> Tensor:
        return F.embedding(ids, table.weight)

    def linear(self, x: Tensor, layer: nn.Linear) -> Tensor:
        return F.linear(x, layer.weight, layer.bias)

    def linears(self, x: Tensor, *layers: nn.Linear) -> tuple[Tensor, ...]:
        """Several projections of one input, of equal width."""
        weight, bias = torch.cat([layer.weight for layer in layers]), torch.cat([layer.bias for layer in layers])
        return F.linear(x, weight, bias).chunk(len(layers), dim=1)

    def linear_gelu(self, x: Tensor, layer: nn.Linear) -> Tensor:
        return F.gelu(self.linear(x, layer))

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        return attention.dropout(x, rate)

    def norm(self, x: Tensor, norm: nn.LayerNorm, residual: Tensor | None = None, rate: float = 0.0) -> Tensor:
        """norm(dropout(x) + residual)."""
        x = self.dropout(x, rate)
        return F.layer_norm(
            x if residual is None else x + residual, norm.weight.shape, norm.weight, norm.bias, norm.eps
        )

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, heads: int, rate: float) -> Tensor:
        """q is [queries, width], and k and v are [keys, width]."""
        q, k, v = (x.unflatten(1, (heads, -1)) for x in (q, k, v))
        return (attention.flash if self._flash else attention.bucketed)(q, k, v, layout, rate).flatten(1)

    def word_loss(
        self, features: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The summed cross-entropy over the vocabulary, and its backward pass at once, so full logits never exist.

        Adds the gradient of `scale` times the loss to `weight.grad`. Returns the loss and the gradients of `features`
        and `bias`. Call it without autograd.
        """
        words, dtype = len(weight), self.dtype if weight.is_cuda else torch.float32
        spare = -words % 64  # tensor cores want aligned rows; a spare word's logit is far below any other
        table, offsets = F.pad(weight.to(dtype), (0, 0, 0, spare)), F.pad(bias.to(dtype), (0, spare), value=-3e4)
        loss, d_bias, d_features = bias.new_zeros(()), torch.zeros_like(bias), []
        factor = bias.new_full((1,), scale)
        for x, right in zip(features.to(dtype).split(self.logit_rows), labels.split(self.logit_rows), strict=True):
            losses, d_logits, d_offsets = self.fused(_cross_entropy)(torch.addmm(offsets, x, table.t()), right, factor)
            loss += losses
            d_features.append(d_logits @ table)
            d_bias += d_offsets[:words]
            if weight.requires_grad:
                gradient_of(weight).add_((d_logits.t() @ x)[:words])
        return loss, torch.cat(d_features).to(features.dtype), d_bias

    def word_logits(self, features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """For evaluation, without autograd."""
        return F.linear(features, weight, bias).float()


def _cross_entropy(logits: Tensor, labels: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    log_p = logits.float().log_softmax(1)
    is_right = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
    d_logits = (log_p.exp() - is_right.float()) * scale
    return -log_p.gather(1, labels[:, None]).sum(), d_logits.to(logits.dtype), d_logits.sum(0)
