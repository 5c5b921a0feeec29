"""Real runs, sick and healthy: the log warns of what is wrong and of nothing else, and `report` agrees."""

import contextlib
import re
import time

import psutil
import pytest

import pretrain.run.job
from pretrain.commands.report.review import review
from pretrain.commands.report.words import describe
from pretrain.errors import DivergedError, UserError
from pretrain.store.run_folder import RunFolder
from tests.helpers import ROOT, cli, finish, hub_model, launch, metrics, python_command, shared, start

SLOWED = """
import sys, time
from pretrain.cli import main
from pretrain.parallel import launcher

from pretrain.engines.autograd import AutogradEngine
backward = AutogradEngine.backward
if launcher.detect().rank == 1:
    AutogradEngine.backward = lambda *arguments: time.sleep(0.1) or backward(*arguments)
sys.exit(main(sys.argv[1:]))
"""


def warnings(text):
    return re.findall(r"((?:the|one) [a-z ]+ at step \d+): ", text)


def verdict(run, log):
    """The report's text from its verdict on, once it is seen to agree with the log."""
    found = review(RunFolder(run))
    assert [f"{each.title} at step {each.step}" for each in found.warnings] == warnings(log)
    return "\n".join(describe(found)).partition("Verdict: ")[2]


@pytest.fixture
def train(tmp_path, caplog):
    def train(*flags):
        cli(*flags, "--output-dir", tmp_path / "run", "--keep-last", 1)
        return verdict(tmp_path / "run", caplog.text)

    return train


@pytest.fixture(params=["small", pytest.param("tiny", marks=pytest.mark.long)])
def model(request, small):
    return small if request.param == "small" else ["--device", "cpu"]


def test_a_rate_a_thousand_times_too_high_in_fp16(model, train, tmp_path, caplog):
    with pytest.raises(DivergedError):
        train(*model, "--learning-rate", 2 if len(model) == 2 else 20, "--max-steps", 200)
    text = verdict(tmp_path / "run", caplog.text)
    assert text.startswith("the loss has diverged") and "too high" in text and "loss scale is collapsing" in text


def test_a_rate_a_thousand_times_too_high_in_fp32(model, train, tmp_path, caplog):
    with contextlib.suppress(UserError):  # unless the decay has brought it back below a blind guess
        train(*model, "--learning-rate", 2, "--max-steps", 100, "--fp32")
    text = verdict(tmp_path / "run", caplog.text)
    assert text.startswith("the loss has diverged") and "from 2 to about 0.003" in text and "scale" not in text


def test_a_rate_far_too_low_is_told_once_across_a_resume(model, train, caplog):
    flags = [*model, "--learning-rate", 2e-6, "--max-steps", 100, "--eval-every", 25]
    train(*flags, "--stop-at-step", 60)
    text = train(*flags)
    assert text.startswith("the loss is stuck") and "too low" in text
    assert warnings(caplog.text) in (["the loss is stuck at step 25"], ["the loss is stuck at step 50"])


def test_a_tiny_corpus_for_many_epochs(model, train, tmp_path):
    from pydoc_data.topics import topics

    is_small = len(model) > 2
    (tmp_path / "text.txt").write_text(topics["specialnames"][: 2500 if is_small else 30_000])
    rate = ["--learning-rate", 0.01, "--dropout", 0] * is_small
    text = train(*model, *rate, "--data", tmp_path / "text.txt", "--max-steps", 600)
    assert text.startswith("the model is overfitting")


def test_a_starved_loader(small, train, monkeypatch):
    batches = pretrain.run.job.Job.batches
    monkeypatch.setattr(pretrain.run.job.Job, "batches", lambda *each: time.sleep(0.15) or batches(*each))
    assert train(*small, "--max-steps", 20).startswith("the data loader is starved")


@pytest.mark.long
def test_a_slowed_rank(small, tmp_path):
    log = launch("-c", SLOWED, *small, "--max-steps", 25, "--output-dir", tmp_path / "run", ranks=2)
    text = verdict(tmp_path / "run", log)
    assert text.startswith("one rank is slow") and "rank 1 on" in text and "warning: one rank is slow" in log


def test_a_run_that_must_find_its_loss_scale_gets_no_warning(small, train, tmp_path):
    assert train(*small, "--loss-scale", 2**30, "--max-steps", 150).startswith(("healthy.", "no fault, but little"))
    assert sum(metrics(tmp_path / "run", "skipped")) > 5


@pytest.mark.long
def test_a_rank_that_is_throttled_from_outside(tmp_path):
    run = tmp_path / "run"
    job = start([*python_command(2), "-m", "pretrain", "--device", "cpu", "--max-steps", 60, "--output-dir", run])
    while not (run / "metrics.jsonl").exists() and job.poll() is None:
        time.sleep(0.1)
    ranks = [each for each in psutil.Process(job.pid).children(recursive=True) if "pretrain" in each.cmdline()]
    (slowed,) = (each for each in ranks if each.environ().get("PMI_RANK") == "1")
    while not (run / "checkpoints").exists() and job.poll() is None:
        slowed.suspend()
        time.sleep(0.015)
        slowed.resume()
        time.sleep(0.005)
    text = verdict(run, finish(job))
    assert text.startswith("one rank is slow") and "rank 1 on" in text


@pytest.mark.long
def test_the_demo_on_eight_ranks_is_healthy_however_few_the_cores(tmp_path):
    log = launch("-m", "pretrain", "--device", "cpu", "--output-dir", tmp_path / "run", ranks=8, cwd=ROOT)
    assert verdict(tmp_path / "run", log) == "healthy."


@pytest.mark.long
@pytest.mark.parametrize(("name", "flags"), [("gutenberg", ["--document-break", "file"]), ("wikitext-2", [])])
def test_tiny_on_real_text_is_healthy(train, name, flags):
    assert train("--data", shared(f"data/{name}"), *flags, "--max-steps", 400) == "healthy."


@pytest.mark.long
def test_adapting_a_published_model_is_healthy(train):
    books, name = shared("data/gutenberg"), hub_model("google/bert_uncased_L-2_H-128_A-2")
    data = ["--data", books, "--document-break", "file", "--eval-data", books / "austen-persuasion.txt"]
    assert train("--init-from", name, *data, "--max-steps", 600) == "healthy."


@pytest.mark.long
def test_the_published_start_is_excused_for_its_plateau(train):
    assert "normal for --weight-init bert" in train("--config", "classic", "--weight-init", "bert", "--max-steps", 300)
