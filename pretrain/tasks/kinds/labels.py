"""Any number of labels for each text, or pair of texts. Each is given if its probability is over a half."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pretrain.data.arrays import Flags
from pretrain.tasks.heads import LabelsHead
from pretrain.tasks.metrics import ACCURACY, F1, MACRO_F1, PRECISION, RECALL, Statistics, f1_by_name
from pretrain.tasks.read.examples import Examples
from pretrain.tasks.read.label_sets import read_label_sets
from pretrain.tasks.settings import TaskSettings
from pretrain.tasks.task import Task, listed, text_cells


class Labels(Task):
    name = "labels"
    metrics = (F1, MACRO_F1, PRECISION, RECALL, ACCURACY)
    reported = (F1, PRECISION, RECALL, MACRO_F1, ACCURACY)

    def __init__(self, settings: TaskSettings, trained: Sequence[str] = ()) -> None:
        table = read_label_sets(settings, trained)
        self._labels, self.splits, learned = table.labels, table.splits, table.labels[: table.learned]
        self.head = LabelsHead(learned)
        self.description = {"labels": learned, "text_columns": table.text_columns, "label_columns": table.label_columns}
        counts = [len(own) for own in table.splits[settings.first].targets]
        self.summary = (
            f"{' + '.join(table.text_columns)} -> any of {listed(learned, 'labels')} "
            f"({np.mean(counts):.2g} an example; {counts.count(0):,} examples have none)"
        )

    def targets(self, examples: Examples) -> Flags:
        return self._truth(examples)[:, : len(self.head.labels)]

    def kinds(self, examples: Examples) -> list[list[int]]:
        return examples.targets

    def statistics(self, examples: Examples, predictions: NDArray[Any]) -> Statistics:
        """[examples, labels + 1, 3]: whether each is right, guessed and actual. The last row is for the whole set."""
        truth = self._truth(examples)
        guesses = np.pad(predictions > 0.5, ((0, 0), (0, truth.shape[1] - predictions.shape[1])))
        flags = np.ones((len(truth), truth.shape[1] + 1, 3), bool)
        flags[:, :-1] = np.stack([truth & guesses, guesses, truth], 2)
        flags[:, -1, 0] = (truth == guesses).all(1)
        return flags

    def breakdown(self, statistics: Statistics) -> dict[str, Any]:
        return {"by_label": f1_by_name(self._labels, statistics)}

    def complaint(self, statistics: Statistics) -> str | None:
        guesses, truth = statistics[:, :-1, 1], statistics[:, :-1, 2]
        if (guesses == guesses[0]).all() and (truth != truth[0]).any():
            return "the model gives every test example the same labels: try more --epochs or another --learning-rate"
        return None

    def answers(self, examples: Examples, predictions: NDArray[Any]) -> Iterator[dict[str, Any]]:
        for texts, truth, probabilities in zip(examples.inputs, examples.targets, predictions, strict=True):
            yield text_cells(texts) | {
                "labels": [self._labels[number] for number in truth],
                "predictions": [self._labels[number] for number in np.flatnonzero(probabilities > 0.5)],
                "probabilities": [round(each, 6) for each in probabilities.tolist()],
            }

    def _truth(self, examples: Examples) -> Flags:
        """[examples, labels], with those that training never shows, which cannot be given but are scored."""
        truth = np.zeros((len(examples), len(self._labels)), bool)
        for row, own in enumerate(examples.targets):
            truth[row, own] = True
        return truth
