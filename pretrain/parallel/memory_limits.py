"""How much memory the ranks of one node may use between them."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

Limit = tuple[float, str]  # bytes, and what sets them
_LEAST = 128 << 20  # Python and torch alone take more, so a lower limit is evidently not enforced


def node_limit(held: float) -> Limit:
    """The lowest limit. `held` is what the ranks already have, which the kernel no longer counts as available."""
    free = (psutil.virtual_memory().available + held, "free memory")
    # Where memory is not scheduled, Slurm gives each node 1 MiB.
    granted = [each for each in slurm_limits(os.environ) if each[0] > _LEAST]
    return min([free, *granted, *cgroup_limits()])


def slurm_limits(env: Mapping[str, str]) -> Iterator[Limit]:
    """Not every cluster enforces them with cgroups. All are in MiB, and 0 means the whole node."""
    counts = {"NODE": "1", "CPU": env.get("SLURM_CPUS_ON_NODE", ""), "GPU": env.get("SLURM_GPUS_ON_NODE", "")}
    for unit, count in counts.items():
        each = env.get(f"SLURM_MEM_PER_{unit}", "")
        if each.isdigit() and count.isdigit() and (total := int(each) * int(count) << 20):
            yield total, "Slurm's --mem" + ("" if unit == "NODE" else f"-per-{unit.lower()}")


def cgroup_limits(
    membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")
) -> Iterator[Limit]:
    """Of this process's group and of every group above it, in cgroups v1 and v2."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, name = (mount / "memory", "memory.limit_in_bytes") if controllers else (mount, "memory.max")
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # a container sees only its own group; "max" is no limit
                yield int((root / folder / name).read_text()), "the cgroup's limit"
