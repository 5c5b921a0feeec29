"""The usual scores of classifiers and regressors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pretrain.tasks.task import Scores


def class_metrics(truth: NDArray[np.int64], guesses: NDArray[np.int64], classes: int) -> Scores:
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


def score_metrics(truth: NDArray[Any], guesses: NDArray[Any]) -> Scores:
    return {
        "accuracy": None,
        "pearson": _correlation(truth, guesses),
        "spearman": _correlation(_ranks(truth), _ranks(guesses)),
        "rmse": float(np.sqrt(np.mean((truth - guesses) ** 2))),
    }


def f1_metrics(counts: NDArray[Any]) -> Scores:
    """`counts` is [kinds, 3]: how many of each are right, guessed and actual. `f1` is over all kinds together."""
    seen = counts[counts.any(1)]
    macro = float(np.mean(2 * seen[:, 0] / (seen[:, 1] + seen[:, 2]))) if len(seen) else 0.0
    return _f1(*counts.sum(0).tolist()) | {"macro_f1": macro}


def f1_by_name(names: Sequence[str], counts: NDArray[Any]) -> dict[str, Any]:
    return {name: _f1(*row) | {"support": row[2]} for name, row in zip(names, counts.tolist(), strict=True)}


def _f1(right: int, guessed: int, actual: int) -> Scores:
    return {
        "f1": 2 * right / max(1, guessed + actual),
        "precision": right / max(1, guessed),
        "recall": right / max(1, actual),
    }


def _correlation(a: NDArray[Any], b: NDArray[Any]) -> float | None:
    return float(np.corrcoef(a, b)[0, 1]) if np.ptp(a) and np.ptp(b) else None


def _ranks(values: NDArray[Any]) -> NDArray[Any]:
    """Equal values share the mean of their ranks."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: NDArray[Any] = (np.cumsum(counts) - (counts - 1) / 2)[which]
    return ranks
