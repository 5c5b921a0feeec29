"""A `Group` and a `Transport` over `torch.distributed`: NCCL between GPUs, gloo between CPUs."""

import contextlib
import os
import re
import socket
import subprocess
import time
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch._C._distributed_c10d import TCPStore

from pretrain.errors import UserError
from pretrain.parallel.group import Group, RankLost
from pretrain.parallel.launcher import SRUN, TORCHRUN, Launcher
from pretrain.parallel.transport import Transport, Wait

_RENDEZVOUS_TIMEOUT = timedelta(minutes=10)
_COLLECTIVE_TIMEOUT = timedelta(days=7)  # tokenizing may take hours; the run's watchdog detects stalls
# torch 2.13 renamed these two.
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


def listen(single_node: bool, port: int) -> socket.socket:
    """The store's socket. By default the store listens on every interface."""
    try:
        return socket.create_server(("127.0.0.1" if single_node else "", port), backlog=socket.SOMAXCONN)
    except OSError as error:
        raise UserError(f"cannot listen on port {port} ({error.strerror}): set MASTER_PORT to a free one") from error


def start(host: str, port: int, listener: socket.socket | None, rank: int, size: int) -> None:
    try:
        descriptor = listener.detach() if listener else None
        store = TCPStore(host, port, size, rank == 0, _RENDEZVOUS_TIMEOUT, master_listen_fd=descriptor)
        _choose_interface(store, host, rank, size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_COLLECTIVE_TIMEOUT)
    except dist.DistError as error:
        raise UserError(
            f"the {size} ranks did not all reach {host}:{port} ({str(error).splitlines()[0]}); "
            "set MASTER_ADDR to an address of the first node that the others can reach"
        ) from error


def _choose_interface(store: TCPStore, host: str, rank: int, size: int) -> None:
    """gloo listens where the node's name points, which on Debian and Ubuntu is often 127.0.1.1."""

    def outward(name: str) -> str:
        with contextlib.suppress(OSError):
            return "" if (address := socket.gethostbyname(name)).startswith("127.") else address
        return ""

    store.set(f"pretrain/first-node/{rank}", outward(host))
    if "GLOO_SOCKET_IFNAME" in os.environ or outward(socket.gethostname()):
        return
    seen = (store.get(f"pretrain/first-node/{other}").decode() for other in reversed(range(size)))
    if first_node := next(filter(None, seen), None):
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((first_node, store.port))  # sends nothing: it only looks up the route
            for name, addresses in psutil.net_if_addrs().items():
                if any(each.address == probe.getsockname()[0] for each in addresses):
                    os.environ["GLOO_SOCKET_IFNAME"] = name


@contextlib.contextmanager
def _detect_lost_rank() -> Iterator[None]:
    """When a rank dies, gloo raises on all the others. Their tracebacks would hide the launcher's report of it."""
    try:
        yield
    except RuntimeError as error:
        if not re.search("(closed|reset) by peer|Broken pipe", str(error)):
            raise
        raise RankLost("another rank has died: see the lines around this one for which") from error


def is_started() -> bool:
    return dist.is_initialized()


def stop() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _new_group(backend: str) -> Callable[[], Any]:
    """A weak reference, so that `stop` frees the group and joins its threads.

    A gloo thread that frees a tensor while Python exits aborts the process. The default group is left idle for that
    reason too: torch's own modules keep it alive.
    """
    return weakref.ref(dist.new_group(backend=backend, timeout=_COLLECTIVE_TIMEOUT))


