"""NCCL's rules, over gloo."""

import os
import socket
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.gpu.simulated.device import on_gpu, on_the_host, tensors_in


def replacements(gpu):
    groups, new_group = [], dist.new_group

    def new_nccl_group(*args, backend=None, **kwargs):
        if backend != "nccl":
            return new_group(*args, backend=backend, **kwargs)
        groups.append(group := new_group(*args, backend="gloo", **kwargs))
        place = os.environ.get("NCCL_HOSTID", socket.gethostname()), torch.cuda.get_device_properties().uuid
        with on_the_host():
            dist.all_gather_object(places := [None] * group.size(), place, group)
        if len(set(places)) < len(places):
            raise RuntimeError("NCCL error: Duplicate GPU detected")
        return group

    def collective(function, *args, group=None, async_op=False, **kwargs):
        """The first argument takes the result. It does so only when it is waited for."""
        if group not in groups:
            return function(*args, group=group, async_op=async_op, **kwargs)
        tensors = list(tensors_in(args))
        if not all(on_gpu(each) and each.is_contiguous() for each in tensors):
            raise RuntimeError("NCCL takes contiguous CUDA tensors")
        if gpu.thread.graph:
            raise RuntimeError("a collective was captured, and would run at every replay")
        gpu.counts["collectives"] += 1
        with on_the_host():
            sent, copies = ([each.clone() for each in tensors] for _ in range(2))
            work = function(*copies, *args[len(tensors) :], group=group, async_op=True, **kwargs)

        def wait():
            with on_the_host():
                work.wait()
                if not all(a.view(torch.uint8).equal(b.view(torch.uint8)) for a, b in zip(tensors, sent, strict=True)):
                    raise RuntimeError("a tensor was written while NCCL was reading it")
                tensors[0].copy_(copies[0])

        return SimpleNamespace(wait=wait) if async_op else wait()

    yield dist, "new_group", new_nccl_group
    for name in ("all_reduce", "broadcast", "all_gather_single", "reduce_scatter_single"):
        yield dist, name, partial(collective, getattr(dist, name))
