"""Calling the kernels with tensors."""

import ctypes
import functools
import logging
import os
import subprocess

import torch
from torch import Tensor

from pretrain.kernels import build

log = logging.getLogger(__name__)

FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


class Kernels:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        # torch's BLAS on x86 is MKL. On AMD it leaves AVX-512 unused and is slow on thin products, but with AVX2 alone
        # it is the faster on large ones. Elsewhere it is at home.
        self._lanes: int = library.vector_lanes()
        self.own_products: bool = "AuthenticAMD" in build.processor() and self._lanes >= 8
        self.own_products &= os.environ.get("PRETRAIN_KERNELS") != "torch-products"

    def call(self, name: str, *arguments: Tensor | int | float | None) -> None:
        """Tensors go as pointers, ints as int64 and floats as doubles, so each must be of the C parameter's kind."""
        getattr(self._library, name)(*map(_argument, arguments))

    def matmul(
        self, a: Tensor, b: Tensor, dtype: torch.dtype, bias: Tensor | None = None, add_to: Tensor | None = None
    ) -> Tensor:
        """a @ b + bias, with operands and result rounded to `dtype`. Each operand is contiguous or a transpose."""
        (m, k), n = a.shape, b.shape[1]
        is_large = min(m, n, k) >= 256 and m * n * k > 2**28
        if self.own_products and not (is_large and self._lanes == 8 and dtype == torch.float32):
            out = a.new_empty(m, n) if add_to is None else add_to
            assert b.shape[0] == k and out.shape == (m, n)
            add = int(add_to is not None)
            self.call("matmul", m, n, k, *_strided(a), *_strided(b), out, n, bias, add, FORMATS[dtype])
            return out
        if add_to is not None and dtype == torch.float32:
            return add_to.addmm_(a, b)
        a, b = self.rounded(a, dtype), self.rounded(b, dtype)
        out = self.rounded(a @ b if bias is None else torch.addmm(bias, a, b), dtype)
        return out if add_to is None else add_to.add_(out)

    def rounded(self, matrix: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype == torch.float32:
            return matrix
        if not matrix.is_contiguous():
            return self.rounded(matrix.t(), dtype).t()
        out = torch.empty_like(matrix)
        self.call("round_values", out, matrix, matrix.numel(), FORMATS[dtype])
        return out


@functools.cache
def load() -> Kernels | None:
    """None where the kernels cannot be built, or PRETRAIN_KERNELS=0 asks for plain torch."""
    if os.environ.get("PRETRAIN_KERNELS") == "0":
        return None
    try:
        return Kernels(build.compiled())
    except (OSError, subprocess.CalledProcessError) as error:
        log.warning("no working C compiler (%s), so the CPU trains more slowly: install gcc, or set CC", _why(error))
        return None


def _why(error: Exception) -> str:
    lines = error.stderr.decode(errors="replace").splitlines() if hasattr(error, "stderr") else []
    return str(next((line for line in lines if "error" in line), type(error).__name__))


def _strided(matrix: Tensor) -> tuple[Tensor, int, int]:
    if matrix.is_contiguous():
        return matrix, matrix.shape[1], 1
    return matrix.t(), 1, matrix.shape[0]


def _argument(value: Tensor | int | float | None) -> object:
    if isinstance(value, Tensor):
        assert value.is_cpu and value.is_contiguous() and value.dtype in (torch.float32, torch.int64)
        return ctypes.c_void_p(value.data_ptr())
    if value is None:
        return None
    return ctypes.c_double(value) if isinstance(value, float) else ctypes.c_int64(value)
