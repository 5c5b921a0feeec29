"""95% intervals for a mean score, and for the difference between two, over both seeds and test examples.

The seeds' share of the variance is the spread of their scores, and gets Student's t for its own degrees of freedom
(Banerjee 1961). The examples' share comes from the jackknife, which needs no formula for a score, and which pairs two
models by leaving out the same examples for both. A bootstrap over so few seeds would be too narrow.

The jackknife knows only the outcomes that the test has shown: with 20 of 20 right it finds no variance. So the lower
end is computed with one more example, the worst that there could be, and the upper end with the best. Each end is a
quantile of the beta distribution with that mean and variance. For an accuracy, this is Clopper and Pearson's interval.
A correlation or an error has no worst example, and gets a t interval on Fisher's scale or on that of logarithms.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from scipy.special import betaincinv, stdtrit

from pretrain.data.arrays import Ints
from pretrain.tasks.metrics import Floats, Metric, Ratio, Statistics

_MOST_FOLDS = 400
_TAIL = 0.025


@dataclass(frozen=True)
class Jackknifed:
    scores: Floats  # [seeds]
    left_out: Floats  # [seeds, folds]: the score without each fold of the examples

    @classmethod
    def of(cls, rows: Sequence[Sequence[float]]) -> "Jackknifed":
        """Each seed's row has its score, and then those without each fold."""
        table = np.array(rows)
        return cls(table[:, 0], table[:, 1:])

    @property
    def mean(self) -> float:
        return float(self.scores.mean())

    @property
    def noise(self) -> float:
        """The variance of the mean that comes from seeds disagreeing on single examples. Both shares contain it."""
        seeds = len(self.scores)
        return _jackknife(self.left_out - self.left_out.mean(0)) / max(1, seeds * (seeds - 1))

    @property
    def seed_variance(self) -> float:
        """Of the mean."""
        seeds = len(self.scores)
        return max(float(self.scores.var(ddof=1)) / seeds, self.noise) if seeds > 1 else 0.0


@dataclass(frozen=True)
class Measured:
    """One model's scores."""

    metric: Metric
    groups: int
    found: Jackknifed
    extremes: tuple[Jackknifed, Jackknifed] | None  # with one more fold, the worst and the best
    bias: tuple[float, float] = (0.0, 0.0)  # how much further down and up the ends go. Two models share most of it

    @classmethod
    def of(cls, statistics: Sequence[Statistics], metric: Metric, groups: Ints) -> "Measured":
        """`statistics` has each seed's. `groups` numbers the examples' independent groups from 0, in random order."""
        folds, count = groups % _MOST_FOLDS, int(groups.max()) + 1
        if not isinstance(ratio := metric.compute, Ratio):
            # Only a correlation can be undefined, when all answers are the same. It then counts as 0.
            rests = [folds != fold for fold in range(folds.max() + 1)] if folds.any() else [folds == 0]
            rows = [[metric.compute(each[rest]) or 0.0 for rest in (folds >= 0, *rests)] for each in statistics]
            return cls(metric, count, Jackknifed.of(rows), None)
        members = np.split(np.argsort(folds, kind="stable"), np.cumsum(np.bincount(folds))[:-1])
        size = float(np.bincount(groups)[groups].mean())  # of the group that an example is in
        seeds, biases = zip(*(_with_extremes(ratio, each, members, size) for each in statistics), strict=True)
        found, worst, best = (Jackknifed.of(rows) for rows in zip(*seeds, strict=True))
        return cls(metric, count, found, (worst, best), tuple(np.mean(biases, 0).tolist()))


def _with_extremes(
    ratio: Ratio, statistics: Statistics, folds: Sequence[Ints], size: float
) -> tuple[list[list[float]], list[float]]:
    """Three rows for `Jackknifed.of`: as found, and with the worst and the best group of `size` examples added.
    Also the bias of those two.
    """
    totals = ratio.totals(statistics)
    extremes = sorted((totals + size * each for each in ratio.extremes(totals, len(statistics))), key=ratio.of_totals)
    parts = chain([0 * totals], (ratio.totals(statistics[rows]) * (len(folds) > 1) for rows in folds))
    rows = ([ratio.of_totals(whole - part) for whole in (totals, extremes[0], extremes[-1])] for part in parts)
    found, worst, best = map(list, zip(*rows, strict=True))
    lowest, highest = ratio.unbiased(extremes[0])[0], ratio.unbiased(extremes[-1])[1]
    bias = [worst[0] - ratio.of_totals(lowest), ratio.of_totals(highest) - best[0]]
    return [found, [*worst, found[0]], [*best, found[0]]], bias


