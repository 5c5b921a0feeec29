"""Signals, dead and stalled ranks, full disks and drift, on real ranks."""

import json
import shlex
import signal
import socket
import subprocess
import sys
import time

import pytest

from pretrain.run.supervision.watchdog import blame
from tests.cluster.faults import RUN, STEPS, Rig, assert_as_unbroken, checkpoints, errors, is_gone, status, wait_for
from tests.helpers import cli, finish, metrics, python_command, start, weights

GLOO = {"PRETRAIN_CPU_BACKEND": "gloo"}


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def flags(small, run):
    return [*small, *RUN, "--output-dir", run]


@pytest.mark.long
def test_a_signal_to_any_one_rank_under_any_launcher_loses_nothing(small, flags, run, tmp_path):
    rig = Rig(
        tmp_path,
        ("start-up", 1, "SIGUSR1"),
        ("step 3", 1, "SIGUSR1"),
        ("evaluation 10", 0, "SIGTERM"),
        ("step 13", 1, "SIGINT"),
        (f"evaluation {STEPS}", 1, "SIGUSR1"),
    )
    assert "rank 1" in rig.run(*flags, code=75)
    assert not checkpoints(run)
    for step, options in (
        (3, {"code": 75}),
        (10, {"code": 75, "env": GLOO}),
        (13, {"code": None, "launcher": "torchrun"}),
        (STEPS, {"code": 75}),
    ):
        assert f"Stopped at step {step} " in rig.run(*flags, **options)
        assert status(run) == ("interrupted", step) and checkpoints(run)[-1] == step
        assert "eval_mlm_loss" not in metrics(run)[-1]
        assert not (run / "lock").exists() and not (run / "model").exists()
    rig.run(*flags)
    assert_as_unbroken(run, [*small, *RUN])


@pytest.mark.parametrize(
    ("launcher", "name", "code"),
    [
        ("mpich", "SIGINT", 75),
        pytest.param("mpich", "SIGTERM", 75, marks=pytest.mark.long),
        pytest.param("mpich", "SIGUSR1", 75, marks=pytest.mark.long),
        pytest.param("openmpi", "SIGUSR1", 75, marks=pytest.mark.long),
        pytest.param("torchrun", "SIGTERM", None, marks=pytest.mark.long),
    ],
)
def test_a_signal_to_the_launcher_saves_the_step(flags, run, tmp_path, launcher, name, code):
    rig = Rig(tmp_path, ("step 5", 0, "wait"))
    job = rig.start(*flags, launcher=launcher)
    rig.reached("step 5", job)
    job.send_signal(signal.Signals[name])
    assert f"Stopped at step 5 by {name}" in finish(job, code)
    assert status(run) == ("interrupted", 5) and checkpoints(run) == [5]


@pytest.mark.parametrize(
    "launcher", ["mpich", *(pytest.param(n, marks=pytest.mark.long) for n in ("openmpi", "torchrun"))]
)
def test_an_exception_on_one_rank_ends_all(flags, run, tmp_path, launcher):
    output = Rig(tmp_path, ("step 3", 1, "raise")).run(*flags, launcher=launcher, code=1)
    assert output.count("ZeroDivisionError: a bug on one rank") == 1
    assert "pretrain: rank 1 on" in output and "pretrain: rank 0 on" not in output
    assert status(run)[0] == "failed"


@pytest.mark.parametrize(
    ("launcher", "naming"),
    [
        ("mpich", "rank 1 on {host} (process {pid}) has died"),
        ("openmpi", "rank 1 "),
        pytest.param("torchrun", "local_rank: 1 ", marks=pytest.mark.long),
    ],
)
def test_a_killed_rank_ends_the_job_and_is_named(flags, run, tmp_path, launcher, naming):
    rig = Rig(tmp_path, ("step 3", 1, "SIGKILL"))
    output = rig.run(*flags, launcher=launcher, code=None)
    pid = rig.reached("step 3")
    assert naming.format(pid=pid, host=socket.gethostname()) in output
    ranks = json.loads((run / "ranks.json").read_text())["ranks"]
    assert ranks[1]["pid"] == pid
    wait_for(lambda: is_gone(ranks[0]["pid"]))


