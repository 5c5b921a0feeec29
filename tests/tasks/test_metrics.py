"""The scores of a task, against their definitions."""

import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain.tasks import metrics


def scores(truth, guesses, *wanted):
    return {metric.name: metric.compute(np.stack([truth, guesses], 1)) for metric in wanted}


def pairs_below(limit):
    return st.lists(st.tuples(st.integers(0, limit - 1), st.integers(0, limit - 1)), min_size=2, max_size=40)


@given(st.integers(2, 5).flatmap(lambda classes: st.tuples(st.just(classes), pairs_below(classes))))
def test_class_metrics(case):
    classes, pairs = case
    truth, guesses = np.array(pairs).T
    ours = scores(truth, guesses, *metrics.class_metrics(classes, 1))

    def f1(label):
        hits = pairs.count((label, label))
        return hits and statistics.harmonic_mean([hits / sum(truth == label), hits / sum(guesses == label)])

    assert ours["accuracy"] == pytest.approx(statistics.fmean(truth == guesses))
    assert ours["macro_f1"] == pytest.approx(statistics.fmean(map(f1, {*truth, *guesses})))
    assert ours["f1"] == pytest.approx(f1(1))
    # Matthews' coefficient is the correlation of the one-hot tables.
    a, b = (table - table.mean(0) for table in (np.eye(classes)[truth], np.eye(classes)[guesses]))
    spread = np.linalg.norm(a) * np.linalg.norm(b)
    assert ours["matthews"] == pytest.approx(spread and (a * b).sum() / spread)


@given(pairs_below(6))
def test_score_metrics_with_ties(pairs):
    truth, guesses = ([value**2 / 3 for value in column] for column in zip(*pairs, strict=True))
    ours = scores(truth, guesses, metrics.PEARSON, metrics.SPEARMAN)
    if len(set(truth)) == 1 or len(set(guesses)) == 1:
        assert ours["pearson"] is ours["spearman"] is None
        return
    ranks = ([sum(x < v for x in values) + values.count(v) / 2 for v in values] for values in (truth, guesses))
    assert ours["pearson"] == pytest.approx(statistics.correlation(truth, guesses), abs=1e-9)
    assert ours["spearman"] == pytest.approx(statistics.correlation(*ranks), abs=1e-9)