def interval(model: Measured, baseline: Measured | None = None) -> tuple[float, float]:
    """Of the model's mean score or, with a `baseline`, of that minus the baseline's."""
    signed = [(1, model), *([(-1, baseline)] if baseline else [])]
    middle = sum(sign * each.found.mean for sign, each in signed)
    least, most = model.metric.bounds
    if baseline:
        least, most = least - most, most - least
    of_seeds = 0.0
    if total := sum(variances := [each.found.seed_variance for _, each in signed]):
        freedom = (len(model.found.scores) - 1) / sum((variance / total) ** 2 for variance in variances)  # Welch's
        of_seeds = _t(freedom) * math.sqrt(total)

    def end(side: int) -> float:
        """`side` is -1 for the lower end, and 1 for the upper."""
        if parts := [(sign, each.extremes[sign == side]) for sign, each in signed if each.extremes]:
            mean, width = sum(sign * each.mean for sign, each in parts), most - least
            share = _beta_end((mean - least) / width, _of_examples(parts) / width**2, side)
            reach = max(0.0, side * (least + width * share - middle)) + (0 if baseline else model.bias[side > 0])
        else:
            reach = _paired_reach(model, baseline, side) if baseline else _reach(model, side)
        skew = 0.0
        if not baseline and least < middle < most < math.inf:
            # Near a bound, a bad seed falls further than a good one rises. This is the logit scale's second term.
            skew = max(0.0, side * (1 / (middle - least) - 1 / (most - middle))) * of_seeds**2 / 2
        return min(most, max(least, middle + side * math.hypot(reach, of_seeds + skew)))

    return end(-1), end(1)


def _of_examples(signed: Sequence[tuple[int, Jackknifed]]) -> float:
    """The variance of a sum of mean scores that comes from the choice of examples."""
    left_out = np.sum([sign * each.left_out.mean(0) for sign, each in signed], 0)
    return max(0.0, _jackknife(left_out) - sum(each.noise for _, each in signed))


def _beta_end(mean: float, variance: float, side: int) -> float:
    if not (0 < mean < 1 and variance > 1e-18):
        return mean
    count = mean * (1 - mean) / variance + 1  # of examples, if each were right or wrong
    return float(betaincinv(mean * count, (1 - mean) * count, 0.5 + side * (0.5 - _TAIL)))


def _reach(model: Measured, side: int) -> float:
    """How far the interval of a correlation or an error goes on one side.

    Few examples often hide their variance, so it is at least that of normally distributed scores.
    """
    found, count = model.found, model.groups
    mean, variance, folds = found.mean, _of_examples([(1, found)]), found.left_out.shape[1]
    t = side * _t(folds - 1)
    if model.metric.bounds[0] < 0:
        inside = math.copysign(min(abs(mean), 1 - 1 / (count + 1) ** 2), mean)
        deviation = math.sqrt(max(variance / (1 - inside**2) ** 2, 1 / max(1, count - 3)))
        end = math.tanh(math.atanh(inside) + t * deviation)
    else:
        end = mean and mean * math.exp(t * math.sqrt(max(variance / mean**2, 0.5 / count)))
    bias = (folds - 1) * (float(found.left_out.mean()) - mean)  # Quenouille's
    return max(0.0, side * (end - mean)) + max(0.0, -side * bias)


def _paired_reach(model: Measured, baseline: Measured, side: int) -> float:
    """The same for a difference, from each model's own reach and their correlation (Zou 2007)."""
    a, b = (_of_examples([(1, each.found)]) for each in (model, baseline))
    covariance = (a + b - _of_examples([(1, model.found), (-1, baseline.found)])) / 2
    correlation = min(1.0, max(-1.0, covariance / math.sqrt(a * b))) if a * b else 0.0
    first, second = _reach(model, side), _reach(baseline, -side)
    return math.sqrt((first - second) ** 2 + 2 * (1 - correlation) * first * second)


def _jackknife(left_out: Floats) -> float:
    """The variance of a score, from its values without each fold, which are the last axis. Other axes are summed."""
    return float(left_out.var(-1).sum() * (left_out.shape[-1] - 1))


def _t(freedom: float) -> float:
    return float(stdtrit(max(1.0, freedom), 1 - _TAIL))
