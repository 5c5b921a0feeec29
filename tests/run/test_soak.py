"""SIGKILL at random moments, from outside, as a failing node deals it."""

import contextlib
import os
import random
import signal
import time
from collections import Counter

import psutil
import pytest

from tests.cluster.faults import assert_as_unbroken, checkpoints, is_gone, wait_for
from tests.helpers import finish, launch, python_command, start


def ranks_of(launcher):
    found = {}
    for child in psutil.Process(launcher.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "pretrain" in child.cmdline() and child.parent().name() == "hydra_pmi_proxy":
                found[int(child.environ().get("PMI_RANK", -1))] = child
    return [found[0], found[1]] if {0, 1} <= found.keys() else None


def newest(run):
    return max(checkpoints(run), default=0)


def half_written(run):
    """An old checkpoint that is being deleted has such a name too, but a lower step."""
    return [path for path in run.glob("checkpoints/.step-*.tmp") if int(path.name[6:-4]) > newest(run)]


def freeze_in_a_write(run, writer, launcher, rng):
    while True:
        wait_for(lambda: half_written(run), launcher, pause=0.0005)
        time.sleep(rng.uniform(0, 0.01))
        writer.suspend()
        threads = [psutil.Process(thread.id) for thread in writer.threads()]
        wait_for(lambda all=threads: all_stopped(all), launcher, pause=0.001)
        if half_written(run):
            return
        writer.resume()


def all_stopped(threads):
    return all(is_gone(thread.pid) or thread.status() == psutil.STATUS_STOPPED for thread in threads)


@pytest.mark.parametrize("kills", [3, pytest.param(50, marks=[pytest.mark.long, pytest.mark.timeout(3600)])])
def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(small, tmp_path, kills):
    # With a constant rate the length can be settled last, so the run cannot end before a kill on a busy machine.
    flags = [*small, "--lr-schedule", "constant", "--warmup-steps", 10, "--fp16", "--dropout", 0.1, "--zero"]
    flags += ["--checkpoint-every", 4, "--eval-every", 6]
    run, rng, start_up_seconds = tmp_path / "run", random.Random(0), 0.0
    command = ["-m", "pretrain", *flags, "--output-dir", run]
    moments = [("training", "write", "start-up", "training", "write")[number % 5] for number in range(kills)]
    for moment in moments:
        victim, share, saved, began = rng.randrange(2), rng.random(), newest(run), time.monotonic()
        delays = random.Random(rng.random())
        launcher = start([*python_command(2), *command, "--max-steps", 10**6])
        try:
            ranks = wait_for(lambda job=launcher: ranks_of(job), launcher)
            if moment == "start-up":
                time.sleep(share * start_up_seconds)
            else:
                wait_for(lambda step=saved: newest(run) > step, launcher, pause=0.005)
                start_up_seconds = time.monotonic() - began
                time.sleep(0.2 * share)
            if moment == "write":
                freeze_in_a_write(run, ranks[0], launcher, delays)
            os.kill(ranks[victim].pid, signal.SIGKILL)
            output = finish(launcher, code=None)
        finally:
            launcher.kill()
        wait_for(lambda job=ranks: all(is_gone(rank.pid) for rank in job))
        assert "Traceback" not in output and "falling back" not in output, output
        assert moment == "start-up" or f"(process {ranks[victim].pid}) has died" in output, output
        assert newest(run) >= saved
        assert moment != "write" or half_written(run)

    length = ["--max-steps", newest(run) + 10]
    launch(*command, *length, ranks=2)
    assert_as_unbroken(run, [*flags, *length])
    assert not list(run.glob("checkpoints/.*")) and not (run / "lock").exists()
    print(f"{dict(Counter(moments))} over {length[1]} steps")
