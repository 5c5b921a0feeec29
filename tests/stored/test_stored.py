"""What a release has stored keeps opening. The folders here are never changed: a new format version adds one.

Each has a corpus prepared from data/samples, a run stopped at step 5 of 12, and the unbroken run's losses.
The run of v2 has two corpora and three phases, which change the weights, length, batch, masks, objective and schedule.
"""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import cli, metrics


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v*")), ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


@pytest.mark.parametrize("folder", ["run", "anew"])
def test_the_settings_and_the_corpus_give_the_same_run_resumed_or_anew(stored, folder):
    run, unbroken = stored / folder, json.loads((stored / "unbroken.json").read_text())
    moved = ["--data", *sorted(stored.glob("corpus*")), "--model", stored / "config.json", "--output-dir", run]
    before = metrics(stored / "run")
    cli("--config", stored / "run" / "config.yaml", *moved)
    assert (metrics(run)[:5] == before) == (folder == "run")  # with their times, so these steps were not made again
    assert metrics(run, "loss") == pytest.approx(unbroken["loss"], abs=1e-3)
    assert metrics(run)[-1]["eval_mlm_loss"] == pytest.approx(unbroken["eval_mlm_loss"], abs=1e-3)
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.step for event in events] == list(range(1, 13))


def test_a_branch_follows_the_run_though_its_data_has_moved(stored):
    moved = ["--data", *sorted(stored.glob("corpus*")), "--model", stored / "config.json"]
    cli("--branch-from", stored / "run", *moved, "--output-dir", stored / "branch")
    unbroken = json.loads((stored / "unbroken.json").read_text())
    assert metrics(stored / "branch", "loss") == pytest.approx(unbroken["loss"][5:], abs=1e-3)


def test_the_run_is_reported_and_exported(stored, capsys):
    cli("report", stored / "run")
    assert "step 5 of 12" in capsys.readouterr().out
    cli("export", stored / "run", "--output-dir", stored / "exported")
    assert transformers.AutoModelForPreTraining.from_pretrained(stored / "exported").config.hidden_size == 8
