"""How fast this device multiplies large matrices, which no training step can beat."""

import time

import torch

from pretrain import kernels


def matmul_rate(device: torch.device, dtype: torch.dtype, repeats: int = 3) -> float:
    """FLOP/s, at best, of the product that training uses here."""
    on_gpu = device.type == "cuda"
    size = 4096 if on_gpu else 768
    a = torch.rand(size, size, device=device, dtype=dtype if on_gpu else torch.float32)
    library = None if on_gpu else kernels.load()
    best = float("inf")
    for _ in range(1 + repeats):
        started = time.perf_counter()
        product = library.matmul(a, a, torch.float32) if library else a @ a
        product[0, 0].item()  # waits for a GPU
        best = min(best, time.perf_counter() - started)
    return 2 * size**3 / best
