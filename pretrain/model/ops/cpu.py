"""The model's operations through the CPU kernels. Gradients of weights go straight into their buffers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from pretrain.kernels import Kernels
from pretrain.kernels.cpu.library import FORMATS
from pretrain.kernels.cpu.products import products_for
from pretrain.model.inputs import Layout
from pretrain.model.ops.reference import Ops, Rotation, gradient_of, run, split_qkv


class CpuOps(Ops):
    """On a bf16 unit, what products take and give is bf16, while norms and the residual stream stay in fp32."""

    rounds_itself = True
    logit_rows = 320  # the fused loss takes up to 384

    def __init__(self, kernels: Kernels, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(dtype)
        self.kernels, self.products = kernels, products_for(kernels, dtype)
        self._room = torch.empty(0)  # for logits. malloc would map so large a block anew at every step

    def describe(self) -> str:
        unit = " and the CPU's bf16 unit" if self.products.storage == torch.bfloat16 else ""
        return f"fused CPU kernels with variable-length attention{unit}"

    def embed(self, ids: Tensor, table: nn.Embedding) -> Tensor:
        return run(_Embed, self, ids, table.weight)

    def linear(self, x: Tensor, layer: nn.Linear) -> Tensor:
        return self.linears(x, layer)[0]

    def linears(self, x: Tensor, *layers: nn.Linear) -> tuple[Tensor, ...]:
        parameters = [parameter for layer in layers for parameter in (layer.weight, layer.bias)]
        return tuple(run(_Linears, self, x.contiguous(), *parameters))

    def linear_gelu(self, x: Tensor, layer: nn.Linear, gated: bool = False) -> Tensor:
        if gated:
            return run(_GatedGelu, self, self.linear(x, layer))
        return run(_Gelu, self, self._without_bias(x, layer), layer.bias, torch.is_grad_enabled())

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        return run(_Dropout, self, x.contiguous(), float(rate)) if rate else x

    def norm(self, x: Tensor, norm: nn.LayerNorm, residual: Tensor | None = None, rate: float = 0.0) -> Tensor:
        return self._norm(x, None, residual, norm, rate)[0]

    def linear_norm(self, x: Tensor, layer: nn.Linear, norm: nn.LayerNorm, residual: Tensor, rate: float) -> Tensor:
        return self._norm(self._without_bias(x, layer), layer.bias, residual, norm, rate, overwrite=True)[0]

    def add_norm(self, x: Tensor, norm: nn.LayerNorm, stream: Tensor, rate: float = 0.0) -> tuple[Tensor, Tensor]:
        return self._norm(x, None, stream, norm, rate)

    def rotate(self, projected: Tensor, rotation: Rotation) -> tuple[Tensor, ...]:
        return (run(_Rotate, self, projected, rotation),)

    def attend(
        self, projected: Sequence[Tensor], layout: Layout, heads: int, rate: float, window: int | None = None
    ) -> Tensor:
        parts = (x.to(self.products.storage).contiguous() for x in projected)
        return run(_Attention, self, layout, heads, float(rate), window, *parts)

    def cross_entropy_and_gradients(
        self, features: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, scale: float | Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        if not 0 <= labels.min() <= labels.max() < len(weight):
            raise IndexError("a label is outside the vocabulary")
        products, call, numbers = self.products, self.kernels.call, (float(scale), FORMATS[self.dtype])
        features, d_weight = features.float().contiguous(), _sink(weight)
        losses, d_bias, d_features = bias.new_empty(len(labels)), torch.zeros_like(bias), torch.empty_like(features)
        chunks = -(-len(labels) // self.logit_rows)
        parts = zip(*(each.tensor_split(chunks) for each in (features, labels, losses, d_features)), strict=True)
        if self.kernels.own_products and products.storage == torch.float32:
            room = self._room_for(call("word_loss_room", min(len(labels), self.logit_rows), len(weight)), torch.float32)
            for x, right, loss, d_x in parts:
                outputs, shape = (loss, d_x, d_weight, d_bias), (len(x), *weight.shape)
                call("word_loss", *outputs, room, x, weight, bias, right, *shape, *numbers)
            return losses.sum(), d_features, d_bias
        table, room = products.weight(weight), self._room_for(self.logit_rows * len(weight), products.storage)
        for x, right, loss, d_x in parts:
            x = products.operand(x)
            logits = products.into(room[: len(x) * len(table)].view(len(x), -1), x, table.t())
            call("cross_entropy", loss, logits, d_bias, bias, right, *logits.shape, *numbers)
            d_x.copy_(products.multiply(logits, table))
            if d_weight is not None:
                products.add(d_weight, logits.t(), x)
        return losses.sum(), d_features, d_bias

    def word_logits(self, features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        x, table = self.products.operand(features.contiguous()), self.products.weight(weight)
        return self.products.multiply(x, table.t(), bias).float()

    def matmul(self, a: Tensor, b: Tensor, add_to: Tensor | None = None) -> Tensor:
        """a @ b in fp32, rounded as the model's products are. Each operand is contiguous or a transpose."""
        a, b = (self.products.operand(x) if x.is_contiguous() else self.products.operand(x.t()).t() for x in (a, b))
        return self.products.multiply(a, b).float() if add_to is None else self.products.add(add_to, a, b)

    def _without_bias(self, x: Tensor, layer: nn.Linear) -> Tensor:
        """The next kernel adds the bias, and sums its gradient, in passing."""
        return run(_Linears, self, x.contiguous(), layer.weight, None)[0]

    def _norm(
        self, x: Tensor, x_bias: Tensor | None, residual: Tensor | None, norm: nn.LayerNorm, rate: float,
        overwrite: bool = False,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        residual = None if residual is None else residual.float().contiguous()
        settings = float(norm.eps), float(rate), overwrite
        out, total = run(_Norm, self, x.contiguous(), x_bias, residual, norm.weight, norm.bias, *settings)
        return out, total

    def _room_for(self, count: int, dtype: torch.dtype) -> Tensor:
        if len(self._room) < count:
            self._room = torch.empty(count, dtype=dtype)
        return self._room


def _seed(rate: float) -> int:
    """From the CPU's generator, which the trainer has seeded."""
    return int(torch.randint(2**32, 2**62, ())) if rate else 2**32


def _sink(parameter: Tensor | None) -> Tensor | None:
    """Where a kernel adds a gradient, unless the parameter is absent or frozen."""
    return gradient_of(parameter) if parameter is not None and parameter.requires_grad else None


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
    """`parameters` are weight, bias, weight, bias... Each operand is converted once, for all of its products."""

    @staticmethod
    def forward(ctx: Any, ops: CpuOps, x: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.ops, ctx.weights, ctx.biases, products = ops, parameters[::2], parameters[1::2], ops.products
        ctx.sums_in_fp32 = products.storage != torch.float32 and (x.dtype == torch.float32 or len(ctx.weights) > 1)
        x, weights = products.operand(x), [products.weight(weight) for weight in ctx.weights]
        ctx.save_for_backward(x, *weights)
        return tuple(products.multiply(x, weight.t(), bias) for weight, bias in zip(weights, ctx.biases, strict=True))

    @staticmethod
    def backward(ctx: Any, *d_outs: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights), products, d_x = ctx.saved_tensors, ctx.ops.products, None
        for d_out, weight, parameter, bias in zip(d_outs, weights, ctx.weights, ctx.biases, strict=True):
            d = d_out.contiguous()
            if (d_bias := _sink(bias)) is not None:
                ctx.ops.kernels.call("add_column_sums", d_bias, d, *d.shape)
            d = products.operand(d)
            if parameter.requires_grad:
                products.add(gradient_of(parameter), d.t(), x)
            if not ctx.needs_input_grad[1]:
                continue
            if d_x is not None:
                products.add(d_x, d, weight)
            else:
                d_x = (
                    products.into(torch.empty(x.shape), d, weight) if ctx.sums_in_fp32 else products.multiply(d, weight)
                )
        return None, d_x, *[None] * (2 * len(weights))


class _Gelu(Function):
    """Overwrites x. The slope's memory takes the gradient, as nothing reads it again."""

    @staticmethod
    def forward(ctx: Any, ops: CpuOps, x: Tensor, bias: Tensor | None, with_grad: bool) -> Tensor:
        ctx.ops, ctx.bias, slope = ops, bias, torch.empty_like(x) if with_grad and any(ctx.needs_input_grad) else None
        ops.kernels.call("gelu", x, slope, bias, *x.shape)
        ctx.mark_dirty(x)
        ctx.save_for_backward(slope)
        return x

    @staticmethod
    def backward(ctx: Any, d: Tensor) -> tuple[Tensor | None, ...]:
        (slope,) = ctx.saved_tensors
        ctx.ops.kernels.call("gelu_backward", slope, _sink(ctx.bias), d.contiguous(), *d.shape)
        return None, slope, None, None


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
    """In place, in both directions: only attention reads the result, and it makes the gradient."""

    @staticmethod
    def forward(ctx: Any, ops: CpuOps, projected: Tensor, rotation: Rotation) -> Tensor:
        ctx.ops, ctx.rest = ops, (*rotation, len(projected), projected.shape[1] // 3, rotation.cos.shape[1])
        ops.kernels.call("rotate", projected, *ctx.rest, 1.0)
        ctx.mark_dirty(projected)
        return projected

    @staticmethod
    def backward(ctx: Any, d: Tensor) -> tuple[Tensor | None, ...]:
        ctx.ops.kernels.call("rotate", d := d.contiguous(), *ctx.rest, -1.0)
        return None, d, None


class _Dropout(Function):
    @staticmethod
    def forward(ctx: Any, ops: CpuOps, x: Tensor, rate: float) -> Tensor:
        ctx.ops, ctx.rng = ops, (rate, _seed(rate))
        return _Dropout.drop(ctx, x)

    @staticmethod
    def backward(ctx: Any, d: Tensor) -> tuple[Tensor | None, ...]:
        return None, _Dropout.drop(ctx, d.contiguous()), None

    @staticmethod
    def drop(ctx: Any, x: Tensor) -> Tensor:
        ctx.ops.kernels.call("dropout", out := torch.empty_like(x), x, *x.shape, *ctx.rng)
        return out


class _Norm(Function):
    """Returns norm(total), and total = dropout(x + x_bias) + residual, which may `overwrite` x if it goes unused."""

    @staticmethod
    def forward(
        ctx: Any, ops: CpuOps, x: Tensor, x_bias: Tensor | None, residual: Tensor | None, weight: Tensor,
        bias: Tensor | None, eps: float, rate: float, overwrite: bool,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        ctx.ops, ctx.parameters, ctx.rng, ctx.dtype = ops, (x_bias, weight, bias), (rate, _seed(rate)), x.dtype
        out, moments = weight.new_empty(x.shape), weight.new_empty(len(x), 2)
        total = x if overwrite and x.dtype == out.dtype else torch.empty_like(out)
        ops.kernels.call("add_norm", out, total, moments, x, x_bias, residual, weight, bias, *x.shape, eps, *ctx.rng)
        ctx.save_for_backward(total, moments)
        ctx.set_materialize_grads(False)
        return out, None if overwrite else total

    @staticmethod
    def backward(ctx: Any, d: Tensor | None, d_total: Tensor | None) -> tuple[Tensor | None, ...]:
        total, moments = ctx.saved_tensors
        d_residual = torch.empty_like(total)
        d_x = torch.empty_like(total, dtype=ctx.dtype) if ctx.rng[0] or ctx.dtype != total.dtype else d_residual
        given = (
            torch.zeros_like(total) if d is None else d.contiguous(),
            None if d_total is None else d_total.contiguous(),
        )
        sinks, rest = map(_sink, ctx.parameters), (total, moments, ctx.parameters[1], *total.shape, *ctx.rng)
        ctx.ops.kernels.call("add_norm_backward", d_residual, d_x, *sinks, *given, *rest)
        return None, d_x, None, d_residual if ctx.needs_input_grad[3] else None, *[None] * 5


class _Attention(Function):
    """`projected` holds queries, keys and values, apart or side by side."""

    @staticmethod
    def forward(
        ctx: Any, ops: CpuOps, layout: Layout, heads: int, rate: float, window: int | None, *projected: Tensor
    ) -> Tensor:
        q, k, v = split_qkv(projected)
        assert len(q) == layout.cu_seqlens_q[-1] and len(k) == len(v) == layout.cu_seqlens_k[-1]
        assert k.stride(0) == v.stride(0)
        shape = len(layout.cu_seqlens_k) - 1, heads, q.shape[1] // heads, q.stride(0), k.stride(0)
        reach = layout.longest[1] if window is None else window
        ctx.ops, ctx.rest = ops, (*layout.offsets, *shape, reach, rate, _seed(rate), FORMATS[ops.dtype])
        out, lse = q.new_empty(q.shape), torch.empty(len(q), heads)
        ops.kernels.call("attention", out, lse, *_starts(projected), *ctx.rest)
        ctx.save_for_backward(out, lse, *projected)
        return out

    @staticmethod
    def backward(ctx: Any, d: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, *projected = ctx.saved_tensors
        gradients = [torch.empty_like(x) for x in projected]
        tensors = *_starts(gradients), d.contiguous(), out, lse, *_starts(projected)
        ctx.ops.kernels.call("attention_backward", *tensors, *ctx.rest)
        return None, None, None, None, None, *gradients


def _starts(projected: Sequence[Tensor]) -> list[Tensor]:
    """The first rows of the queries, keys and values. The kernels are told how far apart the others lie."""
    return [x[0] for x in split_qkv(projected)]
