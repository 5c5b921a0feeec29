"""A task joins a reader of labelled files, a `Head` and its `Metric`s. One loop fine-tunes and scores every task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pretrain.data.arrays import Ints
from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.tasks.encoding import EncodedTexts
from pretrain.tasks.heads import Head
from pretrain.tasks.metrics import Metric, Statistics
from pretrain.tasks.read.examples import Examples, Splits
from pretrain.tasks.runner import Runner
from pretrain.tasks.text_setup import TextSetup

MicroBatch = Callable[[], Tensor]  # runs the forward pass, and returns this part of the step's loss


@dataclass(frozen=True)
class Tokenized:
    texts: EncodedTexts
    targets: NDArray[Any]  # a row for each of the model's outputs
    rows: int  # that an epoch goes through

    @property
    def longest(self) -> int:
        """The most tokens in a sequence that the model will read."""
        return int(np.diff(self.texts.offsets).max())


class Task(ABC):
    """It is made from the labelled files, and can then serve any number of models."""

    name: str  # as --task has it
    splits: Splits
    head: Head
    metrics: Sequence[Metric]  # those by which models can be ranked, the usual one first
    reported: Sequence[Metric]  # all that the result lists, in its order
    description: dict[str, Any]  # what the result says of the labels and columns
    summary: str  # the same for the log
    group: Group  # the ranks that share its work, which whoever opens it names

    @property
    def fingerprint(self) -> object:
        """All that decides a model's answers, beside the examples and the model."""
        return [self.name, self.description]

    def metric(self, name: str | None) -> Metric:
        """The one that --metric names, or else the usual one."""
        by_name = {metric.name: metric for metric in self.metrics}
        if name and name not in by_name:
            raise UserError(f"--metric {name}: this task has {', '.join(by_name)}")
        return by_name[name] if name else self.metrics[0]

    def describe_model(self, setup: TextSetup) -> dict[str, Any]:
        """What the result says of how this model answers."""
        return {}

    def targets(self, examples: Examples) -> NDArray[Any]:
        """As the head's loss takes them."""
        return np.array(examples.targets)

    def questions(self, examples: Examples) -> list[list[Sequence[str]]]:
        """What each example asks, as one or more texts or pairs of texts. Copies are found by these."""
        return [[texts] for texts in examples.inputs]

    def kinds(self, examples: Examples) -> Sequence[Collection[Hashable]]:
        """Each example's classes, labels or tags, of which a held-out part should have its share."""
        return [()] * len(examples)

    def tokenize(self, examples: Examples, setup: TextSetup) -> Tokenized:
        """Collective."""
        texts = self.head.encode(examples.inputs, setup)
        return Tokenized(texts, self.targets(examples), len(texts))

    def micro_batches(self, run: Runner, data: Tokenized, rows: Ints, key: int) -> list[MicroBatch]:
        """Collective. This rank's part of the step that trains on `rows`. `key` names the step, for random choices."""
        rank, size, weight = run.group.rank, run.group.size, 1 / max(1, self.loss_terms(data, rows))

        def share(part: Ints) -> Tensor:
            return self.loss(run, data, part) * weight

        own = rows[rank * len(rows) // size : (rank + 1) * len(rows) // size]
        return [partial(share, part) for part in run.split(data.texts, own)]

    def loss(self, run: Runner, data: Tokenized, rows: Ints) -> Tensor:
        """A sum of `loss_terms` terms."""
        return self.head.loss(run(data.texts, rows), run.tensor(data.targets[data.texts.outputs_of(rows)]))

    def loss_terms(self, data: Tokenized, rows: Ints) -> int:
        return len(data.texts.outputs_of(rows))

    def predict(self, run: Runner, data: Tokenized) -> Tensor:
        """Collective."""
        return self.head.predict(run, data.texts)

    @abstractmethod
    def statistics(self, examples: Examples, predictions: NDArray[Any]) -> Statistics:
        """What the metrics need to know of each example."""

    def scores(self, statistics: Statistics) -> dict[str, float | None]:
        return {metric.name: metric.compute(statistics) for metric in self.reported}

    def breakdown(self, statistics: Statistics) -> dict[str, Any]:
        """Further scores, such as those of each label."""
        return {}

    def complaint(self, statistics: Statistics) -> str | None:
        """A warning, if the answers show that the model has learned nothing."""
        return None

    @abstractmethod
    def answers(self, examples: Examples, predictions: NDArray[Any]) -> Iterator[dict[str, Any]]:
        """A row for each example."""

    def test_rows(self, predictions: NDArray[Any]) -> Iterator[dict[str, Any]]:
        """The rows of --predictions. If some examples have been seen in training, each row says whether its own has."""
        seen = set((test := self.splits["test"]).seen)
        for number, row in enumerate(self.answers(test, predictions)):
            yield row | {"seen": number in seen} if seen else row


def text_cells(texts: Sequence[str]) -> dict[str, Any]:
    """The start of a row of --predictions, for one text or a pair."""
    return dict(zip(("text", "text_pair"), texts, strict=False))


def listed(names: Sequence[str], noun: str) -> str:
    """Such as "2 classes: bad, good"."""
    return f"{len(names)} {noun}: {', '.join(names[:10])}{', ...' * (len(names) > 10)}"
