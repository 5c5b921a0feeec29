"""Running a command again carries on as if nothing had happened."""

import json
import shutil
import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pretrain.errors import UserError
from pretrain.run.evaluator import Evaluator
from pretrain.run.observers.health import Health
from pretrain.run.supervision.watchdog import Watchdog
from tests.helpers import cli, launch, metrics, weights

STEPS = 14
_RESULTS = ("step", "loss", "loss_scale", "learning_rate", "grad_norm", "skipped", "tokens", "eval_mlm_loss")


def results(run):
    return [[row.get(name) for name in _RESULTS] for row in metrics(run)]


def saved(run):
    return sorted(int(path.name[5:]) for path in (run / "checkpoints").iterdir())


def board(run, tag):
    reader = EventAccumulator(str(run / "tensorboard"), {"scalars": 0}, purge_orphaned_data=False).Reload()
    return {"steps": [event.step for event in reader.Scalars(tag)], "values": [e.value for e in reader.Scalars(tag)]}


@pytest.fixture(scope="module")
def flags(small, tmp_path_factory):
    """fp16 with dropout, some real overflows, and epochs of a few steps."""
    text = tmp_path_factory.mktemp("text") / "text.txt"
    sentences = [f"The number {n} comes after {n - 1} and before {n + 1}." for n in range(70)]
    text.write_text("\n\n".join("\n".join(sentences[start : start + 7]) for start in range(0, 70, 7)))
    return [*small, "--data", text, "--max-steps", STEPS, "--eval-every", 6, "--loss-scale", 2**21, "--keep-every", 4]


