"""95% intervals for a mean score, and for the difference between two, over both seeds and test examples.

The seeds' share of the variance is the spread of their scores. The examples' share comes from the jackknife, which
needs no formula for a score, and which pairs two models by leaving out the same examples for both. Each share gets
Student's t for its own degrees of freedom (Banerjee 1961). A bootstrap over so few seeds would be too narrow.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from pretrain.data.arrays import Ints

Floats = NDArray[np.float64]

_MOST_FOLDS = 400


@dataclass(frozen=True)
class Measured:
    """One model's scores."""

    scores: Floats  # [seeds]
    left_out: Floats  # [seeds, folds]: the score without each fold of the examples

    @classmethod
    def of(cls, statistics: Sequence[NDArray[Any]], score: Callable[[NDArray[Any]], float], groups: Ints) -> "Measured":
        """`statistics` has each seed's. `groups` numbers the examples' independent groups from 0, in random order."""
        folds = groups % _MOST_FOLDS
        rests = [folds != fold for fold in range(folds.max() + 1)] if folds.any() else [...]
        return cls(
            np.array([score(each) for each in statistics]),
            np.array([[score(each[rest]) for rest in rests] for each in statistics]),
        )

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


def interval(model: Measured, baseline: Measured | None = None) -> tuple[float, float]:
    """Of the model's mean score or, with a `baseline`, of that minus the baseline's."""
    signed = [(1, model), *([(-1, baseline)] if baseline else [])]
    middle = sum(sign * each.mean for sign, each in signed)
    left_out = np.sum([sign * each.left_out.mean(0) for sign, each in signed], 0)
    of_examples = max(0.0, _jackknife(left_out) - sum(each.noise for _, each in signed))
    square = _t(len(left_out) - 1) ** 2 * of_examples
    if of_seeds := sum(variances := [each.seed_variance for _, each in signed]):
        freedom = (len(model.scores) - 1) / sum((variance / of_seeds) ** 2 for variance in variances)  # Welch's
        square += _t(freedom) ** 2 * of_seeds
    return middle - math.sqrt(square), middle + math.sqrt(square)


def _jackknife(left_out: Floats) -> float:
    """The variance of a score, from its values without each fold, which are the last axis. Other axes are summed."""
    return float(left_out.var(-1).sum() * (left_out.shape[-1] - 1))


def _t(freedom: float) -> float:
    return float(stdtrit(max(1.0, freedom), 0.975))
