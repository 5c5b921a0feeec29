"""The seam between a kind of labelled data and the one loop that fine-tunes on it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from pretrain.data.arrays import Ints
from pretrain.model import Encoder
from pretrain.tasks.encoding import Encoded
from pretrain.tasks.read.examples import Examples, Splits
from pretrain.tasks.runner import Runner
from pretrain.tasks.start import Start

Scores = dict[str, float | None]  # one that the data leaves undefined is None
MicroBatch = Callable[[], Tensor]  # runs the forward pass, and returns this part of the step's loss


@dataclass(frozen=True)
class Tokenized:
    texts: Encoded
    targets: NDArray[Any]  # in the task's own layout
    rows: int  # that an epoch goes through


class Task(ABC):
    """It reads its labelled files when it is made, and can then serve any number of models."""

    name: str  # as --task has it
    metrics: Sequence[str]  # the scores by which models can be ranked, the usual one first
    rate_at_128 = 3e-4  # the default learning rate of a model of that width
    embeds_texts = False  # so that a sentence-transformers model's pooling, prompts and length apply
    splits: Splits

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """What the result says of the task."""

    @abstractmethod
    def summary(self) -> str:
        """What was found in the files, for the log."""

    @abstractmethod
    def tokenize(self, examples: Examples, start: Start) -> Tokenized: ...

    @abstractmethod
    def new_model(self, encoder: Encoder, start: Start, seed: int) -> Any:
        """A module that takes `encoder` over and puts a new head on it. It is called with `Inputs` and `Ops`."""

    def micro_batches(self, run: Runner, data: Tokenized, rows: Ints, key: int) -> list[MicroBatch]:
        """Collective. This rank's part of the step that trains on `rows`. `key` names the step, for random choices."""
        rank, size, weight = run.group.rank, run.group.size, 1 / max(1, self.terms(data, rows))
        own = rows[rank * len(rows) // size : (rank + 1) * len(rows) // size]
        return [partial(lambda part: self.loss(run, data, part) * weight, part) for part in run.split(data.texts, own)]

    def terms(self, data: Tokenized, rows: Ints) -> int:
        """How many terms the loss of these rows has."""
        return len(rows)

    def loss(self, run: Runner, data: Tokenized, rows: Ints) -> Tensor:
        """Summed over these rows. A task whose examples depend on each other replaces `micro_batches` instead."""
        raise NotImplementedError

    def finish(self, model: Any) -> None:  # noqa: B027
        """After the model has been scored, and before it is saved."""

    @abstractmethod
    def predict(self, run: Runner, data: Tokenized) -> NDArray[Any]:
        """Collective. The model's answers, in the task's own layout."""

    @abstractmethod
    def outcomes(self, examples: Examples, predictions: NDArray[Any]) -> NDArray[Any]:
        """[examples, ...]: what each example adds to the scores."""

    @abstractmethod
    def scores(self, outcomes: NDArray[Any]) -> Scores:
        """Of any subset of the examples, so that `compare` can see how much they depend on the sample."""

    def breakdown(self, outcomes: NDArray[Any]) -> dict[str, Any]:
        """Further scores, such as those of each label."""
        return {}

    def complaint(self, outcomes: NDArray[Any]) -> str | None:
        """A warning, if the answers show that the model has learned nothing."""
        return None

    @abstractmethod
    def answers(self, examples: Examples, predictions: NDArray[Any]) -> Iterator[dict[str, Any]]:
        """The rows of --predictions, one an example."""

    @abstractmethod
    def save(self, model: Any, start: Start, folder: Path) -> None:
        """The model and its tokenizer, for the stock libraries."""


def listed(names: Sequence[str], noun: str) -> str:
    """Such as "2 classes: bad, good"."""
    return f"{len(names)} {noun}: {', '.join(names[:10])}{', ...' * (len(names) > 10)}"
