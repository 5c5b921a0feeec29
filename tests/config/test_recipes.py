"""The shipped recipes, against the figures of their publications."""

import json
from dataclasses import replace

import pytest
import torch

from pretrain.config.phases import phases_of, updated
from pretrain.config.recipe_names import recipes
from pretrain.config.yaml_files import read_config
from pretrain.errors import UserError
from pretrain.model import named_config
from pretrain.plan.resolve import defaults
from pretrain.run.trainer_setup import optimizer_of
from pretrain.trainer import Trainer
from tests.helpers import ROOT, cli, job_of, metrics, request
from tests.published import publish

PUBLISHED = ["bert-phase1", "bert-phase2", "mosaic-base", "nvidia-large-phase1", "nvidia-large-phase2"]
SECOND_PHASES = ["bert-phase2", "nvidia-large-phase2"]


def phases(name, *flags):
    given = request("--config", name, *["--init-from", "run"] * (name in SECOND_PHASES), *flags).values()
    return phases_of(updated(defaults(), given))


def recipe(name):
    return phases(name)[0]


def test_the_recipes_are_those_that_the_manual_lists():
    published = ["bert", "ettin-17m", "modernbert-base", "mosaic-base", "nvidia-large"]
    assert recipes() == sorted(["adapt", "classic", "fast", "fast-2", *published])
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
    assert [(each.optimizer, each.learning_rate) for each in (first, second)] == [
        ("apex-lamb", 6e-3),
        ("apex-lamb", 4e-3),
    ]


@pytest.mark.parametrize("name", ["bert", "nvidia-large"])
def test_one_run_has_the_phases_that_can_be_run_apart(name):
    apart = (
        {"model", "init_from", "learning_rate", "final_lr_ratio", "warmup_steps"}
        if name == "bert"
        else {"model", "init_from"}
    )
    for number, phase in enumerate(phases(name), 1):
        assert phase.model_dump(exclude=apart) == recipe(f"{name}-phase{number}").model_dump(exclude=apart)


def test_a_later_phase_by_itself_has_the_rotary_bases_of_those_before():
    (third,) = phases("modernbert-base-phase3", "--init-from", "run")
    assert (third.global_rope_theta, third.local_rope_theta, third.learning_rate) == (16e4, 1e4, 3e-4)


@pytest.mark.parametrize("name", ["bert-phase3", "fast-phase1"])
def test_a_phase_that_a_recipe_lacks_is_refused(name):
    with pytest.raises(UserError, match="has no phase"):
        request("--config", name)


def test_mosaics_samples_and_decay_are_converted():
    mosaic = recipe("mosaic-base")
    assert mosaic.max_steps * mosaic.global_batch_size == 286_720_000 and mosaic.eval_mask_rate == 0.15
    assert mosaic.weight_decay * mosaic.learning_rate == pytest.approx(1e-5)


@pytest.mark.parametrize("name", SECOND_PHASES)
@pytest.mark.parametrize("flags", [[], ["--model", "large"]])
def test_a_second_phase_never_starts_from_nothing(name, flags):
    with pytest.raises(UserError, match="--init-from"):
        job_of("--config", name, *flags)


@pytest.mark.parametrize("name", sorted({*recipes(), *PUBLISHED} - {"adapt", *SECOND_PHASES}))
def test_a_recipe_trains_when_it_is_scaled_down(small, tmp_path, name):
    model = ["--model", "modern-tiny"] * str(recipe(name).model).startswith("modern")
    cli("--config", name, *small, *model, "--max-steps", 3, "--output-dir", tmp_path / "first")
    assert metrics(tmp_path / "first", "skipped") == [False] * 3
    if (second := name.replace("phase1", "phase2")) != name:
        flags = ["--global-batch-size", 2, "--max-steps", 2, "--eval-samples", 2, "--output-dir", tmp_path / "second"]
        cli("--config", second, "--init-from", tmp_path / "first", *flags)
        assert max(metrics(tmp_path / "second", "tokens")) > 2 * 128


@pytest.mark.parametrize(
    ("name", "bases"),
    [
        ("modernbert-base", [(1e4, 1e4), (16e4, 1e4), (16e4, 1e4)]),
        ("ettin-17m", [(1e4, 1e4), (16e4, 1e4), (16e4, 16e4)]),
    ],
)
def test_a_phased_recipe_has_its_rotary_bases_and_fits_its_model(name, bases):
    assert [(each.global_rope_theta, each.local_rope_theta) for each in phases(name)] == bases
    assert max(each.max_seq_length for each in phases(name)) <= named_config(recipe(name).model).max_length
    for other in (["--model", "base"], ["--init-from", "answerdotai/ModernBERT-base"]):
        assert phases(name, *other)[2].global_rope_theta is None


def one_minus_sqrt(peak, floor):
    return lambda done: peak * (floor + (1 - floor) * (1 - done**0.5))


