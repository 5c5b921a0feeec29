"""Setting faults for rig.py, and judging the runs that meet them."""

import functools
import json
import shlex
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import finish, launch, metrics, python_command, start, weights

STEPS = 30
RUN = ["--max-steps", STEPS, "--eval-every", 10, "--checkpoint-every", 8, "--fp16", "--dropout", 0.1]
RUN += ["--eval-samples", 160]  # several batches, for a signal to come between


class Rig:
    def __init__(self, folder, *faults):
        self.folder = folder / "rig"
        self.folder.mkdir()
        (self.folder / "faults.json").write_text(json.dumps(faults))
        self.words = [Path(__file__).with_name("rig.py"), self.folder]
        # What the shell scripts take as PRETRAIN_PYTHON.
        self.python = self.folder / "python"
        self.python.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, [sys.executable, *self.words]))} "$@"\n')
        self.python.chmod(0o755)

    def start(self, *flags, ranks=2, launcher="mpich", **options):
        return start([*python_command(ranks, launcher), *self.words, *flags], **options)

    def run(self, *flags, code=0, **options):
        return finish(self.start(*flags, **options), code)

    def reached(self, moment, process=None):
        """Waits for a fault to strike, and returns the process that it struck."""
        wait_for((self.folder / moment).exists, process)
        return int((self.folder / moment).read_text())

    def release(self, moment):
        (self.folder / f"{moment} over").touch()


def wait_for(condition, process=None, pause=0.02, limit=400):
    deadline = time.monotonic() + limit
    while not (result := condition()):
        if process is not None and process.poll() is not None and not condition():
            pytest.fail(f"ended too early, with {process.returncode}:\n{process.communicate()[0]}")
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def status(run):
    found = json.loads((run / "status.json").read_text())
    return found["state"], found["step"]


def checkpoints(run):
    return sorted(int(path.name.removeprefix("step-")) for path in run.glob("checkpoints/step-*"))


def errors(output):
    return [line for line in output.splitlines() if line.startswith("pretrain: error")]


@functools.cache
def _unbroken(flags):
    folder = tempfile.TemporaryDirectory()
    launch("-m", "pretrain", *flags, "--output-dir", Path(folder.name, "run"), ranks=2)
    return folder


def assert_as_unbroken(run, flags):
    """`run` equals one of two ranks that nothing disturbed. The sum of two is the same on every transport."""
    unbroken = Path(_unbroken(tuple(flags)).name, "run")
    assert status(run) == status(unbroken)
    assert weights(run) == weights(unbroken)
    names = ("step", "loss", "loss_scale", "grad_norm", "learning_rate", "tokens", "eval_mlm_loss")
    rows, expected = ([[row.get(name) for name in names] for row in metrics(each)] for each in (run, unbroken))
    assert rows == expected
    # The reader would otherwise hide a repeated step.
    events = EventAccumulator(str(run / "tensorboard"), {"scalars": 0}, purge_orphaned_data=False).Reload()
    for tag in ("train/loss", "train/loss_scale"):
        assert [event.step for event in events.Scalars(tag)] == metrics(unbroken, "step")
    evaluated = [row["step"] for row in metrics(unbroken) if "eval_mlm_loss" in row]
    assert [event.step for event in events.Scalars("eval/mlm_loss")] == evaluated


def probe(command, folder, *arguments, env=None):
    """What each rank of probe.py reports when `command`, which ends in a Python, starts it."""
    report = folder / "probe.json"
    script = Path(__file__).with_name("probe.py")
    finish(start([*command, script, *arguments], {"PROBE_FILE": str(report), **(env or {})}))
    ranks = json.loads(report.read_text())
    total = len(ranks) * (len(ranks) + 1) / 2
    assert [(each["rank"], each["sum"]) for each in ranks] == [(rank, total) for rank in range(len(ranks))]
    assert not arguments or all(each["tensor"] == [total] for each in ranks)
    return ranks
