"""`compare`'s intervals, against textbook cases and in simulation."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats

from pretrain.commands.compare.intervals import Jackknifed, Measured, interval
from pretrain.tasks.fine_tuner import Fit
from pretrain.tasks.metrics import Metric, mean_of_column
from pretrain.tasks.tuning import tune

MEAN, UNBOUNDED = mean_of_column("mean", 0), Metric("error", np.mean, bounds=(0, np.inf))


def measured(outcomes):
    """As `Measured.of` gives it for a mean, but quickly. `outcomes` is [seeds, examples]."""

    def jackknifed(*added):
        each = np.hstack([outcomes, np.tile(added, (len(outcomes), 1))])
        return Jackknifed(each.mean(1), (each.sum(1, keepdims=True) - each) / (each.shape[1] - 1))

    return Measured(MEAN, jackknifed(), (jackknifed(0), jackknifed(1)))


def measure(outcomes, metric=None, groups=None):
    return Measured.of(outcomes[..., None], metric or MEAN, np.arange(outcomes.shape[1]) if groups is None else groups)


@pytest.mark.parametrize(("right", "rows"), [(20, 20), (19, 20), (0, 20), (10, 20), (99, 100), (300, 390)])
def test_for_an_accuracy_it_is_clopper_and_pearsons_interval(right, rows):
    ours = interval(measure(1.0 * (np.arange(rows) < right)[None]))
    assert ours == pytest.approx(tuple(scipy.stats.binomtest(right, rows).proportion_ci()), abs=1e-6)


def test_without_seeds_or_bounds_a_difference_has_the_paired_t_interval():
    first, second = np.random.default_rng(0).random((2, 1, 50))
    ours = interval(*(measure(each, UNBOUNDED) for each in (second, first)))
    assert ours == pytest.approx(tuple(scipy.stats.ttest_rel(second[0], first[0]).confidence_interval()))


def test_with_examples_that_agree_it_is_welchs_interval():
    first, second = np.array([0.5, 0.6, 0.52]), np.array([0.7, 0.71, 0.69])
    ours = interval(*(measure(np.tile(each[:, None], 20), UNBOUNDED) for each in (second, first)))
    assert ours == pytest.approx(tuple(scipy.stats.ttest_ind(second, first, equal_var=False).confidence_interval()))


def test_copies_of_an_example_in_one_group_add_no_certainty():
    outcomes = np.random.default_rng(0).random((3, 30))
    copies = measure(outcomes.repeat(5, 1), groups=np.arange(30).repeat(5))
    assert interval(copies) == pytest.approx(interval(measured(outcomes)))


def simulate(rng, seeds, examples, luck, own, noise, rate_gap, advantage):
    """The verdict on two models, each of whose seeds chooses its rate as `compare` does, by a noisy dev score."""
    settings, metric = SimpleNamespace(tunes=True, learning_rates=()), Metric("accuracy", lambda score: score)
    tuner = SimpleNamespace(settings=settings, metric=metric, default_rate=1)
    tuner.statistics = lambda fit, split: fit.predictions[split]

    def fit(_tuner, rate, _seed):
        quality = luck * (rng.normal() - rate_gap * abs(np.log2(rate) - 1))
        return Fit({"test": quality, "dev": quality + luck * rng.normal()})

    ease, pair = 0.7 + rng.normal(size=examples), []
    for shift in (advantage, 0):
        quality = np.array([[tune(tuner, seed, fit).fit.predictions["test"]] for seed in range(seeds)])
        margins = shift + ease + own * rng.normal(size=examples) + quality + noise * rng.normal(size=(seeds, examples))
        pair.append(measured((margins > 0).astype(float)))
    low, high = interval(*pair)
    return int(low > 0) - int(high < 0)


@pytest.mark.parametrize("seeds", [2, 3, 5])
@pytest.mark.parametrize(
    ("examples", "luck", "own", "noise", "rate_gap"),
    [
        pytest.param(300, 0.3, 0.0, 0.1, 0, id="seeds differ"),
        pytest.param(300, 0.3, 0.0, 0.1, 2, id="rates differ"),
        pytest.param(300, 0.0, 0.5, 0.05, 0, id="models differ by example"),
        pytest.param(300, 0.1, 0.3, 0.3, 1, id="all of it"),
        pytest.param(30, 0.1, 0.5, 0.3, 1, id="few examples"),
    ],
)
def test_equal_models_rarely_get_a_verdict(seeds, examples, luck, own, noise, rate_gap):
    rng = np.random.default_rng(seeds)
    false = np.mean([simulate(rng, seeds, examples, luck, own, noise, rate_gap, 0) != 0 for _ in range(1000)])
    assert false <= 0.07


def test_a_better_model_mostly_gets_its_verdict():
    rng = np.random.default_rng(0)
    assert np.mean([simulate(rng, 3, 1000, 0.05, 0.3, 0.3, 1, 0.25) == 1 for _ in range(200)]) > 0.8
