"""The steps of a fine-tune, and of a distillation."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from pretrain import optim
from pretrain.data.arrays import Ints, draw, permute
from pretrain.model import Inputs, Ops
from pretrain.model.memory import tokens_that_fit
from pretrain.parallel import Group
from pretrain.tasks.runner import Runner
from pretrain.tasks.task import MicroBatch
from pretrain.ticker import Ticker
from pretrain.trainer import Trainer
from pretrain.trainer.out_of_memory import halving_until_it_fits
from pretrain.trainer.precision import Precision, forward_context

log = logging.getLogger(__name__)

T = TypeVar("T")

_LOSS_SCALE = 1024.0  # a higher start would waste a short job's first steps on overflows
_TOKENS_ON_CPU = 4096  # in a micro-batch; more is no faster


@dataclass(frozen=True)
class Steps:
    count: int
    batch_size: int
    rows: int  # that an epoch goes through
    warmup_proportion: float
    seed: int


def training_runner(
    model: Any, ops: Ops, precision: Precision, longest: int, micro_batch_size: int | None, group: Group
) -> Runner:
    """Collective. On a GPU, its micro-batches are what fits with sequences of `longest` tokens."""
    device, context = next(model.parameters()).device, "fp32" if ops.rounds_itself else precision

    def forward(inputs: Inputs) -> None:
        with forward_context(context, device):
            model(inputs, ops)

    tokens = tokens_that_fit(forward, longest, [model.encoder], group) if device.type == "cuda" else _TOKENS_ON_CPU
    return Runner(model, ops, context, device, group, tokens, micro_batch_size)


def train(
    run: Runner,
    micro_batches: Callable[[Ints, int], list[MicroBatch]],
    optimizer: optim.Adam,
    steps: Steps,
    precision: Precision,
) -> None:
    """Collective. `micro_batches` takes a step's rows and its random key, and gives this rank's part of the step."""
    warmup, size = int(steps.warmup_proportion * steps.count), steps.batch_size
    trainer = Trainer(
        run.model,
        lambda _, micro_batch: micro_batch(),
        optimizer,
        schedule=optim.WarmupSchedule("linear", optimizer.learning_rate, steps.count, warmup),
        precision=run.precision,
        loss_scaler=optim.DynamicLossScaler(_LOSS_SCALE) if precision == "fp16" else None,
        reduction="sum",
        seed=steps.seed,
        group=run.group,
    )

    def take(step: int) -> float:
        epoch, place = np.divmod(step * size + np.arange(size), steps.rows)
        rows = permute(place, steps.rows, draw(steps.seed, epoch))
        return trainer.step(micro_batches(rows, int(draw(steps.seed, step)[0])) or [None]).loss

    ticker, recent = Ticker("step", steps.count), 0.0
    for step in range(steps.count):
        loss = within_memory(run, partial(take, step), f"step {step + 1}")
        if math.isfinite(loss):
            recent += (loss - recent) / min(step + 1, 50)
        ticker.tick(f"loss {recent:.3f}")


def within_memory(run: Runner, attempt: Callable[[], T], what: str) -> T:
    before, result = run.tokens, halving_until_it_fits(attempt, run.halve)
    if run.tokens != before:
        log.warning("%s ran out of GPU memory, so all ranks go on with smaller micro-batches", what)
    return result
