"""Join the job that this process was started in."""

import functools
import os
import sys

from pretrain.parallel import launcher
from pretrain.parallel.group import Group


@functools.cache
def connect() -> Group:
    """The job's group, made on the first call. A program that has set up `torch.distributed` keeps its own."""
    found = launcher.detect()
    distributed = sys.modules.get("torch.distributed")
    adopted = distributed is not None and distributed.is_available() and distributed.is_initialized()
    if found.size == 1 and not adopted:
        return Group()
    if found.single_node and not adopted:
        launcher.keep_torch_to_loopback()
    needs_mpi = found.control == "mpi" and not adopted
    if needs_mpi and launcher.would_shadow_nccl_plugin(found):
        needs_mpi = not os.environ.keys() & {"MASTER_ADDR", "SLURM_STEP_NODELIST"}  # with either, gloo needs no MPI
        if needs_mpi and found.rank == 0:
            launcher.say(
                "warning: pip's MPICH hides the libraries of NCCL's network plugin, so NCCL may fall back to TCP: "
                "set MASTER_ADDR to the first node's name, and the ranks will not load MPI"
            )
    if needs_mpi:
        from pretrain.parallel.backends.mpi import MpiGroup

        return MpiGroup(found)
    from pretrain.parallel.backends.torch_distributed import TorchGroup

    return TorchGroup(found)
