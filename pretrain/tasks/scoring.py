"""A trained model's score and speed on a test file, before and after it is exported or distilled."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pretrain.parallel import Group
from pretrain.privacy import public_name
from pretrain.tasks.answering import Answering
from pretrain.tasks.kinds.table import open_test
from pretrain.tasks.model_card import code, table
from pretrain.tasks.settings import LabelledDataSettings, TaskSettings
from pretrain.tasks.trained import Trained


@dataclass(frozen=True)
class Measured:
    scores: dict[str, float | None]
    examples_per_second: float

    @property
    def metric(self) -> str:
        """The task's usual one, unless that could not fall, as Matthews' correlation on a test of one class."""
        return next((name for name, score in self.scores.items() if score), next(iter(self.scores)))


class Test:
    """It reads the file at once, so that a bad one fails before the work. All of it is collective."""

    def __init__(self, path: Path, model: Trained, flags: Mapping[str, Any], group: Group) -> None:
        """`flags` are those that were given, of which some say how to read the file."""
        model.require_one_score()
        reading = {name: value for name, value in flags.items() if name in LabelledDataSettings.model_fields}
        self._task = open_test(model.task, model.head.labels, TaskSettings(**reading, epochs=0), group)
        self.name, self.examples = public_name(str(path)), self._task.splits["test"]

    def measure(self, model: Trained, device: torch.device, precision: str | None) -> Measured:
        """The time is that of the model alone, without tokenizing."""
        task, answering = self._task, Answering(model, device, precision, None, self._task.group, together=True)
        data, started = task.tokenize(self.examples, model.setup), time.perf_counter()
        predictions = answering.attempt(lambda run: task.predict(run, data)).cpu().numpy()
        speed, statistics = (
            len(self.examples) / (time.perf_counter() - started),
            task.statistics(self.examples, predictions),
        )
        return Measured({each.name: each.compute(statistics) for each in task.metrics}, round(speed, 1))

    def summary(self, before: Measured, after: Measured) -> str:
        first, last = (each.scores[before.metric] or 0.0 for each in (before, after))
        return (
            f"On the {len(self.examples):,} examples of {self.name}: {before.metric} {first:.4f} before and {last:.4f} "
            f"after, at {before.examples_per_second:,} and {after.examples_per_second:,} examples/s"
        )

    def paragraphs(self, columns: Mapping[str, Measured]) -> list[str]:
        """For a model card."""
        about = f"On the {len(self.examples):,} examples of {code(self.name)}."
        return [about, table("Metric", {name: each.scores for name, each in columns.items()})]
