"""Memory, from real steps on ever larger micro-batches. No step is tried that the ones before say would not fit."""

import contextlib
import ctypes
import platform
import resource
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from pretrain.errors import UserError
from pretrain.parallel.memory_limits import node_limit
from pretrain.run.job import Job
from pretrain.units import counted, size

_USABLE = 0.9  # of a limit, when advising a size: a long run fragments its memory
_MEASURABLE = 48 << 20  # growth that stands clear of the allocator's own steps
_MOST_TOKENS = 16_384  # in a micro-batch that is tried only to measure that
_AHEAD_BYTES = 4 * 27  # for each token of a step: four steps' batches exist at once, in int64


class Pool(NamedTuple):
    """One GPU, or one node's memory, which its ranks share."""

    name: str
    need: float
    per_sample: float
    limit: float
    set_by: str


@dataclass(frozen=True)
class Memory:
    """The peaks with micro-batches of `samples` samples of full length."""

    samples: int
    host: list[float]  # each rank's resident set
    device: list[float]  # each rank's GPU, or empty
    pools: list[Pool]

    @property
    def tightest(self) -> Pool:
        return max(self.pools, key=lambda pool: pool.need / pool.limit)

    @property
    def largest(self) -> int:
        """The largest micro-batch that fits, with room to spare."""
        spare = ((_USABLE * pool.limit - pool.need) / pool.per_sample for pool in self.pools if pool.per_sample)
        return max(0, int(self.samples + min(spare, default=0)))

    def require_fit(self) -> None:
        pool = self.tightest
        if pool.need <= pool.limit:
            return
        remedy = "ask for more memory, start fewer ranks on a node, or add --zero"
        if 0 < self.largest < self.samples:
            remedy = f"pass --micro-batch-size {self.largest}, or add --activation-checkpointing"
        raise UserError(
            f"with micro-batches of {counted(self.samples, 'sample')} the run needs {size(pool.need)} on {pool.name}, "
            f"but {pool.set_by} is {size(pool.limit)}: {remedy}"
        )


class Gauge:
    """Make it once everything that lasts is allocated. Every method is collective."""

    def __init__(self, job: Job) -> None:
        self._job, self._on_gpu = job, job.objective.device.type == "cuda"
        self._probes: list[tuple[int, float]] = []  # tokens in a micro-batch, and the peak where they are computed
        self._per_token = self._growth = 0.0
        self.warm_up_seconds = 0.0  # what the first step takes beyond the others, compiling for one
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)  # what tokenizing has freed would hide the first activations
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()

    def grow(self) -> Memory:
        """Up to the planned micro-batch, or as far as is safe."""
        planned, samples = self._job.micro_batch_size, 1
        first, again = self._probe(1), self._probe(1)
        self.warm_up_seconds = max(0.0, first - again)
        self._at(1).require_fit()
        while samples < planned and (following := self._safe(min(4 * samples, planned))) > samples:
            self._probe(samples := following)
        return self._at(planned)

    def settled(self) -> Memory:
        """After whole steps, an evaluation and a save. Small plans are then outgrown, to see what a sample costs."""
        job = self._job
        samples, peak = job.micro_batch_size, self._peak()
        full = samples * job.phase.data.max_seq_length
        peak = max(peak, self._probes[-1][1] + (full - self._probes[-1][0]) * self._per_token)
        host = _peak_resident() if self._on_gpu else peak
        while samples * job.phase.data.max_seq_length < _MOST_TOKENS and self._is_blurred():
            if (following := self._safe(2 * samples)) < 2 * samples:
                break
            self._probe(samples := following)
        return self._memory(job.micro_batch_size, peak, host)

    def _is_blurred(self) -> bool:
        return bool(min(self._job.group.gather(self._growth)) < _MEASURABLE)

    def _safe(self, samples: int) -> int:
        memory = self._at(samples)
        return min(samples, memory.largest) if any(pool.per_sample for pool in memory.pools) else samples

    def _at(self, samples: int) -> Memory:
        tokens, peak = self._probes[-1]
        peak += max(0, samples * self._job.phase.data.max_seq_length - tokens) * self._per_token
        return self._memory(samples, peak, _peak_resident() if self._on_gpu else peak)

    def _memory(self, samples: int, peak: float, host: float) -> Memory:
        """`peak` is of the device that computes, and `host` of this process."""
        group, settings = self._job.group, self._job.phase.data
        name, per_sample = group.hosts[group.rank], self._per_token * settings.max_seq_length
        host += _AHEAD_BYTES * self._job.largest_batch / group.size * settings.max_seq_length
        now = psutil.Process().memory_info()
        shared = getattr(now, "shared", 0)  # libraries and the mapped corpus, which a node holds once
        ranks = group.table([host, host - shared, now.rss - shared, 0 if self._on_gpu else per_sample])
        _, need, held, growth = ranks[[each == name for each in group.hosts]].sum(axis=0).tolist()
        pools = [Pool(name, need + shared, growth, *node_limit(held + shared))]
        if self._on_gpu:
            total = torch.cuda.mem_get_info()[1]
            pools.append(Pool(f"the GPU of rank {group.rank}", peak, per_sample, total, "its memory"))
        everyone = [[Pool(*pool) for pool in each] for each in group.gather(pools)]
        device = [each[1].need for each in everyone if self._on_gpu]
        return Memory(samples, ranks[:, 0].tolist(), device, [pool for each in everyone for pool in each])

    def _probe(self, samples: int) -> float:
        """Returns the seconds that the step took."""
        job = self._job
        batches, started = job.batches(job.phase.first_step, samples * job.group.size, 1), time.perf_counter()
        job.trainer.step(job.weigh(batches))
        tokens, peak = batches[0].tokens, self._peak()
        # The smallest steps also pay for whatever is allocated once, so the slope is taken as late as possible.
        if samples > 1 and (earlier := [each for each in self._probes[1:] if 1.8 * each[0] <= tokens]):
            self._growth = max(0, peak - earlier[-1][1])
            self._per_token = self._growth / (tokens - earlier[-1][0])
        self._probes.append((tokens, peak))
        return time.perf_counter() - started

    def _peak(self) -> float:
        return _peak_on_gpu() if self._on_gpu else _peak_resident()


def _peak_resident() -> float:
    with contextlib.suppress(OSError, IndexError):  # getrusage keeps the peak of the process that started this one
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _peak_on_gpu() -> float:
    """Torch's tensors at their most, and what CUDA, NCCL and other processes hold."""
    free, total = torch.cuda.mem_get_info()
    return torch.cuda.max_memory_allocated() + total - free - torch.cuda.memory_reserved()
