"""The 16-bit copies of weights that a GPU's products read, made once a step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class NarrowWeights:
    """A copy is kept and reused only inside `held`, so nothing that changes a weight between steps can leave it stale.
    It stays at one address, where CUDA graphs read it."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype, self._is_held = dtype, False
        self._joined: dict[tuple[int, ...], Tensor] = {}
        self._weights: list[Tensor] = []
        self._copies: list[Tensor] = []

    @contextmanager
    def held(self, have_changed: bool) -> Iterator[None]:
        if have_changed and self._weights:
            with torch.no_grad():
                torch._foreach_copy_(self._copies, self._weights)
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False

    @torch.no_grad()
    def of(self, weights: Sequence[Tensor], multiple: int = 1) -> Tensor:
        """Weights of one shape, one below another, and then rows of zeros up to a `multiple`."""
        key = (*map(id, weights), multiple)
        if self._is_held and key in self._joined:
            return self._joined[key]
        rows = len(weights) * len(weights[0])
        joined = weights[0].new_empty(rows + -rows % multiple, *weights[0].shape[1:], dtype=self._dtype)
        copies = joined[:rows].chunk(len(weights))
        torch._foreach_copy_(copies, tuple(weights))
        if rows % multiple:
            joined[rows:].zero_()
        if self._is_held and all(isinstance(each, nn.Parameter) for each in weights) and not _is_capturing(joined):
            self._joined[key] = joined
            self._weights += weights
            self._copies += copies
        return joined


def _is_capturing(tensor: Tensor) -> bool:
    """What a CUDA graph allocates belongs to the graph."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
