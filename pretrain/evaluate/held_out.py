"""Loss and accuracy on held-out masks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from pretrain.data import Batch, EvalSet
from pretrain.model import Inputs
from pretrain.parallel import Group
from pretrain.trainer.masked_lm import MaskedLMEngine


@dataclass(frozen=True)
class Scores:
    """Means over all targets of all ranks."""

    mlm_loss: float
    mlm_accuracy: float
    unigram_loss: float | None  # what word frequencies alone score on the same targets
    nsp_accuracy: float | None
    targets: int


def score(
    engine: MaskedLMEngine,
    eval_set: EvalSet,
    group: Group,
    batch_size: int,
    *,
    limit: int | None = None,
    unigram: NDArray[np.float64] | None = None,
    stop: Callable[[], bool] = lambda: False,
    progress: Callable[[], None] = lambda: None,
) -> Scores | None:
    """Collective. `unigram` holds the words' log probabilities. None if `stop` comes true on any rank first."""
    totals = np.zeros(6)
    batches = eval_set.batches(group.rank, group.size, batch_size, limit)
    while True:
        batch = next(batches, None)
        working, stopping = group.sum([batch is not None, stop()])
        if not working:
            break
        if stopping:
            return None
        if batch is not None and batch.tokens:
            baseline = 0.0 if unigram is None else -unigram[batch.mlm_labels].sum()
            totals += [*_sums(engine, batch), baseline, len(batch.mlm_labels), len(batch.nsp_labels)]
        progress()
    loss, right, right_pairs, baseline, targets, pairs = group.sum(totals.tolist())
    count = targets or float("nan")
    return Scores(
        mlm_loss=loss / count,
        mlm_accuracy=right / count,
        unigram_loss=None if unigram is None else baseline / count,
        nsp_accuracy=right_pairs / pairs if pairs else None,
        targets=int(targets),
    )


def _sums(engine: MaskedLMEngine, batch: Batch) -> list[float]:
    """The loss, the right words and the right pairs."""
    sums = torch.zeros(3, dtype=torch.float64, device=engine.device)
    with _evaluating(engine):
        inputs = Inputs.of(batch, engine.device)
        hidden = engine.model(inputs, engine.ops)
        if len(inputs.mlm_labels):
            chunks = inputs.mlm_labels.split(_chunk(engine))
            for logits, labels in zip(_logits(engine, hidden, inputs), chunks, strict=True):
                sums[0] += F.cross_entropy(logits, labels, reduction="none").sum(dtype=torch.float64)
                sums[1] += (logits.gather(1, labels[:, None])[:, 0] == logits.amax(1)).sum()
        if len(inputs.nsp_labels):
            sums[2] += (engine.model.sentence_logits(hidden, inputs, engine.ops).argmax(1) == inputs.nsp_labels).sum()
    return sums.tolist()


def _chunk(engine: MaskedLMEngine) -> int:
    """Logits take four times the memory here that they do in the GPU kernels, and CUDA graphs keep theirs."""
    return min(engine.ops.logit_rows, 1024)


def _logits(engine: MaskedLMEngine, hidden: Tensor, inputs: Inputs) -> Iterator[Tensor]:
    for features in engine.model.word_features(hidden, inputs, engine.ops).split(_chunk(engine)):
        yield engine.ops.word_logits(features, *engine.model.decoder)


@contextmanager
def _evaluating(engine: MaskedLMEngine) -> Iterator[None]:
    engine.model.eval()  # the trainer switches back at its next step
    with torch.no_grad(), engine.forward_context():
        yield
