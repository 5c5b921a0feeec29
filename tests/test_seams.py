"""What each seam promises to whoever adds an objective, a family, a flag or an observer."""

import json
import re
import sys
from dataclasses import replace
from typing import ClassVar

import pytest
import transformers

from pretrain import objectives
from pretrain.config.resume_rules import OnResume
from pretrain.config.settings import Settings
from pretrain.model.families import table
from pretrain.run import train
from pretrain.run.observers import Observer, Observers
from tests.helpers import ROOT, SMALL_MODEL, cli, metrics, weights

SWAP = """
from dataclasses import replace

import numpy as np
import torch.nn.functional as F

from pretrain.objectives import Objective


class Swap(Objective):
    loss_names = ("swap_loss",)

    def corrupt(self, drawn):
        ids = drawn.batch.input_ids
        targets = np.flatnonzero(drawn.batch.position_ids % 5 == 2)
        labels, ids[targets] = ids[targets], drawn.tokenizer.mask_id
        return replace(drawn.batch, targets=targets, labels=labels)

    def counts(self, batch):
        return [len(batch.labels)]

    def losses(self, inputs, scales):
        return [self.model.word_loss(self.model(inputs, self.ops), inputs, self.ops, scales[0])]

    def evaluation_sums(self, inputs):
        (logits,) = self.model.word_logits(self.model(inputs, self.ops), inputs, self.ops)
        return {"swap_loss": (F.cross_entropy(logits, inputs.labels, reduction="sum").item(), len(logits))}


OBJECTIVE = Swap
"""


def test_a_new_objective_is_one_file(small, tmp_path, monkeypatch, capsys):
    (tmp_path / "swap.py").write_text(SWAP)
    monkeypatch.setattr(objectives, "__path__", [*objectives.__path__, str(tmp_path)])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    flags = [*small, "--objective=swap", "--max-steps=40", "--weight-init=bert"]
    cli(*flags, "--output-dir", whole := tmp_path / "whole")
    for more in (["--stop-at-step=13"], []):
        cli(*flags, "--output-dir", tmp_path / "broken", *more)
    rows = metrics(whole)
    assert rows[-1]["eval_swap_loss"] < rows[0]["swap_loss"] - 0.2 and "mlm" not in json.dumps(rows)
    assert weights(whole) == weights(tmp_path / "broken")
    cli("report", whole)
    assert f"Held-out  loss {rows[-1]['eval_swap_loss']:.3f}" in capsys.readouterr().out


def test_the_loop_engines_checkpoints_and_logs_name_no_objective_or_family():
    files = [path for name in ("run", "engines", "trainer") for path in (ROOT / "pretrain" / name).rglob("*.py")]
    named = [
        path.name for path in files if re.search(r"mlm|nsp(?!ort|ect|ose|ace)|\bBert|ModernBert", path.read_text())
    ]
    assert len(files) > 30 and not named


def test_a_new_family_is_one_line_in_the_table(small, tmp_path, monkeypatch):
    from pretrain.model.families import bert
    from pretrain.model.families.bert.config import BertConfig

    class Config(BertConfig):
        types = {"ernie": ("ERNIE", "Ernie")}  # noqa: RUF012
        model_type: str = "ernie"
        position_offset: ClassVar = 0

        def stock_name(self, name):
            return name.replace("bert.", "ernie.")

    def encoder(config):
        built.append(config.model_type)
        return bert.FAMILY.encoder(config)

    assert "ernie" not in table._BY_TYPE
    built = []
    monkeypatch.setitem(table._BY_TYPE, "ernie", replace(bert.FAMILY, config=Config, encoder=encoder))
    (tmp_path / "config.json").write_text(json.dumps(SMALL_MODEL | {"model_type": "ernie"}))
    cli(*small, "--model", tmp_path / "config.json", "--max-steps=2", "--output-dir", tmp_path / "run")
    assert set(built) == {"ernie"}  # without the line, its stock module would have trained
    cli("export", tmp_path / "run", "--output-dir", tmp_path / "new")  # which holds it to the stock model's outputs
    assert type(transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "new")).__name__ == "ErnieForMaskedLM"


@pytest.mark.parametrize(("preset", "family"), [("tiny", "bert"), ("modern-tiny", "modernbert")])
def test_a_preset_trains_its_own_family(small, tmp_path, preset, family):
    cli(*small, "--model", preset, "--max-steps=1", "--output-dir", tmp_path)
    assert json.loads((tmp_path / "model" / "config.json").read_text())["model_type"] == family


@pytest.mark.parametrize("name", Settings.model_fields)
def test_every_flag_says_what_a_resume_may_do_with_it(name):
    assert len([each for each in Settings.model_fields[name].metadata if isinstance(each, OnResume)]) == 1


def test_an_observer_gets_each_row_once_and_its_state_back(small, tmp_path, monkeypatch):
    class Steps(Observer):
        name = "steps"

        def __init__(self, stored):
            self.seen = stored.get(self.name, {}).get("seen", [])

        def observe(self, row):
            self.seen.append(row["step"])

        def state(self):
            return {"seen": list(self.seen)}

    def with_steps(stored):
        (observers := Observers(stored)).add(Steps(stored))
        return observers

    monkeypatch.setattr(train, "Observers", with_steps)
    for more in (["--stop-at-step=2"], []):
        cli(*small, "--max-steps=5", "--output-dir", tmp_path, *more)
    record = json.loads((tmp_path / "checkpoints" / "step-00000005" / "checkpoint.json").read_text())
    assert record["observers"]["steps"] == {"seen": [1, 2, 3, 4, 5]}


def test_only_the_store_knows_of_earlier_releases():
    files = [path for path in (ROOT / "pretrain").rglob("*.py") if "store" not in path.relative_to(ROOT).parts]
    words = r"(?i)(first|second|earlier|older) release(?!s? of `)|\bversion [12]\b(?!\.)|version\W+ (==|<|!=) "
    assert len(files) > 200 and not [path.name for path in files if re.search(words, path.read_text())]
