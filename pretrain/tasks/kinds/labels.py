"""Any number of labels for each text, or pair of texts. Each is given if its probability is over a half."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from pretrain.data.arrays import Flags, Ints
from pretrain.model import Encoder
from pretrain.model.classifier import Classifier
from pretrain.model.families.table import new_classifier
from pretrain.model.io.huggingface import save_tokenizer, write_folder
from pretrain.tasks.encoding import TextEncoder
from pretrain.tasks.kinds.metrics import f1_by_name, f1_metrics
from pretrain.tasks.read.examples import Examples
from pretrain.tasks.read.label_sets import read_label_sets
from pretrain.tasks.runner import Runner
from pretrain.tasks.settings import TaskSettings
from pretrain.tasks.start import Start
from pretrain.tasks.task import Scores, Task, Tokenized, listed


class Labels(Task):
    name = "labels"
    metrics = ("f1", "macro_f1", "precision", "recall", "accuracy")
    rate_at_128 = 5e-4

    def __init__(self, settings: TaskSettings) -> None:
        self._table = table = read_label_sets(settings)
        self._labels, self.splits = table.labels[: table.learned], table.splits

    def describe(self) -> dict[str, Any]:
        table = self._table
        return {"labels": self._labels, "text_columns": table.text_columns, "label_columns": table.label_columns}

    def summary(self) -> str:
        counts = [len(own) for own in self.splits["train"].targets]
        return (
            f"{' + '.join(self._table.text_columns)} -> any of {listed(self._labels, 'labels')} "
            f"({np.mean(counts):.2g} an example; {counts.count(0):,} examples have none)"
        )

    def tokenize(self, examples: Examples, start: Start) -> Tokenized:
        columns = list(zip(*examples.inputs, strict=True))
        texts = TextEncoder(start.tokenizer, start.config, len(columns), start.max_length).encode(columns)
        return Tokenized(texts, self._truth(examples)[:, : len(self._labels)], len(texts))

    def new_model(self, encoder: Encoder, start: Start, seed: int) -> Classifier:
        """Each label starts at its frequency. Most are rare, and a short job would spend its steps on learning that."""
        model, train = new_classifier(encoder, self._labels, seed), self.splits["train"]
        shares = (self._truth(train).sum(0)[: len(self._labels)] + 1) / (len(train) + 2)
        model.out.bias.data.copy_(torch.from_numpy(shares).logit())
        return model

    def loss(self, run: Runner, data: Tokenized, rows: Ints) -> Tensor:
        truth = run.tensor(data.targets[rows]).float()
        return F.binary_cross_entropy_with_logits(run(data.texts, rows), truth, reduction="sum")

    def predict(self, run: Runner, data: Tokenized) -> NDArray[Any]:
        """[examples, labels]: probabilities."""
        return run.outputs(data.texts, (data.rows, len(self._labels)), torch.sigmoid).cpu().numpy()

    def outcomes(self, examples: Examples, predictions: NDArray[Any]) -> NDArray[Any]:
        """[examples, labels + 1, 3]: whether each is right, guessed and actual. The last row is for the whole set."""
        truth = self._truth(examples)
        guesses = np.pad(predictions > 0.5, ((0, 0), (0, truth.shape[1] - predictions.shape[1])))
        flags = np.ones((len(truth), truth.shape[1] + 1, 3), bool)
        flags[:, :-1] = np.stack([truth & guesses, guesses, truth], 2)
        flags[:, -1, 0] = (truth == guesses).all(1)
        return flags

    def scores(self, outcomes: NDArray[Any]) -> Scores:
        counts = outcomes.sum(0)
        return f1_metrics(counts[:-1]) | {"accuracy": float(counts[-1, 0] / len(outcomes))}

    def breakdown(self, outcomes: NDArray[Any]) -> dict[str, Any]:
        return {"by_label": f1_by_name(self._table.labels, outcomes.sum(0)[:-1])}

    def complaint(self, outcomes: NDArray[Any]) -> str | None:
        guesses, truth = outcomes[:, :-1, 1], outcomes[:, :-1, 2]
        if (guesses == guesses[0]).all() and (truth != truth[0]).any():
            return "the model gives every test example the same labels: try more --epochs or another --learning-rate"
        return None

    def answers(self, examples: Examples, predictions: NDArray[Any]) -> Iterator[dict[str, Any]]:
        names = self._table.labels
        for texts, truth, probabilities in zip(examples.inputs, examples.targets, predictions, strict=True):
            yield dict(zip(("text", "text_pair"), texts, strict=False)) | {
                "labels": [names[number] for number in truth],
                "predictions": [names[number] for number in np.flatnonzero(probabilities > 0.5)],
                "probabilities": [round(each, 6) for each in probabilities.tolist()],
            }

    def save(self, model: Classifier, start: Start, folder: Path) -> None:
        write_folder(
            folder,
            start.config,
            {model.stock_name(name): tensor for name, tensor in model.state_dict().items()},
            architectures=[start.config.stock_class("ForSequenceClassification")],
            problem_type="multi_label_classification",
            id2label=dict(enumerate(self._labels)),
            label2id={label: number for number, label in enumerate(self._labels)},
        )
        save_tokenizer(start.tokenizer, start.config, folder, start.max_length)

    def _truth(self, examples: Examples) -> Flags:
        """[examples, labels], with those that training never shows, which cannot be given but are scored."""
        truth = np.zeros((len(examples), len(self._table.labels)), bool)
        for row, own in enumerate(examples.targets):
            truth[row, own] = True
        return truth
