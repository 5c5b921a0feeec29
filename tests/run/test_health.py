"""The rules on made-up rows, whose faults are known. test_health_runs.py has real ones."""

import dataclasses
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain.plan.batch_ramp import BatchRamp
from pretrain.run.health import Facts, Monitor
from pretrain.run.health.facts import PhaseFacts


def an_epoch_in(steps):
    return (PhaseFacts(0, BatchRamp(32, 32, 0), 32 * steps, 0),)


FACTS = Facts(
    max_steps=1000,
    warmup_steps=100,
    learning_rate=1e-3,
    usual_learning_rate=1e-3,
    phases=an_epoch_in(1000),
    unigram_loss=6.5,
    hosts=("a", "a", "b", "b"),
)


def curve(step):
    return 4 + 2.5 * math.exp(-step / 200)


def rows(change=lambda step: {}, steps=1000, tokens=4096, seed=0, loss=curve, held_out=None, eval_every=100):
    """A healthy run, but for what `change` says of each step."""
    noise = np.random.default_rng(seed).normal(0, 3.7 / math.sqrt(0.15 * tokens), steps).tolist()
    for step in range(1, steps + 1):
        row = {"step": step, "mlm_loss": loss(step) + noise[step - 1], "loss_scale": 65536.0, "skipped": False}
        row |= {"tokens": tokens, "max_rank_tokens": tokens // 4, "seconds": 0.2, "data_seconds": 0.001}
        row |= {"compute_seconds": 0.15, "max_rank_compute_seconds": 0.16, "slowest_rank": step % 4}
        if step % eval_every == 0:
            row |= {"eval_mlm_loss": (held_out or loss)(step) + 0.2, "unigram_loss": 6.5}
        yield row | change(step)


def watch(rows, **facts):
    """What was told, and the names of what stands at the end."""
    monitor = Monitor(dataclasses.replace(FACTS, **facts))
    return [finding for row in rows for finding in monitor.observe(row)], monitor.standing()


def names(findings):
    return [finding.name for finding in findings]


@pytest.mark.parametrize(("later_rate", "is_fault"), [(0.15, True), (0.35, False)])
def test_a_loss_that_rises_with_the_mask_rate_is_no_spike(later_rate, is_fault):
    def change(step):
        return {"mask_rate": later_rate, "mlm_loss": curve(step) + 1.2} if step > 600 else {"mask_rate": 0.15}

    assert bool(watch(rows(change))[0]) == is_fault


@pytest.mark.parametrize("tokens", [32, 512, 4096, 4_000_000])
def test_noise_is_no_fault_at_any_batch_size(tokens):
    assert watch(rows(steps=10_000, tokens=tokens), max_steps=10_000) == ([], [])


@pytest.mark.parametrize(("height", "length"), [(3, 1), (1, 6), (2.5, 15)])
def test_a_spike_is_told_once_and_passes(height, length):
    told, standing = watch(rows(loss=lambda step: curve(step) + height * (620 <= step < 620 + length)))
    assert (names(told), standing) == (["spike"], [])
    assert 620 <= told[0].step < 626


def test_a_spike_that_stays_is_divergence():
    told, standing = watch(rows(loss=lambda step: curve(step) if step < 600 else 6.5))
    assert (names(told), standing) == (["spike", "diverged"], ["diverged"])
    assert "--resume-from" in told[1].remedy


def test_a_slow_climb_is_divergence():
    assert watch(rows(loss=lambda step: curve(step) + max(0, step - 400) / 300))[1] == ["diverged"]


@pytest.mark.parametrize("value", [None, math.nan, math.inf])
def test_a_loss_that_is_not_finite_is_divergence_unless_it_passes(value):
    assert watch(rows(lambda step: {"mlm_loss": value} if step > 500 else {}))[1] == ["diverged"]
    assert watch(rows(lambda step: {"mlm_loss": value} if step == 500 else {})) == ([], [])


def test_a_run_that_blows_up_and_then_learns_has_recovered():
    told, standing = watch(rows(loss=lambda step: 15 if 3 < step < 15 else curve(step)))
    assert (names(told), standing) == (["diverged"], [])


@pytest.mark.parametrize(
    ("scale", "expected"),
    [
        (lambda step: 2.0 ** max(12, 40 - step), []),  # found from far above
        (lambda step: 2.0 ** (16 - step // 300), []),
        (lambda step: 1.0, []),  # bf16 and fp32
        (lambda step: 65536.0 if step < 50 else 1.0, []),  # resumed in one of those
        (lambda step: 32.0, []),  # the user's choice
        (lambda step: 2.0 ** max(0, 16 - step // 40), ["loss_scale"]),
    ],
)
def test_only_a_scale_driven_near_one_has_collapsed(scale, expected):
    told, standing = watch(rows(lambda step: {"loss_scale": scale(step)}))
    assert names(told) == standing == expected


@pytest.mark.parametrize(
    ("facts", "step", "advice"),
    [
        ({"learning_rate": 1e-6}, 100, "too low"),
        ({"learning_rate": 0.1}, 100, "too high"),
        ({"start": "bert"}, 300, "normal for --weight-init bert"),
        ({}, 300, "Try a third"),
    ],
)
def test_the_remedy_for_a_stuck_loss_follows_the_settings(facts, step, advice):
    (finding,), standing = watch(rows(loss=lambda step: 6.3), **facts)
    assert (finding.step, standing) == (step, ["stuck"])
    assert advice in finding.remedy


def test_leaving_the_unigram_level_clears_it():
    told, standing = watch(rows(loss=lambda step: 6.3 if step < 500 else 5), start="bert")
    assert (names(told), standing) == (["stuck"], [])


def test_a_long_run_is_found_stuck_before_its_first_evaluation():
    told, _ = watch(rows(steps=2000, loss=lambda step: 6.2, eval_every=50_000))
    assert [(finding.name, finding.step) for finding in told] == [("stuck", 2000)]


def test_a_trained_model_that_stands_still_is_stuck_only_at_a_tiny_rate():
    before = {"start": "trained", "eval_before": {"eval_mlm_loss": 2.2}}
    assert watch(rows(loss=lambda step: 2), **before) == ([], [])
    assert watch(rows(loss=lambda step: 2), **before, learning_rate=1e-7)[1] == ["stuck"]


def test_a_rising_held_out_loss_is_overfitting_only_on_repeated_text():
    def held_out(step):
        return curve(step) + max(0, step - 400) / 1000

    assert watch(rows(held_out=held_out), phases=an_epoch_in(100))[1] == ["overfitting"]
    assert watch(rows(held_out=held_out), phases=an_epoch_in(1000)) == ([], [])


def test_text_of_another_kind_may_fall_behind():
    lagging = list(rows(held_out=lambda step: 6 - step / 10_000))
    assert watch(lagging, phases=an_epoch_in(50), has_eval_data=True) == ([], [])
    assert watch(lagging, phases=an_epoch_in(50))[1] == ["overfitting"]


def test_a_slow_rank_is_named_but_ranks_that_take_turns_are_not():
    slow = {"seconds": 0.4, "max_rank_compute_seconds": 0.35, "compute_seconds": 0.2}
    (finding,), standing = watch(rows(lambda step: slow | {"slowest_rank": 2}))
    assert standing == ["slow_rank"] and "rank 2 on b" in finding.evidence and "another process" in finding.remedy
    assert watch(rows(lambda step: slow | {"slowest_rank": step // 7 % 4})) == ([], [])
    (finding,), _ = watch(rows(lambda step: slow | {"slowest_rank": 3, "max_rank_tokens": 1700}))
    assert "--global-batch-size" in finding.remedy


def test_a_starved_loader_needs_more_than_a_hiccup():
    waiting = {"seconds": 0.5, "data_seconds": 0.3}
    told, standing = watch(rows(lambda step: waiting if step < 200 else {}))
    assert (names(told), standing) == (["starved_loader"], [])
    assert watch(rows(lambda step: {"seconds": 30, "data_seconds": 29.8} if step % 100 == 1 else {})) == ([], [])


def test_a_lasting_problem_is_told_ever_more_rarely():
    told, _ = watch(rows(lambda step: {"data_seconds": 0.1}, steps=20_000), max_steps=20_000)
    assert names(told) == ["starved_loader"] * 5


def _troubled(step):
    change = {"mlm_loss": math.nan if step < 3 else 9} if step < 3 or step in (150, 151) or step > 330 else {}
    return change | {"data_seconds": 0.1 * (step > 200), "loss_scale": 2.0 ** max(0, 16 - step // 25)}


@given(st.integers(1, 399))
def test_a_monitor_restored_from_json_says_what_an_unbroken_one_does(cut):
    run, first = list(rows(_troubled, steps=400)), Monitor(FACTS)
    told = [finding for row in run[:cut] for finding in first.observe(row)]
    state = first.state()
    first.observe(run[cut])  # the checkpoint's thread writes the state while the run goes on
    second = Monitor(FACTS, json.loads(json.dumps(state, allow_nan=False)))
    told += [finding for row in run[cut:] for finding in second.observe(row)]
    assert (told, second.standing()) == watch(run)
    assert set(names(told)) == {"spike", "starved_loader", "loss_scale", "diverged"}
