"""The model's operations through the CPU kernels. Gradients of weights go straight into their buffers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from pretrain.kernels import Kernels
from pretrain.kernels.library import FORMATS
from pretrain.model.inputs import Layout
from pretrain.model.ops import Ops, Rotation, gradient_of, run


class CpuOps(Ops):
    rounds_itself = True
    logit_rows = 256  # one block of the weight gradient's product

    def __init__(self, kernels: Kernels, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(dtype)
        self.kernels = kernels

    def describe(self) -> str:
        return "fused CPU kernels with variable-length attention"

    def embed(self, ids: Tensor, table: nn.Embedding) -> Tensor:
        return run(_Embed, self, ids, table.weight)

    def linear(self, x: Tensor, layer: nn.Linear) -> Tensor:
        return self.linears(x, layer)[0]

    def linears(self, x: Tensor, *layers: nn.Linear) -> tuple[Tensor, ...]:
        parameters = [parameter for layer in layers for parameter in (layer.weight, layer.bias)]
        return tuple(run(_Linears, self, False, x.contiguous(), *parameters))

    def linear_gelu(self, x: Tensor, layer: nn.Linear, gated: bool = False) -> Tensor:
        if gated:
            return run(_GatedGelu, self, self.linear(x, layer))
        return run(_Linears, self, True, x.contiguous(), layer.weight, layer.bias)[0]

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        return run(_Dropout, self, x.contiguous(), float(rate)) if rate else x

    def norm(self, x: Tensor, norm: nn.LayerNorm, residual: Tensor | None = None, rate: float = 0.0) -> Tensor:
        return run(_Norm, self, x.contiguous(), residual, norm.weight, norm.bias, float(norm.eps), float(rate))

    def rotate(self, projected: Tensor, rotation: Rotation) -> tuple[Tensor, ...]:
        return tuple(run(_Rotate, self, projected, rotation))

    def attend(
        self, projected: Sequence[Tensor], layout: Layout, heads: int, rate: float, window: int | None = None
    ) -> Tensor:
        return run(_Attention, self, layout, heads, float(rate), window, *projected)

    def word_loss(
        self, features: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, scale: float | Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        if not 0 <= labels.min() <= labels.max() < len(weight):
            raise IndexError("a label is outside the vocabulary")
        losses, d_bias, d_features = features.new_empty(len(labels)), torch.zeros_like(bias), []
        chunks = -(-len(labels) // self.logit_rows)
        for x, right, loss in zip(*(t.tensor_split(chunks) for t in (features, labels, losses)), strict=True):
            logits = self.word_logits(x, weight, bias)
            self.kernels.call("cross_entropy", loss, logits, d_bias, right, *logits.shape, float(scale))
            d_features.append(self.kernels.matmul(logits, weight, self.dtype))
            if weight.requires_grad:
                self.kernels.matmul(logits.t(), x, self.dtype, add_to=gradient_of(weight))
            del logits
        return losses.sum(), torch.cat(d_features), d_bias

    def word_logits(self, features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return self.kernels.matmul(features, weight.t(), self.dtype, bias)


def _seed(rate: float) -> int:
    """From the CPU's generator, which the trainer has seeded."""
    return int(torch.randint(2**32, 2**62, ())) if rate else 2**32


def _sink(parameter: Tensor | None, like: Tensor) -> Tensor:
    """Where a kernel adds a gradient, which is dropped if the parameter is absent or frozen."""
    return gradient_of(parameter) if parameter is not None and parameter.requires_grad else torch.zeros_like(like)


class _Embed(Function):
    @staticmethod
    def forward(ctx: Any, ops: CpuOps, ids: Tensor, table: Tensor) -> Tensor:
        ctx.ops, ctx.ids, ctx.table = ops, ids, table
        return table.index_select(0, ids)

    @staticmethod
    def backward(ctx: Any, d: Tensor) -> tuple[None, ...]:
        ctx.ops.kernels.call("add_rows", gradient_of(ctx.table), d.contiguous(), ctx.ids, *d.shape)
        return None, None, None


