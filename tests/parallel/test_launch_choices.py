"""What a rank concludes from its environment, for the set-ups that no test machine has."""

import os
from types import SimpleNamespace

import pytest
import torch

from pretrain.errors import UserError
from pretrain.parallel import devices
from pretrain.parallel.launcher import MPICH, OPEN_MPI, SRUN, TORCHRUN, detect

STEP = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "2", "SLURM_PROCID": "3", "SLURM_LOCALID": "1"}
HYDRA = {"PMI_SIZE": "16", "PMI_RANK": "9", "MPI_LOCALRANKID": "5", "MPI_LOCALNRANKS": "8", "PMI_FD": "6"}
ORTE = {"OMPI_COMM_WORLD_SIZE": "16", "OMPI_COMM_WORLD_RANK": "9", "OMPI_COMM_WORLD_LOCAL_RANK": "5"}
ELASTIC = {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "16", "RANK": "9", "LOCAL_RANK": "5"}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"SLURM_JOB_ID": "1", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, ("python", "none", 0, 1, 0)),
        (STEP, (SRUN, "torch", 3, 4, 1)),
        (STEP | {"PMI_FD": "6", "PMI_SIZE": "4"}, (SRUN, "mpi", 3, 4, 1)),
        (STEP | {"PMIX_RANK": "3"}, (SRUN, "torch", 3, 4, 1)),
        (STEP | {"PMIX_RANK": "3", "MPI4PY_LIBMPI": "libmpi.so.40"}, (SRUN, "mpi", 3, 4, 1)),
        (STEP | HYDRA, (MPICH, "mpi", 9, 16, 5)),
        (STEP | ORTE, (OPEN_MPI, "mpi", 9, 16, 5)),
        (STEP | HYDRA | ELASTIC, (TORCHRUN, "torch", 9, 16, 5)),
    ],
)
def test_the_innermost_launcher_wins(env, expected):
    found = detect(env)
    assert (found.name, found.control, found.rank, found.size, found.local_rank) == expected


def test_a_command_typed_in_an_srun_shell_runs_alone(monkeypatch):
    monkeypatch.setattr(os, "isatty", lambda _: True)
    shell = STEP | {"SLURM_PTY_PORT": "5", "PMI_SIZE": "4"}
    assert detect(shell | {"SLURM_TASK_PID": str(os.getppid())}).size == 1
    assert detect(shell | {"SLURM_TASK_PID": str(os.getpid())}).size == 4


def test_a_sites_mpich_is_preferred_to_the_wheels(tmp_path):
    (tmp_path / "libmpi.so.12").touch()
    assert detect(HYDRA).libmpi is None
    assert detect(HYDRA | {"LD_LIBRARY_PATH": f":/absent:{tmp_path}"}).libmpi == str(tmp_path / "libmpi.so.12")


def choices(monkeypatch, visible, wanted="auto"):
    """The GPU that each rank of one node takes, when rank r sees the GPUs named in visible[r]."""
    size, taken = len(visible), []
    for rank, mine in enumerate(visible):

        def gather(value, rank=rank):
            if isinstance(value, int):
                return [len(each) for each in visible]
            return [*taken, value, *(f"not chosen yet {later}" for later in range(rank + 1, size))]

        monkeypatch.setattr(torch.cuda, "device_count", mine.__len__)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda i, mine=mine: SimpleNamespace(uuid=mine[i]))
        monkeypatch.setattr(torch.cuda, "set_device", lambda i, mine=mine: taken.append(mine[i]))
        group = SimpleNamespace(rank=rank, local_rank=rank, hosts=["node"] * size, threads=1, gather=gather)
        assert mine[devices.take_device(wanted, group).index] == taken[-1]
    return "".join(taken)


def test_each_rank_takes_a_gpu_of_its_own(monkeypatch):
    assert choices(monkeypatch, ["abcd"] * 4) == "abcd"
    assert choices(monkeypatch, ["c", "a", "d", "b"]) == "cadb"
    assert choices(monkeypatch, ["ab", "ab", "cd", "cd"]) == "abcd"


@pytest.mark.parametrize(
    ("visible", "wanted", "message"),
    [
        (["ab"] * 3, "auto", "ranks 0 and 2 would share one GPU"),
        (["a", "a"], "auto", "ranks 0 and 1 would share one GPU"),
        (["a", ""], "auto", "rank 1 on node sees no GPU"),
        (["", ""], "cuda", "rank 0 on node sees no GPU"),
    ],
)
def test_too_few_gpus_are_refused(monkeypatch, visible, wanted, message):
    with pytest.raises(UserError, match=message):
        choices(monkeypatch, visible, wanted)
