"""`compare`'s intervals, against textbook cases and in simulation."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.special
import scipy.stats

from pretrain.commands.compare.intervals import Jackknifed, Measured, interval
from pretrain.tasks.fine_tuner import Fit
from pretrain.tasks.metrics import ACCURACY, F1, MACRO_F1, PEARSON, Metric, mean_of_column
from pretrain.tasks.tuning import tune
from tests.tasks.simulated_scores import WORLDS, coverage

MEAN = mean_of_column("mean", 0)


def measured(outcomes):
    """As `Measured.of` gives it for a mean, but quickly. `outcomes` is [seeds, examples]."""

    def jackknifed(*added):
        each = np.hstack([outcomes, np.tile(added, (len(outcomes), 1))])
        return Jackknifed(each.mean(1), (each.sum(1, keepdims=True) - each) / (each.shape[1] - 1))

    return Measured(MEAN, outcomes.shape[1], jackknifed(), (jackknifed(0), jackknifed(1)))


def measure(outcomes, groups=None):
    return Measured.of(outcomes[..., None], MEAN, np.arange(outcomes.shape[1]) if groups is None else groups)


@pytest.mark.parametrize(("right", "rows"), [(20, 20), (19, 20), (0, 20), (10, 20), (99, 100), (300, 390)])
def test_for_an_accuracy_it_is_clopper_and_pearsons_interval(right, rows):
    ours = interval(measure(1.0 * (np.arange(rows) < right)[None]))
    assert ours == pytest.approx(tuple(scipy.stats.binomtest(right, rows).proportion_ci()), abs=1e-6)


def test_with_many_examples_a_difference_has_the_paired_t_interval():
    first, second = np.random.default_rng(0).random((2, 1, 400))
    ours = interval(*map(measure, (second, first)))
    assert ours == pytest.approx(tuple(scipy.stats.ttest_rel(second[0], first[0]).confidence_interval()), abs=0.004)


def test_with_examples_that_agree_it_is_welchs_interval():
    first, second = np.array([0.5, 0.6, 0.52]), np.array([0.7, 0.71, 0.69])
    ours = interval(*(measured(np.tile(each[:, None], 100_000)) for each in (second, first)))
    assert ours == pytest.approx(tuple(scipy.stats.ttest_ind(second, first, equal_var=False).confidence_interval()))


def test_for_normal_scores_a_correlation_has_about_fishers_interval():
    scores = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.9], [0.9, 1]], 300)
    ours = interval(Measured.of([scores], PEARSON, np.arange(300)))
    assert ours == pytest.approx(tuple(scipy.stats.pearsonr(*scores.T).confidence_interval()), abs=0.004)


@pytest.mark.parametrize("metric", [F1, MACRO_F1, ACCURACY], ids=lambda metric: metric.name)
def test_the_jackknife_reads_each_example_twice_and_gives_what_leaving_out_does(metric):
    """So its time is linear in the labels."""
    truth, guesses = np.random.default_rng(0).random((2, 60, 50)) < 0.1
    counts, read = np.stack([truth & guesses, guesses, truth], 2), []
    counting = replace(metric.compute, totals=lambda each: read.append(len(each)) or metric.compute.totals(each))
    found = Measured.of([counts], replace(metric, compute=counting), np.arange(60) // 2).found
    assert sum(read) == 120
    assert found.left_out[0] == pytest.approx([metric.compute(counts[np.arange(60) // 2 != n]) for n in range(30)])


@pytest.mark.parametrize(
    ("name", "seeds", "copies"),
    [
        ("accuracy 0.9", 1, 1),
        ("accuracy 0.99", 3, 1),
        ("accuracy 0.8", 1, 5),
        ("f1 rare", 1, 1),
        ("matthews 0.99", 1, 1),
        ("macro_f1 long tail", 1, 1),
        ("macro_f1 50 classes", 1, 1),
        ("entity f1 dense", 1, 1),
        ("spearman 0.99", 1, 1),
        ("ndcg 0.97", 1, 3),
    ],
)
def test_intervals_cover_the_truth_from_20_examples_on(name, seeds, copies):
    assert min(coverage(WORLDS[name], 20, seeds, copies, trials=100, advantage=0.5)[0]) >= 0.93


def test_near_1_the_interval_allows_for_a_bad_seed():
    rng, covered = np.random.default_rng(0), []
    for _ in range(600):
        margins = (
            2.43 + 0.3 * rng.normal(size=(3, 1)) + 0.92 * rng.normal(size=3000) + 0.392 * rng.normal(size=(3, 3000))
        )
        low, high = interval(measured(1.0 * (margins > 0)))
        covered.append(low <= scipy.special.ndtr(2.43 / np.hypot(1, 0.3)) <= high)
    assert np.mean(covered) >= 0.93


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