# Each phase's tokens in billions, length, batch and rate by its progress; then warmup, ramp and the first batch.
TABLES = {
    "modernbert-base": (
        [
            (1719, 1024, 4608, lambda _: 8e-4),
            (250, 8192, 576, lambda _: 3e-4),
            (50, 8192, 576, one_minus_sqrt(3e-4, 1e-3)),
        ],
        *(3, 50, 768, 1e-5),
    ),
    "ettin-17m": (
        [
            (1700, 1024, 2768, lambda _: 3e-3),
            (250, 7999, 312, one_minus_sqrt(3e-3, 0.5)),
            (50, 7999, 312, one_minus_sqrt(1.5e-3, 0.04)),
        ],
        *(4, 1, 2768, 3e-4),
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_phased_recipe_follows_its_published_formulas(name):
    table, warmup, ramp, first_batch, decay = TABLES[name]
    plan = job_of("--config", name, "--model", "modern-tiny", "--vocab-size", 400, "--device", "cpu").plan
    for index, billions in [(0, 0.5), (0, 2), (0, 10), (0, 40), (0, 130), (0, 1600), (1, 1), (1, 200), (2, 5), (2, 49)]:
        (tokens, length, batch, rate), phase = table[index], plan.phases[index]
        steps = round(phase.ramp.steps_for(billions * 1e9 / length))
        step, seen = phase.first_step + steps, phase.ramp.samples(steps) * length / 1e9
        expected = rate(seen / tokens)
        if index == 0:  # each batch size of the ramp has as many steps, so the size grows as the root of the tokens
            expected *= min(1, seen / warmup)
            batch = min(batch, (first_batch**2 + (batch**2 - first_batch**2) * seen / ramp) ** 0.5)
        first, schedule = plan.schedule(step)
        assert schedule(step - first) == pytest.approx(expected, rel=5e-3)
        assert phase.samples(step)[1] == pytest.approx(batch, abs=1.5)
        assert phase.ramp.samples(phase.steps) * length / 1e9 == pytest.approx(tokens, rel=1e-3)
        assert phase.optimizer.weight_decay * plan.first_schedule.learning_rate == pytest.approx(decay, rel=1e-4)


def test_ettins_phases_take_as_many_steps_as_its_unpacked_batches_did():
    """Its checkpoints are 8.5B tokens apart, and two of them are step596528 and step599525."""
    plan = job_of("--config", "ettin-17m", "--model", "modern-tiny", "--vocab-size", 400, "--device", "cpu").plan
    assert [each.steps for each in plan.phases] == pytest.approx([599_525, 100_000, 20_000], rel=5e-3)
    assert plan.first.samples(0)[1] * 1024 == pytest.approx(8.5e9 / (599_525 - 596_528), rel=5e-3)


def nvidias(peak, warmup, steps):
    return lambda step: peak * (step / steps / warmup if step / steps < warmup else (1 - step / steps) ** 0.5)


NVIDIAS = nvidias(6e-3, 0.2843, 7038), nvidias(4e-3, 0.128, 1563)


@pytest.mark.parametrize(
    ("name", "published", "tolerance"),
    [
        ("nvidia-large-phase1", NVIDIAS[0], 1e-6),
        ("nvidia-large-phase2", NVIDIAS[1], 1e-6),
        ("bert-phase1", lambda step: 1e-4 * (step / 1e4 if step < 1e4 else 1 - step / 1e6), 0.011),
        ("bert", lambda step: 1e-4 * (step / 1e4 if step < 1e4 else 1 - step / 1e6), 0.011),
        ("bert-phase2", lambda step: 1e-5 * (step / 1e3 if step < 1e3 else 1 - step / 1e5), 0.011),
        ("nvidia-large", lambda step: NVIDIAS[step >= 7038](step % 7038), 1e-6),
        ("mosaic-base", lambda step: 5e-4 * (step / 4200 if step < 4200 else 1 - 0.98 * (step - 4200) / 65_800), 1e-6),
    ],
)
def test_a_recipes_rate_is_the_published_one_at_every_step(name, published, tolerance, tmp_path):
    model = ["--init-from", publish(tmp_path)] if name in SECOND_PHASES else ["--model", "tiny", "--vocab-size", 400]
    plan = job_of("--config", name, *model, "--max-seq-length", 64, "--device", "cpu").plan
    steps = range(0, plan.max_steps, plan.max_steps // 1000)
    rates = [rate(step - first) for step in steps for first, rate in [plan.schedule(step)]]
    assert rates == pytest.approx([published(step) for step in steps], rel=tolerance)


def test_nvidias_lamb_gives_vectors_adams_step_and_matrices_the_trust_ratio():
    given = job_of("--config", "nvidia-large-phase1", "--model", "tiny", "--vocab-size", 400, "--device", "cpu")
    optimizer = replace(optimizer_of(given.plan.first.optimizer, given.objective), learning_rate=0.01)
    model = torch.nn.Linear(8, 4)
    weight, bias = (each.detach().clone() for each in model.parameters())
    Trainer(model, lambda model, x: model(x).sum(), optimizer, precision="fp32").step([torch.ones(8)])
    # The first direction of Adam is the gradient's sign.
    torch.testing.assert_close(model.bias, bias - 0.01)
    direction = 1 + 0.01 * weight
    torch.testing.assert_close(model.weight, weight - 0.01 * direction * weight.norm() / direction.norm())


def test_a_small_model_moves_to_a_new_vocabulary_at_the_whole_rate(small, tmp_path):
    cli(*small, "--max-steps", 1, "--output-dir", tmp_path / "first")
    flags = ["--init-from", tmp_path / "first", *small[2:], "--vocab-size", 500, "--max-steps", 3]
    cli("--config", "adapt", "--new-tokenizer", *flags, "--output-dir", tmp_path / "adapted")
    cli("--config", "fast", *small, "--max-steps", 3, "--output-dir", tmp_path / "new")
    assert metrics(tmp_path / "adapted", "learning_rate") == metrics(tmp_path / "new", "learning_rate")
    assert json.loads((tmp_path / "adapted" / "model" / "config.json").read_text())["vocab_size"] == 500
