"""Each rank's share of the hardware."""

import ctypes
import logging
import os
import platform

import torch

from pretrain.errors import UserError
from pretrain.parallel.group import Group

log = logging.getLogger(__name__)


def take_device(wanted: str, group: Group) -> torch.device:
    """This rank's GPU, or its share of the cores. `wanted` is auto, cpu or cuda."""
    torch.set_num_threads(_threads(group))
    _warn_of_binding(group)
    visible = group.gather(0 if wanted == "cpu" else torch.cuda.device_count())
    if wanted != "cuda" and not any(visible):
        _keep_freed_memory()
        return torch.device("cpu")
    if not all(visible):
        rank = visible.index(0)
        raise UserError(f"rank {rank} on {group.hosts[rank]} sees no GPU: give it one, or pass --device cpu")
    index = group.local_rank % visible[group.rank]  # a scheduler may show each task only its own GPU, as number 0
    refuse_shared_gpus(group.gather(str(torch.cuda.get_device_properties(index).uuid)), group.hosts)
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def refuse_shared_gpus(gpus: list[str], hosts: list[str]) -> None:
    for rank, gpu in enumerate(gpus):
        if (first := gpus.index(gpu)) != rank:
            raise UserError(
                f"ranks {first} and {rank} would share one GPU on {hosts[rank]}: start one rank per GPU, "
                "or pass --device cpu"
            )


def _threads(group: Group) -> int:
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    by_torchrun = chosen == "1" and "TORCHELASTIC_RUN_ID" in os.environ  # its default, not the user's choice
    return max(1, int(chosen)) if chosen.isdigit() and not by_torchrun else group.threads


def _warn_of_binding(group: Group) -> None:
    """Unless told otherwise, Open MPI ties each of one or two ranks to a single core."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ and hasattr(os, "sched_getaffinity"):
        used, offered = group.cores * group.local_size, len(os.sched_getaffinity(os.getppid()))
        if 2 * used <= offered:
            log.warning("mpirun has bound the ranks to %d of %d cores: give it --bind-to none", used, offered)


def _keep_freed_memory() -> None:
    """glibc gives big blocks back to the kernel, and every step would pay again to fault its activations in."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 << 20)  # the most that glibc accepts
        libc.mallopt(trim_threshold, 2**31 - 1)
