"""No command destroys a run's history or a healthy state, and a run that says it has finished has a usable model."""

import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from pretrain.errors import UserError
from pretrain.run.observers.metrics_file import MetricsFile
from pretrain.run.observers.tensorboard import TensorBoard
from tests.cluster.faults import Rig, checkpoints, status
from tests.helpers import ROOT, cli, finish, metrics, start, weights


@pytest.fixture(scope="module")
def flags(small):
    return [*small, "--max-steps", 30, "--checkpoint-every", 10]


@pytest.fixture(scope="module")
def unbroken(flags, tmp_path_factory):
    cli(*flags, "--output-dir", run := tmp_path_factory.mktemp("unbroken") / "run")
    return run


@pytest.fixture
def run(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def strict_json(folder):
    for path in [*folder.rglob("*.json"), *folder.rglob("*.jsonl")]:
        for text in path.read_text().splitlines() if path.suffix == ".jsonl" else [path.read_text()]:
            json.loads(text, parse_constant=lambda word, path=path: pytest.fail(f"{word} in {path}"))


def test_a_diverging_run_keeps_its_last_healthy_checkpoint_and_names_it(small, tmp_path):
    flags = [*small, "--max-steps", 300, "--checkpoint-every", 2, "--eval-every", 1000, "--output-dir", tmp_path]
    cli(*flags, "--stop-at-step", 30)
    with pytest.raises(UserError, match=r"in a row were skipped.*last healthy checkpoint is .*step-00000030"):
        cli(*flags, "--resume-from", 30, "--learning-rate", 1000)
    assert checkpoints(tmp_path)[0] == 30 and len(checkpoints(tmp_path)) == 4
    strict_json(tmp_path)
    with pytest.raises(UserError, match=r"has diverged.*last healthy one is .*step-00000030"):
        cli("export", tmp_path, "--output-dir", tmp_path / "exported")
    cli(*flags, "--resume-from", 30, "--max-steps", 40, "--learning-rate", 0.002)
    assert status(tmp_path) == ("finished", 40)


def test_a_run_that_is_never_healthy_keeps_its_first_checkpoint(small, tmp_path):
    with pytest.raises(UserError, match=r"step-00000002|of step 2\)"):
        cli(*small, "--learning-rate", 1000, "--warmup-steps", 400, "--checkpoint-every", 2, "--output-dir", tmp_path)
    assert checkpoints(tmp_path)[0] == 2


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_a_useless_model_is_a_failure(small, tmp_path, precision):
    for _ in range(2):
        with pytest.raises(UserError, match=r"has diverged: its held-out loss is.*--learning-rate"):
            cli(*small, "--learning-rate", 1e4, "--max-steps", 45, f"--{precision}", "--output-dir", tmp_path)
        assert status(tmp_path) == ("failed", 45) and not (tmp_path / "model").exists()
    with pytest.raises(UserError, match="has diverged, so name one of its checkpoints"):
        cli("export", tmp_path, "--output-dir", tmp_path / "exported")
    strict_json(tmp_path)


def test_a_copied_or_moved_runs_config_means_its_own_folder(flags, tmp_path):
    cli(*flags, "--output-dir", first := tmp_path / "first", "--stop-at-step", 25)
    before, trial = contents(first), shutil.copytree(first, tmp_path / "trial")
    cli("--config", trial / "config.yaml", "--resume-from", 10, "--learning-rate", 1e-4, "--stop-at-step", 12)
    assert contents(first) == before and status(trial) == ("stopped", 12)
    moved = first.rename(tmp_path / "moved")
    cli("--config", moved / "config.yaml")
    assert status(moved) == ("finished", 30) and not first.exists()


def test_a_purged_run_is_refused_and_one_that_never_saved_starts_again(flags, unbroken, tmp_path):
    cli(*flags, "--output-dir", run := tmp_path / "run", "--stop-at-step", 25)
    shutil.rmtree(run / "checkpoints")
    found, before = json.loads((run / "status.json").read_text()), contents(run)
    with pytest.raises(UserError, match="has saved checkpoints, but"):
        cli(*flags, "--output-dir", run)
    assert contents(run) == before
    (run / "status.json").write_text(json.dumps(found | {"state": "running", "has_saved": False}))
    cli(*flags, "--output-dir", run)
    [aside] = (run / "set-aside").iterdir()
    assert (aside / "metrics.jsonl").read_bytes() == before[Path("metrics.jsonl")] and weights(run) == weights(unbroken)


def test_a_purged_run_of_the_first_release_is_refused(tmp_path):
    stored = shutil.copytree(ROOT / "tests" / "stored" / "v1", tmp_path / "v1")
    shutil.rmtree(stored / "run" / "checkpoints")
    with pytest.raises(UserError, match="has saved checkpoints, but"):
        cli("--config", stored / "run" / "config.yaml")


@pytest.mark.parametrize("more", [[], ["--resume-from", 20]])
def test_rows_past_the_newest_checkpoint_are_set_aside(flags, run, more):
    rows = metrics(run)
    shutil.rmtree(run / "checkpoints" / "step-00000030")
    cli(*flags, "--output-dir", run, "--stop-at-step", 21, *more)
    assert metrics(next((run / "set-aside").iterdir()))[-10:] == rows[20:] and metrics(run, "step") == [*range(1, 22)]


def test_a_run_carries_out_the_same_rollback_once_whatever_came_between(flags, run):
    back = [*flags, "--output-dir", run, "--resume-from", 10, "--learning-rate", 1e-4]
    cli(*back, "--stop-at-step", 12)
    cli("--config", run / "config.yaml", "--stop-at-step", 22)
    rows = metrics(run)
    cli(*back)
    cli(*back, "--max-steps", 33)
    cli("--config", run / "config.yaml", "--resume-from", 10, "--max-steps", 34)
    assert metrics(run)[:22] == rows and status(run) == ("finished", 34)
    cli(
        *flags,
        "--output-dir",
        run,
        "--resume-from",
        30,
        "--learning-rate",
        1e-5,
        "--max-steps",
        34,
        "--stop-at-step",
        31,
    )
    assert status(run) == ("stopped", 31)


def test_a_rollback_works_with_the_checkpoints_on_another_disk(flags, run):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        if os.stat(other).st_dev == run.stat().st_dev:
            pytest.skip("needs two file systems")
        (run / "checkpoints").symlink_to(shutil.move(run / "checkpoints", other))
        cli(*flags, "--output-dir", run, "--resume-from", 10, "--learning-rate", 1e-4)
        assert status(run) == ("finished", 30) and len(list(run.glob("set-aside/*/step-*/model.safetensors"))) == 2


@pytest.mark.parametrize(
    "name", ["stall/notes.txt", "lock", "ranks.json", "health.json", "status.json", "checkpoints/a"]
)
@pytest.mark.parametrize("text", ["", '{"version": 1, "state": "Ohio"}'])
def test_the_users_own_files_are_never_replaced(flags, tmp_path, name, text):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=name.partition("/")[0]):
        cli(*flags, "--output-dir", tmp_path)
    assert contents(tmp_path) == {Path(name): text.encode()}


