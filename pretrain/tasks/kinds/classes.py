"""A class or a score for each text, or pair of texts."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pretrain.data.arrays import Ints
from pretrain.tasks import metrics
from pretrain.tasks.heads import ClassHead, ScoreHead
from pretrain.tasks.metrics import Metric, Statistics
from pretrain.tasks.read.examples import Examples
from pretrain.tasks.read.labelled_tables import read_labelled_table
from pretrain.tasks.settings import TaskSettings
from pretrain.tasks.task import Task, listed, text_cells

_UNEQUAL = 2  # from this ratio between classes on, accuracy favours a model that ignores the smaller
_RARE = 4  # and from this one on, the smaller of two is the one to be found, whatever its name
_POSITIVE_NAMES = {"1", "+1", "1.0", "true", "yes", "pos", "positive"}


class ClassesOrScore(Task):
    """Without --task, the labels decide which of the two it is."""

    def __init__(self, settings: TaskSettings, trained: Sequence[str] = ()) -> None:
        table = read_labelled_table(settings, trained)
        self._classes, self.splits = table.classes, table.splits
        self.description = {name: getattr(table, name) for name in ("classes", "text_columns", "label_column")}
        kind = listed(table.classes, "classes") if table.classes else "a score"
        self.summary = f"{' + '.join(table.text_columns)} -> {table.label_column} ({kind})"
        if table.classes:
            self.name, self.head = "classes", ClassHead(table.classes)
            sizes = np.bincount(table.splits[settings.first].targets, minlength=len(table.classes))
            positive = _positive(table.classes, sizes) if len(sizes) == 2 else None
            if positive is not None:
                self.description["positive_class"] = table.classes[positive]
            every = metrics.class_metrics(len(sizes), positive)
            usual = "accuracy" if sizes.max() < _UNEQUAL * sizes.min() else "macro_f1" if len(sizes) > 2 else "matthews"
            self.metrics = sorted(every, key=lambda metric: metric.name != usual)
            self.reported = (*every, metrics.MAJORITY_ACCURACY)
        else:
            scores = self.targets(table.splits[settings.first])
            scale = () if trained else (float(scores.mean()), float(scores.std()))
            self.name, self.head = "score", ScoreHead([table.label_column], *scale)
            self.metrics = (metrics.PEARSON, metrics.SPEARMAN, metrics.RMSE)
            self.reported = (Metric("accuracy", lambda _: None), *self.metrics)

    def kinds(self, examples: Examples) -> list[list[int]]:
        return [[target] if self._classes else [] for target in examples.targets]

    def statistics(self, examples: Examples, predictions: NDArray[Any]) -> Statistics:
        """[examples, 2]: the truth and the guess."""
        return np.stack([examples.targets, predictions[:, 0]], 1).astype(np.int64 if self._classes else np.float64)

    def breakdown(self, statistics: Statistics) -> dict[str, Any]:
        if not (names := self._classes):
            return {}
        return {"by_label": metrics.f1_by_name(names, metrics.class_counts(len(names), statistics))}

    def complaint(self, statistics: Statistics) -> str | None:
        if self._classes and not np.ptp(statistics[:, 0]):
            return f"every scored test example is {self._classes[statistics[0, 0]]!r}, so only accuracy has a meaning"
        if np.ptp(statistics[:, 0]) and not np.ptp(statistics[:, 1]):
            return "the model gives every test example the same answer: try more --epochs or a lower --learning-rate"
        return None

    def answers(self, examples: Examples, predictions: NDArray[Any]) -> Iterator[dict[str, Any]]:
        for texts, truth, (guess, *rest) in zip(examples.inputs, examples.targets, predictions.tolist(), strict=True):
            row = text_cells(texts)
            if names := self._classes:
                yield row | {"label": names[truth], "prediction": names[int(guess)], "probability": round(rest[0], 6)}
            else:
                yield row | {"label": truth, "prediction": guess}


def _positive(names: list[str], sizes: Ints) -> int:
    """The one of two classes whose F1 is meant: a rare one, or one that is named so, or a small one, or the second."""
    named = [number for number, name in enumerate(names) if name.casefold() in _POSITIVE_NAMES]
    if sizes.max() >= (_RARE if named else _UNEQUAL) * sizes.min():
        return int(sizes.argmin())
    return named[-1] if named else 1
