"""The launcher, and the collectives that the run will depend on."""

import logging
import os
import time
from collections.abc import Callable

import torch

from pretrain.errors import UserError
from pretrain.parallel import Group, launcher
from pretrain.parallel.backends import nccl
from pretrain.parallel.transport import Transport
from pretrain.run.job import Job
from pretrain.units import counted, duration, size

log = logging.getLogger(__name__)


def describe_launch(group: Group) -> str:
    hosts = list(dict.fromkeys(group.hosts))
    named = ", ".join(hosts[:4]) + ", ..." * (len(hosts) > 4)
    return f"{launcher.detect().name}: {counted(group.size, 'rank')} on {counted(len(hosts), 'node')} ({named})"


def waste(job: Job) -> list[str]:
    """Hardware that the run would be given and leave idle, or lack."""
    group, settings, notes = job.group, job.plan.first.batch, []
    if group.size < (tasks := int(os.environ.get("SLURM_NTASKS", 1))):
        notes.append(
            f"Slurm has granted {tasks} tasks, but this command has {group.size}: start it with srun or mpirun"
        )
    if job.objective.device.type == "cuda" and group.local_size < (gpus := torch.cuda.device_count()):
        notes.append(f"{group.hosts[0]} has {gpus} GPUs but {counted(group.local_size, 'rank')}: start one for each")
    if group.crowded:
        notes.append("there are more ranks than cores, so they take turns: fewer would be as fast")
    if settings.global_batch_size < group.size:
        notes.append(f"--global-batch-size {settings.global_batch_size} leaves some of the {group.size} ranks no work")
    return notes


def try_collectives(job: Job, nccl_network: Callable[[], str | None]) -> str:
    """Collective. Checks each operation's result, then times the sum of a whole gradient."""
    group, buffers = job.group, job.trainer.buffers
    wrong = group.gather(wrong_collectives(buffers.transport, group, job.objective.device))
    for rank, names in enumerate(wrong):
        if names:
            raise UserError(
                f"{buffers.transport.name} gave a wrong {' and '.join(names)} on rank {rank} ({group.hosts[rank]}): "
                "the library or the network is faulty"
            )
    started = time.perf_counter()
    for bucket in buffers.buckets:
        buffers.transport.all_reduce(buffers.gradients[bucket])()  # zeros, which stay zeros
    buffers.gradients[0].item()  # waits for a GPU
    seconds = max(group.gather(time.perf_counter() - started))
    network = nccl_network()
    networks, fabrics = zip(*group.gather([network, nccl.unused_fabric(network)]), strict=True)
    if len(set(group.hosts)) > 1 and (slow := [rank for rank, fabric in enumerate(fabrics) if fabric]):
        log.warning(
            "NCCL uses TCP sockets for %s, though the node has %s: load your site's NCCL plugin, look at "
            "NCCL_IB_DISABLE and NCCL_NET, or set NCCL_DEBUG=INFO to see why",
            *(group.name(slow[:1]), fabrics[slow[0]]),
        )
    named = f" (network: {', '.join(dict.fromkeys(filter(None, networks)))})" if any(networks) else ""
    return (
        f"collectives over {buffers.transport.name}{named} are correct; "
        f"summing {size(buffers.gradients.nbytes)} of gradient takes {duration(seconds)}"
    )


def wrong_collectives(transport: Transport, group: Group, device: torch.device) -> list[str]:
    base = torch.arange(256 * group.size, dtype=torch.float32, device=device).view(group.size, -1) % 7 + 1
    factors = torch.arange(group.size, device=device)[:, None] % 5 + 1  # small whole numbers, so sums are exact
    summed, scattered, gathered, copied = (base * factors[group.rank] for _ in range(4))
    transport.all_reduce(summed.view(-1))()
    transport.reduce_scatter(scattered.view(-1))()
    transport.all_gather(gathered.view(-1))
    transport.broadcast(copied.view(-1))
    right = {
        "all-reduce": summed.equal(base * factors.sum()),
        "reduce-scatter": scattered[group.rank].equal(base[group.rank] * factors.sum()),
        "all-gather": gathered.equal(base * factors),
        "broadcast": copied.equal(base),
    }
    return [name for name, is_right in right.items() if not is_right]
