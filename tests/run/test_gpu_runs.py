"""Whole runs on a GPU."""

import pytest

from tests.helpers import cli, launch, metrics, weights

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("flags", [["--no-compile"], ["--model=modern-tiny", "--precision=bf16", "--optimizer=lamb"]])
def test_a_resumed_run_equals_an_unbroken_one(flags, tmp_path):
    run = ["-m", "pretrain", "--device=cuda", "--deterministic", "--max-steps=30", "--dropout=0.1", *flags]
    launch(*run, "--output-dir", tmp_path / "whole")
    launch(*run, "--output-dir", tmp_path / "broken", "--stop-at-step=13")
    launch(*run, "--output-dir", tmp_path / "broken")
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")


@pytest.mark.parametrize("model", ["tiny", "modern-tiny"])
def test_a_run_follows_the_cpus_and_learns(model, tmp_path):
    run = ["--model", model, "--dropout=0"]
    cli(*run, "--device=cuda", "--output-dir", tmp_path / "gpu")
    cli(*run, "--device=cpu", "--precision=fp32", "--stop-at-step=20", "--output-dir", tmp_path / "cpu")
    assert metrics(tmp_path / "gpu", "loss")[:20] == pytest.approx(metrics(tmp_path / "cpu", "loss"), abs=5e-3)
    last = metrics(tmp_path / "gpu")[-1]
    assert last["eval_mlm_loss"] < last["unigram_loss"] - 0.6