class _Linears(Function):
    """`parameters` are weight, bias, weight, bias..."""

    @staticmethod
    def forward(ctx: Any, ops: CpuOps, gelu: bool, x: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.ops, ctx.layers = ops, list(zip(parameters[::2], parameters[1::2], strict=True))
        outs = tuple(ops.kernels.matmul(x, weight.t(), ops.dtype, bias) for weight, bias in ctx.layers)
        slope = torch.empty_like(outs[0]) if gelu and any(ctx.needs_input_grad) else None
        if gelu:
            ops.kernels.call("gelu", outs[0], slope, outs[0].numel())
        ctx.save_for_backward(x, slope)
        return outs

    @staticmethod
    def backward(ctx: Any, *d_outs: Tensor) -> tuple[Tensor | None, ...]:
        (x, slope), kernels, dtype = ctx.saved_tensors, ctx.ops.kernels, ctx.ops.dtype
        d_x = None
        for d_out, (weight, bias) in zip(d_outs, ctx.layers, strict=True):
            d = d_out.contiguous()
            if slope is not None:  # its memory takes the product, as nothing reads it again
                kernels.call("scale_and_add_column_sums", _sink(bias, d[0]), slope, d, *d.shape)
                d = slope
            elif bias is not None:
                kernels.call("add_column_sums", _sink(bias, bias), d, *d.shape)
            if weight.requires_grad:
                kernels.matmul(d.t(), x, dtype, add_to=gradient_of(weight))
            d_x = kernels.matmul(d, weight, dtype, add_to=d_x)
        return None, None, d_x, *[None] * (2 * len(ctx.layers))


class _GatedGelu(Function):
    """Takes x over: its memory holds the two slopes, and then its gradient."""

    @staticmethod
    def forward(ctx: Any, ops: CpuOps, x: Tensor) -> Tensor:
        ctx.ops, out = ops, x.new_empty(len(x), x.shape[1] // 2)
        ops.kernels.call("gated_gelu", out, x, *out.shape)
        ctx.save_for_backward(x)
        return out

    @staticmethod
    def backward(ctx: Any, d: Tensor) -> tuple[Tensor | None, ...]:
        (slopes,) = ctx.saved_tensors
        ctx.ops.kernels.call("gated_gelu_backward", slopes, d.contiguous(), *d.shape)
        return None, slopes


class _Rotate(Function):
    @staticmethod
    def forward(ctx: Any, ops: CpuOps, projected: Tensor, rotation: Rotation) -> tuple[Tensor, ...]:
        tokens, width = len(projected), projected.shape[1] // 3
        ctx.ops, ctx.rest = ops, (*rotation, tokens, width, rotation.cos.shape[1])
        parts = tuple(projected.new_empty(tokens, width) for _ in range(3))
        ops.kernels.call("rotate", projected, *parts, *ctx.rest, 0)
        return parts

    @staticmethod
    def backward(ctx: Any, *d_parts: Tensor) -> tuple[Tensor | None, ...]:
        d = d_parts[0].new_empty(len(d_parts[0]), 3 * d_parts[0].shape[1])
        ctx.ops.kernels.call("rotate", d, *d_parts, *ctx.rest, 1)
        return None, d, None


class _Dropout(Function):
    @staticmethod
    def forward(ctx: Any, ops: CpuOps, x: Tensor, rate: float) -> Tensor:
        ctx.ops, ctx.noise = ops, (rate, _seed(rate))
        return _Dropout.drop(ctx, x)

    @staticmethod
    def backward(ctx: Any, d: Tensor) -> tuple[Tensor | None, ...]:
        return None, _Dropout.drop(ctx, d.contiguous()), None

    @staticmethod
    def drop(ctx: Any, x: Tensor) -> Tensor:
        ctx.ops.kernels.call("dropout", out := torch.empty_like(x), x, *x.shape, *ctx.noise)
        return out


class _Norm(Function):
    @staticmethod
    def forward(
        ctx: Any, ops: CpuOps, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, eps: float, rate: float
    ) -> Tensor:
        ctx.ops, ctx.weight, ctx.bias, ctx.noise = ops, weight, bias, (rate, _seed(rate))
        out, unit, spread = torch.empty_like(x), torch.empty_like(x), x.new_empty(len(x))
        ops.kernels.call("add_norm", out, unit, spread, x, residual, weight, bias, *x.shape, eps, *ctx.noise)
        ctx.save_for_backward(unit, spread)
        return out

    @staticmethod
    def backward(ctx: Any, d: Tensor) -> tuple[Tensor | None, ...]:
        unit, spread = ctx.saved_tensors
        d_sum = torch.empty_like(unit)
        d_x = torch.empty_like(unit) if ctx.noise[0] else d_sum
        sinks = d_sum, d_x, _sink(ctx.weight, ctx.weight), _sink(ctx.bias, ctx.weight)
        ctx.ops.kernels.call(
            "add_norm_backward", *sinks, d.contiguous(), unit, spread, ctx.weight, *d.shape, *ctx.noise
        )
        return None, d_x, d_sum if ctx.needs_input_grad[2] else None, None, None, None, None


class _Attention(Function):
    @staticmethod
    def forward(
        ctx: Any, ops: CpuOps, layout: Layout, heads: int, rate: float, window: int | None, *projected: Tensor
    ) -> Tensor:
        q, k, v = projected
        assert len(q) == layout.queries[-1] and len(k) == len(v) == layout.keys[-1]
        shape = len(layout.keys) - 1, heads, q.shape[1] // heads, layout.longest[1] if window is None else window
        ctx.ops, ctx.rest = ops, (*layout.offsets, *shape, rate, _seed(rate), FORMATS[ops.dtype])
        out, log_sums = torch.empty_like(q), q.new_empty(len(q), heads)
        ops.kernels.call("attention", out, log_sums, q, k, v, *ctx.rest)
        ctx.save_for_backward(out, log_sums, q, k, v)
        return out

    @staticmethod
    def backward(ctx: Any, d: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        gradients = [torch.empty_like(x) for x in saved[2:]]
        ctx.ops.kernels.call("attention_backward", *gradients, d.contiguous(), *saved, *ctx.rest)
        return None, None, None, None, None, *gradients
