"""The shipped sbatch scripts, on real Slurm daemons across two network namespaces."""

import json
import sys

import pytest

from tests.cluster.faults import RUN, Rig, assert_as_unbroken, checkpoints, errors, probe, status, wait_for
from tests.helpers import BIN, ROOT, finish, metrics, python_command, start

LONG = pytest.mark.long
AWKWARD = "my run $HOME `id` 'a' \"b\" ; *"
OPEN_MPI = "/usr/bin/mpirun.openmpi"


def site(launcher):
    if launcher == "openmpi":
        python_command(2, launcher)
    return {
        "pmi2": {},
        "none": {"PRETRAIN_SRUN_MPI": "none"},
        "mpich": {"PRETRAIN_LAUNCHER": "mpirun", "PRETRAIN_MPIRUN": BIN / "mpirun"},
        "openmpi": {"PRETRAIN_LAUNCHER": "mpirun", "PRETRAIN_MPIRUN": OPEN_MPI},
    }[launcher]


@pytest.mark.parametrize(
    ("plugin", "control", "per_node"), [("pmi2", "mpi", 2), pytest.param("none", "torch", 2, marks=LONG)]
)
def test_srun_makes_one_world_of_two_nodes(slurm, tmp_path, plugin, control, per_node):
    srun = [*slurm.nodes.enter(), "srun", "-N2", f"--ntasks-per-node={per_node}", f"--mpi={plugin}", sys.executable]
    ranks = probe(srun, tmp_path, env=slurm.nodes.env)
    places = [(each["host"], each["local_rank"], each["control"]) for each in ranks]
    assert places == [(host, local_rank, control) for host in ("n1", "n2") for local_rank in range(per_node)]


@pytest.mark.parametrize("plugin", ["pmi2", "none"])
def test_srun_on_one_node_listens_on_loopback_only(slurm, tmp_path, plugin):
    srun = [*slurm.nodes.enter(), "srun", "-N1", "-n2", f"--mpi={plugin}", sys.executable]
    ranks = probe(srun, tmp_path, env=slurm.nodes.env)
    assert len(ranks) == 2 and {address for each in ranks for address in each["listening"]} <= {"127.0.0.1"}


@pytest.mark.parametrize(
    ("launcher", "backend"),
    [
        ("pmi2", ""),
        pytest.param("none", "", marks=LONG),
        pytest.param("pmi2", "gloo", marks=LONG),
        pytest.param("mpich", "gloo", marks=LONG),
        pytest.param("openmpi", "", marks=LONG),
    ],
)
def test_a_job_on_two_nodes_requeues_itself_and_ends_as_an_unbroken_run(slurm, small, tmp_path, launcher, backend):
    rig, run = Rig(tmp_path, ("start-up", 0, "wait"), ("step 13", 1, "wait")), tmp_path / AWKWARD
    env = site(launcher) | {"PRETRAIN_PYTHON": rig.python, "PRETRAIN_CPU_BACKEND": backend}
    sent = slurm.nodes.bytes_sent()
    job = slurm.submit("many-nodes", *small, *RUN, "--output-dir", AWKWARD, cwd=tmp_path, **env)
    rig.reached("start-up", job)
    job.warn()
    rig.reached("step 13", job)
    job.warn()
    log = job.finish()
    assert job.field("Restarts") == "2" and "Stopped at step 13 by SIGUSR1" in log and "Resuming from step 13" in log
    assert f"over {'gloo' if backend or launcher == 'none' else 'MPI'}" in log and "Traceback" not in log
    assert_as_unbroken(run, [*small, *RUN])
    assert slurm.nodes.bytes_sent() - sent > 10 * (run / "model" / "model.safetensors").stat().st_size


@LONG
def test_prepare_then_two_phases_by_mpirun_with_no_home_and_no_network(slurm, small, tmp_path):
    env = {"PRETRAIN_CACHE_DIR": "", "SCRATCH": "", "PRETRAIN_PYTHON": sys.executable}
    text = ROOT / "data" / "samples" / "sentences.txt"
    flags = ["--data", text, "--vocab-size", 200, "--output-dir", "a corpus"]
    slurm.submit("prepare", *flags, cwd=tmp_path, ranks_per_node=2, **env).finish()
    assert json.loads((tmp_path / "a corpus" / "manifest.json").read_text())["tokens"] > 0

    (tmp_path / "first.yaml").write_text(f"model: {small[1]}\nmax_seq_length: 16\nmax_steps: 4")
    (tmp_path / "second.yaml").write_text("max_seq_length: 64\nmax_steps: 3")
    rig = Rig(tmp_path, ("step 6", 0, "wait"))
    env |= site("mpich") | {"PRETRAIN_PYTHON": rig.python}
    flags = ["--data", "a corpus", "--phase2", "--max-steps", 8, "--phase1", "--global-batch-size", 4]
    job = slurm.submit("two-phases", "first.yaml", "second.yaml", AWKWARD, *flags, cwd=tmp_path, **env)
    rig.reached("step 6", job)
    job.warn()
    log = job.finish()
    first, second = tmp_path / AWKWARD / "phase1", tmp_path / AWKWARD / "phase2"
    assert (status(first), status(second)) == (("finished", 4), ("finished", 8))
    assert metrics(second, "step") == list(range(1, 9))
    assert log.count("4 steps of 4 x 16") == 1 and log.count("8 steps of 32 x 64") == 2 and "2 x CPU" in log
    assert (tmp_path / "pretrain-cache").is_dir() and "warning" not in log


