"""Fitting the heads that a published model lacks, before anything else moves.

The gradients of a random head would damage the body, and a run that is measured against one always seems to learn.
"""

import dataclasses
import logging
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain import optim
from pretrain.config.settings import Plan
from pretrain.data import TrainingData
from pretrain.model import Encoder, Inputs, Ops, choose_ops
from pretrain.model.encoder import WORD_HEAD
from pretrain.model.io.huggingface import heads_of
from pretrain.objectives import objective_named
from pretrain.parallel import Group
from pretrain.ticker import Ticker
from pretrain.trainer import Trainer
from pretrain.trainer.precision import forward_context

log = logging.getLogger(__name__)

_STEPS = 200
_TOKENS = 4096  # the most in a step
_PASSES = 3  # over the same batches, whose encoder outputs are kept: the body costs far more than a head
_RATE = 3e-3


class _Encoded(NamedTuple):
    """This rank's part of a step, and the whole step's counts."""

    hidden: Tensor
    inputs: Inputs
    targets: float
    pairs: float


def fit_new_heads(model: Encoder, new: list[str], plan: Plan, data: TrainingData, ops: Ops, group: Group) -> None:
    """Collective. `new` names the weights that start new. All ranks end with rank 0's body and the same heads."""
    steps = plan.head_steps if plan.head_steps is not None else _STEPS * (plan.conventions > 1)
    trainable = {name: each for name, each in model.named_parameters() if each.requires_grad}
    new = [name for name in new if name in trainable and (plan.pairs or heads_of(model, [name]) == [WORD_HEAD])]
    if plan.head_steps and not new and WORD_HEAD in objective_named(plan.objective).heads:
        log.warning("--head-steps has no effect: %s has all the heads that this run trains", plan.init_from)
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

    for name, parameter in trainable.items():
        parameter.requires_grad_(name in new)
    schedule = optim.WarmupSchedule("linear", _RATE, steps, steps // 10)
    adam = optim.Adam(_RATE, betas=(0.9, 0.98), weight_decay=0.0)
    trainer = Trainer(model, loss, adam, schedule=schedule, precision="fp32", reduction="sum", group=group)

    other_order = dataclasses.replace(data, seed=data.seed ^ 0x5EED)  # the run's own first batches stay unseen
    encoded: list[_Encoded | None] = []
    ticker, distinct = Ticker("step", steps), -(-steps // _PASSES)
    for step in range(steps):
        if step < distinct:
            encoded.append(_encode(model, other_order, step, plan, ops, group))
        trainer.step([encoded[step % distinct]])
        ticker.tick()
    for parameter in trainable.values():
        parameter.requires_grad_(True).grad = None


@torch.no_grad()
def _encode(model: Encoder, data: TrainingData, step: int, plan: Plan, ops: Ops, group: Group) -> _Encoded | None:
    """Collective."""
    samples, device = min(plan.global_batch_size, -(-_TOKENS // plan.max_seq_length)), model.decoder[0].device
    (batch,) = data.batches(step, samples, group.rank, group.size, 1)
    targets, pairs = group.sum([len(batch.labels), len(batch.pair_labels)])
    if not batch.tokens:
        return None
    inputs = Inputs.of(batch, device)
    with forward_context("fp32" if ops.rounds_itself else plan.wide_precision, device):
        return _Encoded(model.eval()(inputs, ops).float(), inputs, targets, pairs)