class TorchGroup(Group):
    def __init__(self, launcher: Launcher) -> None:
        if not dist.is_initialized() and launcher.name == TORCHRUN:
            dist.init_process_group("gloo", timeout=_COLLECTIVE_TIMEOUT)
        elif not dist.is_initialized():
            by_slurm = launcher.name == SRUN or "MASTER_ADDR" not in os.environ
            host, port = _slurm_address(launcher.single_node) if by_slurm else _given_address()
            listener = listen(launcher.single_node, port) if launcher.rank == 0 else None
            start("127.0.0.1" if launcher.single_node else host, port, listener, launcher.rank, launcher.size)
        self._control = _new_group("gloo")
        super().__init__(dist.get_rank(), dist.get_world_size())
        node = os.environ.get("SLURM_NODEID") if launcher.name == SRUN else None
        nodes = self.gather([self.hosts[self.rank], node])
        self.local_rank, self.local_size = nodes[: self.rank].count(nodes[self.rank]), nodes.count(nodes[self.rank])

    def _connect(self, device: torch.device) -> Transport:
        return TorchTransport(self, device)

    def all_fail_within(self, seconds: float) -> bool:
        store = dist.distributed_c10d._get_default_store()
        key = f"pretrain/failed/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        deadline = time.monotonic() + seconds
        try:
            count = store.add(key, 1)
            while count < self.size and time.monotonic() < deadline:
                time.sleep(0.02)
                count = store.add(key, 0)
        except dist.DistError:  # the rank that held the store has gone
            return False
        return count >= self.size

    def close(self) -> None:
        self.barrier()
        stop()

    def _gather(self, message: bytes) -> list[bytes]:
        lengths = self.table([len(message)]).astype(int).flatten().tolist()
        mine = torch.frombuffer(bytearray(message.ljust(max(lengths))), dtype=torch.uint8)
        rows = [torch.empty_like(mine) for _ in lengths]
        with _detect_lost_rank():
            dist.all_gather(rows, mine, group=self._control())
        return [row[:length].numpy().tobytes() for row, length in zip(rows, lengths, strict=True)]

    def _sum(self, values: NDArray[np.float64]) -> None:
        with _detect_lost_rank():
            dist.all_reduce(torch.from_numpy(values), group=self._control())


class TorchTransport(Transport):
    overlaps = True

    def __init__(self, group: Group, device: torch.device) -> None:
        self._group = group
        self.name = "nccl" if device.type == "cuda" else "gloo"
        self._ranks = _new_group(self.name)

    def all_reduce(self, tensor: Tensor) -> Wait:
        return self._waiter(dist.all_reduce(tensor, group=self._ranks(), async_op=True))

    def reduce_scatter(self, tensor: Tensor) -> Wait:
        return self._waiter(_reduce_scatter(self._part(tensor), tensor, group=self._ranks(), async_op=True))

    def all_gather(self, tensor: Tensor) -> None:
        with self._group.collective(), _detect_lost_rank():
            _all_gather(tensor, self._part(tensor), group=self._ranks())

    def broadcast(self, tensor: Tensor) -> None:
        with self._group.collective(), _detect_lost_rank():
            dist.broadcast(tensor, 0, group=self._ranks())

    def _part(self, tensor: Tensor) -> Tensor:
        return tensor.chunk(self._group.size)[self._group.rank]

    def _waiter(self, work: Any) -> Wait:
        def wait() -> None:
            with self._group.collective(), _detect_lost_rank():
                work.wait()

        return wait


def _given_address() -> tuple[str, int]:
    return os.environ["MASTER_ADDR"], int(os.environ.get("MASTER_PORT", 29500))


def _slurm_address(single_node: bool) -> tuple[str, int]:
    """Where the ranks of this job step meet. Each rank works it out alone, so it must follow from the step."""
    step = int(os.environ["SLURM_JOB_ID"]) * 31 + int(os.environ.get("SLURM_STEP_ID", 0))
    port = int(os.environ.get("MASTER_PORT", 20000 + step % 10000))  # below the ports that the kernel hands out
    if single_node:
        return "127.0.0.1", port
    if host := os.environ.get("MASTER_ADDR"):
        return host, port

    def scontrol(*words: str) -> str:
        return subprocess.run(["scontrol", "show", *words], check=True, capture_output=True, text=True).stdout

    try:
        first = scontrol("hostnames", os.environ["SLURM_STEP_NODELIST"]).split()[0]
        address = re.search(r"NodeAddr=(\S+)", scontrol("node", first))
    except (OSError, subprocess.CalledProcessError) as error:
        raise UserError(f"cannot ask Slurm for the first node's address ({error}): set MASTER_ADDR") from error
    return (address[1] if address else first), port
