"""CPU tensors over MPI."""

import os
from typing import Any

import torch
from torch import Tensor

from pretrain.parallel.mpi import MpiGroup
from pretrain.parallel.transport import Transport, Wait, done


class MpiTransport(Transport):
    """MPI has no 16-bit sum, so such tensors travel as fp32."""

    name = "MPI"

    def __init__(self, group: MpiGroup) -> None:
        self._group = group

    def all_reduce(self, tensor: Tensor) -> Wait:
        self._run("Allreduce", self._group.mpi.IN_PLACE, (wide := _widened(tensor)).numpy())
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
        self._run("Allgather", self._group.mpi.IN_PLACE, tensor.numpy())

    def broadcast(self, tensor: Tensor) -> None:
        self._run("Bcast", tensor.view(torch.uint8).numpy())

    def _run(self, operation: str, *arguments: Any) -> None:
        group = self._group
        with group.collective():
            if not group.crowded:
                getattr(group.world, operation)(*arguments)
                return
            # Sleep until all have come, then take turns on the cores to move the data.
            group.wait(group.world.Ibarrier())
            request = getattr(group.world, f"I{operation.lower()}")(*arguments)
            while not request.Test():
                os.sched_yield()


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