@pytest.fixture(scope="module")
def unbroken(flags, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    assert cli(*flags, "--output-dir", run) == 0
    assert 0 < sum(metrics(run, "skipped")) < STEPS / 2
    return run


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


def assert_same(run, unbroken):
    assert weights(run) == weights(unbroken) and results(run) == results(unbroken)
    assert board(run, "train/loss") == board(unbroken, "train/loss")
    assert board(run, "train/loss_scale")["steps"] == list(range(1, STEPS + 1))


@settings(max_examples=5)
@given(st.sets(st.integers(1, STEPS - 1), min_size=1, max_size=3))
def test_stopping_anywhere_changes_no_bit(flags, unbroken, tmp_path_factory, stops):
    run = tmp_path_factory.mktemp("run")
    for stop in sorted(stops):
        assert cli(*flags, "--output-dir", run, "--stop-at-step", stop) == 0
        status = json.loads((run / "status.json").read_text())
        assert (status["state"], status["step"]) == ("stopped", stop) and not (run / "model").exists()
    cli(*flags, "--output-dir", run)
    assert_same(run, unbroken)


def test_stopping_exactly_at_the_end_of_an_epoch(flags, unbroken, tmp_path):
    samples = json.loads(next(unbroken.glob("checkpoints/*/checkpoint.json")).read_text())["corpus"]["samples"]
    assert samples < 10 * STEPS / 2  # so the test above has crossed epochs
    for name, stops in {"whole": [], "broken": ["--stop-at-step", 5]}.items():
        for extra in (stops, []):
            cli(*flags, "--global-batch-size", samples, "--output-dir", tmp_path / name, *extra)
    assert_same(tmp_path / "broken", tmp_path / "whole")


def test_the_runs_own_config_repeats_it(unbroken, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("--config", unbroken / "config.yaml", "--output-dir", "again")
    assert_same(tmp_path / "again", unbroken)


def test_max_minutes_saves_and_leaves(flags, tmp_path):
    assert (
        cli(*flags, "--output-dir", tmp_path, "--max-steps", 10**6, "--max-minutes", 0.03, "--keep-every", 10**6) == 0
    )
    status = json.loads((tmp_path / "status.json").read_text())
    assert (status["state"], status["reason"]) == ("stopped", "--max-minutes")
    assert status["step"] == len(metrics(tmp_path)) == max(saved(tmp_path))


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "checkpoint.json", "tokenizer.json"])
@pytest.mark.parametrize("damage", ["truncated", "flipped"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(flags, unbroken, copy, caplog, name, damage):
    path = copy / "checkpoints" / f"step-{STEPS:08d}" / name
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content if damage == "flipped" else path.read_bytes()[:-9])
    cli(*flags, "--output-dir", copy)
    assert name in caplog.text and "falling back" in caplog.text
    assert_same(copy, unbroken)


def test_a_run_with_only_damaged_checkpoints_is_not_started_over(flags, copy):
    for path in copy.glob("checkpoints/*/model.safetensors"):
        path.write_bytes(b"")
    with pytest.raises(UserError, match="every checkpoint"):
        cli(*flags, "--output-dir", copy)


@pytest.mark.parametrize(
    "change",
    [
        ["--seed", 1],
        ["--vocab-size", 70],
        ["--model", "tiny"],
        ["--global-batch-size", 11],
        ["--max-seq-length", 16],
        ["--objective", "mlm+nsp"],
        ["--optimizer", "lamb"],
        ["--learning-rate", 0.1],
        ["--warmup-proportion", 0.5],
        ["--dropout", 0.2],
        ["--document-break", "file"],
        ["--max-steps", 3],
    ],
)
def test_a_change_that_would_alter_the_run_is_refused_by_name(flags, unbroken, copy, change):
    with pytest.raises(UserError, match=change[0]):
        cli(*flags, "--output-dir", copy, *change)
    for path in filter(lambda path: path.is_file(), unbroken.rglob("*")):
        assert path.read_bytes() == (copy / path.relative_to(unbroken)).read_bytes()


def test_data_may_move_but_not_change(flags, copy, tmp_path):
    place = flags.index("--data") + 1
    moved = [*flags[:place], shutil.copy(flags[place], tmp_path), *flags[place + 1 :], "--output-dir", copy]
    assert cli(*moved) == 0
    with open(moved[place], "a") as file:
        file.write(" The number 3 comes after 2.")
    with pytest.raises(UserError, match=r"other data.*--data"):
        cli(*moved)


def test_a_run_inside_its_data_folder_reads_only_the_text(flags, unbroken, tmp_path):
    shutil.copy(flags[place := flags.index("--data") + 1], tmp_path)
    inside = [*flags[:place], tmp_path, *flags[place + 1 :], "--output-dir", tmp_path / "run"]
    cli(*inside, "--stop-at-step", 5)
    cli(*inside, "--stop-at-step", 3)
    assert len(metrics(tmp_path / "run")) == 5  # it is past that step already
    cli(*inside)
    assert weights(tmp_path / "run") == weights(unbroken)


def test_other_eval_data_is_refused_since_its_losses_would_not_compare(flags, tmp_path):
    run = [*flags, "--eval-data", tmp_path / "eval.txt", "--output-dir", tmp_path / "run", "--stop-at-step", 1]
    (tmp_path / "eval.txt").write_text("The number comes after. " * 20)
    cli(*run)
    (tmp_path / "eval.txt").write_text("The number comes before. " * 20)
    with pytest.raises(UserError, match="--eval-data have changed"):
        cli(*run)


def test_a_run_outlives_the_folder_that_it_began_from(flags, unbroken, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(unbroken / "model", "start")
    cli(*flags, "--init-from", "start", "--stop-at-step", 1)
    shutil.rmtree("start")
    for step in (2, 3):
        cli(*flags, "--init-from", "start", "--stop-at-step", step)
    assert len(metrics(tmp_path / "pretrain-run")) == 3


def test_a_best_checkpoint_whose_evaluation_was_cut_short_is_kept(flags, tmp_path, monkeypatch):
    losses = iter([None, 1.0, 2.0, 3.0])  # None is what a signal leaves
    monkeypatch.setattr(Evaluator, "evaluate", lambda _: (loss := next(losses)) and {"eval_mlm_loss": loss})
    monkeypatch.setattr(Health, "observe", lambda self, row: setattr(self, "healthy_step", row["step"]))
    run = [*flags, "--keep-every", 100, "--keep-last", 1, "--checkpoint-every", 2, "--output-dir", tmp_path]
    cli(*run, "--stop-at-step", 6)
    cli(*run, "--stop-at-step", 13)
    assert saved(tmp_path) == [6, 13]


def test_no_thread_outlives_a_run(flags, tmp_path, monkeypatch):
    """One that frees a tensor while Python exits aborts the process, and a finished job then counts as failed."""
    watch, before = Watchdog._watch, set(threading.enumerate())
    monkeypatch.setattr(Watchdog, "_watch", lambda self: (watch(self), time.sleep(1)))
    cli(*flags, "--output-dir", tmp_path, "--stop-at-step", 1)
    assert set(threading.enumerate()) <= before


def test_a_finished_run_is_left_alone(flags, copy, caplog):
    caplog.set_level("INFO")
    written = (copy / "model" / "model.safetensors").stat().st_mtime_ns
    assert cli(*flags, "--output-dir", copy) == 0 and "already finished" in caplog.text
    shutil.rmtree(copy / "checkpoints")
    with pytest.raises(UserError, match="already holds a model"):
        cli(*flags, "--output-dir", copy)
    assert (copy / "model" / "model.safetensors").stat().st_mtime_ns == written


def test_someone_elses_files_are_not_overwritten(flags, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match=r"would overwrite.*config\.yaml"):
        cli(*flags, "--output-dir", tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_extending_a_run_keeps_its_warmup_and_its_old_model(flags, unbroken, copy, caplog):
    cli(*flags, "--output-dir", copy, "--max-steps", 1000, "--stop-at-step", STEPS + 1, "--micro-batch-size", 3)
    updates = metrics(unbroken, "skipped").count(False)
    assert metrics(copy, "learning_rate")[-1] == pytest.approx(3e-3 * (1000 - updates) / (1000 - 0.28))
    assert "--max-steps was 14 and is now 1000" in caplog.text
    assert weights(next((copy / "set-aside").iterdir())) == weights(unbroken)


def test_rolling_back_allows_a_new_learning_rate_and_happens_once(flags, unbroken, copy):
    back = [*flags, "--output-dir", copy, "--resume-from", 8, "--learning-rate", 1e-4]
    cli(*back, "--stop-at-step", 11)
    assert max(saved(copy)) == 11 and len(list(copy.glob("set-aside/*/step-*"))) == 2
    cli(*back)
    assert len(list((copy / "set-aside").iterdir())) == 1
    assert results(copy)[:8] == results(unbroken)[:8] and max(metrics(copy, "learning_rate")[8:]) < 1e-4
    assert board(copy, "train/loss")["steps"] == metrics(copy, "step") == list(range(1, STEPS + 1))
    with pytest.raises(UserError, match="no checkpoint of step 7: it has steps 4, 8"):
        cli(*flags, "--output-dir", copy, "--resume-from", 7)


def test_the_last_few_the_best_and_the_permanent_are_kept(flags, tmp_path):
    spoil = [
        "--config=classic",
        "--learning-rate",
        1,
        "--warmup-proportion",
        1,
        "--precision",
        "fp32",
        "--eval-every",
        1,
    ]
    cli(*flags, *spoil, "--output-dir", tmp_path, "--checkpoint-every", 1, "--keep-last", 2, "--keep-every", 9)
    best = min(metrics(tmp_path), key=lambda row: row["eval_mlm_loss"])["step"]
    assert best < 9 and saved(tmp_path) == [best, 9, 12, 13, 14]  # 12 is the last that is known to be healthy


def test_a_second_phase_needs_a_finished_run_or_a_named_checkpoint(flags, unbroken, tmp_path):
    cli(*flags, "--output-dir", tmp_path / "first", "--stop-at-step", 8)
    second = [*flags, "--max-seq-length", 512, "--max-steps", 2, "--global-batch-size", 2, "--loss-scale", 64]
    with pytest.raises(UserError, match=r"has not finished.*step-00000008"):
        cli(*second, "--init-from", tmp_path / "first", "--output-dir", tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
    cli(*second, "--init-from", tmp_path / "first/checkpoints/step-00000008", "--output-dir", tmp_path / "named")
    assert metrics(tmp_path / "named", "learning_rate")[0] == 0 < metrics(tmp_path / "named", "learning_rate")[1]
    cli(*second, "--init-from", unbroken, "--output-dir", tmp_path / "frozen", "--learning-rate", 0)
    assert weights(tmp_path / "frozen") == weights(unbroken)


@pytest.mark.parametrize(
    ("optimizer", "launcher"), [pytest.param("adam", "mpich", marks=pytest.mark.long), ("lamb", "openmpi")]
)
def test_a_checkpoint_moves_between_rank_counts_and_sharding(flags, tmp_path, optimizer, launcher):
    exact = [*flags, "--dropout", 0, "--precision", "fp32", "--optimizer", optimizer, "--learning-rate", 0.02]
    cli(*exact, "--output-dir", tmp_path / "whole")
    moving = [*exact, "--output-dir", tmp_path / "moving"]
    launch("-m", "pretrain", *moving, "--zero", "--stop-at-step", 5, ranks=2, launcher=launcher)
    launch("-m", "pretrain", *moving, "--zero", "--stop-at-step", 9, ranks=3, launcher=launcher)
    cli(*moving)
    assert metrics(tmp_path / "moving", "loss") == pytest.approx(metrics(tmp_path / "whole", "loss"), abs=1e-4)


def test_a_rollback_keeps_what_the_run_has_been_given_since(flags, copy):
    cli(*flags, "--output-dir", copy, "--max-steps", STEPS + 4, "--stop-at-step", STEPS + 2)
    cli("--output-dir", copy, "--resume-from", 8, "--learning-rate", 1e-4)
    assert metrics(copy, "step")[-1] == STEPS + 4 and max(metrics(copy, "learning_rate")[8:]) < 1e-4


def test_an_edited_model_file_is_noticed_beside_init_from(flags, unbroken, tmp_path):
    (shape := tmp_path / "deep.json").write_text(json.dumps({"num_hidden_layers": 3}))
    command = [*flags, "--init-from", unbroken, "--resize", "--model", shape, "--output-dir", tmp_path / "run"]
    cli(*command, "--stop-at-step", 1)
    shape.write_text(json.dumps({"num_hidden_layers": 4}))
    with pytest.raises(UserError, match=r"another --model \(num_hidden_layers 3, not 4"):
        cli(*command)
