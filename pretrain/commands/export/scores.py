"""A model's score and speed on a test file, before its export and after."""

import time
from dataclasses import dataclass
from pathlib import Path

import torch

from pretrain.commands.export import ExportSettings
from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.privacy import public_name
from pretrain.tasks.answering import Answering
from pretrain.tasks.kinds.table import open_test
from pretrain.tasks.model_card import code, table
from pretrain.tasks.settings import TaskSettings
from pretrain.tasks.trained import Trained

_MOST_LOST = 0.01  # by int8, of a score from 0 to 1


@dataclass(frozen=True)
class Measured:
    scores: dict[str, float | None]
    examples_per_second: float

    @property
    def metric(self) -> str:
        """The task's usual one, unless that could not fall, as Matthews' correlation on a test of one class."""
        return next((name for name, score in self.scores.items() if score), next(iter(self.scores)))


class Test:
    """It reads the file at once, so that a bad one fails before the work."""

    def __init__(self, path: Path, model: Trained, settings: ExportSettings) -> None:
        model.require_one_score()
        reading = settings.model_dump(include=set(settings.model_fields_set) & set(TaskSettings.model_fields))
        self._task = open_test(model.task, model.head.labels, TaskSettings(**reading, epochs=0))
        self.name, self.examples = public_name(str(path)), self._task.splits["test"]

    def measure(self, model: Trained) -> Measured:
        """On this rank's cores. The time is that of the model alone, without tokenizing."""
        task, answering = self._task, Answering(model, torch.device("cpu"), "fp32", None, Group())
        data, started = task.tokenize(self.examples, model.setup), time.perf_counter()
        predictions = answering.attempt(lambda run: task.predict(run, data)).numpy()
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

    def refuse_loss(self, before: Measured, after: Measured) -> None:
        if not before.scores[before.metric]:
            raise UserError(f"the model scores 0 on {self.name}, which thus cannot show what int8 costs: see --test")
        lost = round((before.scores[before.metric] or 0.0) - (after.scores[before.metric] or 0.0), 9)
        if lost > _MOST_LOST:
            raise UserError(
                f"int8 costs {100 * lost:.2f} points, more than the one that it may, so nothing was exported: "
                f"leave out --int8. {self.summary(before, after)}"
            )

    def sections(self, before: Measured, after: Measured) -> list[str]:
        about = f"On the {len(self.examples):,} examples of {code(self.name)}."
        return ["## Scores of this export", about, table("Metric", {"Before": before.scores, "After": after.scores})]
