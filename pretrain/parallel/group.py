"""The ranks of a job, and collectives of small values between them."""

import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

import numpy as np
import psutil
from numpy.typing import NDArray

from pretrain.errors import UserError
from pretrain.os_errors import in_words
from pretrain.parallel.launcher import say

if TYPE_CHECKING:
    import torch

    from pretrain.parallel.transport import Transport

T = TypeVar("T")


class RankLost(UserError):
    """Another rank has gone, so no collective can follow."""


class Group:
    """A job of one process. Subclasses give the same calls across processes.

    Every method is collective: all ranks must call it, in the same order.
    """

    def __init__(self, rank: int = 0, size: int = 1, local_rank: int = 0, local_size: int = 1) -> None:
        self.rank, self.size, self.local_rank, self.local_size = rank, size, local_rank, local_size
        self.collectives = 0  # how many this rank has entered: the rank that stalls a job has the fewest
        self.waiting = False
        self.seconds_waited = 0.0
        self.stall_timeout = 600.0
        self.gpu_is_done: Callable[[], bool] = lambda: True  # whether it has run its part of the last step
        self.command_started: float | None = None  # on the monotonic clock, where the process is one command
        self.interrupt: Callable[[str], None] | None = None  # raises in a Python call that is the whole job
        self.ranks_on_gpu = 1  # how many ranks share this rank's GPU
        self._transports: dict[str, Transport] = {}
        self.crowded = True  # more ranks than cores, so a rank that waits must give its core away

        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
        host = socket.gethostname()
        places = self.gather([host, sorted(allowed), os.getpid()])
        sharers = sum(name == host and not allowed.isdisjoint(cpus) for name, cpus, _ in places)
        threads_per_core = max(1, (psutil.cpu_count() or 1) // (psutil.cpu_count(logical=False) or 1))
        self.hosts: list[str] = [name for name, _, _ in places]
        self.processes: list[tuple[str, int]] = [(name, pid) for name, _, pid in places]
        self.cores = len(allowed)
        self.threads = max(1, self.cores // threads_per_core // sharers)
        self.crowded = any(self.gather(sharers > self.cores))

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, on every rank."""
        with self.collective():
            return [json.loads(text) for text in self._gather(json.dumps(value).encode())]

    def sum(self, numbers: Sequence[float]) -> list[float]:
        """Element-wise sums in float64. They travel between hosts, so no GPU waits for them."""
        with self.collective():
            values = np.array(numbers, np.float64)
            self._sum(values)
            return [float(value) for value in values]

    def table(self, numbers: Sequence[float]) -> NDArray[np.float64]:
        """[ranks, numbers]: every rank's, on every rank."""
        with self.collective():
            rows = np.zeros((self.size, len(numbers)))
            rows[self.rank] = numbers
            self._sum(rows)
            return rows

    def barrier(self) -> None:
        self.sum([0])

    def each(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank and gather the results. Bad input on one rank is raised on all."""
        try:
            outcome: dict[str, Any] = {"result": work()}
        except RankLost:
            raise
        except (UserError, OSError) as error:
            if self.size == 1 and isinstance(error, UserError):
                raise
            outcome = {"error": in_words(error)}
        outcomes = self.gather(outcome)
        failed = [rank for rank, outcome in enumerate(outcomes) if "error" in outcome]
        if failed:
            where = f" (rank {failed[0]} on {self.hosts[failed[0]]})" if failed[0] else ""
            raise UserError(outcomes[failed[0]]["error"] + where)
        return [outcome["result"] for outcome in outcomes]

    def build(self, make: Callable[[], T]) -> T:
        """Each rank makes its own object. Bad input on one rank is raised on all."""
        made: list[T] = []
        self.each(lambda: made.append(make()))
        return made[0]

    def on_root(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone and share its result or its error."""
        return cast(T, self.each(work if self.rank == 0 else lambda: None)[0])

    @contextmanager
    def collective(self) -> Iterator[None]:
        """Counts a collective and the time spent waiting in it, for the watchdog and the step timer."""
        self.collectives += 1
        self.waiting, started = True, time.perf_counter()
        try:
            yield
        finally:
            self.waiting = False
            self.seconds_waited += time.perf_counter() - started

    @contextmanager
    def deadline(self, seconds: float, message: str, code: int = 1) -> Iterator[None]:
        """Not collective. Ends the job if the block hangs, even inside a library where no signal handler can run."""
        passed = threading.Event()

        def watch() -> None:
            # Counts waits, not clock time, so that a suspended job does not time out. Rank 0 times out first.
            if not any(passed.wait(0.1) for _ in range(round(10 * seconds) + 30 * bool(self.rank))):
                self.give_up(message, code)

        thread = threading.Thread(target=watch, name="deadline", daemon=True)
        thread.start()
        try:
            yield
        finally:
            passed.set()
            thread.join()

    @contextmanager
    def first_exchange(self, what: str) -> Iterator[None]:
        """For collectives at start-up. All ranks enter together, so a long wait inside can only be a hang."""
        self.barrier()
        message = (
            f"error: {what} has not finished in {self.stall_timeout:g} s (--stall-timeout), though every rank has "
            "entered it: the ranks cannot reach each other. Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to an "
            "interface that joins all nodes; NCCL_DEBUG=INFO shows the one in use"
        )
        with self.deadline(self.stall_timeout, message):
            yield

    def transport(self, device: "torch.device") -> "Transport":
        """The transport for large tensors on `device`. NCCL connects at its first collective, so one is run."""
        import torch

        if device.type not in self._transports:
            with self.first_exchange(f"the first collective between the {'GPU' if device.type == 'cuda' else 'rank'}s"):
                transport, probe = self._connect(device), torch.zeros(self.size, device=device)
                transport.all_reduce(probe)()
                probe.tolist()
            self._transports[device.type] = transport
        return self._transports[device.type]

    def broadcast_weights(self, tensors: Sequence["torch.Tensor"]) -> None:
        """Give every rank the values of rank 0's contiguous tensors."""
        transport = self.transport(tensors[0].device)
        with self.first_exchange(f"the first broadcast of the weights over {transport.name}"):
            for tensor in tensors:
                transport.broadcast(tensor.detach().view(-1))
            tensors[-1].flatten()[:1].tolist()  # waits for a GPU

    def name(self, ranks: Sequence[int]) -> str:
        """Not collective. Such as "rank 3 on node-1"."""
        named = ", ".join(f"rank {rank} on {self.hosts[rank]}" for rank in ranks[:8])
        return named + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")

    def all_fail_within(self, seconds: float) -> bool:
        """After an error: did every rank meet one too? Not collective, as the others may be anywhere."""
        return True

    def give_up(self, message: str, code: int = 1) -> None:
        """Not collective. Ends the job from a thread that watches it. A Python call on one rank raises instead."""
        say(f"pretrain: {message}")
        if self.interrupt is None:
            self.abort(code)
        self.interrupt(message.removeprefix("error: "))

    def abort(self, code: int) -> NoReturn:
        """End the whole job from one rank."""
        os._exit(code)

    def close(self) -> None:
        """Leave the job together."""

    def _connect(self, device: "torch.device") -> "Transport":
        from pretrain.parallel.transport import Transport

        return Transport()

    def _gather(self, message: bytes) -> list[bytes]:
        return [message]

    def _sum(self, values: NDArray[np.float64]) -> None:
        """In place."""
