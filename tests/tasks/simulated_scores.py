"""Simulated test sets and models, whose true scores are known, to measure how often intervals cover them.

`python -m tests.tasks.simulated_scores [TRIALS]` prints the coverage and width in every condition.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import ndtr, ndtri

from pretrain.commands.compare.intervals import Measured, interval
from pretrain.tasks import metrics


@dataclass(frozen=True)
class World:
    """`answer(hidden, ease)` gives statistics. `hidden` is [examples, 3], uniform, and the same for all models.
    `ease` is standard normal, until `improve` makes it that of a better model."""

    metric: metrics.Metric
    answer: Callable
    improve: Callable = np.add


def classes(name, shares, accuracy):
    """`accuracy` may be each class's. A wrong guess is another class, drawn by the shares."""
    edges, count = np.cumsum(shares) / np.sum(shares), len(shares)
    starts = np.append(0, edges[:-1])

    def answer(hidden, ease):
        truth = np.searchsorted(edges, hidden[:, 0])
        width = (edges - starts)[truth]
        place = hidden[:, 1] * (1 - width)
        other = np.searchsorted(edges, place + width * (place >= starts[truth]))
        return np.stack([truth, np.where(ease > -ndtri(np.broadcast_to(accuracy, count))[truth], truth, other)], 1)

    every = metrics.class_metrics(count, 1 if count == 2 else None)
    return World(next(each for each in every if each.name == name), answer)


def entities(metric, per_example, found):
    """Examples with a geometric number of entities of four types. A hard example loses several at once."""

    def answer(hidden, ease):
        actual = np.floor(np.log(hidden[:, 0]) / np.log(per_example / (1 + per_example)))
        right = np.floor(actual * ndtr((ease + ndtri(found) * 1.12) / 0.5) + hidden[:, 1])
        guessed = right + (actual - right) // 2 + (ease < -ndtri(1 - (1 - found) / 3))
        counts = np.zeros((len(ease), 5, 3))
        counts[np.arange(len(ease)), (hidden[:, 2] ** 2 * 4).astype(int)] = np.stack([right, guessed, actual], 1)
        return counts

    return World(metric, answer)


def scores(metric, correlation, shape=lambda values: values):
    def answer(hidden, ease):
        truth = ndtri(hidden[:, 0])
        return shape(np.stack([truth, correlation * truth + np.sqrt(1 - correlation**2) * ease], 1))

    return World(metric, answer, lambda ease, by: ease * np.exp(-by))


def ranks(first):
    """nDCG@10 with one relevant passage, which comes first for this share of the queries."""

    def answer(_hidden, ease):
        rank = np.ceil(np.exp(1.5 * (-ease - ndtri(first))))
        return ((rank <= 10) / np.log2(rank + 1))[:, None]

    return World(metrics.mean_of_column("ndcg_at_10", 0), answer)


WORLDS = {
    **{f"accuracy {p}": classes("accuracy", [1, 1], p) for p in (0.5, 0.8, 0.9, 0.95, 0.99)},
    **{
        f"{name} {case}": classes(name, *world)
        for name in ("f1", "matthews", "macro_f1")
        for case, world in {
            "even": ([1, 1], 0.8),
            "0.99": ([7, 3], 0.99),
            "chance": ([7, 3], [0.9, 0.1]),
            "rare": ([97, 3], [0.99, 0.6]),
        }.items()
    },
    "macro_f1 5 classes": classes("macro_f1", [1] * 5, 0.7),
    "macro_f1 5 at 0.99": classes("macro_f1", [1] * 5, 0.99),
    "macro_f1 one rare": classes("macro_f1", [60, 38, 2], [0.95, 0.95, 0.2]),
    "macro_f1 long tail": classes("macro_f1", 1 / np.arange(1, 14) ** 1.5, np.linspace(0.95, 0.3, 13)),
    "macro_f1 50 classes": classes("macro_f1", [1] * 50, 0.8),
    "matthews 5 classes": classes("matthews", [8, 4, 2, 1, 1], 0.9),
    "entity f1 sparse": entities(metrics.F1, 0.5, 0.7),
    "entity f1 dense": entities(metrics.F1, 4, 0.97),
    "entity macro_f1": entities(metrics.MACRO_F1, 2, 0.85),
    **{f"{m.name} {r}": scores(m, r) for m in (metrics.PEARSON, metrics.SPEARMAN) for r in (0.3, 0.85, 0.99)},
    "pearson bounded": scores(metrics.PEARSON, 0.85, ndtr),
    "pearson skewed": scores(metrics.PEARSON, 0.85, lambda values: np.exp(values / 2)),
    "spearman ties": scores(metrics.SPEARMAN, 0.9, lambda values: values.round() * [1, 0] + values * [0, 1]),
    "rmse": scores(metrics.RMSE, 0.85),
    **{f"ndcg {first}": ranks(first) for first in (0.1, 0.6, 0.97)},
}


@cache
def true_score(world, shift, luck):
    """On endless examples, and over all seeds, whose quality has the deviation `luck`."""
    rng = np.random.default_rng(0)
    hidden, ease = rng.random((100_000, 3)), ndtri((np.arange(100_000) + 0.5) / 100_000)
    qualities = {shift - luck, shift + luck}
    return np.mean([world.metric.compute(world.answer(hidden, world.improve(ease, each))) for each in qualities])


def coverage(world, rows, seeds, copies, trials, advantage=0.0, seed=0):
    """How often the intervals of a score and of a difference cover the truth, and their mean widths.

    There are `rows` different examples, each there up to `copies` times. The second model has the `advantage`.
    """
    rng, luck = np.random.default_rng(seed), 0.1 * (seeds > 1)

    def model(hidden, shared, shift, seeds):
        size = len(hidden)
        own = 0.8 * shared + 0.45 * rng.normal(size=size)
        rest = np.sqrt(1 - 0.8**2 - 0.45**2)
        return [
            world.answer(hidden, world.improve(own + rest * rng.normal(size=size), shift + luck * each))
            for each in rng.normal(size=seeds)
        ]

    first, second = (true_score(world, shift, luck) for shift in (0, advantage))
    found = []
    for _ in range(trials):
        hidden, shared = rng.random((rows, 3)), rng.normal(size=rows)
        groups = np.arange(rows).repeat(rng.integers(1, copies + 1, rows))
        a, b = (
            Measured.of([each[groups] for each in model(hidden, shared, shift, seeds)], world.metric, groups)
            for shift in (0, advantage)
        )
        cases = [(interval(a), first), (interval(b, a), second - first)]
        found.append([[low <= truth <= high, high - low] for (low, high), truth in cases])
    return np.mean(found, 0).T


if __name__ == "__main__":
    trials, wanted = int(sys.argv[1]) if sys.argv[1:] else 1000, sys.argv[2:]
    print("rows, seeds, copies, advantage: coverage of a score/of a difference (widths)")
    conditions = [(20, 1, 1, 0.5), (20, 1, 5, 0.0), (20, 3, 1, 0.5), (100, 1, 1, 0.5)]
    print(" " * 20, *(f"{each!s:>22}" for each in conditions))
    for name, world in WORLDS.items():
        if not wanted or any(word in name for word in wanted):
            cells = (coverage(world, *each[:3], trials, each[3]).ravel() for each in conditions)
            print(f"{name:20}", *("{:.3f}/{:.3f} {:.2f} {:.2f}".format(*each).rjust(22) for each in cells), flush=True)
