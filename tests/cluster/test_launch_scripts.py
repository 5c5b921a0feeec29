"""The mpirun scripts in launch/."""

import json
import os
import shlex
import signal
import sys
from pathlib import Path

import pytest

from tests.cluster.faults import RUN, Rig, assert_as_unbroken, status
from tests.helpers import ROOT, finish, python_command, start

AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
ECHO = 'printf "%s\\n" "$@"'


def mpirun(launcher):
    return {"PRETRAIN_MPIRUN": str(python_command(2, launcher)[0]), **AS_ROOT}


def stand_in(folder, command):
    """A PRETRAIN_PYTHON that runs a shell command."""
    (path := folder / "python").write_text(f"#!/bin/sh\n{command}\n")
    path.chmod(0o755)
    return {"PRETRAIN_PYTHON": str(path)}


def program(folder, name, command):
    """A shell command under this name, and the environment that finds it first."""
    (folder / name).write_text(f"#!/bin/sh\n{command}\n")
    (folder / name).chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}


def probing(folder):
    words = ["env", f"PROBE_FILE={folder}/probe.json", sys.executable, str(Path(__file__).with_name("probe.py"))]
    return stand_in(folder, f"exec {shlex.join(words)}")


@pytest.mark.long
def test_ctrl_c_saves_under_open_mpi_which_would_kill_the_ranks(small, tmp_path):
    rig, run = Rig(tmp_path, ("step 5", 0, "wait, then dawdle")), tmp_path / "my $run"
    env = mpirun("openmpi") | {"PRETRAIN_PYTHON": str(rig.python), "PRETRAIN_RANKS_PER_NODE": "2"}
    command = [ROOT / "launch" / "one-node.sh", *small, *RUN, "--output-dir", run]
    job = start(command, env, start_new_session=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    rig.reached("step 5", job)
    os.killpg(job.pid, signal.SIGINT)  # as a terminal does
    assert "Stopped at step 5 by SIGUSR1" in finish(job, code=75)
    finish(start(command, env))
    assert_as_unbroken(run, [*small, *RUN])


@pytest.mark.parametrize("launcher", ["mpich", "openmpi"])
def test_ranks_are_not_tied_to_one_core(tmp_path, launcher):
    env = mpirun(launcher) | probing(tmp_path) | {"PRETRAIN_RANKS_PER_NODE": "2"}
    finish(start([ROOT / "launch" / "one-node.sh"], env))
    cores = [each["cores"] for each in json.loads((tmp_path / "probe.json").read_text())]
    assert cores == [len(os.sched_getaffinity(0))] * 2


def test_open_mpis_own_binding_is_pointed_out():
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    program = "from pretrain.parallel import connect, devices; devices.take_device('cpu', connect())"
    command = [*python_command(2, "openmpi")[:2], "--bind-to", "hwthread", "-np", 1, sys.executable, "-c", program]
    assert "give it --bind-to none" in finish(start(command))


@pytest.mark.parametrize(("launcher", "line"), [("mpich", "{}:2\n"), ("openmpi", "{} slots=2\n")])
def test_a_hostfile_gives_one_rank_a_slot(nodes, tmp_path, launcher, line):
    (hosts := tmp_path / "my hosts").write_text(line.format("n1") + line.format("n2"))
    shell = nodes.remote_shell()
    env = {
        "HYDRA_LAUNCHER": "ssh",
        "HYDRA_LAUNCHER_EXEC": shell,
        "OMPI_MCA_plm_rsh_agent": shell,
        "UCX_TLS": "tcp,self",
    }
    nodes.run(ROOT / "launch" / "hostfile.sh", hosts, env=env | mpirun(launcher) | probing(tmp_path))
    found = [
        (r["host"], r["local_rank"], r["sum"], r["ucx"]) for r in json.loads((tmp_path / "probe.json").read_text())
    ]
    assert found == [(host, local_rank, 10, "tcp,self") for host in ("n1", "n2") for local_rank in (0, 1)]


@pytest.mark.long
def test_the_second_phase_waits_for_the_first_to_finish(small, tmp_path):
    flags = [
        "--global-batch-size",
        4,
        "--max-steps",
        3,
        "--eval-samples",
        4,
        "--phase1",
        *small[:2],
        "--vocab-size",
        400,
    ]
    command = [ROOT / "launch" / "two-phases.sh", "bert-phase1", "bert-phase2", tmp_path, *flags]
    env = {"PRETRAIN_PYTHON": sys.executable, "PRETRAIN_RANKS_PER_NODE": "1"}
    finish(start([*command, "--stop-at-step", 2], env))
    assert status(tmp_path / "phase1") == ("stopped", 2) and not (tmp_path / "phase2").exists()
    output = finish(start(command, env))
    assert status(tmp_path / "phase1") == status(tmp_path / "phase2") == ("finished", 3)
    assert f"Model    {tmp_path / 'phase1'}" in output and "3 steps of 4 x 512" in output


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["launch/hostfile.sh", "--data", "x"], "HOSTFILE"),
        (["launch/hostfile.sh", "absent"], "the hostfile absent is missing"),
        (["launch/two-phases.sh", "bert-phase1", "--data", "x"], "CONFIG1 CONFIG2 FOLDER"),
        (["slurm/submit", "--nodes=2", "train"], "many-nodes"),
    ],
)
def test_a_wrong_call_gives_one_line(tmp_path, command, words):
    [line] = finish(start([ROOT / command[0], *command[1:]], cwd=tmp_path), code=2).splitlines()
    assert words in line


