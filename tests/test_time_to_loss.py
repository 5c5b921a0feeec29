"""The time-to-loss benchmark: its sweep and verdicts, and the whole command on a few steps."""

import json
import math

import pytest

from benchmarks.time_to_loss import Point, Run, summary, sweep
from tests.data.corpora import prose, write_documents
from tests.helpers import ROOT, launch, metrics


@pytest.mark.parametrize(("best", "tried"), [(2e-3, [1, 2, 4]), (8e-3, [1, 2, 4, 8, 16]), (1e-3, [0.5, 1, 2, 4])])
def test_a_sweep_goes_on_until_its_best_rate_is_inside(best, tried):
    run, results = Run("hf-bert", "tiny", 10, None, ("text",), 2, 32, 0, "cpu"), {}
    while missing := [each for each in sweep(run, results) if each not in results]:
        results[missing[0]] = {"points": [{"loss": abs(math.log(missing[0].rate / best))}]}
    assert sorted(each.rate * 1000 for each in results) == pytest.approx(tried)


def test_a_recipe_must_match_a_rivals_best_model_with_a_finished_run():
    rival = [Point(50, 0, 5.0, 4.0), Point(100, 0, 10.0, 4.2)]
    curves = {"hf-bert": rival, "a": [Point(5, 0, 1.0, 4.1), Point(10, 0, 2.5, 3.0)], "b": [Point(10, 0, 1.0, 4.1)]}
    reached, missed = summary(curves)
    assert reached.endswith("3.000 at 10; 0.200 of the steps, 0.500 of the time") and "not reached" in missed


@pytest.mark.long
def test_the_command_trains_scores_plots_and_keeps_its_results(tmp_path):
    sizes = ["--steps", 4, "--batch-size", 32, "--length", 32, "--jobs", 2, "--timing-steps", 2]
    command = ["-m", "benchmarks.time_to_loss", "--data", write_documents(tmp_path / "text.jsonl", prose(100)), *sizes]
    output = launch(*command, "--output-dir", tmp_path, cwd=ROOT)
    assert "fast against hf-modernbert's" in output and (tmp_path / "time-to-loss.png").stat().st_size > 10_000
    text = (tmp_path / "results.jsonl").read_text()
    scored = [row for row in map(json.loads, text.splitlines()) if not row["run"]["timing"]]
    assert len({point["tokens"] for row in scored for point in row["points"] if point["steps"] == 2}) == 1
    # Stock transformers' score is the run's own, so both saw the same masks.
    (fast,) = (row["points"][0]["loss"] for row in scored if row["run"]["recipe"] == "fast")
    assert fast == pytest.approx(metrics(tmp_path / "runs" / "tiny-fast-2-own-0")[-1]["eval_mlm_loss"], rel=1e-4)
    launch(*command, "--output-dir", tmp_path, cwd=ROOT)
    assert (tmp_path / "results.jsonl").read_text() == text
