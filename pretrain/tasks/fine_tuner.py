"""Fine-tunes a model and scores it, for every task."""

import contextlib
import logging
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from pretrain import optim
from pretrain.errors import DivergedError, UserError
from pretrain.model import choose_ops, fastest_precision
from pretrain.optim.schedules import rate_for_width
from pretrain.parallel import Group
from pretrain.tasks.metrics import Statistics
from pretrain.tasks.results import rounded
from pretrain.tasks.runner import Runner
from pretrain.tasks.settings import TaskSettings
from pretrain.tasks.start import Start
from pretrain.tasks.task import Task
from pretrain.tasks.training import Steps, train, training_runner, within_memory
from pretrain.trainer.precision import DTYPES, Precision

log = logging.getLogger(__name__)

Predictions = dict[str, NDArray[Any]]  # for each split but the training one


@dataclass(frozen=True)
class Fit:
    predictions: Predictions
    model: nn.Module | None = None  # None if the predictions come from the cache


class FineTuner:
    """Fine-tunes copies of one model on one task, whose examples it tokenizes once. All of it is collective."""

    def __init__(self, task: Task, start: Start, settings: TaskSettings, device: torch.device, group: Group) -> None:
        self.task, self.start, self.settings = task, start, settings
        self.device, self.group, self.metric = device, group, task.metric(settings.metric)
        self.data = {name: task.tokenize(examples, start) for name, examples in task.splits.items()}
        rows = self.data["train"].rows if settings.epochs else 0
        self.steps = math.ceil(settings.epochs * rows / settings.global_batch_size)
        if self.steps and settings.global_batch_size > max(4096, 10 * rows):
            raise UserError(f"--global-batch-size {settings.global_batch_size} is over ten times the {rows:,} examples")
        self.precision: Precision = settings.precision or fastest_precision(start.config, device, group)
        self.default_rate = rate_for_width(task.head.rate_at_128, start.config.hidden_size)
        self._ops = {
            each: choose_ops(start.config, device, DTYPES[each], group)
            for each in dict.fromkeys([self.precision, "fp32"])
        }
        if any(data.texts.truncated for data in self.data.values()):
            names = {"train": "training"}
            *first, last = (f"{data.texts.truncated} {names.get(name, name)}" for name, data in self.data.items())
            counts = " and ".join(filter(None, [", ".join(first), last]))
            log.warning("%s examples are cut to %d tokens for %s", counts, start.max_length, start.location)

    def fit(self, rate: float, seed: int) -> Fit:
        """The dev and test examples are answered once, after the last step."""
        model = self.task.head.new_model(self.start, seed).to(self.device)
        longest, ops = max(data.longest for data in self.data.values()), self._ops[self.precision]
        run = training_runner(model.train(), ops, self.precision, longest, self.settings.micro_batch_size, self.group)
        if self.steps:
            self._train(run, rate, seed)
        else:
            self.group.broadcast_weights(list(model.state_dict().values()))
        predictions = within_memory(run, partial(self._predict, run), "answering")
        model.zero_grad()  # which frees the trainer's buffer
        return Fit(predictions, model.cpu())

    def statistics(self, fit: Fit, split: str) -> Statistics:
        """Of the examples that count, which excludes copies of those of other splits."""
        examples = self.task.splits[split]
        every = self.task.statistics(examples, fit.predictions[split])
        return every[examples.scored] if examples.seen else every

    def whole_test(self, fit: Fit) -> dict[str, Any]:
        """The scores on all of the test file, if some of it has been seen."""
        if not (test := self.task.splits["test"]).seen:
            return {}
        return {"whole_test": self.task.scores(self.task.statistics(test, fit.predictions["test"]))}

    def test(self, fit: Fit, seed: int) -> Statistics:
        """It also logs the seed's score, and warns if the model has learned nothing."""
        test = self.statistics(fit, "test")
        if len(self.settings.all_seeds) > 1:
            log.info("Seed     %d: test %s %s", seed, self.metric.name, rounded(self.metric.compute(test)))
        if problem := self.task.complaint(test):
            log.warning("%s", problem)
        return test

    @torch.no_grad()
    def _predict(self, run: Runner) -> Predictions:
        """A GPU answers in the precision that it trained in, unless that overflows. A CPU answers in fp32."""
        scored = {name: data for name, data in self.data.items() if name != "train"}

        def answers(run: Runner) -> Predictions:
            return {name: self.task.predict(run, data).cpu().numpy() for name, data in scored.items()}

        run.model.eval()
        if self.device.type == "cuda" and self.precision != "fp32":
            with contextlib.suppress(DivergedError):
                return answers(run)
        return answers(replace(run, ops=self._ops["fp32"], precision="fp32"))

    def _train(self, run: Runner, rate: float, seed: int) -> None:
        settings, data = self.settings, self.data["train"]
        self.task.head.initialize(run.model, data.targets)
        steps = Steps(self.steps, settings.global_batch_size, data.rows, settings.warmup_proportion, seed)
        adam = optim.Adam(rate, weight_decay=settings.weight_decay)
        train(run, partial(self.task.micro_batches, run, data), adam, steps, self.precision)
