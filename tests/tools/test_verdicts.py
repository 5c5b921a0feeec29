"""What `report` says of a run is what a user takes it to mean."""

import json
import random
import re
from itertools import product
from pydoc_data.topics import topics

import pytest
import yaml

from pretrain.commands.report.review import review
from pretrain.commands.report.words import describe, verdict
from pretrain.run.health import Facts
from pretrain.run.health.text import overlap
from pretrain.run.job import Job
from pretrain.store.run_folder import RunFolder
from tests.helpers import ROOT, cli, metrics
from tests.run import test_health


def made_up(path, rows, state="finished", **facts):
    rows, folder = list(rows), RunFolder(path)
    folder.metrics.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    folder.write_status(state, len(rows), len(rows))
    Facts(max_steps=len(rows), **facts).write(folder)
    return review(folder)


@pytest.mark.parametrize(
    ("held_out", "before", "state", "words"),
    [
        (6.54, None, "finished", "no fault, but little was learned: the held-out loss is only 2% below"),
        (6.54, None, "stopped", "no fault so far, but little has been learned yet"),
        (6.69, None, "finished", "no fault, but little was learned: the held-out loss is about"),
        (5.5, None, "finished", "healthy."),
        (3.0, 3.5, "finished", "healthy."),
        (3.0, 3.005, "finished", "no fault, but nothing was learned: the held-out loss is no lower than before"),
        (3.0, 2.7, "finished", "no fault, but nothing was learned: the held-out loss is higher than before"),
    ],
)
def test_healthy_means_that_the_model_has_learned(tmp_path, held_out, before, state, words):
    scores = {"eval_mlm_loss": held_out, "unigram_loss": 6.69}
    rows = test_health.rows(lambda step: scores if step == 100 else {}, steps=100)
    assert verdict(made_up(tmp_path, rows, state, eval_before={"eval_mlm_loss": before} if before else {})).startswith(
        words
    )


def test_an_adapted_model_that_has_learned_one_text_and_forgotten_another_is_healthy(tmp_path):
    scores = {"eval_mlm_loss": 3.0, "eval_mlm_loss/mine": 3.0}
    before = {"eval_mlm_loss": 2.5, "eval_mlm_loss/mine": 4.0}
    rows = test_health.rows(lambda step: scores if step == 100 else {}, steps=100)
    assert verdict(made_up(tmp_path, rows, eval_sets=("general", "mine"), eval_before=before)) == "healthy."


@pytest.fixture
def phased(small, tmp_path, monkeypatch):
    """Runs these phases. Returns the run, the samples that each step drew, and the size of each step's text."""
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(topics["specialnames" if name == "a" else "types"][:6000])
    drawn, sizes, batches = {}, {}, Job.batches

    def counting(job, step):
        with monkeypatch.context() as patch:
            corrupt, counts = job.objective.corrupt, []
            patch.setattr(job.objective, "corrupt", lambda each: counts.append(len(each.sizes)) or corrupt(each))
            made = batches(job, step)
        drawn[step], sizes[step] = sum(counts), sum(map(len, job.inputs.blends[job.plan.phase(step).index].sources))
        return made

    def run(*phases):
        monkeypatch.setattr(Job, "batches", counting)
        (config := tmp_path / "phases.yaml").write_text(yaml.safe_dump({"phases": phases}))
        cli(*small, "--config", config, "--data", tmp_path / "a.txt", "--output-dir", tmp_path / "run")
        return RunFolder(tmp_path / "run"), [drawn[step] / sizes[step] for step in sorted(drawn)]

    return run


def as_the_second_release_wrote(folder, epochs_per_step):
    facts = json.loads(folder.health.read_text())
    del facts["phases"], facts["overlap"]
    folder.health.write_text(json.dumps(facts | {"version": 1, "epochs_per_step": epochs_per_step}))


def epochs_said(folder):
    return re.search(r"tokens \((.*)\)", "\n".join(describe(review(folder))))[1]


