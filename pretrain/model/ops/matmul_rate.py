"""How fast this device multiplies large matrices, which no training step can beat."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from pretrain import kernels
from pretrain.kernels.cpu.products import products_for

_SIZE_ON_CPU, _SIZE_ON_GPU = 768, 4096


def matmul_rate(device: torch.device, dtype: torch.dtype, repeats: int = 3) -> float:
    """FLOP/s, at best, of the product that training uses here."""
    on_gpu = device.type == "cuda"
    size = _SIZE_ON_GPU if on_gpu else _SIZE_ON_CPU
    a = torch.rand(size, size, device=device, dtype=dtype if on_gpu else torch.float32)
    multiply: Callable[[Tensor, Tensor], Tensor] = torch.mm
    if library := None if on_gpu else kernels.load():
        # Emulated 16 bits are fp32 with some rounding, so only a bf16 unit has a limit of its own.
        products = products_for(library, dtype if dtype == torch.bfloat16 and library.bf16_unit else torch.float32)
        a, multiply = products.operand(a), products.multiply
    best = float("inf")
    for _ in range(1 + repeats):
        started = time.perf_counter()
        product = multiply(a, a)
        product[0, 0].item()  # waits for a GPU
        best = min(best, time.perf_counter() - started)
    return 2 * size**3 / best
