"""The shipped recipes, against the figures of their publications."""

import pytest

from pretrain.cli.flags import parse
from pretrain.config.settings import Settings
from pretrain.config.yaml_files import read_config, recipes
from pretrain.errors import UserError
from tests.helpers import ROOT, cli, metrics

PUBLISHED = ["bert-phase1", "bert-phase2", "mosaic-base", "nvidia-large-phase1", "nvidia-large-phase2"]
SECOND_PHASES = [name for name in recipes() if name.endswith("-phase2")]


def recipe(name):
    return parse(Settings, ["--config", name, *["--init-from", "run"] * (name in SECOND_PHASES)])


def test_the_recipes_are_those_that_the_manual_lists():
    assert recipes() == sorted(["fast", *PUBLISHED])
    assert all(f"`{name}`" in (ROOT / "docs" / "recipes.md").read_text() for name in recipes())


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_recipe_leaves_nothing_that_matters_to_a_default(name):
    given = read_config(name)
    assert given["weight_init"] == "bert"
    assert {"objective", "mask_rate", "dropout", "max_seq_length", "global_batch_size", "max_steps"} <= given.keys()
    assert {"optimizer", "learning_rate", "lr_schedule", "weight_decay", "beta1", "beta2", "epsilon"} <= given.keys()
    assert {"bias_correction", "max_grad_norm"} <= given.keys() and given.keys() & {"warmup_steps", "warmup_proportion"}
    assert ("model" in given) == (name not in SECOND_PHASES)


def test_berts_phases_add_up_to_the_paper():
    first, second = recipe("bert-phase1"), recipe("bert-phase2")
    steps = first.max_steps + second.max_steps
    assert (steps, first.max_steps / steps, first.max_seq_length, second.max_seq_length) == (10**6, 0.9, 128, 512)
    assert (first.learning_rate, first.warmup_steps, first.global_batch_size) == (1e-4, 10_000, 256)
    assert second.learning_rate == pytest.approx(first.learning_rate * (1 - first.max_steps / steps))
    assert not first.bias_correction and not second.bias_correction


def test_nvidias_phases_give_its_batches_and_warmups():
    first, second = recipe("nvidia-large-phase1"), recipe("nvidia-large-phase2")
    assert (first.global_batch_size, second.global_batch_size) == (8 * 8192, 8 * 4096)
    assert [int(each.warmup_proportion * each.max_steps) for each in (first, second)] == [2000, 200]
    assert [(each.optimizer, each.learning_rate) for each in (first, second)] == [("lamb", 6e-3), ("lamb", 4e-3)]


def test_mosaics_samples_and_decay_are_converted():
    mosaic = recipe("mosaic-base")
    assert mosaic.max_steps * mosaic.global_batch_size == 286_720_000
    assert mosaic.weight_decay * mosaic.learning_rate == pytest.approx(1e-5)


@pytest.mark.parametrize("name", SECOND_PHASES)
@pytest.mark.parametrize("flags", [[], ["--model", "large"]])
def test_a_second_phase_never_starts_from_nothing(name, flags):
    with pytest.raises(UserError, match="--init-from"):
        parse(Settings, ["--config", name, *flags])


@pytest.mark.parametrize("name", sorted(set(recipes()) - set(SECOND_PHASES)))
def test_a_recipe_trains_when_it_is_scaled_down(small, tmp_path, name):
    cli("--config", name, *small, "--max-steps", 3, "--output-dir", tmp_path / "first")
    assert metrics(tmp_path / "first", "skipped") == [False] * 3
    if (second := name.replace("phase1", "phase2")) != name:
        flags = ["--global-batch-size", 2, "--max-steps", 2, "--eval-samples", 2, "--output-dir", tmp_path / "second"]
        cli("--config", second, "--init-from", tmp_path / "first", *flags)
        assert max(metrics(tmp_path / "second", "tokens")) > 2 * 128