def test_epochs_are_counted_from_the_samples_of_ramps_and_phases(phased, tmp_path):
    folder, epochs = phased(
        {"max_steps": 5, "initial_batch_size": 2, "batch_ramp_steps": 4},
        {"max_steps": 2, "global_batch_size": 40},
        {"max_steps": 2, "data": [str(tmp_path / "b.txt")]},
        {"max_steps": 2, "global_batch_size": 3},
    )
    first, other, again = sum(epochs[:7]), sum(epochs[7:9]), sum(epochs[:7] + epochs[9:])
    assert epochs_said(folder) == f"{first:.3g} epochs, then {other:.3g} epochs, then {again:.3g} epochs"
    assert [Facts.read(folder).epochs(step) for step in (1, 3, 6)] == pytest.approx(
        [sum(epochs[:n]) for n in (1, 3, 6)]
    )
    as_the_second_release_wrote(folder, epochs[4])
    assert epochs_said(folder) == f"{first:.3g} epochs, then other text, then {again:.3g} epochs"


def test_a_text_keeps_its_epochs_at_another_length(phased):
    folder, epochs = phased({"max_steps": 3}, {"max_steps": 3, "max_seq_length": 64})
    assert epochs_said(folder) == f"{sum(epochs):.3g} epochs"
    as_the_second_release_wrote(folder, epochs[0])
    assert Facts.read(folder).epochs(6) == pytest.approx(sum(epochs), rel=0.1)


@pytest.mark.parametrize(("batches", "is_overfitting"), [((1, 100), True), ((100, 1), False)])
def test_overfitting_goes_by_those_epochs(phased, batches, is_overfitting):
    """The first phase's batch would give the other answer. The text has about 75 samples."""
    phases = [{"max_steps": 1, "global_batch_size": size} for size in batches]
    folder, _ = phased(*phases)
    rows = test_health.rows(
        steps=40, eval_every=5, loss=lambda step: 6 - step / 20, held_out=lambda step: 5 + step / 30
    )
    folder.metrics.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert ("overfitting" in verdict(review(folder))) == is_overfitting


def test_stored_runs_of_both_releases_have_their_epochs():
    old = ROOT / "tests" / "stored"
    per_step = json.loads((old / "v1/run/health.json").read_text())["epochs_per_step"]
    assert epochs_said(RunFolder(old / "v1/run")) == f"{len(metrics(old / 'v1/run')) * per_step:.3g} epochs"
    # Batches of 2, 4, 6, 6 and 6 from 78 samples, and then one step on another file.
    assert epochs_said(RunFolder(old / "v2-phases/run")) == f"{24 / 78:.3g} epochs, then other text"


def random_text(letters, length, seed=0):
    return "".join(random.Random(seed).choices(letters, k=length))


def windows(text, size, stride):
    return " ".join(text[start : start + size] for start in range(0, len(text) - size + 1, stride))


@pytest.mark.parametrize(("stride", "is_suspect"), [(1, True), (6, False)])
def test_a_run_on_overlapping_words_is_suspect_from_its_first_step(small, tmp_path, caplog, stride, is_suspect):
    """So small a vocabulary cuts each word into pieces."""
    (data := tmp_path / "dna.txt").write_text(
        "\n\n".join(windows(random_text("ACGT", 300, n), 6, stride) for n in range(40))
    )
    for more in (["--stop-at-step", 1], []):
        cli(*small, "--data", data, "--objective", "mlm", "--max-steps", 2, "--output-dir", tmp_path / "run", *more)
    assert caplog.text.count("the scores are suspect at step 1: 100% of the words overlap") == is_suspect
    assert (verdict(review(RunFolder(tmp_path / "run"))) == "the scores are suspect.") == is_suspect


@pytest.mark.parametrize("letters", ["ACGT", "AAAATTTTCG", "ACDEFGHIKLMNPQRSTVWY"])
def test_windows_overlap_by_their_stride_alone(letters):
    for size, stride in product(range(2, 9), range(1, 9)):
        share = overlap([windows(random_text(letters, 3000), size, stride)])
        assert share > 0.6 if 2 * stride <= size else share < 0.4 or stride < size, (size, stride, share)


def test_prose_code_numbers_and_repeats_do_not_overlap():
    code = [path.read_text() for path in sorted((ROOT / "pretrain").rglob("*.[pc]*")) if path.suffix in (".py", ".c")]
    others = [" ".join(map(str, range(2000))), "0 " * 500, "AAAAAA " * 500, " ".join(random_text("ACGT", 500)), "ab ba"]
    assert max(overlap([text]) for text in [*topics.values(), *code, *others]) < 0.1
