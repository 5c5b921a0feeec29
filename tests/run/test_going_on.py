"""A resume that gives only the folder goes on with everything that the run was asked for."""

import os
import shutil

import pytest

from pretrain import Trainer
from pretrain.errors import UserError
from pretrain.run import budget, set_aside
from pretrain.run.job import Job
from pretrain.store.run_folder import RunFolder
from tests.cluster.faults import checkpoints, status
from tests.helpers import cli, metrics, weights

ROLLBACK = ["--resume-from", 2, "--learning-rate", 1e-4, "--dropout", 0.2, "--precision", "bf16"]


class Killed(BaseException):
    """The run's code does nothing for it but to let go of its lock."""


@pytest.fixture(scope="module")
def runs(tmp_path_factory, small):
    """A run that was made longer after step 2, and a copy of it that has been rolled back."""
    folder = tmp_path_factory.mktemp("runs")
    cli(*small, "--max-steps", 6, "--keep-every", 2, "--stop-at-step", 2, "--output-dir", folder / "run")
    cli("--max-steps", 8, "--output-dir", folder / "run")
    cli(*ROLLBACK, "--output-dir", shutil.copytree(folder / "run", folder / "rolled-back"))
    return folder / "run", folder / "rolled-back"


@pytest.mark.parametrize("again", [[], ROLLBACK], ids=["bare", "repeated"])
@pytest.mark.parametrize(
    ("owner", "name", "calls"),
    [(set_aside.shutil, "move", 0), (set_aside.shutil, "move", 2), (Job, "weigh", 1), (RunFolder, "note_saved", 0)],
    ids=["before setting aside", "while setting aside", "before its first save", "just after it"],
)
def test_a_killed_rollback_goes_on(runs, tmp_path, monkeypatch, owner, name, calls, again):
    run, real, left = shutil.copytree(runs[0], tmp_path / "run"), getattr(owner, name), iter(range(calls))

    def dying(*arguments):
        if next(left, None) is None:
            raise Killed
        return real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(owner, name, dying)
        cli(*ROLLBACK, "--output-dir", run)
    cli(*again, "--output-dir", run)
    assert metrics(run, "learning_rate") == metrics(runs[1], "learning_rate") and weights(run) == weights(runs[1])
    assert len(list(run.glob("set-aside/*/step-*"))) == 3 and len(os.listdir(run / "checkpoints")) == 4
    assert (run / "checkpoints/step-00000002/checkpoint.json").read_bytes() == (
        runs[0] / "checkpoints/step-00000002/checkpoint.json"
    ).read_bytes()


def test_a_rollback_that_stops_at_once_can_be_replaced_by_another(runs, tmp_path):
    run = shutil.copytree(runs[0], tmp_path / "run")
    cli("--resume-from", 4, "--learning-rate", 0.01, "--stop-at-step", 4, "--output-dir", run)
    assert checkpoints(run) == [2, 4]
    cli(*ROLLBACK, "--output-dir", run)
    assert weights(run) == weights(runs[1])


@pytest.fixture
def clock(monkeypatch):
    """Only micro-batches move it, by `clock["pace"]` seconds each."""
    clock, accumulate = {"now": 0.0, "pace": 1.0}, Trainer.accumulate

    def slowly(*arguments, **options):
        clock["now"] += clock["pace"]
        accumulate(*arguments, **options)

    monkeypatch.setattr(Trainer, "accumulate", slowly)
    monkeypatch.setattr(budget.time, "monotonic", lambda: clock["now"])
    return clock


def test_a_time_budget_holds_until_another_length_is_given(small, tmp_path, clock):
    run = tmp_path / "run"
    cli(*small, "--budget-minutes", 1, "--eval-samples", 2, "--stop-at-step", 10, "--output-dir", run)
    other, clock["pace"] = shutil.copytree(run, tmp_path / "other"), 2.0
    cli("--output-dir", run)
    assert status(run)[0] == "finished" and clock["now"] == pytest.approx(60, abs=4)
    cli("--max-steps", 50, "--stop-at-step", 12, "--output-dir", other)
    cli("--output-dir", other)
    assert status(other) == ("finished", 50)


@pytest.mark.parametrize(
    ("flag", "model", "folder"),
    [
        ("--init-from", "m", "m"),
        ("--teacher", "m", "m/"),
        ("--init-from", "run", "run/model"),
        ("--init-from", "run", "run/checkpoints/step-00000008"),
        ("--init-from", "run", "m"),
        ("--init-from", "a-name-on-the-hub", "a-name-on-the-hub"),
    ],
)
def test_a_run_does_not_begin_where_it_would_hide_a_model(runs, tmp_path, monkeypatch, flag, model, folder):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(shutil.copytree(runs[0], tmp_path / "run") / "model", "m")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(UserError, match=r"would hide.*choose another --output-dir"):
        cli(flag, model, "--max-steps", 1, "--max-seq-length", 32, "--output-dir", folder)
    assert sorted(tmp_path.rglob("*")) == before
