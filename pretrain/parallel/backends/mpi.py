"""A `Group` over MPI."""

import atexit
import contextlib
import functools
import importlib
import os
import re
import signal
import socket
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from pretrain.errors import UserError
from pretrain.parallel.group import Group
from pretrain.parallel.launcher import MPICH, OPEN_MPI, Launcher, mpi_on_shared_memory

if TYPE_CHECKING:
    import torch

    from pretrain.parallel.transport import Transport

_FIX = (
    "use the mpirun that was installed beside this Python, or set MPI4PY_LIBMPI to the launcher's own libmpi "
    "(for Open MPI, libmpi.so.40)"
)


def _start_mpi(launcher: Launcher) -> Any:
    """The `mpi4py.MPI` module, started. A library that does not belong to the launcher is refused."""
    if launcher.libmpi:
        os.environ.setdefault("MPI4PY_LIBMPI", launcher.libmpi)
    with mpi_on_shared_memory() if launcher.single_node else contextlib.nullcontext():
        try:
            importlib.import_module("mpi4py").rc(initialize=False, finalize=True)
            with warnings.catch_warnings(action="ignore"):  # mpi4py would warn of a mismatch on every rank
                mpi = importlib.import_module("mpi4py.MPI")
        except (ImportError, RuntimeError) as error:
            reason = " ".join(str(error).split())
            raise UserError(f"cannot load an MPI library for {launcher.name} ({reason}): {_FIX}") from error
        library = " ".join(re.split(r"[,\n\0]", mpi.Get_library_version())[0].split())
        # Checked before MPI starts, which would end the process with an internal error.
        foreign = library.startswith(
            {OPEN_MPI: ("MPICH", "MVAPICH", "Intel"), MPICH: ("Open MPI",)}.get(launcher.name, ())
        )
        if not foreign and not mpi.Is_initialized():
            mpi.Init_thread()
    if foreign or mpi.COMM_WORLD.size != launcher.size:
        raise UserError(
            f"{launcher.name} started {launcher.size} ranks, but the MPI library ({library}) does not belong to it, "
            f"so each would train alone as rank 0: {_FIX}"
        )
    return mpi


def _start_death_reporter(rank: int) -> Callable[[], object]:
    """Starts a shell that prints this rank's name if it dies before the returned function is called.

    MPICH's mpirun kills the other ranks the moment one's socket closes, and then often blames one of those. The shell
    holds the socket open until it has printed, and the others' shells are killed with their ranks.
    """
    message = f"pretrain: error: rank {rank} on {socket.gethostname()} (process {os.getpid()}) has died"
    script = 'trap "" USR1 USR2 TERM INT HUP XCPU; read -r _ || printf "%s\\n" "$1" >&2'
    command, keep = ["/bin/sh", "-c", script, "reporter", message], [int(os.environ["PMI_FD"])]
    reporter = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=keep)
    stop = functools.cache(lambda: reporter.communicate(b"\n"))
    atexit.register(stop)
    return stop


class MpiGroup(Group):
    def __init__(self, launcher: Launcher) -> None:
        self.mpi = _start_mpi(launcher)
        world = self.mpi.COMM_WORLD
        needs_reporter = launcher.name == MPICH and "PMI_FD" in os.environ
        self._stop_reporter = _start_death_reporter(world.rank) if needs_reporter else lambda: None
        self.world, self._failures = world.Dup(), world.Dup()
        node = world.Split_type(self.mpi.COMM_TYPE_SHARED, key=world.rank)
        super().__init__(world.rank, world.size, node.rank, node.size)
        # Without this, an exception leaves the rank waiting in MPI_Finalize and the others waiting for the rank.
        self._previous_hook, sys.excepthook = sys.excepthook, self._abort_on_exception

    def wait(self, request: Any, limit: float = float("inf")) -> bool:
        """Wait for other ranks. MPI's own wait busy-polls, which would take the core from a rank that has work."""
        started = time.monotonic()
        while not request.Test():
            waited = time.monotonic() - started
            if waited > limit:
                return False
            if self.crowded or waited > 0.02:
                time.sleep(min(0.01, 1e-4 + waited / 100))
        return True

    def _connect(self, device: "torch.device") -> "Transport":
        from pretrain.parallel.backends import torch_distributed
        from pretrain.parallel.backends.mpi_transport import MpiTransport

        if device.type == "cpu" and os.environ.get("PRETRAIN_CPU_BACKEND") != "gloo":
            return MpiTransport(self, self.mpi, self.world, self.wait)
        if not torch_distributed.is_started():
            single_node = self.local_size == self.size
            listener = torch_distributed.listen(single_node, 0) if self.rank == 0 else None
            host = "127.0.0.1" if single_node else os.environ.get("MASTER_ADDR", socket.gethostname())
            host, port = self.gather([host, listener.getsockname()[1] if listener else 0])[0]
            torch_distributed.start(host, port, listener, self.rank, self.size)
        return torch_distributed.TorchTransport(self, device)

    def all_fail_within(self, seconds: float) -> bool:
        return self.wait(self._failures.Ibarrier(), seconds)

    def abort(self, code: int) -> NoReturn:
        signal.alarm(10)  # in case MPI itself is what is stuck
        self._stop_reporter()
        time.sleep(0.2)  # the launcher drops output that it has not forwarded yet
        self.mpi.COMM_WORLD.Abort(code)
        os._exit(code)

    def close(self) -> None:
        self.barrier()  # a launcher ends the other ranks as soon as one exits with a code
        if module := sys.modules.get("pretrain.parallel.backends.torch_distributed"):
            module.stop()
        self._stop_reporter()
        self.mpi.Finalize()

    def _abort_on_exception(self, *exception: Any) -> None:
        self._previous_hook(*exception)
        self.abort(1)

    def _gather(self, message: bytes) -> list[bytes]:
        lengths = np.zeros(self.size, np.int64)
        mine = np.array([len(message)], np.int64)
        self.wait(self.world.Iallgather(mine, lengths))
        joined = bytearray(int(lengths.sum()))
        self.wait(self.world.Iallgatherv(message, [joined, lengths.tolist()]))
        return [bytes(joined[end - length : end]) for length, end in zip(lengths, lengths.cumsum(), strict=True)]

    def _sum(self, values: NDArray[np.float64]) -> None:
        self.wait(self.world.Iallreduce(self.mpi.IN_PLACE, values))
