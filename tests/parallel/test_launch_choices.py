"""What a rank concludes from its environment, for the set-ups that no test machine has."""

import os
from types import SimpleNamespace

import pytest
import torch

from pretrain.errors import UserError
from pretrain.parallel import Group, devices, gpu_support
from pretrain.parallel.launcher import MPICH, OPEN_MPI, SRUN, TORCHRUN, detect, would_shadow_nccl_plugin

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


def choices(monkeypatch, visible, wanted="auto", **options):
    """The GPU that each rank of one node takes, when rank r sees the GPUs named in visible[r]."""
    size, taken = len(visible), []
    for rank, mine in enumerate(visible):

        def gather(value, rank=rank):
            if value is None:
                return [None] * size
            if isinstance(value, int):
                return [len(each) for each in visible]
            return [*taken, value, *(f"not chosen yet {later}" for later in range(rank + 1, size))]

        monkeypatch.setattr(torch.cuda, "device_count", mine.__len__)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda i, mine=mine: SimpleNamespace(uuid=mine[i]))
        monkeypatch.setattr(torch.cuda, "set_device", lambda i, mine=mine: taken.append(mine[i]))
        monkeypatch.setattr(devices, "why_unusable", lambda _: None)
        group = Group()
        vars(group).update(rank=rank, local_rank=rank, size=size, local_size=size, hosts=["node"] * size, threads=1)
        group.gather = gather
        if (device := devices.take_device(wanted, group, **options)).type == "cpu":
            return "cpu"
        assert mine[device.index] == taken[-1]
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


def test_ranks_that_share_a_gpu_are_separate_hosts_to_nccl(monkeypatch, caplog):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    assert choices(monkeypatch, ["ab"] * 2, share=True) == "ab" and "NCCL_HOSTID" not in os.environ and not caplog.text
    assert choices(monkeypatch, ["ab"] * 4, share=True) == "abab" and os.environ["NCCL_HOSTID"] == "node-rank-3"
    assert "correctness, not for speed" in caplog.text


def test_only_the_demo_gives_way_to_the_cpu(monkeypatch):
    assert choices(monkeypatch, ["a"] * 2, cpu_if_too_few=True) == "cpu"
    assert choices(monkeypatch, ["ab"] * 2, cpu_if_too_few=True) == "ab"
    with pytest.raises(UserError, match="--share-gpus"):
        choices(monkeypatch, ["a"] * 2, "cuda", cpu_if_too_few=True)


def test_hidden_gpus_are_pointed_out(monkeypatch, caplog):
    choices(monkeypatch, ["a", "b"])
    assert "--gpu-bind=none" in caplog.text


@pytest.mark.parametrize(
    ("driver", "capability", "remedy"),
    [
        ("535.104.05", None, "-m pip install torch==2.13.0+cu126 --index-url https://download.pytorch.org/whl/cu126"),
        ("580.65.06", (7, 0), "torch==2.13.0+cu126"),
        ("580.65.06", (12, 0), "torch==2.13.0+cu130"),
        ("470.57.02", None, "driver 470 is too old"),
    ],
)
def test_an_unusable_gpu_gives_the_build_that_works(monkeypatch, tmp_path, driver, capability, remedy):
    def properties(_):
        if capability is None:
            raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Please update it.")
        return SimpleNamespace(name="GPU", major=capability[0], minor=capability[1])

    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nmore")

    (tmp_path / "version").write_text(f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}  Sat Aug 19\n")
    monkeypatch.setattr(gpu_support, "_DRIVER", tmp_path / "version")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch, "ones", no_kernel)
    with pytest.raises(UserError) as refusal:
        devices.take_device("auto", Group())
    assert remedy in str(refusal.value) and "\n" not in str(refusal.value)


def test_a_cpu_build_on_a_gpu_node_is_pointed_out(monkeypatch, tmp_path, caplog):
    (tmp_path / "version").write_text("NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.65.06  Release\n")
    monkeypatch.setattr(gpu_support, "_DRIVER", tmp_path / "version")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert devices.take_device("auto", Group()).type == "cpu" and "torch==2.13.0+cu130" in caplog.text


def test_only_pips_mpich_between_nodes_would_shadow_a_plugin(tmp_path):
    def shadows(env):
        return would_shadow_nccl_plugin(detect(env), env)

    (tmp_path / "libnccl-net.so").touch()
    site = {"LD_LIBRARY_PATH": str(tmp_path)}
    assert shadows(HYDRA | site) and shadows(HYDRA | {"NCCL_NET_PLUGIN": "ofi"})
    for env in (HYDRA | {"MPI_LOCALNRANKS": "16"}, ORTE, STEP, HYDRA | {"NCCL_NET_PLUGIN": "none"}):
        assert not shadows(env | site)