@LONG
@pytest.mark.parametrize("launcher", ["pmi2", "mpich", "openmpi"])
def test_a_cancelled_job_saves_and_stays_cancelled(slurm, small, tmp_path, launcher):
    rig = Rig(tmp_path, ("step 5", 0, "wait, then dawdle"))
    env = site(launcher) | {"PRETRAIN_PYTHON": rig.python}
    job = slurm.submit("one-node", *small, *RUN, cwd=tmp_path, ranks_per_node=2, **env)
    rig.reached("step 5", job)
    slurm.nodes.run("scancel", job.id)
    job.finish("CANCELLED")
    assert status(tmp_path / "pretrain-run") == ("interrupted", 5) and job.field("Restarts") == "0"


def test_a_failed_job_is_not_requeued_even_under_plain_sbatch(slurm, tmp_path):
    command = ["sbatch", "--wait", f"--output={tmp_path}/log", "slurm/many-nodes.sbatch", "--no-such-flag"]
    slurm.nodes.run(*command, cwd=ROOT, code=2, env={"PRETRAIN_PYTHON": sys.executable})
    assert errors((tmp_path / "log").read_text()) == ["pretrain: error: unknown flag --no-such-flag; see --help"]


@LONG
@pytest.mark.parametrize("launcher", ["pmi2", "none"])
@pytest.mark.parametrize(("action", "naming"), [("SIGKILL", "task 1: Killed"), ("SIGSTOP", "rank 1 on n2")])
def test_a_lost_rank_ends_the_job_and_is_named(slurm, small, tmp_path, launcher, action, naming):
    rig = Rig(tmp_path, ("step 12", 1, action))
    flags = [*small, *RUN, "--stall-timeout", 20]
    log = slurm.submit("many-nodes", *flags, cwd=tmp_path, PRETRAIN_PYTHON=rig.python, **site(launcher)).finish(
        "FAILED"
    )
    assert naming in log and "Traceback" not in log
    assert checkpoints(tmp_path / "pretrain-run")[0] == 8


@LONG
def test_slurms_own_warning_requeues_the_job_up_to_the_limit(slurm, small, tmp_path):
    rig = Rig(tmp_path, ("step 5", 0, "wait"), ("step 9", 0, "wait"))
    env = {"PRETRAIN_PYTHON": rig.python, "PRETRAIN_MAX_REQUEUES": 1}
    job = slurm.submit("--time=6", "one-node", *small, *RUN, cwd=tmp_path, **env)  # the warning is due after a minute
    wait_for(lambda: job.field("Restarts") == "1", job, pause=1)
    assert "has reached PRETRAIN_MAX_REQUEUES" in job.finish("FAILED")
    assert job.field("Restarts") == "1" and job.field("ExitCode") == "75:0"


def test_where_jobs_inherit_no_environment_the_ranks_still_get_the_jobs_own(slurm, tmp_path):
    (python := tmp_path / "python").write_text('#!/bin/sh\necho "rank $SLURM_PROCID is offline: $HF_HUB_OFFLINE"\n')
    python.chmod(0o755)
    log = slurm.submit("many-nodes", cwd=tmp_path, SBATCH_EXPORT="NONE", PRETRAIN_PYTHON=python).finish()
    assert "rank 0 is offline: 1" in log and "rank 1 is offline: 1" in log


def test_nccls_plugin_gets_the_sites_libfabric_and_not_that_of_pips_mpich(slurm, tmp_path):
    for name, code, more in [
        ("libfabric.so.1", "int of_the_site(void) { return 1; }", []),
        ("libnccl-net.so", "int of_the_site(void); int devices(void) { return of_the_site(); }", ["libfabric.so.1"]),
    ]:
        (tmp_path / "stub.c").write_text(code)
        options = ["-shared", "-fPIC", f"-Wl,-soname,{name},-rpath,{tmp_path}", "-o", name]
        finish(start(["cc", "stub.c", *more, *options], cwd=tmp_path))
    program = (
        "import ctypes, os; from pretrain.parallel import connect; group = connect()\n"
        "found = group.sum([ctypes.CDLL(os.environ['NCCL_NET_PLUGIN']).devices()])\n"
        "print(found, 'mpich/libfabric' in open('/proc/self/maps').read()); group.close()"
    )
    env = {"NCCL_NET_PLUGIN": str(tmp_path / "libnccl-net.so")}
    output = slurm.nodes.run("srun", "-N2", "--mpi=pmi2", sys.executable, "-c", program, env=env)
    assert output.count("[2.0] False") == 2