def test_submit_asks_for_the_sites_gpus_except_to_prepare(tmp_path):
    env = program(tmp_path, "sbatch", ECHO) | {"PRETRAIN_RANKS_PER_NODE": "4"}
    train, prepare = (finish(start([ROOT / "slurm" / "submit", job], env)).split() for job in ("one-node", "prepare"))
    assert {"--ntasks-per-node=4", "--gpus-per-node=4"} <= set(train)
    assert "--ntasks-per-node=4" in prepare and "--gpus-per-node=4" not in prepare


@pytest.mark.parametrize(
    ("options", "env", "asked"),
    [
        ([], {}, ["--mem=65536M"]),
        (["--mem-per-cpu=2G"], {}, ["--mem-per-cpu=2G"]),
        ([], {"SBATCH_MEM_PER_GPU": "9G"}, []),
    ],
)
def test_submit_asks_for_memory_unless_the_user_has(tmp_path, options, env, asked):
    env = env | program(tmp_path, "sbatch", ECHO) | {"PRETRAIN_RANKS_PER_NODE": "4"}
    words = finish(start([ROOT / "slurm" / "submit", *options, "one-node"], env)).split()
    assert [word for word in words if word.startswith("--mem")] == asked


def test_submit_passes_on_the_trackers_variables_by_name_where_jobs_inherit_none(tmp_path):
    env = program(tmp_path, "sbatch", ECHO) | {"WANDB_API_KEY": "0123456789", "MLFLOW_TRACKING_URI": "http://host"}
    output = finish(start([ROOT / "slurm" / "submit", "--export=NONE", "one-node"], env))
    assert "WANDB_API_KEY" in output and "MLFLOW_TRACKING_URI" in output and "0123456789" not in output


def srun_words(folder, *arguments, command=ECHO, **env):
    env |= program(folder, "srun", command) | {
        "PRETRAIN_SLURM_DIR": str(ROOT / "slurm"),
        "SLURM_SUBMIT_DIR": str(folder),
    }
    return finish(start(["bash", ROOT / "slurm" / "one-node.sbatch", *arguments], env)).split()


def test_a_gpu_job_keeps_its_command_first_and_its_gpus_visible(tmp_path):
    words = srun_words(tmp_path, "check", "--data", "x", SLURM_JOB_GPUS="0,1", SLURM_GPUS_PER_TASK="1")
    assert words[-6:] == ["pretrain", "check", "--device", "cuda", "--data", "x"] and "--gpu-bind=none" in words
    assert srun_words(tmp_path, "--zero", SLURM_JOB_GPUS="0")[-4:] == ["pretrain", "--device", "cuda", "--zero"]


def test_a_job_looks_for_downloads_where_the_login_node_puts_them(tmp_path):
    code = "import datasets.config as d, huggingface_hub.constants as h; print(d.HF_DATASETS_CACHE, h.HF_HUB_CACHE)"
    on_login_node = finish(start([sys.executable, "-c", code])).split()
    in_job = srun_words(tmp_path, command=shlex.join([sys.executable, "-c", code]) + '; echo "${TRITON_CACHE_DIR-own}"')
    assert in_job == [*on_login_node, "own"]


def test_open_mpi_is_told_to_pass_on_the_gpu_settings(tmp_path):
    program(tmp_path, "mpirun", f'[ "$1" = --version ] && echo "Open MPI" || {ECHO}')
    names = ["TRITON_CACHE_DIR", "CUDA_DEVICE_ORDER", "TORCH_NCCL_BLOCKING_WAIT", "PYTORCH_ALLOC_CONF"]
    env = dict.fromkeys([*names, "CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID", "PRETRAIN_RANKS_PER_NODE"], "1")
    words = finish(
        start([ROOT / "launch" / "one-node.sh"], env | {"PRETRAIN_MPIRUN": str(tmp_path / "mpirun")})
    ).split()
    assert set(names) <= set(words) and "CUDA_VISIBLE_DEVICES" not in words


def test_a_signal_reaches_the_ranks_behind_a_launcher_that_is_a_shell_script(small, tmp_path):
    program(tmp_path, "mpirun", f'{shlex.quote(str(python_command(2)[0]))} "$@"\nexit $?')
    rig, run = Rig(tmp_path, ("step 5", 0, "wait")), tmp_path / "run"
    env = {
        "PRETRAIN_MPIRUN": str(tmp_path / "mpirun"),
        "PRETRAIN_PYTHON": str(rig.python),
        "PRETRAIN_RANKS_PER_NODE": "2",
    }
    job = start([ROOT / "launch" / "one-node.sh", *small, *RUN, "--output-dir", run], env)
    rig.reached("step 5", job)
    job.send_signal(signal.SIGUSR1)
    assert "Stopped at step 5 by SIGUSR1" in finish(job, code=75, timeout=100) and status(run) == ("interrupted", 5)