@pytest.mark.parametrize(
    ("moment", "rank", "action", "verdict"),
    [
        ("step 1", 0, "SIGSTOP", "is not answering"),
        pytest.param("start-up", 1, "SIGSTOP", "has not answered", marks=pytest.mark.long),
        pytest.param("step 1", 1, "wait", "is stuck", marks=pytest.mark.long),
    ],
)
def test_a_stalled_rank_ends_the_job_and_is_named(flags, run, tmp_path, moment, rank, action, verdict):
    rig = Rig(tmp_path, (moment, rank, action))
    [line] = errors(rig.run(*flags, "--stall-timeout", 3, code=1))
    assert f"rank {rank} on" in line and verdict in line and "--stall-timeout" in line
    wait_for(lambda: is_gone(rig.reached(moment)))
    if moment != "start-up":
        assert status(run)[0] == "failed"
        assert "loop.py" in (run / "stall" / f"rank-{1 - rank}.txt").read_text()


@pytest.mark.long
def test_a_long_start_is_no_stall_and_a_second_job_is_refused_meanwhile(flags, run, tmp_path):
    rig = Rig(tmp_path, ("start-up", 0, "wait"), ("step 1", 1, "raise"))
    job = rig.start(*flags, "--stall-timeout", 3)
    owner, began = rig.reached("start-up", job), time.monotonic()
    [line] = errors(finish(start([*python_command(1), "-m", "pretrain", *flags]), code=2))
    assert f"another job is running in {run} (process {owner} " in line
    time.sleep(max(0, began + 10 - time.monotonic()))  # past the timeout and its roll call
    rig.release("start-up")
    output = finish(job, code=1)
    assert "ZeroDivisionError" in output and "--stall-timeout" not in output


@pytest.mark.parametrize(
    ("command", "moment", "naming"),
    [
        ([], "first broadcast", "the first broadcast of the weights over gloo"),
        pytest.param([], "first sum", "the first collective", marks=pytest.mark.long),
        (["check"], "first sum", "the first collective"),
    ],
)
def test_a_hang_in_the_first_collective_ends_the_job_and_is_named(flags, tmp_path, command, moment, naming):
    [line] = errors(Rig(tmp_path, (moment, 1, "block")).run(*command, *flags, "--stall-timeout", 5, code=1, env=GLOO))
    assert naming in line and "--stall-timeout" in line and "NCCL_SOCKET_IFNAME" in line


def test_an_error_ends_the_job_even_if_closing_its_connections_hangs(flags, tmp_path):
    rig = Rig(tmp_path, ("step 3", 1, "drift"), ("closing", 0, "block"))
    output = rig.run(*flags, "--optimizer=adam", "--stall-timeout", 5, code=2, env=GLOO)
    assert "drifted" in errors(output)[0] and "connections did not close" in output


@pytest.mark.long
def test_no_memory_on_another_rank_than_the_first_is_recorded(flags, run, tmp_path):
    [line] = errors(Rig(tmp_path, ("step 3", 1, "out of memory")).run(*flags, code=2))
    assert "--micro-batch-size" in line and "rank 1 on" in line and status(run) == ("failed", 2)


def test_a_rank_that_falls_back_is_named_and_all_stay_in_step(flags):
    ours = ["-m", "pretrain", *flags]
    output = finish(
        start(
            [
                *python_command(2)[:2],
                1,
                sys.executable,
                *ours,
                ":",
                "-np",
                1,
                "env",
                "PRETRAIN_KERNELS=0",
                sys.executable,
                *ours,
            ]
        )
    )
    assert f"warning: for rank 1 on {socket.gethostname()}, PRETRAIN_KERNELS is 0, so plain torch trains" in output
    assert "plain torch with SDPA" in output and "fused" not in output