def test_files_that_a_user_puts_in_a_run_stay(flags, run):
    for folder in (run / "stall", run / "checkpoints" / "step-00000010"):
        folder.mkdir(exist_ok=True)
        (folder / "notes.txt").write_text("mine")
    cli(*flags, "--output-dir", run, "--max-steps", 60)
    assert len(list(run.rglob("notes.txt"))) == 2 and 20 not in checkpoints(run)


def test_a_row_that_was_cut_short_does_not_stop_a_resume(flags, unbroken, tmp_path):
    cli(*flags, "--output-dir", tmp_path, "--stop-at-step", 20)
    (tmp_path / "metrics.jsonl").write_bytes((tmp_path / "metrics.jsonl").read_bytes()[:-700])
    cli(*flags, "--output-dir", tmp_path)
    assert metrics(tmp_path, "step") == [*range(1, 19), *range(21, 31)] and weights(tmp_path) == weights(unbroken)
    assert cli("report", tmp_path) == 0


def test_logs_that_fail_cost_no_step_and_rows_wait_for_room(flags, unbroken, tmp_path, monkeypatch, caplog):
    tries, write = iter(range(100)), MetricsFile._write
    monkeypatch.setattr(
        MetricsFile, "_write", lambda self: open("/dev/full/x").close() if 3 < next(tries) < 17 else write(self)
    )
    monkeypatch.setattr(TensorBoard, "_add", lambda *_: 1 / 0)
    cli(*flags, "--output-dir", tmp_path)
    assert weights(tmp_path) == weights(unbroken) and metrics(tmp_path, "loss") == metrics(unbroken, "loss")
    assert caplog.text.count("but training goes on") == 2


@pytest.mark.parametrize(("action", "ending"), [("SIGINT", ("interrupted", 5)), (None, ("finished", 30))])
def test_a_log_whose_reader_has_gone_costs_no_save_and_no_status(flags, tmp_path, action, ending):
    reader, writer = os.pipe()
    os.close(reader)
    rig = Rig(tmp_path, *[("step 5", 0, action)] * bool(action))
    job = rig.start(*flags, "--output-dir", tmp_path / "run", ranks=1, stdout=writer, stderr=writer)
    os.close(writer)
    finish(job, code=75 if action else 0)
    assert status(tmp_path / "run") == ending and checkpoints(tmp_path / "run")[-1] == ending[1]


@pytest.mark.parametrize(
    ("name", "disposition", "ending"),
    [
        ("SIGHUP", signal.SIG_DFL, ("interrupted", 5)),
        ("SIGHUP", signal.SIG_IGN, ("finished", 30)),
        pytest.param("SIGXCPU", signal.SIG_DFL, ("interrupted", 5), marks=pytest.mark.long),
        pytest.param("SIGUSR2", signal.SIG_DFL, ("interrupted", 5), marks=pytest.mark.long),
    ],
)
def test_every_signal_that_means_leave_saves_unless_it_is_ignored(flags, tmp_path, name, disposition, ending):
    options = {"ranks": 1, "preexec_fn": lambda: signal.signal(signal.Signals[name], disposition)}
    Rig(tmp_path, ("step 5", 0, name)).run(
        *flags, "--output-dir", tmp_path / "run", code=75 * (ending[1] == 5), **options
    )
    assert status(tmp_path / "run") == ending


