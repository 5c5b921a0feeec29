"""Fitting the heads that a published model lacks, and what an objective adds to it, before anything else moves.

The gradients of a random head would damage the body, and a run that is measured against one always seems to learn.
"""

import dataclasses
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain import optim
from pretrain.data import TrainingData
from pretrain.engines.autograd import AutogradEngine
from pretrain.model import Encoder, Inputs, Ops, choose_ops
from pretrain.model.encoder import WORD_HEAD
from pretrain.model.io.huggingface import heads_of
from pretrain.objectives import Objective
from pretrain.parallel import Group
from pretrain.plan.plan import Plan
from pretrain.ticker import Ticker
from pretrain.trainer import Trainer
from pretrain.trainer.precision import forward_context

log = logging.getLogger(__name__)

_TOKENS = 4096  # the most in a step
_PASSES = 3  # over the same batches, whose encoder outputs are kept: the body costs far more than a head
_HEAD_RATE, _MODULE_RATE = 3e-3, 2e-3


class _Encoded(NamedTuple):
    """This rank's part of a step, and the whole step's counts."""

    hidden: Tensor
    inputs: Inputs
    targets: float
    pairs: float


def fit_new_heads(model: Encoder, new: list[str], plan: Plan, data: TrainingData, ops: Ops, group: Group) -> None:
    """Collective. `new` names the weights that start new. All ranks end with rank 0's body and the same heads."""
    steps, has_pairs = plan.model.head_steps, plan.first.data.sentence_pairs
    trainable = {name: each for name, each in model.named_parameters() if each.requires_grad}
    new = [name for name in new if name in trainable and (has_pairs or heads_of(model, [name]) == [WORD_HEAD])]
    if not (steps and new):
        return
    heads, device = heads_of(model, new), model.decoder[0].device
    log.info("Fitting the %s for %d steps, with the rest of the model frozen", " and the ".join(heads), steps)
    exact = choose_ops(model.config, device, torch.float32, group)

    def loss(model: Encoder, part: _Encoded) -> Tensor:
        hidden, inputs = part.hidden, part.inputs
        total = hidden.new_zeros((), requires_grad=True)
        if WORD_HEAD in heads and len(inputs.labels):
            total = total + model.word_loss(hidden, inputs, exact, 1 / part.targets).scaled
        if heads != [WORD_HEAD] and len(inputs.pair_labels):
            logits = model.sentence_logits(hidden, inputs, exact)
            total = total + F.cross_entropy(logits, inputs.pair_labels, reduction="sum") / part.pairs
        return total

    other_order, distinct = _in_another_order(data), -(-steps // _PASSES)
    encoded: list[_Encoded | None] = []
    with _training_only(model, [trainable[name] for name in new]):
        adam, schedule = _adam(_HEAD_RATE, steps)
        trainer = Trainer(model, loss, adam, schedule=schedule, precision="fp32", reduction="sum", group=group)
        ticker = Ticker("step", steps)
        for step in range(steps):
            if step < distinct:
                encoded.append(_encode(model, other_order, step, plan, ops, group))
            trainer.step([encoded[step % distinct]])
            ticker.tick()


def fit_new_modules(objective: Objective, new: Sequence[Tensor], plan: Plan, data: TrainingData, group: Group) -> None:
    """Collective. `new` are the weights of the objective's own modules that start new."""
    if not (steps := plan.model.head_steps):
        return
    log.info("Fitting what the objective adds to %s for %d steps, with that model frozen", plan.model.init_from, steps)
    other_order, precision = _in_another_order(data), plan.compute.wide_precision
    with _training_only(objective.model, new):
        adam, schedule = _adam(_MODULE_RATE, steps)
        trainer = Trainer(
            objective.model,
            AutogradEngine(objective),
            adam,
            schedule=schedule,
            precision=precision,
            loss_scaler=optim.DynamicLossScaler(1024.0) if precision == "fp16" else None,
            reduction="sum",
            seed=plan.first.data.seed,
            group=group,
        )
        ticker = Ticker("step", steps)
        for step in range(steps):
            batches = other_order.batches(step, _samples(plan), group.rank, group.size, 1, objective.corrupt)
            trainer.step(objective.weigh(batches, group)[0])
            ticker.tick()


@contextmanager
def _training_only(model: Encoder, weights: Iterable[Tensor]) -> Iterator[None]:
    trainable, chosen = [each for each in model.parameters() if each.requires_grad], set(map(id, weights))
    for parameter in trainable:
        parameter.requires_grad_(id(parameter) in chosen)
    yield
    for parameter in trainable:
        parameter.requires_grad_(True).grad = None


def _adam(rate: float, steps: int) -> tuple[optim.Adam, optim.WarmupSchedule]:
    return optim.Adam(rate, betas=(0.9, 0.98), weight_decay=0.0), optim.WarmupSchedule(
        "linear", rate, steps, steps // 10
    )


def _in_another_order(data: TrainingData) -> TrainingData:
    """So that the run's own first batches stay unseen."""
    return dataclasses.replace(data, seed=data.seed ^ 0x5EED)


def _samples(plan: Plan) -> int:
    return min(plan.first.batch.global_batch_size, -(-_TOKENS // plan.first.data.max_seq_length))


@torch.no_grad()
def _encode(model: Encoder, data: TrainingData, step: int, plan: Plan, ops: Ops, group: Group) -> _Encoded | None:
    """Collective."""
    device = model.decoder[0].device
    (batch,) = data.batches(step, _samples(plan), group.rank, group.size, 1)
    targets, pairs = group.sum([len(batch.labels), len(batch.pair_labels)])
    if not batch.tokens:
        return None
    inputs = Inputs.of(batch, device)
    with forward_context("fp32" if ops.rounds_itself else plan.compute.wide_precision, device):
        return _Encoded(model.eval()(inputs, ops).float(), inputs, targets, pairs)