def test_blame_falls_on_the_rank_that_the_others_wait_for():
    hosts, waits, works = ["a", "b", "c"], {"collectives": 8, "waiting": True}, {"collectives": 7, "waiting": False}
    assert blame({0: waits, 2: waits}, hosts) == "rank 1 on b is not answering"
    assert blame({0: waits, 1: waits, 2: works}, hosts) == "rank 2 on c is stuck"
    assert "network" in blame({0: waits, 1: waits, 2: waits}, hosts)
    assert "rank 1 on b is stuck on the GPU" in blame({0: works, 1: works | {"gpu_done": False}, 2: works}, hosts)
    assert blame({0: works}, ["a"]) == "rank 0 on a is stuck"


def test_drifted_weights_are_never_saved(small, flags, run, tmp_path):
    rig = Rig(tmp_path, ("step 12", 1, "drift"))
    flags = [*flags, "--optimizer=adam"]  # under Muon, and when they are sharded, ranks exchange weights in each step
    [line] = errors(rig.run(*flags, "--no-zero", code=2))
    assert "at step 16" in line and "rank 1 on" in line and "drifted" in line
    assert checkpoints(run)[-1] == 10 and status(run)[0] == "failed"
    rig.run(*flags)
    assert_as_unbroken(run, [*small, *RUN, "--optimizer=adam"])


@pytest.fixture
def disk(tmp_path):
    """A small file system in a mount namespace: its path inside, its path from here, and the words that enter."""
    inside = tmp_path / "disk"
    inside.mkdir()
    script = f"mount -t tmpfs -o size=8m tmpfs {shlex.quote(str(inside))} && echo ready && exec cat"
    with start(["unshare", "--mount", "sh", "-c", script], stdin=subprocess.PIPE) as holder:
        if (answer := holder.stdout.readline().strip()) != "ready":
            pytest.skip(f"needs a mount namespace: {answer}")
        outside = tmp_path.joinpath(f"/proc/{holder.pid}/root", inside.relative_to("/"))
        yield inside, outside, ["nsenter", "--mount", f"--target={holder.pid}"]


@pytest.mark.long
@pytest.mark.parametrize("room", [100_000, 0], ids=["for logs", "none"])
def test_a_full_disk_leaves_the_last_checkpoint_whole(small, tmp_path, disk, room):
    inside, outside, enter = disk
    rig, run = Rig(tmp_path, ("step 11", 0, "wait")), outside / "run"
    command = [*enter, *python_command(2), *rig.words, *small, *RUN, "--output-dir", inside / "run"]
    job = start(command)
    rig.reached("step 11", job)
    wait_for(lambda: checkpoints(run) == [8, 10], job)
    with pytest.raises(OSError, match="No space"), (outside / "filler").open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))
    with (outside / "filler").open("ab") as filler:
        filler.truncate(filler.tell() - room)
    rig.release("step 11")
    output = finish(job, code=2)
    [line] = errors(output)
    assert "No space left" in line and "Traceback" not in output
    assert checkpoints(run) == [8, 10] and not list(run.glob("checkpoints/.*"))

    (outside / "filler").unlink()
    assert "Resuming from step 10" in finish(start(command))
    assert_as_unbroken(run, [*small, *RUN])


def test_one_process_leaves_on_a_signal_and_on_a_second_ctrl_c(small, flags, run, tmp_path):
    rig = Rig(tmp_path, ("step 4", 0, "SIGTERM"))
    assert "Stopped at step 4 by SIGTERM" in rig.run(*flags, ranks=1, code=75)
    cli(*flags)
    cli(*small, *RUN, "--output-dir", tmp_path / "unbroken")
    assert weights(run) == weights(tmp_path / "unbroken")

    program = "import time, pretrain.run.supervision.signals as s\ns.leave_at_once()  # as the command does\n"
    program += "with s.Signals() as noted:\n print(flush=True)\n"
    program += " while not noted.received: time.sleep(0.01)\n print(flush=True)\n time.sleep(600)"
    job = start([*python_command(1), "-c", program])
    for _ in range(2):
        job.stdout.readline()
        time.sleep(1.1)
        assert job.poll() is None
        job.send_signal(signal.SIGINT)
    finish(job, code=75)
