"""Each rank's share of the hardware."""

import ctypes
import logging
import os
import platform

import torch

from pretrain.errors import UserError
from pretrain.parallel.gpu_support import why_none_visible, why_unusable
from pretrain.parallel.group import Group

log = logging.getLogger(__name__)


def take_device(wanted: str, group: Group, *, share: bool = False, cpu_if_too_few: bool = False) -> torch.device:
    """Collective. This rank's GPU, or its share of the cores. `wanted` is auto, cpu or cuda."""
    torch.set_num_threads(_threads(group))
    _warn_of_binding(group)
    device = None if wanted == "cpu" else _take_gpu(wanted, group, share, cpu_if_too_few and wanted == "auto")
    if device is None:
        _keep_freed_memory()
        _keep_few_onednn_programs()
        # If several threads make MKL's first call of this kind at once, some can take a less exact kernel.
        torch.ones(8).cos().sin().abs().sqrt().log().exp().tanh().erf()
    return device or torch.device("cpu")


def _take_gpu(wanted: str, group: Group, share: bool, cpu_if_too_few: bool) -> torch.device | None:
    visible = group.gather(torch.cuda.device_count())
    if not all(visible):
        rank = visible.index(0)
        reason = group.gather(why_none_visible())[rank]
        if wanted == "cuda" or any(visible):
            raise UserError(f"{group.name([rank])} sees no GPU: {reason or 'give it one, or pass --device cpu'}")
        if reason:
            log.warning("%s", reason)
        return None

    index = group.local_rank % visible[group.rank]  # a scheduler may show each task only its own GPU, as number 0
    for rank, problem in enumerate(group.gather(why_unusable(index))):
        if problem:
            raise UserError(f"on {group.hosts[rank]}, {problem}")
    gpus = group.gather(str(torch.cuda.get_device_properties(index).uuid))
    sharing = [(gpus.index(gpu), rank) for rank, gpu in enumerate(gpus) if gpus.index(gpu) != rank]
    if sharing and not share:
        if cpu_if_too_few:
            log.info(
                "There are fewer GPUs (%d) than ranks (%d), so the demo runs on the CPU. --share-gpus runs it on them",
                *(len(set(gpus)), group.size),
            )
            return None
        raise UserError(
            f"ranks {sharing[0][0]} and {sharing[0][1]} would share one GPU on {group.hosts[sharing[0][1]]}: "
            "start one rank per GPU, pass --device cpu, or rehearse with --share-gpus"
        )
    if sharing:
        log.warning(
            "%d ranks take turns on %s: --share-gpus is for checking correctness, not for speed",
            *(group.size, "one GPU" if len(set(gpus)) == 1 else f"{len(set(gpus))} GPUs"),
        )
        # NCCL refuses two ranks on one GPU of one host. Ranks that it takes for separate hosts use sockets.
        os.environ["NCCL_HOSTID"] = f"{group.hosts[group.rank]}-rank-{group.rank}"
    elif visible[group.rank] < group.local_size:
        log.warning(
            "each rank sees only its own GPU, which can crash NCCL or keep it from its direct links: "
            "ask Slurm for --gpus-per-node, or give srun --gpu-bind=none"
        )
    group.ranks_on_gpu = gpus.count(gpus[group.rank])
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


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


def _keep_few_onednn_programs() -> None:
    """oneDNN compiles a program for each shape of a bf16 product, and both it and torch keep 1,024. Most steps bring
    new shapes, so those would take gigabytes, and fragment the heap further with every step."""
    for capacity in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(capacity, "64")
