"""The scores of the tasks. Each is a function of per-example statistics, whose first axis is the examples."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Statistics = NDArray[Any]  # [examples, ...]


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
    """For a score that each example has by itself."""
    return Metric(name, lambda statistics: float(statistics.mean(0)[column]))


# Of counts, [examples, labels + 1, 3]: how often each label is right, guessed and actual. The last row counts answers.


def f1_by_name(names: Sequence[str], counts: Statistics) -> dict[str, Any]:
    totals = counts.sum(0)[:-1].tolist()
    return {name: _f1_scores(*row) | {"support": row[2]} for name, row in zip(names, totals, strict=True)}


def _f1_scores(right: int, guessed: int, actual: int) -> dict[str, float]:
    return {
        "f1": 2 * right / max(1, guessed + actual),
        "precision": right / max(1, guessed),
        "recall": right / max(1, actual),
    }


def _micro_average(name: str) -> Metric:
    return Metric(name, lambda counts: _f1_scores(*counts.sum(0)[:-1].sum(0).tolist())[name])


def _macro_f1(totals: NDArray[Any]) -> float:
    """Of [labels, 3]. It is the mean over the labels that are guessed or actual."""
    right, guessed, actual = totals[totals.any(1)].T
    return float(np.mean(2 * right / (guessed + actual))) if len(right) else 0.0


F1, PRECISION, RECALL = map(_micro_average, ("f1", "precision", "recall"))
MACRO_F1 = Metric("macro_f1", lambda counts: _macro_f1(counts.sum(0)[:-1]))
ACCURACY = Metric("accuracy", lambda counts: float(counts[:, -1, 0].sum() / counts[:, -1, 2].sum()))


# Of classes, [examples, 2]: the true one and the guess.


def _class_totals(classes: Statistics) -> NDArray[np.float64]:
    """[classes, 3]: how often each is right, guessed and actual."""
    (truth, guesses), count = classes.T, max(2, classes.max() + 1)
    columns = [np.bincount(each, minlength=count) for each in (truth[truth == guesses], guesses, truth)]
    return np.stack(columns, 1).astype(np.float64)


def _matthews(classes: Statistics) -> float:
    (right, guessed, actual), count = _class_totals(classes).T, len(classes)
    spread = np.sqrt((count**2 - actual @ actual) * (count**2 - guessed @ guessed))
    return float((count * right.sum() - actual @ guessed) / spread) if spread else 0.0


CLASS_ACCURACY = Metric("accuracy", lambda classes: float(np.mean(classes[:, 0] == classes[:, 1])))
SECOND_CLASS_F1 = Metric("f1", lambda classes: _f1_scores(*_class_totals(classes)[1].tolist())["f1"])
CLASS_MACRO_F1 = Metric("macro_f1", lambda classes: _macro_f1(_class_totals(classes)))
MATTHEWS = Metric("matthews", _matthews, bounds=(-1.0, 1.0))
MAJORITY_ACCURACY = Metric("majority_accuracy", lambda classes: float(np.bincount(classes[:, 0]).max() / len(classes)))


# Of scores, [examples, 2]: the true one and the guess.


def _correlation(a: NDArray[Any], b: NDArray[Any]) -> float | None:
    return float(np.corrcoef(a, b)[0, 1]) if np.ptp(a) and np.ptp(b) else None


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
