"""CPU tensors over MPI."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pretrain.parallel.group import Group
from pretrain.parallel.transport import Transport, Wait, done

# Elements in a message. MPI sums in a copy, which for a whole bucket would need a new mmap and exceed the cache.
_PIECE = 1 << 20


class MpiTransport(Transport):
    """MPI has no 16-bit sum, so such tensors travel as fp32."""

    name = "MPI"
    favours_sharding = True

    def __init__(self, group: Group, mpi: Any, world: Any, wait: Callable[[Any], object]) -> None:
        self._group, self._mpi, self._world, self._wait = group, mpi, world, wait
        self._inbox = torch.empty(_PIECE, dtype=torch.float32)

    def all_reduce(self, tensor: Tensor) -> Wait:
        wide = _widened(tensor)
        # Ranks that share cores sleep before each message, so they send only one.
        for piece in [wide] if self._group.crowded else wide.view(-1).split(_PIECE):
            self._run("Allreduce", self._mpi.IN_PLACE, piece.numpy())
        if wide is not tensor:
            tensor.copy_(wide)
        return done

    def reduce_scatter(self, tensor: Tensor) -> Wait:
        """Every pair of ranks exchanges parts. MPI's own reduce-scatter takes six times as long."""
        group, rank = self._group, self._group.rank
        if group.crowded:  # an exchange would busy-poll while the other rank has no core
            return self.all_reduce(tensor)
        parts = _widened(tensor).chunk(group.size)
        with group.collective():
            for distance in range(1, group.size):
                to, source = (rank + distance) % group.size, (rank - distance) % group.size
                for theirs, own in zip(parts[to].split(_PIECE), parts[rank].split(_PIECE), strict=True):
                    received = self._inbox[: len(own)]
                    self._world.Sendrecv(theirs.numpy(), to, recvbuf=received.numpy(), source=source)
                    own += received
        if parts[rank].dtype != tensor.dtype:
            tensor.chunk(group.size)[rank].copy_(parts[rank])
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
            # Sleep until all ranks have arrived, then take turns on the cores to move the data.
            self._wait(self._world.Ibarrier())
            request = getattr(self._world, f"I{operation.lower()}")(*arguments)
            while not request.Test():
                os.sched_yield()


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
