"""The model's operations through the GPU kernels. Activations have 16 bits, and weights' gradients go straight into
their fp32 buffers."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import Function

from pretrain.kernels.gpu import attention, rows
from pretrain.model.inputs import Layout
from pretrain.model.ops.narrow_weights import NarrowWeights
from pretrain.model.ops.reference import Ops, Rotation, gradient_of, run, split_qkv

# Tiles, and the programs that share a sum over rows, are the fastest of a sweep on an H100 at the width of `base`.
_PROGRAMS = 1056


class GpuOps(Ops):
    replayable = True
    logit_rows = 8192
    bytes_a_logit = 2

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self._narrow = NarrowWeights(dtype)

    def describe(self) -> str:
        return "fused GPU kernels with variable-length flash attention"

    def holding_weights(self, have_changed: bool) -> AbstractContextManager[None]:
        return self._narrow.held(have_changed)

    def linear(self, x: Tensor, layer: nn.Linear) -> Tensor:
        return self.linears(x, layer)[0]

    def linears(self, x: Tensor, *layers: nn.Linear) -> tuple[Tensor, ...]:
        biases = [layer.bias for layer in layers if layer.bias is not None]
        return (
            run(_Product, x.to(self.dtype), self._narrow, len(layers), *(layer.weight for layer in layers), *biases),
        )

    def linear_gelu(self, x: Tensor, layer: nn.Linear, gated: bool = False) -> Tensor:
        return run(_Gelu, run(_Product, x.to(self.dtype), self._narrow, 1, layer.weight), layer.bias, gated)

    def norm(self, x: Tensor, norm: nn.LayerNorm, residual: Tensor | None = None, rate: float = 0.0) -> Tensor:
        return run(_Norm, x, None, residual, norm.weight, norm.bias, norm.eps, rate, self.dtype, False)

    def linear_norm(self, x: Tensor, layer: nn.Linear, norm: nn.LayerNorm, residual: Tensor, rate: float) -> Tensor:
        x = run(_Product, x, self._narrow, 1, layer.weight)
        return run(_Norm, x, layer.bias, residual, norm.weight, norm.bias, norm.eps, rate, self.dtype, False)

    def add_norm(self, x: Tensor, norm: nn.LayerNorm, stream: Tensor, rate: float = 0.0) -> tuple[Tensor, Tensor]:
        out, stream = run(_Norm, x, None, stream, norm.weight, norm.bias, norm.eps, rate, self.dtype, True)
        return out, stream

    def rotate(self, projected: Tensor, rotation: Rotation) -> tuple[Tensor, ...]:
        return (run(_Rotate, projected, rotation),)

    def attend(
        self, projected: Sequence[Tensor], layout: Layout, heads: int, rate: float, window: int | None = None
    ) -> Tensor:
        return run(_Attention, layout, heads, rate, window, *projected)

    def cross_entropy_and_gradients(
        self, features: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, scale: float | Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        words, table = len(weight), self._narrow.of([weight], multiple=64)  # for aligned logits
        offsets = F.pad(bias, (0, len(table) - words), value=-1e30)
        losses, d_bias, d_features = bias.new_empty(len(labels)), torch.zeros_like(offsets), torch.empty_like(features)
        chunks = _ceiling(len(labels), self.logit_rows)
        gain = scale if isinstance(scale, Tensor) else bias.new_full((), scale)
        size = _ceiling(len(labels), 16 * chunks) * 16
        for x, right, loss, d_x in zip(*(t.split(size) for t in (features, labels, losses, d_features)), strict=True):
            logits = x @ table.t()
            rows.cross_entropy[(len(x),)](loss, logits, offsets, right, gain, words, len(table), 8192, num_warps=8)
            d_bias += _bias_gradient(logits)
            torch.mm(logits, table, out=d_x)
            _add_product([weight], logits[:, :words], x)
        return losses.sum(), d_features, d_bias[:words]


def _ceiling(count: int, unit: int) -> int:
    return -(-count // unit)


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _seed(rate: float, like: Tensor) -> Tensor | None:
    """From the device's generator, which the trainer has seeded."""
    return torch.randint(2**62, (), device=like.device) if rate else None


