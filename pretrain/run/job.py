"""From settings to a model, its data and a trainer that are ready to step."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from pretrain import optim
from pretrain.config.settings import Settings
from pretrain.data import Batch, TrainingData, load_data, load_tokenizer
from pretrain.errors import UserError
from pretrain.model import Bert, ModelConfig, choose_ops
from pretrain.model.start import look_at_neighbours, start_as_published
from pretrain.model.stock import load_stock
from pretrain.parallel import Group
from pretrain.parallel.devices import take_device
from pretrain.run import defaults, origin, resume
from pretrain.run.checkpoint import Checkpoint
from pretrain.trainer import StepResult, Trainer
from pretrain.trainer.engine import Engine
from pretrain.trainer.masked_lm import MaskedLMEngine, weigh
from pretrain.trainer.precision import DTYPES

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    settings: Settings  # resolved
    group: Group
    data: TrainingData
    model: Bert
    engine: MaskedLMEngine  # evaluates, whichever engine trains
    trainer: Trainer
    micro_batches: int

    @property
    def max_steps(self) -> int:
        assert self.settings.max_steps is not None
        return self.settings.max_steps

    @property
    def micro_batch_size(self) -> int:
        return -(-self.settings.global_batch_size // (self.group.size * self.micro_batches))

    def batches(self, step: int) -> list[Batch]:
        """This rank's micro-batches of a step, counted from 0."""
        return self.data.batches(
            step, self.settings.global_batch_size, self.group.rank, self.group.size, self.micro_batches
        )

    def step(self, batches: list[Batch], progress: Callable[[], None] = lambda: None) -> StepResult:
        """Collective."""
        try:
            for number, batch in enumerate(weigh(batches, self.group), 1):
                self.trainer.accumulate(batch, last=number == len(batches))
                progress()
        except torch.OutOfMemoryError as error:
            raise UserError(
                f"the GPU has no room for micro-batches of {self.micro_batch_size} samples: lower --micro-batch-size, "
                "or add --activation-checkpointing or --zero"
            ) from error
        return self.trainer.update()


def identity(config: ModelConfig, data: TrainingData) -> dict[str, Any]:
    return {"tokenizer": data.tokenizer.fingerprint, "data": data.fingerprint, "model": config.model_dump()}


def build_job(settings: Settings, group: Group, checkpoint: Checkpoint | None = None) -> Job:
    """Collective. Writes to the cache only. With a checkpoint, refuses settings that would not continue it."""
    device = take_device(settings.device, group)
    if settings.deterministic and device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)

    source = None
    if name := settings.init_from:  # a resumed run no longer needs what it began from
        source = str(checkpoint.path) if checkpoint else group.on_root(lambda: origin.weights_source(name))
    config = ModelConfig(**group.on_root(lambda: origin.model_config(settings, source).model_dump(exclude_unset=True)))
    settings = settings.model_copy(update={"objective": origin.objective_for(config, settings)})
    if checkpoint:
        resume.check_settings(checkpoint, settings)

    data = _load_data(settings, config, source, group)
    config = origin.fit_to(config, data.tokenizer, is_new=source is None)
    warmup_basis = checkpoint.record["warmup_basis"] if checkpoint else None
    settings = defaults.resolve(settings, config, data.samples_per_epoch, warmup_basis)
    if checkpoint:
        resume.check_contents(checkpoint, settings, identity(config, data))

    model = Bert(config)
    if checkpoint is None:
        group.on_root(lambda: _start(model, settings, data, source))  # the trainer gives the others rank 0's weights
    model.to(device)
    if settings.objective == "mlm":
        model.freeze_sentence_head()
    model.activation_checkpointing = settings.activation_checkpointing

    assert settings.precision is not None
    dtype = DTYPES[settings.precision]
    if dtype == torch.bfloat16 and device.type == "cuda" and not torch.cuda.is_bf16_supported(False):
        raise UserError(f"the {torch.cuda.get_device_name(device)} has no bf16: use --precision fp16")
    if device.type == "cpu":  # one rank compiles the kernels for those that share its cache
        group.on_root(lambda: choose_ops(config, device, dtype).describe())
    engine = MaskedLMEngine(model, settings.precision, choose_ops(config, device, dtype, compile=settings.compile))
    trainer = _trainer(model, engine, settings, group)
    if checkpoint:
        state = checkpoint.trainer_state(config)
        if checkpoint.record["settings"]["precision"] != settings.precision:
            state["loss_scaler"] = trainer.loss_scaler.state_dict()
        trainer.load_state_dict(state)
    return Job(settings, group, data, model, engine, trainer, defaults.micro_batches(settings, config, device, group))


def _load_data(settings: Settings, config: ModelConfig, source: str | None, group: Group) -> TrainingData:
    if source is not None:
        group.on_root(lambda: _check_tokenizer(settings, source))
        settings = settings.model_copy(update={"tokenizer": settings.tokenizer or source})
    elif "vocab_size" in config.model_fields_set and not (settings.tokenizer or settings.vocab_size):
        settings = settings.model_copy(update={"vocab_size": config.vocab_size})
    return load_data(settings, group)


def _check_tokenizer(settings: Settings, source: str) -> None:
    """--tokenizer may supply one that a model's folder lacks, but not replace the model's own."""
    if not settings.tokenizer:
        return
    try:
        own = load_tokenizer(source, settings.cased)
    except UserError:
        return
    if own.fingerprint != load_tokenizer(settings.tokenizer, settings.cased).fingerprint:
        raise UserError(
            f"--tokenizer {settings.tokenizer} is not the tokenizer of --init-from {settings.init_from}, "
            "whose weights would then stand for other words: drop --tokenizer"
        )


def _start(model: Bert, settings: Settings, data: TrainingData, source: str | None) -> None:
    start_as_published(model, settings.seed)
    if source is not None:
        if new := load_stock(model, source):
            heads = dict.fromkeys(".".join(name.split(".")[:2]) for name in new)
            log.info("%s lacks %s, which start new", settings.init_from, ", ".join(heads))
    elif settings.weight_init == "neighbours":
        look_at_neighbours(model, data.token_counts)


def _trainer(model: Bert, engine: MaskedLMEngine, settings: Settings, group: Group) -> Trainer:
    assert settings.learning_rate is not None and settings.warmup_steps is not None
    assert settings.max_steps is not None and settings.precision is not None
    chosen: Engine = engine
    if settings.engine == "onnxruntime":
        from pretrain.trainer.onnx_bert import onnx_engine

        chosen = onnx_engine(model, settings.precision)
    optimizer = (optim.Lamb if settings.optimizer == "lamb" else optim.Adam)(
        settings.learning_rate,
        betas=(settings.beta1, settings.beta2),
        epsilon=settings.epsilon,
        weight_decay=settings.weight_decay,
        bias_correction=settings.bias_correction,
        max_grad_norm=settings.max_grad_norm or None,
    )
    schedule = optim.WarmupSchedule(
        settings.lr_schedule, settings.learning_rate, settings.max_steps, settings.warmup_steps, power=settings.lr_power
    )
    on_gpu = engine.device.type == "cuda"
    return Trainer(
        model,
        chosen,
        optimizer,
        schedule=schedule,
        precision=settings.precision,
        loss_scaler=optim.DynamicLossScaler(settings.loss_scale) if settings.precision == "fp16" else None,
        reduction="sum",
        allreduce_post_accumulation=settings.allreduce_post_accumulation,
        allreduce_16_bit=on_gpu if settings.allreduce_16_bit is None else settings.allreduce_16_bit,
        zero=settings.zero,
        seed=settings.seed,
        group=group,
    )
