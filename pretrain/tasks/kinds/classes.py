"""A class or a score for each text, or pair of texts."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pretrain.tasks import metrics
from pretrain.tasks.heads import ClassHead, ScoreHead
from pretrain.tasks.metrics import Metric, Statistics
from pretrain.tasks.read.examples import Examples
from pretrain.tasks.read.labelled_tables import read_labelled_table
from pretrain.tasks.settings import TaskSettings
from pretrain.tasks.task import Task, listed, text_cells


class ClassesOrScore(Task):
    """Without --task, the labels decide which of the two it is."""

    def __init__(self, settings: TaskSettings) -> None:
        table = read_labelled_table(settings)
        self._classes, self.splits = table.classes, table.splits
        self.description = {name: getattr(table, name) for name in ("classes", "text_columns", "label_column")}
        kind = listed(table.classes, "classes") if table.classes else "a score"
        self.summary = f"{' + '.join(table.text_columns)} -> {table.label_column} ({kind})"
        if table.classes:
            self.name, self.head = "classes", ClassHead(table.classes)
            f1 = [metrics.SECOND_CLASS_F1] if len(table.classes) == 2 else []
            self.metrics = (metrics.CLASS_ACCURACY, *f1, metrics.CLASS_MACRO_F1, metrics.MATTHEWS)
            self.reported = (*self.metrics, metrics.MAJORITY_ACCURACY)
        else:
            scores = self.targets(table.splits["train"])
            self.name, self.head = "score", ScoreHead([table.label_column], float(scores.mean()), float(scores.std()))
            self.metrics = (metrics.PEARSON, metrics.SPEARMAN, metrics.RMSE)
            self.reported = (Metric("accuracy", lambda _: None), *self.metrics)

    def statistics(self, examples: Examples, predictions: NDArray[Any]) -> Statistics:
        """[examples, 2]: the truth and the guess."""
        return np.stack([examples.targets, predictions[:, 0]], 1).astype(np.int64 if self._classes else np.float64)

    def complaint(self, statistics: Statistics) -> str | None:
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