def _add(parameters: Sequence[Tensor | None], gradients: Sequence[Tensor]) -> None:
    pairs = zip(parameters, gradients, strict=True)
    if wanted := [(gradient_of(p), gradient) for p, gradient in pairs if p is not None and p.requires_grad]:
        torch._foreach_add_(*zip(*wanted, strict=True))


def _add_product(weights: Sequence[Tensor], d: Tensor, x: Tensor) -> None:
    """The weights' gradient is never rounded to 16 bits."""
    if len(weights) > 1:
        _add(weights, torch.mm(d.t(), x, out_dtype=torch.float32).chunk(len(weights)))
    elif weights[0].requires_grad:
        torch.addmm(gradient := gradient_of(weights[0]), d.t(), x, out_dtype=torch.float32, out=gradient)


def _bias_gradient(d: Tensor, x: Tensor | None = None, bias: Tensor | None = None, gated: bool = False) -> Tensor:
    (count, width), (height, columns, warps) = d.shape, (16, 128, 4) if x is None else (32, 128, 8)
    across = _ceiling(width, columns)
    partial = d.new_empty(min(_ceiling(_PROGRAMS, across), _ceiling(count, height)), width, dtype=torch.float32)
    rows.bias_backward[across, len(partial)](
        partial, x, bias, d, count, int(gated), width, height, columns, num_warps=warps
    )
    return partial.sum(0)


class _Product(Function):
    """`parameters` are `count` weights of one shape, and then their biases or none."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, narrow: NarrowWeights, count: int, *parameters: Tensor) -> Tensor:
        ctx.weights, ctx.biases = parameters[:count], parameters[count:]
        ctx.save_for_backward(x, weight := narrow.of(ctx.weights))
        return F.linear(x, weight, narrow.of(ctx.biases) if ctx.biases else None)

    @staticmethod
    def backward(ctx: Any, d: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), d = ctx.saved_tensors, d.contiguous()
        if ctx.biases:
            _add(ctx.biases, _bias_gradient(d).chunk(len(ctx.biases)))
        _add_product(ctx.weights, d, x)
        return d @ weight, *[None] * (2 + len(ctx.weights) + len(ctx.biases))


class _Gelu(Function):
    """Takes x over: its memory will hold its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, gated: bool) -> Tensor:
        ctx.bias, ctx.gated = bias, gated
        ctx.save_for_backward(x)
        count, width, height, columns = len(x), x.shape[1] // (1 + gated), 8, 256
        out, tasks = x.new_empty(count, width), _ceiling(count, height) * _ceiling(width, columns)
        rows.gelu[(tasks,)](out, x, bias, count, int(gated), width, height, columns)
        return out

    @staticmethod
    def backward(ctx: Any, d: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        _add([ctx.bias], [_bias_gradient(d.contiguous(), x, ctx.bias, ctx.gated)])
        return x, None, None


class _Norm(Function):
    """norm(dropout(x + x_bias) + residual) and, with `keep_total`, that sum itself in fp32."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, x_bias: Tensor | None, residual: Tensor | None, weight: Tensor, bias: Tensor | None,
        epsilon: float, rate: float, dtype: torch.dtype, keep_total: bool,
    ) -> Any:  # fmt: skip
        (count, width), seed = x.shape, _seed(rate, x)
        ctx.parameters, ctx.seed, ctx.rate = (weight, bias, x_bias), seed, rate
        ctx.dtypes = x.dtype, None if residual is None else residual.dtype
        ctx.set_materialize_grads(False)
        out, x_hat = x.new_empty(x.shape, dtype=dtype), x.new_empty(x.shape, dtype=dtype)
        rstd, total = weight.new_empty(count), weight.new_empty(x.shape) if keep_total else None
        tensors = out, x_hat, rstd, total, x.contiguous(), x_bias, residual, weight, bias
        rows.add_norm[(_ceiling(count, 2),)](*tensors, count, seed, epsilon, rate, width, 2, _power_of_two(width))
        ctx.save_for_backward(x_hat, rstd)
        return (out, total) if keep_total else out

    @staticmethod
    def backward(ctx: Any, d: Tensor, d_total: Tensor | None = None) -> tuple[Tensor | None, ...]:
        (x_hat, rstd), (count, width) = ctx.saved_tensors, d.shape
        d_x, d_residual = (None if dtype is None else d.new_empty(d.shape, dtype=dtype) for dtype in ctx.dtypes)
        partial = rstd.new_empty(min(_PROGRAMS, count), 3, width)
        tensors = d_x, d_residual, partial, d.contiguous(), d_total, x_hat, rstd, ctx.parameters[0]
        rows.add_norm_backward[(len(partial),)](
            *tensors, count, ctx.seed, ctx.rate, width, 1, _power_of_two(width), num_warps=1 if width <= 1024 else 8
        )
        _add(ctx.parameters, partial.sum(0).unbind())
        return d_x, None, d_residual, *[None] * 6


class _Rotate(Function):
    """In place both ways: the gradient comes straight from `_Attention`, and nothing else holds it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rotation: Rotation) -> Tensor:
        ctx.rotation = rotation
        ctx.mark_dirty(x)
        return _Rotate.turn(x, rotation, 1)

    @staticmethod
    def backward(ctx: Any, d: Tensor) -> tuple[Tensor, None]:
        return _Rotate.turn(d, ctx.rotation, -1), None

    @staticmethod
    def turn(x: Tensor, rotation: Rotation, sign: int) -> Tensor:
        half = rotation.cos.shape[1]
        heads = x.shape[1] // (6 * half)
        rows.rotate[(len(x),)](x, *rotation, sign, heads, half, _power_of_two(2 * heads), _power_of_two(half))
        return x


