"""What started this process, read from the environment alone."""

import os
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal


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
        return int(env.get(name, default))

    def torch_style(name: str) -> Launcher:
        size = number("WORLD_SIZE", 1)
        single_node = number("LOCAL_WORLD_SIZE") == size
        return Launcher(name, "torch", number("RANK"), size, number("LOCAL_RANK"), single_node)

    if "TORCHELASTIC_RUN_ID" in env:
        return torch_style("torchrun")
    if size := number("OMPI_COMM_WORLD_SIZE"):
        library = "libmpi.40.dylib" if sys.platform == "darwin" else "libmpi.so.40"
        rank, local_rank = number("OMPI_COMM_WORLD_RANK"), number("OMPI_COMM_WORLD_LOCAL_RANK")
        single_node = number("OMPI_COMM_WORLD_LOCAL_SIZE") == size
        return Launcher("Open MPI's mpirun", "mpi", rank, size, local_rank, single_node, library)
    if "MPI_LOCALRANKID" in env and (size := number("PMI_SIZE")):
        rank, local_rank, single_node = number("PMI_RANK"), number("MPI_LOCALRANKID"), number("MPI_LOCALNRANKS") == size
        return Launcher("MPICH's mpirun", "mpi", rank, size, local_rank, single_node, _site_mpich(env))
    if size := number("SLURM_STEP_NUM_TASKS"):
        # MPICH speaks PMI-2. PMIx needs the site's own library, which only the user can name.
        has_mpi = "PMI_FD" in env or ("MPI4PY_LIBMPI" in env and ("PMIX_RANK" in env or "PMI_RANK" in env))
        rank, local_rank = number("SLURM_PROCID"), number("SLURM_LOCALID")
        single_node = number("SLURM_STEP_NUM_NODES") == 1
        return Launcher("srun", "mpi" if has_mpi else "torch", rank, size, local_rank, single_node, _site_mpich(env))
    if size := number("PMI_SIZE"):
        return Launcher("a PMI launcher", "mpi", number("PMI_RANK"), size, 0, False, _site_mpich(env))
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= env.keys():
        return torch_style("RANK and WORLD_SIZE")
    return Launcher("python", "none")


def _site_mpich(env: Mapping[str, str]) -> str | None:
    """A loaded module's MPICH, MVAPICH or Intel MPI, which knows the site's network. The wheel would shadow it."""
    folders = filter(None, env.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    return next((str(path) for folder in folders if os.path.exists(path := Path(folder, "libmpi.so.12"))), None)


def keep_to_loopback() -> None:
    """Ranks on one node need no socket that another host can reach. The user's own settings stand."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "FI_TCP_IFACE", "FI_SOCKETS_IFACE"):
        os.environ.setdefault(name, loopback)
    os.environ.setdefault("UCX_TLS", "self,sm")
    os.environ.setdefault("OMPI_MCA_btl", "^tcp")


def report_alone(message: str) -> None:
    """Print once for a job whose ranks cannot talk. The first rank to exit ends the rest, so the others linger."""
    if detect().rank:
        time.sleep(3)
    else:
        print(message, file=sys.stderr, flush=True)
