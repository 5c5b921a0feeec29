"""The scores of the tasks. Each is a function of per-example statistics, whose first axis is the examples."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Statistics = NDArray[Any]  # [examples, ...]
Floats = NDArray[np.float64]


def _sum(statistics: Statistics) -> Floats:
    totals: Floats = statistics.sum(0, dtype=np.float64)
    return totals


@dataclass(frozen=True)
class Ratio:
    """A score that follows from totals over the examples, so that leaving examples out is a subtraction."""

    of_totals: Callable[[Floats], float]
    # Given the totals and the number of examples: what one more example could add. The worst and best are among them.
    extremes: Callable[[Floats, int], Sequence[Floats]]
    totals: Callable[[Statistics], Floats] = _sum
    # Given the totals: two others, whose scores are as far down and up as this one can be biased.
    unbiased: Callable[[Floats], tuple[Floats, Floats]] = lambda totals: (totals, totals)

    def __call__(self, statistics: Statistics) -> float:
        return self.of_totals(self.totals(statistics))


@dataclass(frozen=True)
class Metric:
    """`compute` takes any subset of the examples, so that `compare` can measure the sampling noise of any metric."""

    name: str
    compute: Callable[[Statistics], float | None]  # None where the examples leave it undefined
    higher_is_better: bool = True
    bounds: tuple[float, float] = (0.0, 1.0)

    def merit(self, score: float | None) -> float:
        """A number to maximize. An undefined score is the worst."""
        if score is None:
            return -math.inf
        return score if self.higher_is_better else -score


def mean_of_column(name: str, column: int) -> Metric:
    """For a score from 0 to 1 that each example has by itself."""
    mean = Ratio(
        lambda totals: float(totals[0] / totals[1]),
        lambda *_: [np.array([0.0, 1.0]), np.array([1.0, 1.0])],
        lambda statistics: np.array([statistics[:, column].sum(), len(statistics)], np.float64),
    )
    return Metric(name, mean)


# Of counts, [examples, labels + 1, 3]: how often each label is right, guessed and actual. The last row counts answers.

_RIGHT, _WRONG, _MISSED, _FALSE = np.array([[1.0, 1, 1], [0, 1, 1], [0, 0, 1], [0, 1, 0]])


def f1_by_name(names: Sequence[str], counts: Statistics) -> dict[str, Any]:
    totals = counts.sum(0)[:-1].tolist()
    return {name: _f1_scores(*row) | {"support": row[2]} for name, row in zip(names, totals, strict=True)}


def _f1_scores(right: float, guessed: float, actual: float) -> dict[str, float]:
    return {
        "f1": 2 * right / (guessed + actual or 1),
        "precision": right / (guessed or 1),
        "recall": right / (actual or 1),
    }


def _pooled(name: str, rows: slice, errors: Sequence[Floats] = (_WRONG,)) -> Ratio:
    """F1, precision or recall of these rows together."""

    def extremes(totals: Floats, examples: int) -> list[Floats]:
        return [outcome * max(1.0, totals[2] / examples) for outcome in (_RIGHT, *errors)]

    return Ratio(
        lambda totals: _f1_scores(*totals.tolist())[name], extremes, lambda counts: _sum(counts[:, rows]).sum(0)
    )


def _macro_f1(totals: Floats) -> float:
    """Of [labels, 3]. It is the mean over the labels that are guessed or actual."""
    right, guessed, actual = totals[totals[:, 1] + totals[:, 2] > 0].T
    return float(np.mean(2 * right / (guessed + actual))) if len(right) else 0.0


def _in_one_label(totals: Floats, examples: int) -> list[Floats]:
    """An average example is all found or all missed, with its usual labels or with the rarest."""
    usual = totals[:, 2] / examples
    rarest = (np.arange(len(totals)) == totals[:, 1:].sum(1).argmin()) * max(1.0, usual.sum())
    return [np.outer(labels, outcome) for labels in (rarest, usual) for outcome in (_RIGHT, _MISSED)]


def _with_every_label(totals: Floats) -> tuple[Floats, Floats]:
    """A label that the test lacks may have any F1. The F1 of a few examples is too low, by about 0.4 right answers."""
    return totals + 1e-9 * _MISSED, totals + max(0.0, 0.4 - 0.8 / len(totals)) * _RIGHT


F1, PRECISION, RECALL = (Metric(name, _pooled(name, slice(-1))) for name in ("f1", "precision", "recall"))
MACRO_F1 = Metric("macro_f1", Ratio(_macro_f1, _in_one_label, lambda counts: _sum(counts)[:-1], _with_every_label))
ACCURACY = Metric("accuracy", _pooled("recall", slice(-1, None)))


# Of classes, [examples, 2]: the true one and the guess.


def class_counts(count: int, classes: Statistics) -> Statistics:
    """[1, count + 1, 3]: the counts of all examples, as if they were one."""
    truth, guesses = classes.T
    totals = np.stack([np.bincount(each, minlength=count) for each in (truth[truth == guesses], guesses, truth)], 1)
    return np.vstack([totals, totals.sum(0)])[None]


def _matthews(totals: Floats) -> float:
    (right, guessed, actual), count = totals.T, totals[:, 2].sum()
    squares = (count**2 - actual @ actual) * (count**2 - guessed @ guessed)
    has_spread = min(np.count_nonzero(actual), np.count_nonzero(guessed)) > 1
    return float((count * right.sum() - actual @ guessed) / math.sqrt(squares)) if has_spread else 0.0


def _in_rarest_class(totals: Floats, _examples: int) -> list[Floats]:
    """It is found, or taken for the commonest class, or the other way round."""
    classes = np.argsort(totals.sum(1), kind="stable")[[0, -1]]
    added = np.zeros((3, *totals.shape))
    added[:, classes] = [_RIGHT, np.zeros(3)], [_MISSED, _FALSE], [_FALSE, _MISSED]
    return list(added)


def class_metrics(count: int, positive: int | None) -> list[Metric]:
    """`f1` is that of the `positive` class, if there is one."""

    def of_classes(metric: Metric) -> Metric:
        ratio = metric.compute
        assert isinstance(ratio, Ratio)
        return replace(metric, compute=replace(ratio, totals=lambda each: ratio.totals(class_counts(count, each))))

    matthews = Ratio(_matthews, _in_rarest_class, lambda counts: _sum(counts)[:-1])
    f1 = [] if positive is None else [Metric("f1", _pooled("f1", slice(positive, positive + 1), [_MISSED]))]
    return [of_classes(each) for each in (ACCURACY, *f1, MACRO_F1, Metric("matthews", matthews, bounds=(-1.0, 1.0)))]


MAJORITY_ACCURACY = Metric("majority_accuracy", lambda classes: float(np.bincount(classes[:, 0]).max() / len(classes)))


# Of scores, [examples, 2]: the true one and the guess.


def _correlation(a: NDArray[Any], b: NDArray[Any]) -> float | None:
    if a.min() == a.max() or b.min() == b.max():
        return None
    a, b = a - a.mean(), b - b.mean()
    return min(1.0, max(-1.0, float(a @ b / math.sqrt((a @ a) * (b @ b)))))


def _ranks(values: NDArray[Any]) -> NDArray[Any]:
    """Equal values share the mean of their ranks. scipy.stats has this too, but is slow to import."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: NDArray[Any] = (np.cumsum(counts) - (counts - 1) / 2)[which]
    return ranks


def _rmse(scores: Statistics) -> float:
    return float(np.sqrt(np.mean((scores[:, 0] - scores[:, 1]) ** 2)))


PEARSON = Metric("pearson", lambda scores: _correlation(*scores.T), bounds=(-1.0, 1.0))
SPEARMAN = Metric("spearman", lambda scores: _correlation(*map(_ranks, scores.T)), bounds=(-1.0, 1.0))
RMSE = Metric("rmse", _rmse, higher_is_better=False, bounds=(0.0, math.inf))
