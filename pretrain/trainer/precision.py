"""16-bit arithmetic for any module, with fp32 master weights."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

Precision = Literal["fp16", "bf16", "fp32"]
DTYPES: dict[str, torch.dtype] = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}

_aten = torch.ops.aten
_PRODUCTS = {_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm, _aten.convolution, _aten.convolution_backward}


class _RoundedProducts(TorchDispatchMode):
    """Rounds the operands and results of matrix products and multiplies in fp32, as tensor cores do.

    Most CPUs have no 16-bit matrix unit, and would be some fifty times slower in true fp16.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dtype = dtype

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket not in _PRODUCTS:
            return func(*args, **(kwargs or {}))
        result = func(*tree_map_only(Tensor, self._round, args), **(kwargs or {}))
        return tree_map_only(Tensor, self._round, result)

    def _round(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._dtype).float() if tensor.dtype == torch.float32 else tensor


def forward_context(precision: Precision, device: torch.device) -> AbstractContextManager[Any]:
    if precision == "fp32" or device.type == "cpu":
        return backward_context(precision, device)
    return torch.autocast(device.type, DTYPES[precision])


def backward_context(precision: Precision, device: torch.device) -> AbstractContextManager[Any]:
    """Autocast needs no context here, because a backward pass uses the dtypes of its forward pass."""
    if precision == "fp32" or device.type != "cpu":
        return nullcontext()
    return _RoundedProducts(DTYPES[precision])
