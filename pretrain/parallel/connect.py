"""Join the job that this process was started in."""

import functools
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
    if found.control == "mpi" and not adopted:
        from pretrain.parallel.mpi import MpiGroup

        return MpiGroup(found)
    from pretrain.parallel.distributed import TorchGroup

    return TorchGroup(found)
