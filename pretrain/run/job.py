"""From settings to a model, its data and a trainer that are ready to step."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from pretrain import optim
from pretrain.config.settings import Settings
from pretrain.data import Batch, TrainingData
from pretrain.errors import UserError
from pretrain.model import Encoder, ModelConfig, build_model, shared_ops
from pretrain.parallel import Group
from pretrain.parallel.devices import take_device
from pretrain.run import defaults, origin, resume
from pretrain.run.checkpoint import Checkpoint
from pretrain.trainer import StepResult, Trainer
from pretrain.trainer.engine import Engine
from pretrain.trainer.masked_lm import MaskedLMEngine, weigh
from pretrain.trainer.precision import DTYPES
from pretrain.trainer.replay import ReplayEngine


@dataclass(frozen=True)
class Job:
    settings: Settings  # resolved
    group: Group
    data: TrainingData
    model: Encoder
    engine: MaskedLMEngine  # evaluates, whichever engine trains
    trainer: Trainer
    micro_batches: int
    data_seconds: float  # spent opening the data, tokenizing included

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
                "or add --activation-checkpointing, --zero or --no-cuda-graphs"
            ) from error
        return self.trainer.update()


def identity(config: ModelConfig, data: TrainingData) -> dict[str, Any]:
    return {
        "tokenizer": data.tokenizer.fingerprint,
        "data": data.fingerprint,
        "eval_data": [each.fingerprints for each in data.eval_sets.values()],
        "model": config.model_dump(),
    }


def build_job(settings: Settings, group: Group, checkpoint: Checkpoint | None = None) -> Job:
    """Collective. Writes to the cache only. With a checkpoint, refuses settings that would not continue it."""
    device = take_device(settings.device, group)
    if settings.deterministic and device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)

    source = None
    if checkpoint and settings.init_from:  # a resumed run no longer needs what it began from
        source = str(checkpoint.path)
    elif name := settings.init_from:
        source = group.on_root(lambda: origin.weights_source(name))
    config = ModelConfig.parse(
        group.on_root(lambda: origin.model_config(settings, source).model_dump(exclude_unset=True))
    )
    settings = settings.model_copy(update={"objective": origin.objective_for(config, settings)})
    if checkpoint:
        resume.check_settings(checkpoint, settings)
        settings = settings.model_copy(update={"init_from": checkpoint.record["settings"]["init_from"]})

    started = time.perf_counter()
    config, data, new_words = origin.data_for(config, settings, source, group, resuming=checkpoint is not None)
    data_seconds = time.perf_counter() - started
    warmup_basis = checkpoint.record["warmup_basis"] if checkpoint else None
    settings = defaults.resolve(settings, config, data.samples_per_epoch, warmup_basis)
    if checkpoint:
        resume.check_contents(checkpoint, settings, identity(config, data))

    model = build_model(config)
    if checkpoint is None:  # the trainer gives the other ranks rank 0's weights
        group.on_root(lambda: origin.start(model, settings, data, source, new_words))
    model.to(device)
    if settings.objective == "mlm":
        model.freeze_sentence_head()
    model.activation_checkpointing = settings.activation_checkpointing

    assert settings.precision is not None
    dtype = DTYPES[settings.precision]
    if dtype == torch.bfloat16 and device.type == "cuda" and not torch.cuda.is_bf16_supported(False):
        raise UserError(f"the {torch.cuda.get_device_name(device)} has no bf16: use --precision fp16")
    ops = shared_ops(config, device, dtype, group, compile=settings.compile)
    engine = MaskedLMEngine(model, settings.precision, ops)
    trainer = _trainer(model, engine, settings, group)
    if checkpoint:
        state = checkpoint.trainer_state(config)
        if checkpoint.record["settings"]["precision"] != settings.precision:
            state["loss_scaler"] = trainer.loss_scaler.state_dict()
        trainer.load_state_dict(state)
    micro_batches = defaults.micro_batches(settings, config, device, group)
    return Job(settings, group, data, model, engine, trainer, micro_batches, data_seconds)


def _trainer(model: Encoder, engine: MaskedLMEngine, settings: Settings, group: Group) -> Trainer:
    assert settings.learning_rate is not None and settings.warmup_steps is not None
    assert settings.max_steps is not None and settings.precision is not None
    chosen: Engine = engine
    if settings.engine == "onnxruntime":
        from pretrain.trainer.onnx_bert import onnx_engine

        chosen = onnx_engine(model, settings.precision)
    elif engine.ops.replayable and settings.cuda_graphs and not settings.activation_checkpointing:
        chosen = ReplayEngine(engine)
    kinds: dict[str, Callable[..., optim.Adam | optim.Lamb]] = {
        "adam": optim.Adam,
        "lamb": optim.Lamb,
        "muon": partial(optim.Muon, matrices=optim.hidden_matrices(model)),
    }
    optimizer = kinds[settings.optimizer](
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
