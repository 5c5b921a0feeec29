"""CPU tensors over MPI."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pretrain.parallel.group import Group
from pretrain.parallel.transport import Transport, Wait, done

# Elements in a message. MPI sums through a copy, which for a whole bucket is mapped anew and outgrows the cache.
_PIECE = 1 << 20


class MpiTransport(Transport):
    """MPI has no 16-bit sum, so such tensors travel as fp32."""

    name = "MPI"

    def __init__(self, group: Group, mpi: Any, world: Any, wait: Callable[[Any], object]) -> None:
        self._group, self._mpi, self._world, self._wait = group, mpi, world, wait

    def all_reduce(self, tensor: Tensor) -> Wait:
        wide = _widened(tensor)
        # Ranks that share cores sleep before each message, so they send only one.
        for piece in [wide] if self._group.crowded else wide.view(-1).split(_PIECE):
            self._run("Allreduce", self._mpi.IN_PLACE, piece.numpy())
        if wide is not tensor:
            tensor.copy_(wide)
        return done

    def reduce_scatter(self, tensor: Tensor) -> Wait:
        part = tensor.chunk(self._group.size)[self._group.rank]
        wide = _widened(tensor)
        self._run("Reduce_scatter_block", wide.numpy(), (total := wide.new_empty(len(part))).numpy())
        part.copy_(total)
        return done

    def all_gather(self, tensor: Tensor) -> None:
        self._run("Allgather", self._mpi.IN_PLACE, tensor.numpy())

    def broadcast(self, tensor: Tensor) -> None:
        self._run("Bcast", tensor.view(torch.uint8).numpy())

    def _run(self, operation: str, *arguments: Any) -> None:
        group = self._group
        with group.collective():
            if not group.crowded:
                getattr(self._world, operation)(*arguments)
                return
            # Sleep until all have come, then take turns on the cores to move the data.
            self._wait(self._world.Ibarrier())
            request = getattr(self._world, f"I{operation.lower()}")(*arguments)
            while not request.Test():
                os.sched_yield()


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
