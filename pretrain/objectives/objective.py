"""The interface between a training objective and the code that runs it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from pretrain.config.data import DataSettings
from pretrain.config.model import ModelSettings
from pretrain.config.settings import ObjectiveSettings
from pretrain.data import Batch, EvalSet, TrainingData
from pretrain.data.sampling.masking import Drawn, mask
from pretrain.data.sampling.padding import padded_for_graphs
from pretrain.data.sampling.samples import Samples
from pretrain.errors import UserError
from pretrain.model import Encoder, Inputs, Ops
from pretrain.model.encoder import WORD_HEAD
from pretrain.model.flops import necessary_flops
from pretrain.model.ops.reference import Loss
from pretrain.objectives.evaluation import score
from pretrain.parallel import Group
from pretrain.trainer.precision import Precision, forward_context

Scores = dict[str, float]
Judge = Callable[[Sequence[tuple[str, str]]], Tensor]  # collective: a logit for each query and passage


@dataclass(frozen=True)
class Weighted:
    """A micro-batch, and what multiplies each of its summed losses."""

    batch: Batch
    weights: tuple[float, ...]
    is_transient: bool = False  # this micro-batch size is used for a few steps only

    def factors(self, scale: float) -> tuple[float, ...]:
        """The weights, and then the same under a loss scale."""
        return *self.weights, *(scale * weight for weight in self.weights)


@dataclass(frozen=True)
class Setup:
    """What an objective may need to make modules of its own."""

    settings: ObjectiveSettings
    start: ModelSettings
    sampling: DataSettings  # of the first phase
    compile: bool
    data: TrainingData
    group: Group
    origin: str | None  # where the model's weights have just come from, with --init-from
    is_resumed: bool  # so that a checkpoint will set every weight
    sources: Sequence[Samples] = ()  # of all phases
    samples: int = 0  # that the whole run trains on
    judge: Judge | None = None  # a --teacher that is a cross-encoder


class Objective(ABC):
    # Columns of metrics.jsonl, each ending in _loss. The health rules follow the first.
    loss_names: ClassVar[tuple[str, ...]]
    takes_pairs: ClassVar[bool] = False
    heads: ClassVar[tuple[str, ...]] = (WORD_HEAD,)  # the model's per-token heads that it trains
    legend: ClassVar[str] = "Masks in held-out text, filled in as [guess], or [guess ≠ truth] where wrong"
    expansion: ClassVar[float] = 1.0  # the tokens that `corrupt` makes of each token of text
    word_rate: ClassVar[float] = 1.0  # multiplies the learning rate of the word table
    is_saved_alone: ClassVar[bool] = False  # the finished model goes without the modules that were attached to it

    @classmethod
    def watched(cls) -> str:
        """The held-out loss that chooses the best checkpoint, without `eval_`."""
        return cls.loss_names[0]

    def __init__(self, model: Encoder, ops: Ops, precision: Precision, pairs: bool = False) -> None:
        self.model, self.ops, self.pairs, self.device = model, ops, pairs, model.decoder[0].device
        self.precision: Precision = "fp32" if ops.rounds_itself else precision
        self.others: list[tuple[Encoder, Ops]] = []  # the encoders that it runs beside the model, trained or frozen

    def prepare(self, setup: Setup) -> list[Tensor]:
        """Collective, before there is a trainer. It may add modules to the model, with `Encoder.attach`.

        Rank 0 sets their first weights. Returns those that start new, which are fitted first if the model is trained.
        """
        return []

    def corrupt(self, drawn: Drawn) -> Batch:
        """Chooses the targets and hides them. All randomness must come from the samples' keys."""
        return mask(drawn)

    @abstractmethod
    def counts(self, batch: Batch) -> Sequence[int]:
        """How many terms each loss has."""

    @abstractmethod
    def losses(self, inputs: Inputs, scales: Sequence[float] | Tensor) -> Sequence[Loss | None]:
        """The forward pass. A loss with no terms is None. For CUDA graphs, it must not read a tensor's value."""

    def evaluate(
        self, eval_set: EvalSet, group: Group, limit: int, stop: Callable[[], bool], **options: Any
    ) -> Scores | None:
        """Collective. Columns of metrics, the watched loss first. By default, the means of `evaluation_sums`."""
        found = score(self, eval_set, group, limit=limit, stop=stop, **options)
        return found[0] if found else None

    def evaluation_sums(self, inputs: Inputs) -> dict[str, tuple[float, int]]:
        """For each score, the sum of its terms and their count. `mlm_loss`, say, is logged as `eval_mlm_loss`."""
        raise NotImplementedError

    def derived(self, scores: dict[str, float]) -> dict[str, float]:
        """Columns that follow from the means. `eval_X_baseline` is what `eval_X_loss` would be with nothing learned."""
        return {}

    def guesses(self, inputs: Inputs, words: int) -> list[tuple[int, str]]:
        """For the log: at each of the first targets, a predicted id below `words`, and a note to print after it."""
        logits = next(self.model.word_logits(self.model(inputs, self.ops), inputs, self.ops))
        return [(word, "") for word in logits[:, :words].argmax(1).tolist()]

    def describe(self) -> str | None:
        """Names the modules that it runs beside the model, for the summary at the start of a run."""
        return None

    @property
    def replayable(self) -> bool:
        return self.ops.replayable and all(ops.replayable for _, ops in self.others)

    def updating(self) -> AbstractContextManager[None]:
        """Entered around each update of the weights, without autograd."""
        return nullcontext()

    def charts(self) -> dict[str, str]:
        """The dashboard's titles for the scores other than the first loss."""
        return {}

    def pad(self, batch: Batch, coarse: bool = False) -> Batch:
        """Pads to one of a few shapes, for CUDA graphs. The padding must not change any loss."""
        return padded_for_graphs(batch, coarse)

    def flops(self, batch: Batch) -> float:
        return necessary_flops(self.model.config, batch)

    def traceable(self) -> "Traceable":
        raise UserError("--engine onnxruntime cannot train this model or objective: use --engine torch")

    def weigh(self, batches: Sequence[Batch], group: Group) -> tuple[list[Weighted | None], float]:
        """Collective. Divides by the counts of the whole step, so that ranks and accumulation only split the work.

        Also returns the first loss's count.
        """
        counts = group.sum([sum(each) for each in zip(*map(self.counts, batches), strict=True)])
        weights = tuple(1 / max(1, count) for count in counts)
        return [Weighted(batch, weights) if batch.tokens else None for batch in batches], counts[0]

    def forward_context(self) -> AbstractContextManager[Any]:
        return forward_context(self.precision, self.device)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.model.eval()  # the trainer switches back at its next step
        with torch.no_grad(), self.forward_context():
            yield


class Traceable(nn.Module, ABC):
    """An objective on padded tensors, for export to ONNX. It returns the weighted loss and its parts."""

    axes: ClassVar[Mapping[str, Mapping[int, str]]]  # those of its inputs that change from batch to batch

    @abstractmethod
    def inputs(self, weighted: Weighted) -> dict[str, Tensor]: ...
