"""A run that did not store its recipe goes on with its own command, though that recipe has been corrected since."""

import pytest

from pretrain.config import recipe_names
from pretrain.config.phases import phases_of, updated
from pretrain.plan.resolve import defaults
from pretrain.store.migrations import recipes
from tests.helpers import cli, request
from tests.stored.test_stored import Stored, assert_losses


def test_a_requeued_job_keeps_the_recipe_that_it_began_with(tmp_path, monkeypatch):
    stored = Stored("v2-fast-2", tmp_path / "moved", monkeypatch, cached=False)
    text = (recipe_names.RECIPES / "fast-2.yaml").read_text()
    (tmp_path / "fast-2.yaml").write_text(text.replace("optimizer: muon", "optimizer: lamb\nfinal_lr_ratio: 0.5"))
    monkeypatch.setattr(recipe_names, "RECIPES", tmp_path)
    monkeypatch.setitem(recipes._THEN, "fast-2", [{"optimizer": "muon", "final_lr_ratio": None}])
    cli(*stored.command, "--stop-at-step", stored.step + 1)
    cli(*stored.command)
    assert_losses(stored.run, stored.unbroken)


@pytest.mark.parametrize(
    ("name", "then"),
    [
        ("adapt", {"new_tokenizer": [True], "optimizer": ["muon"], "mask_rate": [0.3], "dropout": [0]}),
        ("bert-phase2", {"learning_rate": [1e-5], "warmup_steps": [1000], "final_lr_ratio": [0], "model": [None]}),
        ("bert-phase1", {"final_lr_ratio": [0]}),
        ("mosaic-base", {"final_lr_ratio": [0], "eval_mask_rate": [None]}),
        *((f"nvidia-large-phase{n}", {"optimizer": ["lamb"], "lr_schedule": ["polynomial"]}) for n in (1, 2)),
        ("modernbert-base", {"weight_decay": [0.0125, 0.033333, 0.033333]}),
        ("ettin-17m", {"weight_decay": [0.1, 0.1, 0.2], "global_batch_size": [4608] * 3}),
        ("ettin-17m", {"initial_batch_size": [576, None, None], "batch_ramp_tokens": [125e9, None, None]}),
    ],
)
def test_the_corrected_recipes_had_these_values(name, then):
    now = request("--config", name, "--init-from", "run").file.values
    given = recipes.recipe_as_given((recipes.UNRECORDED, {}), name, now)
    phases = phases_of(updated(defaults(), given | {"init_from": "run"}))
    assert {setting: [getattr(each, setting) for each in phases] for setting in then} == then
    assert recipes.recipe_as_given(None, name, now) == now