class _Attention(Function):
    @staticmethod
    def forward(ctx: Any, layout: Layout, heads: int, rate: float, window: int | None, *projected: Tensor) -> Tensor:
        q, k, v = split_qkv(projected)
        size = q.shape[1] // heads
        ctx.layout, ctx.heads, ctx.seed = layout, heads, _seed(rate, q)
        ctx.shape = q.stride(0), k.stride(0), heads, size, _power_of_two(max(16, size)), size**-0.5, window, rate
        out, lse = q.new_empty(q.shape), q.new_empty(heads, len(q), dtype=torch.float32)
        _Attention.launch(ctx, attention.forward, layout.bounds[0], out, lse, q, k, v)
        ctx.save_for_backward(out, lse, *projected)
        return out

    @staticmethod
    def backward(ctx: Any, d: Tensor) -> tuple[Tensor | None, ...]:
        (out, lse, *projected), (queries, keys) = ctx.saved_tensors, ctx.layout.bounds
        gradients, delta, d = [torch.empty_like(x) for x in projected], torch.empty_like(lse), d.contiguous()
        (d_q, d_k, d_v), inputs = split_qkv(gradients), (lse, *split_qkv(projected))
        _Attention.launch(ctx, attention.backward_to_queries, queries, d_q, delta, d, out, *inputs)
        _Attention.launch(ctx, attention.backward_to_keys, keys, d_k, d_v, delta, d, *inputs)
        return None, None, None, None, *gradients

    @staticmethod
    def launch(ctx: Any, kernel: Any, longest: int, *tensors: Tensor) -> None:
        layout, usual = ctx.layout, (64, 64 if kernel is attention.forward else 32, 4, 3)
        block, step, warps, stages = (
            (16, 16, 1, 1) if layout.cu_seqlens_k[-1] < 24 * len(layout.cu_seqlens_k) else usual
        )
        blocks = _ceiling(longest, block)
        kernel[(blocks * ctx.heads * (len(layout.cu_seqlens_k) - 1),)](
            *tensors, *layout.offsets, int(layout.cu_seqlens_q[-1]), blocks, ctx.seed, *ctx.shape, block, step,
            num_warps=warps, num_stages=stages,
        )  # fmt: skip
