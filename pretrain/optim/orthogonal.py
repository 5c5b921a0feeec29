"""Two ways to give a matrix singular values near 1, and keep its singular vectors.

Both take those between 0.002 and 1 times the matrix's norm into [0.68, 1.21], and smaller ones to about 500 times their
size. Newton-Schulz iteration needs only products, which suits tensor cores. The rational function needs a third of the
arithmetic, but two inverses in fp32, which suits a CPU.
"""

import torch
from torch import Tensor

QUINTIC, ROUNDS = (3.4445, -4.775, 2.0315), 5  # Keller Jordan's
# s becomes s * (CONSTANT + the sum of gain / (s^2 + shift)): a least-squares fit to those rounds, over log s.
CONSTANT, POLES = 1.05, ((0.0075, 1.4e-5), (0.125, 0.0057))


def newton_schulz_flops(rows: int, columns: int) -> int:
    short, long = sorted((rows, columns))
    return ROUNDS * 2 * short**2 * (2 * long + short)


def newton_schulz_dtype(device: torch.device) -> torch.dtype:
    has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if has_bf16 else torch.float32


def newton_schulz(matrices: Tensor) -> Tensor:
    """Of [count, rows, columns]."""
    if matrices.shape[1] > matrices.shape[2]:
        return newton_schulz(matrices.mT).mT
    x, (a, b, c) = _normalised(matrices), QUINTIC
    if x.is_cuda:
        x = x.to(newton_schulz_dtype(x.device))
    for _ in range(ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def rational(matrices: Tensor) -> Tensor:
    """Of [count, rows, columns]."""
    if matrices.shape[1] > matrices.shape[2]:
        return rational(matrices.mT).mT
    x = _normalised(matrices)
    gram, identity = x @ x.mT, torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    inverses = (gain * torch.cholesky_inverse(torch.linalg.cholesky(gram + shift * identity)) for gain, shift in POLES)
    return sum(inverses, CONSTANT * identity) @ x


def _normalised(matrices: Tensor) -> Tensor:
    x: Tensor = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    return x
