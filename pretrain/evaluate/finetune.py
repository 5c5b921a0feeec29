"""Fine-tuning on labelled examples, for a model's score on a task."""

import functools
import logging
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pretrain import optim
from pretrain.config.commands import FinetuneSettings
from pretrain.data.arrays import Ints, draw, permute
from pretrain.data.inputs import everywhere
from pretrain.errors import UserError
from pretrain.evaluate import metrics, output, saved
from pretrain.evaluate.encoding import Encoded, Encoder
from pretrain.evaluate.examples import Task, read_task
from pretrain.evaluate.ticker import Ticker
from pretrain.model import Inputs, Ops, shared_ops
from pretrain.model.classifier import Classifier, new_classifier
from pretrain.model.stock import save_tokenizer
from pretrain.parallel import Group
from pretrain.parallel.devices import take_device
from pretrain.trainer import Trainer
from pretrain.trainer.precision import DTYPES

log = logging.getLogger(__name__)

_TOKENS = 4096  # in a micro-batch
_LOSS_SCALE = 1024.0  # a short job has no steps to spare for coming down from a higher one


@dataclass(frozen=True)
class Part:
    """A micro-batch. Its loss is `weight` times the sum over its examples."""

    inputs: Inputs
    targets: Tensor
    weight: float


def finetune(source: saved.Source, settings: FinetuneSettings, group: Group) -> dict[str, Any]:
    """Collective. The test file is scored once, after the last step, so it chooses nothing."""
    device = take_device(settings.device, group)
    if folder := settings.output_dir:
        group.on_root(lambda: output.check_free(folder))
    task = everywhere(lambda: read_task(settings), group)
    config = saved.open_config(source, group).with_dropout(settings.dropout)
    length = saved.check_length(config, settings.max_seq_length or min(512, config.max_length))
    _, tokenizer = saved.open_tokenizer(config, source, settings, group)
    encoder, _ = saved.open_model(config, source, group, settings.seed)
    model = new_classifier(encoder, task.classes or [task.label_column], settings.seed + 1).to(device)

    encode = Encoder(tokenizer, config, len(task.text_columns), length).encode
    train, test = encode(task.train.texts), encode(task.test.texts)
    _announce(task, train, test, length)
    # The model learns standard scores, so that one learning rate suits any scale.
    targets = task.train.targets
    centre, spread = (0, 1) if task.classes else (targets.mean(), targets.std())
    plan = _train(model, train, targets if task.classes else (targets - centre) / spread, settings, group)
    with torch.no_grad():
        model.out.weight.mul_(spread)
        model.out.bias.mul_(spread).add_(centre)

    guesses = _predict(model, test, settings, group)
    if task.classes:
        scores = metrics.class_metrics(task.test.targets, guesses.astype(np.int64), len(task.classes))
    else:
        scores = metrics.score_metrics(task.test.targets, guesses)
    if not np.ptp(guesses) and np.ptp(task.test.targets):
        log.warning("the model gives every test example the same answer: try more --epochs or a lower --learning-rate")
    scores = {name: value and round(value, 6) for name, value in scores.items()}
    result = source.describe() | scores | {"classes": task.classes}
    result |= {"text_columns": task.text_columns, "label_column": task.label_column, "max_seq_length": length}
    for name, examples in (("train", train), ("test", test)):
        result |= {f"{name}_examples": len(examples), f"{name}_truncated": examples.truncated}

    def save() -> None:
        assert folder is not None
        log.info("Saving the model, which scores %s", ", ".join(f"{k} {v}" for k, v in scores.items() if v is not None))
        with output.new_folder(folder) as scratch:
            model.save(scratch)
            save_tokenizer(tokenizer, config, scratch, length)

    if folder:
        group.on_root(save)
    return result | plan


def _announce(task: Task, train: Encoded, test: Encoded, length: int) -> None:
    names = task.classes or []
    kind = f"{len(names)} classes: {', '.join(names[:10])}{', ...' * (len(names) > 10)}" if names else "a score"
    log.info("Task     %s -> %s (%s)", " + ".join(task.text_columns), task.label_column, kind)
    log.info("Data     %s examples to train on, %s to test", f"{len(train):,}", f"{len(test):,}")
    if train.truncated or test.truncated:
        log.warning("%d training and %d test examples are cut to %d tokens", train.truncated, test.truncated, length)


def _train(
    model: Classifier, examples: Encoded, targets: NDArray[Any], settings: FinetuneSettings, group: Group
) -> dict[str, Any]:
    """Returns the settings that were left open."""
    device, size, count = model.out.weight.device, settings.global_batch_size, len(examples)
    precision = settings.precision or ("fp16" if device.type == "cuda" else "fp32")
    rate = settings.learning_rate or float(f"{3e-4 * (128 / max(128, model.config.hidden_size)) ** 1.285:.2g}")
    steps = math.ceil(settings.epochs * count / size)
    log.info(
        "Plan     %s steps of %d (%g epochs), adam at %g, %s", f"{steps:,}", size, settings.epochs, rate, precision
    )
    ops = shared_ops(model.config, device, DTYPES[precision], group)
    trainer = Trainer(
        model,
        functools.partial(_loss, ops),
        optim.Adam(rate, weight_decay=settings.weight_decay),
        schedule=optim.WarmupSchedule("linear", rate, steps, int(settings.warmup_proportion * steps)),
        precision="fp32" if ops.rounds_itself else precision,
        loss_scaler=optim.DynamicLossScaler(_LOSS_SCALE) if precision == "fp16" else None,
        reduction="sum",
        seed=settings.seed,
        group=group,
    )

    def part(rows: Ints) -> Part:
        return Part(Inputs.of(examples.batch(rows), device), torch.from_numpy(targets[rows]).to(device), 1 / size)

    share = np.arange(group.rank * size // group.size, (group.rank + 1) * size // group.size)
    ticker, recent = Ticker("step", steps), 0.0
    for step in range(steps):
        epoch, place = np.divmod(step * size + share, count)
        rows = permute(place, count, draw(settings.seed, epoch))
        parts = examples.split(rows, settings.micro_batch_size, _TOKENS)
        try:
            loss = trainer.step([part(each) for each in parts] or [None]).loss
        except torch.OutOfMemoryError as error:
            raise UserError("the GPU has no room for a micro-batch: lower --micro-batch-size") from error
        if math.isfinite(loss):
            recent += (loss - recent) / min(step + 1, 50)
        ticker.tick(f"loss {recent:.3f}")
    return {"steps": steps, "learning_rate": rate, "seed": settings.seed}


def _loss(ops: Ops, model: Classifier, part: Part) -> Tensor:
    return model.loss(model(part.inputs, ops), part.targets) * part.weight


@torch.no_grad()
def _predict(model: Classifier, examples: Encoded, settings: FinetuneSettings, group: Group) -> NDArray[np.float64]:
    """Collective. [examples]: the number of a class, or a score."""
    device, guesses = model.out.weight.device, np.zeros(len(examples))
    ops = shared_ops(model.config, device, torch.float32, group)
    model.eval()
    for rows in examples.split(np.arange(group.rank, len(examples), group.size), settings.micro_batch_size, _TOKENS):
        logits = model(Inputs.of(examples.batch(rows), device), ops)
        answers = logits[:, 0] if len(model.labels) == 1 else logits.argmax(1).float()
        guesses[rows] = answers.where(logits.isfinite().all(1), torch.nan).cpu().numpy()
    guesses = np.array(group.sum(guesses.tolist()))
    if not np.isfinite(guesses).all():
        raise UserError("the model's answers are not finite: lower --learning-rate")
    return guesses