def test_a_model_that_scores_all_words_alike_is_not_right(run, capsys):
    path = run / "model" / "model.safetensors"
    save_file({name: torch.zeros_like(each) for name, each in load_file(path).items()}, path, {"format": "pt"})
    capsys.readouterr()
    cli("evaluate", run, "--data", ROOT / "data" / "samples" / "prose.txt")
    assert json.loads(capsys.readouterr().out)["eval_mlm_accuracy"] == 0


@pytest.mark.parametrize("source", ["run", "run/checkpoints/step-00000020", "exported"])
def test_a_run_that_starts_from_another_has_an_order_of_its_own(flags, run, tmp_path, source):
    if source == "exported":
        cli("export", run, "--output-dir", tmp_path / source)
    (same := tmp_path / "same.yaml").write_text("new_sample_order: false")
    for name, more in {"new": [], "again": ["--stop-at-step", 7], "same": ["--config", same]}.items():
        cli(*flags, "--init-from", tmp_path / source, "--output-dir", tmp_path / name, *more)
    cli("--config", tmp_path / "again" / "config.yaml")
    assert metrics(tmp_path / "same", "tokens") == metrics(run, "tokens") != metrics(tmp_path / "new", "tokens")
    assert weights(tmp_path / "again") == weights(tmp_path / "new")


def test_a_changed_schedule_is_compared_with_the_rate_that_the_run_had(flags, tmp_path, caplog):
    cli(*flags, "--output-dir", tmp_path, "--lr-schedule", "constant", "--fp32")
    cli(*flags, "--output-dir", tmp_path, "--resume-from", 20, "--lr-schedule", "linear", "--max-steps", 37, "--fp32")
    assert "the next learning rate is 0.0014 instead of 0.003" in caplog.text


@pytest.mark.parametrize(
    ("more", "words"),
    [
        (["--lr-power", 2], "--lr-power has no effect"),
        (["--decay-proportion", 0.5], "--decay-proportion has no effect"),
        (["--decay-shape", "1-sqrt"], "--decay-shape has no effect"),
    ],
)
def test_a_flag_without_effect_is_refused_for_a_new_run_only(flags, run, tmp_path, more, words):
    with pytest.raises(UserError, match=words):
        cli(*flags, "--output-dir", tmp_path / "new", *more)
    assert not (tmp_path / "new").exists()
    assert cli(*flags, "--output-dir", run, "--resume-from", 20, "--stop-at-step", 21, *more) == 0


def test_a_file_may_hold_a_setting_that_a_flag_leaves_without_effect(flags, tmp_path):
    (config := tmp_path / "base.yaml").write_text("lr_schedule: polynomial\nlr_power: 2")
    assert (
        cli(*flags, "--config", config, "--lr-schedule", "cosine", "--max-steps", 1, "--output-dir", tmp_path / "a")
        == 0
    )


def test_a_warmup_beyond_the_run_gets_a_warning(flags, tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        cli(*flags, "--output-dir", tmp_path, "--max-steps", 2, "--warmup-steps", 31)
    assert ["the warmup is longer than the run" in record.message for record in caplog.records] == [True]


def test_a_rollback_that_changes_nothing_says_so(flags, run, caplog):
    cli("--output-dir", run, "--resume-from", 20, "--stop-at-step", 21)
    assert "this rollback changes no setting" in caplog.text


@pytest.mark.parametrize("command", [[], ["check"]])
@pytest.mark.parametrize(
    ("more", "words"),
    [(["--global-batch-size", 10**7], "--global-batch-size"), (["--config", "deep.yaml"], " nest")],
)
def test_input_past_a_limit_is_refused_under_a_cap_on_memory(tmp_path, command, more, words):
    (tmp_path / "deep.yaml").write_text("data: " + "[" * 100_000 + "]" * 100_000)
    capped = ["prlimit", f"--as={6 << 30}", sys.executable, "-m", "pretrain"]
    [line] = finish(start([*capped, *command, *more], cwd=tmp_path), code=2).splitlines()
    assert words in line and not (tmp_path / "pretrain-run").exists()


@pytest.mark.long
def test_fifty_resumes_of_modernbert_on_two_busy_threads_give_one_set_of_bits(tmp_path):
    flags = ["-m", "pretrain", "--model=modern-tiny", "--bf16", "--device=cpu", "--max-steps=6", "--eval-samples=8"]

    def train(folder, *more):
        finish(start([sys.executable, *flags, "--output-dir", folder, *more], {"OMP_NUM_THREADS": "2"}))

    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            train(tmp_path / "whole")
            train(tmp_path / "stopped", "--stop-at-step=3")
            for number in range(50):
                train(shutil.copytree(tmp_path / "stopped", tmp_path / str(number)))
                assert weights(tmp_path / str(number)) == weights(tmp_path / "whole"), number
                shutil.rmtree(tmp_path / str(number))
        finally:
            busy.kill()
