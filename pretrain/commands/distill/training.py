"""How long and how fast a student trains, and its steps."""

import math
import time
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pretrain import optim
from pretrain.commands.distill import DistillSettings
from pretrain.commands.distill.student import Imitation
from pretrain.data.arrays import Ints
from pretrain.model import choose_ops, fastest_precision
from pretrain.model.classifier import Classifier
from pretrain.model.networks import Embedder, Tagger
from pretrain.optim.schedules import rate_for_width
from pretrain.parallel import Group
from pretrain.tasks.answering import Answering
from pretrain.tasks.encoding import EncodedTexts
from pretrain.tasks.task import MicroBatch
from pretrain.tasks.trained import Trained
from pretrain.tasks.training import Steps, train, training_runner
from pretrain.ticker import Ticker
from pretrain.trainer.precision import DTYPES, Precision

_EPOCHS, _MOST_EPOCHS, _FEWEST_TOKENS = 3, 20, 2_000_000
_RATE_AT_128, _POWER = 6e-4, 0.6
_WORD_RATE = 5.0  # times that of the layers, since a word's row is in few steps


@dataclass(frozen=True)
class Machine:
    settings: DistillSettings
    device: torch.device
    group: Group

    def answers(self, model: Trained, texts: EncodedTexts, passes: int = 1) -> tuple[Tensor, float]:
        """Collective. The model's outputs, and the seconds of the fastest pass on rank 0."""
        own, width = self.settings, len(model.head.labels) or getattr(model.network, "width", 0)
        answering = Answering(model, self.device, own.precision, own.micro_batch_size, self.group, together=True)
        ticker, seconds = Ticker("text", passes * -(-len(texts) // self.group.size)), math.inf
        for _ in range(passes):
            started = time.perf_counter()
            outputs = answering.attempt(lambda run: run.outputs(texts, width, lambda each: each, ticker)).cpu()
            seconds = min(seconds, time.perf_counter() - started)
        return outputs, self.group.on_root(lambda: seconds)


def usual_rate(width: int) -> float:
    return rate_for_width(_RATE_AT_128, width, _POWER)


def tokens_to_train(texts: EncodedTexts, settings: DistillSettings) -> float:
    return len(texts.ids) * (settings.epochs or min(max(_EPOCHS, _FEWEST_TOKENS / len(texts.ids)), _MOST_EPOCHS))


def plan_steps(texts: EncodedTexts, tokens: float, settings: DistillSettings) -> Steps:
    """As in pretraining, a step has about the root of the job's tokens."""
    rows, length = len(texts), len(texts.ids) / len(texts)
    size = settings.global_batch_size or min(rows, max(8, round(math.sqrt(tokens) / length)))
    return Steps(math.ceil(tokens / length / size), size, rows, 0.05, settings.seed)


def train_student(
    student: Trained,
    texts: EncodedTexts,
    answers: Tensor,
    imitated: Imitation,
    steps: Steps,
    rate: float,
    machine: Machine,
) -> None:
    network, device, group = student.network.to(machine.device).train(), machine.device, machine.group
    assert isinstance(network, Classifier | Tagger | Embedder)
    precision: Precision = machine.settings.precision or fastest_precision(network.config, device, group)
    ops, longest = choose_ops(network.config, device, DTYPES[precision], group), int(np.diff(texts.offsets).max())
    run = training_runner(network, ops, precision, longest, machine.settings.micro_batch_size, group)

    def share(rows: Ints, terms: int) -> Tensor:
        network.train(not isinstance(network, Embedder))  # dropout would only add noise to a vector
        return imitated.loss(run(texts, rows).float(), run.tensor(answers.numpy()[texts.outputs_of(rows)])) / terms

    def micro_batches(rows: Ints, _key: int) -> list[MicroBatch]:
        own, terms = np.array_split(rows, group.size)[group.rank], len(texts.outputs_of(rows))
        return [partial(share, part, terms) for part in run.split(texts, own)]

    words = network.config.vocab_size
    tables = [name for name, each in network.named_parameters() if each.requires_grad and each.shape[:-1] == (words,)]
    overrides = {name: {"rate_factor": _WORD_RATE} for name in tables}
    adam = optim.Adam(rate, betas=(0.9, 0.98), epsilon=1e-8, weight_decay=0.0, overrides=overrides)
    train(run, micro_batches, adam, steps, precision)
    network.eval().zero_grad()
