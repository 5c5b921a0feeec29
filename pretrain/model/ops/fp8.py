"""The layers' products in fp8, on top of any other operations, which stay in bf16.

Each operand is scaled by its own largest value, so there is no state to save and nothing overflows. Weights and
activations are E4M3, and gradients E5M2. A CPU rounds in the same way and multiplies in fp32.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pretrain.model.ops.reference import Ops, run

_FORWARD, _BACKWARD = torch.float8_e4m3fn, torch.float8_e5m2
_ALIGNED = 16  # fp8 tensor cores want every size to be a multiple of this


class Scaled(NamedTuple):
    """A matrix is `values` times `scale`. A CPU holds the rounded values in fp32."""

    values: Tensor
    scale: Tensor

    @classmethod
    def of(cls, matrix: Tensor, dtype: torch.dtype) -> "Scaled":
        """Rows of zeros are added, up to an aligned count."""
        low, high = matrix.aminmax()
        scale = torch.maximum(-low, high).float().clamp(min=1e-30) / torch.finfo(dtype).max
        values = matrix.new_zeros(len(matrix) + -len(matrix) % _ALIGNED, matrix.shape[1], dtype=dtype)
        values[: len(matrix)] = matrix.float() / scale
        return cls(values if values.is_cuda else values.float(), scale)

    def t(self) -> "Scaled":
        return Scaled(self.values.t(), self.scale)


def on_tensor_cores(a: Scaled, b: Scaled, dtype: torch.dtype) -> Tensor:
    """They read `a` by rows and `b` by columns."""
    return torch._scaled_mm(a.values.contiguous(), b.values.t().contiguous().t(), a.scale, b.scale, out_dtype=dtype)


def emulated(a: Scaled, b: Scaled, dtype: torch.dtype) -> Tensor:
    """The result is rounded to `dtype`, and kept in fp32."""
    with torch._C._DisableTorchDispatch():  # plain torch on a CPU would round every product to bf16
        return (a.values @ b.values).mul_(a.scale * b.scale).to(dtype).float()


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.multiply = on_tensor_cores if x.is_cuda else emulated
        left, right = Scaled.of(x, _FORWARD), Scaled.of(weight, _FORWARD)
        ctx.save_for_backward(*left, *right)
        out: Tensor = ctx.multiply(left, right.t(), torch.bfloat16)[: len(x)]
        return out

    @staticmethod
    def backward(ctx: Any, d: Tensor) -> tuple[Tensor, Tensor | None]:
        saved, gradient = ctx.saved_tensors, Scaled.of(d, _BACKWARD)
        d_weight = ctx.multiply(gradient.t(), Scaled(*saved[:2]), torch.float32) if ctx.needs_input_grad[1] else None
        return ctx.multiply(gradient, Scaled(*saved[2:]), torch.bfloat16)[: len(d)], d_weight


class Fp8Products(Ops):
    """It goes before another class of operations. Evaluation is left to that one, since a saved model is not fp8."""

    def describe(self) -> str:
        return f"{super().describe()}, and the layers' products in fp8"

    def linear(self, x: Tensor, layer: nn.Linear) -> Tensor:
        return self.linears(x, layer)[0] if _takes_fp8(layer) else super().linear(x, layer)

    def linears(self, x: Tensor, *layers: nn.Linear) -> tuple[Tensor, ...]:
        if not _takes_fp8(layers[0]):
            return super().linears(x, *layers)
        out = run(_Product, x, torch.cat([layer.weight for layer in layers]))
        parts = zip(out.chunk(len(layers), 1), layers, strict=True)
        # Each is a copy: the kernels read whole rows, and the rotary ones work in place.
        return tuple(part.clone() if layer.bias is None else part + layer.bias.to(out.dtype) for part, layer in parts)

    def linear_gelu(self, x: Tensor, layer: nn.Linear, gated: bool = False) -> Tensor:
        return Ops.linear_gelu(self, x, layer, gated) if _takes_fp8(layer) else super().linear_gelu(x, layer, gated)

    def linear_norm(self, x: Tensor, layer: nn.Linear, norm: nn.LayerNorm, residual: Tensor, rate: float) -> Tensor:
        return self.norm(self.linear(x, layer), norm, residual, rate)


def _takes_fp8(layer: nn.Linear) -> bool:
    return torch.is_grad_enabled() and not any(size % _ALIGNED for size in layer.weight.shape)


def with_fp8(ops: Ops) -> Ops:
    """The same operations, with the layers' products in fp8."""
    result: Ops = object.__new__(type(f"Fp8{type(ops).__name__}", (Fp8Products, type(ops)), {}))
    vars(result).update(vars(ops))
    return result
