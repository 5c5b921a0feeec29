"""A model's matrix products: through our kernels or through torch, in fp32 or on the CPU's bf16 unit."""

import torch
from torch import Tensor

from pretrain.kernels.cpu.library import FORMATS, Kernels

_LARGE = 512  # with AVX2 and no side shorter than this, MKL is the faster on AMD too


class Products:
    """torch's products in fp32. A 16-bit `dtype` is emulated, by rounding operands and results to it."""

    storage = torch.float32  # of operands and results

    def __init__(self, kernels: Kernels, dtype: torch.dtype) -> None:
        self.kernels, self.dtype = kernels, dtype

    def operand(self, matrix: Tensor) -> Tensor:
        """A contiguous matrix as `multiply` takes it. This may cost a copy, so keep it for all its products."""
        return matrix if self.dtype == torch.float32 else self._round(matrix, torch.empty_like(matrix))

    def weight(self, matrix: Tensor) -> Tensor:
        """The same for one that is only ever on the right."""
        return self.operand(matrix)

    def multiply(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        """a @ b + bias, of operands or their transposes."""
        out = a @ b if bias is None else torch.addmm(bias, a, b)
        return out if self.dtype == torch.float32 else self._round(out, out)

    def into(self, out: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """out = a @ b, where `out` is in fp32 or in `storage`, and need not be rounded to `dtype`."""
        return torch.mm(a, b, out=out) if out.dtype == a.dtype else out.copy_(a @ b)

    def add(self, total: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """total += a @ b, where the sum is not rounded beyond its own type."""
        return total.addmm_(a, b) if total.dtype == self.dtype else total.add_(self.multiply(a, b))

    def _round(self, matrix: Tensor, out: Tensor) -> Tensor:
        self.kernels.call("round_values", out, matrix, matrix.numel(), FORMATS[self.dtype])
        return out


class Bf16Products(Products):
    """torch hands these to oneDNN, which sums in fp32 and rounds the result once."""

    storage = torch.bfloat16

    def operand(self, matrix: Tensor) -> Tensor:
        return matrix.bfloat16()

    def multiply(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        return a @ b if bias is None else torch.addmm(bias.bfloat16(), a, b)

    def add(self, total: Tensor, a: Tensor, b: Tensor) -> Tensor:
        self.kernels.call("add_values", total, a @ b, total.numel())  # torch would first make an fp32 copy
        return total


class OwnBf16Products(Bf16Products):
    """Our C kernels. They round the right operand while packing it, and add to an fp32 total without rounding."""

    def weight(self, matrix: Tensor) -> Tensor:
        return matrix

    def multiply(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._into(a.new_empty(len(a), b.shape[1]), a, b, bias, add=False)

    def into(self, out: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return self._into(out, a, b, None, add=False)

    def add(self, total: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return self._into(total, a, b, None, add=True)

    def _into(self, out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, add: bool) -> Tensor:
        (m, k), n, is_wide = a.shape, b.shape[1], out.dtype == torch.float32
        assert len(b) == k and out.shape == (m, n) and a.dtype == self.storage and (is_wide or not add)
        if not k:
            return out if add else out.zero_()
        results = (out, None) if is_wide else (None, out)
        self.kernels.call("matmul_bf16", m, n, k, *_strided(a), *_strided(b), b.itemsize, *results, bias, int(add))
        return out


class OwnProducts(Products):
    """Our C kernels. They round operands while packing them, so 16 bits cost no extra pass over memory."""

    def operand(self, matrix: Tensor) -> Tensor:
        return matrix

    def multiply(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._into(a.new_empty(len(a), b.shape[1]), a, b, bias, add=False)

    def add(self, total: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return self._into(total, a, b, None, add=True)

    def _into(self, out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, add: bool) -> Tensor:
        (m, k), n = a.shape, b.shape[1]
        assert len(b) == k and out.shape == (m, n)
        if self.dtype == torch.float32 and self.kernels.lanes == 8 and min(m, n, k) >= _LARGE:
            return torch.addmm(out if bias is None else bias, a, b, beta=int(add or bias is not None), out=out)
        self.kernels.call("matmul", m, n, k, *_strided(a), *_strided(b), out, n, bias, int(add), FORMATS[self.dtype])
        return out


def products_for(kernels: Kernels, dtype: torch.dtype) -> Products:
    """The implementation that a model's layers use on this CPU."""
    if dtype == torch.bfloat16 and kernels.bf16_unit:
        return (OwnBf16Products if kernels.own_bf16_products else Bf16Products)(kernels, dtype)
    if kernels.own_products and not (kernels.is_intel and dtype == torch.float32):
        return OwnProducts(kernels, dtype)
    return Products(kernels, dtype)


def _strided(matrix: Tensor) -> tuple[Tensor, int, int]:
    if matrix.is_contiguous():
        return matrix, matrix.shape[1], 1
    return matrix.t(), 1, matrix.shape[0]
