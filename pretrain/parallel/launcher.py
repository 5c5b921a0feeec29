"""What started this process, read from the environment alone."""

import ctypes.util
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pretrain.privacy import without_secrets

OPEN_MPI, MPICH, SRUN, TORCHRUN = "Open MPI's mpirun", "MPICH's mpirun", "srun", "torchrun"
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


@dataclass(frozen=True)
class Launcher:
    name: str
    control: Literal["none", "mpi", "torch"]
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    single_node: bool = True
    libmpi: str | None = None  # the library that belongs to this launcher, where the mpich wheel's does not


def detect(env: Mapping[str, str] = os.environ) -> Launcher:
    """The innermost launcher wins: torchrun may run under srun or mpirun, and mpirun starts its proxies by srun."""

    def number(name: str, default: int = 0) -> int:
        return int(env.get(name) or default)

    def torch_style(name: str) -> Launcher:
        size = number("WORLD_SIZE", 1)
        single_node = number("LOCAL_WORLD_SIZE") == size or env.get("MASTER_ADDR") in ("127.0.0.1", "localhost")
        return Launcher(name, "torch", number("RANK"), size, number("LOCAL_RANK", number("RANK")), single_node)

    if "TORCHELASTIC_RUN_ID" in env:
        return torch_style(TORCHRUN)
    if size := number("OMPI_COMM_WORLD_SIZE"):
        library = "libmpi.40.dylib" if sys.platform == "darwin" else "libmpi.so.40"
        rank, local_rank = number("OMPI_COMM_WORLD_RANK"), number("OMPI_COMM_WORLD_LOCAL_RANK")
        single_node = number("OMPI_COMM_WORLD_LOCAL_SIZE") == size
        return Launcher(OPEN_MPI, "mpi", rank, size, local_rank, single_node, library)
    if "MPI_LOCALRANKID" in env and (size := number("PMI_SIZE")):
        rank, local_rank, single_node = number("PMI_RANK"), number("MPI_LOCALRANKID"), number("MPI_LOCALNRANKS") == size
        return Launcher(MPICH, "mpi", rank, size, local_rank, single_node, _site_mpich(env))
    if (size := number("SLURM_STEP_NUM_TASKS")) and not _typed_in_srun_shell(env):
        # MPICH speaks PMI-2. PMIx needs the site's own library, which only the user can name.
        has_mpi = "PMI_FD" in env or ("MPI4PY_LIBMPI" in env and ("PMIX_RANK" in env or "PMI_RANK" in env))
        rank, local_rank = number("SLURM_PROCID"), number("SLURM_LOCALID")
        single_node = number("SLURM_STEP_NUM_NODES") == 1
        return Launcher(SRUN, "mpi" if has_mpi else "torch", rank, size, local_rank, single_node, _site_mpich(env))
    if not size and (size := number("PMI_SIZE")):
        return Launcher("a PMI launcher", "mpi", number("PMI_RANK"), size, number("PMI_RANK"), False, _site_mpich(env))
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= env.keys():
        return torch_style("RANK and WORLD_SIZE")
    return Launcher("python", "none")


def _typed_in_srun_shell(env: Mapping[str, str]) -> bool:
    """The shell of `srun -n8 --pty bash` has the variables of eight tasks, but a command typed there runs alone."""
    return "SLURM_PTY_PORT" in env and env.get("SLURM_TASK_PID") != str(os.getpid()) and os.isatty(0)


def _site_mpich(env: Mapping[str, str]) -> str | None:
    """A loaded module's MPICH, MVAPICH or Intel MPI, which knows the site's network. The wheel would shadow it."""
    folders = filter(None, env.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    return next((str(path) for folder in folders if os.path.exists(path := Path(folder, "libmpi.so.12"))), None)


def would_shadow_nccl_plugin(found: Launcher, env: Mapping[str, str] = os.environ) -> bool:
    """Whether loading MPI could take the fast network from NCCL.

    pip's MPICH brings its own libfabric.so.1 and libucp.so.0. Once they are loaded, NCCL's plugin for EFA, Slingshot
    or UCX gets those in place of the site's, finds no device, and NCCL falls back to TCP.
    """
    if found.control != "mpi" or found.single_node or found.libmpi or "MPI4PY_LIBMPI" in env:
        return False
    if plugin := env.get("NCCL_NET_PLUGIN"):
        return plugin != "none"
    folders = filter(None, env.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    return any(os.path.exists(Path(each, "libnccl-net.so")) for each in folders) or bool(
        ctypes.util.find_library("nccl-net")
    )


def keep_torch_to_loopback() -> None:
    """Ranks on one node need no socket that another host can reach. Variables that the user has set are kept."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, _LOOPBACK)


@contextmanager
def mpi_on_shared_memory() -> Iterator[None]:
    """Keeps MPI off the network. The variables are set only while it starts, as NCCL's plugins read some too."""
    wanted = {
        "UCX_TLS": "self,sm",
        "OMPI_MCA_btl": "self,vader",
        "FI_TCP_IFACE": _LOOPBACK,
        "FI_SOCKETS_IFACE": _LOOPBACK,
    }
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def say(message: str) -> None:
    """One write, so that ranks' lines do not mix. It is safe in a signal handler, and when the launcher has gone."""
    try:
        os.write(2, f"{without_secrets(message)}\n".encode(errors="backslashreplace"))
    except OSError:
        return


def report_alone(message: str) -> None:
    """Print once a node for a job without a group. The first rank to exit ends the rest, so the others wait."""
    if detect().local_rank:
        time.sleep(5)
    else:
        say(message)
