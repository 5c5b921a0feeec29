"""The usual scores of a classifier, and of a regressor. One that the data leaves undefined is None."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Metrics = dict[str, float | None]


def class_metrics(truth: NDArray[np.int64], guesses: NDArray[np.int64], classes: int) -> Metrics:
    """`f1` is that of the second of two classes. `macro_f1` is the mean over the classes that are true or guessed."""
    actual, guessed, right = (
        np.bincount(each, minlength=classes).astype(np.float64) for each in (truth, guesses, truth[truth == guesses])
    )
    count, seen = len(truth), actual + guessed > 0
    f1 = 2 * right / np.maximum(actual + guessed, 1)
    spread = np.sqrt((count**2 - actual @ actual) * (count**2 - guessed @ guessed))
    return {
        "accuracy": float(right.sum() / count),
        **({"f1": float(f1[1])} if classes == 2 else {}),
        "macro_f1": float(f1[seen].mean()),
        "matthews": float((count * right.sum() - actual @ guessed) / spread) if spread else 0.0,
        "majority_accuracy": float(actual.max() / count),
    }


def score_metrics(truth: NDArray[Any], guesses: NDArray[Any]) -> Metrics:
    return {
        "accuracy": None,
        "pearson": _correlation(truth, guesses),
        "spearman": _correlation(_ranks(truth), _ranks(guesses)),
        "rmse": float(np.sqrt(np.mean((truth - guesses) ** 2))),
    }


def _correlation(a: NDArray[Any], b: NDArray[Any]) -> float | None:
    return float(np.corrcoef(a, b)[0, 1]) if np.ptp(a) and np.ptp(b) else None


def _ranks(values: NDArray[Any]) -> NDArray[Any]:
    """Equal values share the mean of their ranks."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: NDArray[Any] = (np.cumsum(counts) - (counts - 1) / 2)[which]
    return ranks
