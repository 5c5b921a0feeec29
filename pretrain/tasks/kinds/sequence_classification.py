"""A class or a score for each text, or pair of texts."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from pretrain.data.arrays import Ints
from pretrain.model import Encoder
from pretrain.model.classifier import Classifier
from pretrain.model.families.table import new_classifier
from pretrain.model.io.huggingface import save_stock, save_tokenizer
from pretrain.tasks.encoding import TextEncoder
from pretrain.tasks.kinds.metrics import class_metrics, score_metrics
from pretrain.tasks.read.examples import Examples
from pretrain.tasks.read.labelled_tables import read_labelled_table
from pretrain.tasks.runner import Runner
from pretrain.tasks.settings import TaskSettings
from pretrain.tasks.start import Start
from pretrain.tasks.task import Scores, Task, Tokenized, listed


class SequenceClassification(Task):
    def __init__(self, settings: TaskSettings) -> None:
        self._table = table = read_labelled_table(settings)
        self._classes, self.splits = table.classes, table.splits
        self.name = "classes" if table.classes else "score"
        self.metrics = ("pearson", "spearman", "rmse")
        if table.classes:
            self.metrics = ("accuracy", *["f1"] * (len(table.classes) == 2), "macro_f1", "matthews")
        # The model learns standard scores, so that one learning rate suits any scale.
        targets = np.array(table.splits["train"].targets)
        self._mean, self._deviation = (0.0, 1.0) if table.classes else (float(targets.mean()), float(targets.std()))

    def describe(self) -> dict[str, Any]:
        return {name: getattr(self._table, name) for name in ("classes", "text_columns", "label_column")}

    def summary(self) -> str:
        kind = listed(self._classes, "classes") if self._classes else "a score"
        return f"{' + '.join(self._table.text_columns)} -> {self._table.label_column} ({kind})"

    def tokenize(self, examples: Examples, start: Start) -> Tokenized:
        columns = list(zip(*examples.inputs, strict=True))
        texts = TextEncoder(start.tokenizer, start.config, len(columns), start.max_length).encode(columns)
        return Tokenized(texts, np.array(examples.targets), len(texts))

    def new_model(self, encoder: Encoder, start: Start, seed: int) -> Classifier:
        return new_classifier(encoder, self._classes or [self._table.label_column], seed)

    def loss(self, run: Runner, data: Tokenized, rows: Ints) -> Tensor:
        logits, targets = run(data.texts, rows), run.tensor(data.targets[rows])
        if self._classes:
            return F.cross_entropy(logits, targets, reduction="sum")
        return F.mse_loss(logits[:, 0], ((targets - self._mean) / self._deviation).float(), reduction="sum")

    def finish(self, model: Classifier) -> None:
        model.out.weight.data.mul_(self._deviation)
        model.out.bias.data.mul_(self._deviation).add_(self._mean)

    def predict(self, run: Runner, data: Tokenized) -> NDArray[Any]:
        """[examples, 1 or 2]: the score, or the class and its probability."""
        if not self._classes:
            # The scale is applied in fp32, since 16 bits cannot hold a price or tell two years apart.
            scores = run.outputs(data.texts, (data.rows, 1), lambda each: each * self._deviation + self._mean)
            return scores.cpu().numpy()

        def likeliest(logits: Tensor) -> Tensor:
            return torch.stack([logits.argmax(1), logits.softmax(1).amax(1)], 1)

        return run.outputs(data.texts, (data.rows, 2), likeliest).cpu().numpy()

    def outcomes(self, examples: Examples, predictions: NDArray[Any]) -> NDArray[Any]:
        """[examples, 2]: the truth and the guess."""
        return np.stack([examples.targets, predictions[:, 0]], 1).astype(np.int64 if self._classes else np.float64)

    def scores(self, outcomes: NDArray[Any]) -> Scores:
        truth, guesses = outcomes.T
        return class_metrics(truth, guesses, len(self._classes)) if self._classes else score_metrics(truth, guesses)

    def complaint(self, outcomes: NDArray[Any]) -> str | None:
        if np.ptp(outcomes[:, 0]) and not np.ptp(outcomes[:, 1]):
            return "the model gives every test example the same answer: try more --epochs or a lower --learning-rate"
        return None

    def answers(self, examples: Examples, predictions: NDArray[Any]) -> Iterator[dict[str, Any]]:
        for texts, truth, (guess, *rest) in zip(examples.inputs, examples.targets, predictions.tolist(), strict=True):
            row: dict[str, Any] = dict(zip(("text", "text_pair"), texts, strict=False))
            if names := self._classes:
                yield row | {"label": names[truth], "prediction": names[int(guess)], "probability": round(rest[0], 6)}
            else:
                yield row | {"label": truth, "prediction": guess}

    def save(self, model: Classifier, start: Start, folder: Path) -> None:
        save_stock(model, folder)
        save_tokenizer(start.tokenizer, start.config, folder, start.max_length)
