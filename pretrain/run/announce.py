"""What a run says as it starts and as it ends."""

import dataclasses
import logging
import shlex

import torch

from pretrain.optim import WarmupSchedule
from pretrain.run import dashboard, examples
from pretrain.run.checkpoint import Checkpoint
from pretrain.run.folder import RunFolder
from pretrain.run.health import Facts
from pretrain.run.health.change import before_and_after
from pretrain.run.job import Job
from pretrain.run.records import last_row

log = logging.getLogger(__name__)


def outline(job: Job) -> list[str]:
    settings, config, data, device = job.settings, job.model.config, job.data, job.engine.device
    parameters = sum(parameter.numel() for parameter in job.model.parameters())
    hardware = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({torch.get_num_threads()} threads)"
    )
    backend = "" if job.group.size == 1 else f" over {job.trainer.buffers.transport.name}"
    epochs = job.max_steps * settings.global_batch_size / data.samples_per_epoch
    compute = job.engine.ops.describe() if settings.engine == "torch" else "ONNX Runtime"
    lines = (
        f"Model    {settings.init_from or settings.model}: {config.num_hidden_layers} layers x {config.hidden_size}, "
        f"{config.vocab_size:,} words, {parameters / 1e6:.1f}M parameters",
        f"Data     {data.tokens:,} tokens in {data.documents:,} documents, {settings.objective}",
        f"Plan     {job.max_steps:,} steps of {settings.global_batch_size:,} x {settings.max_seq_length} "
        f"({epochs:.3g} epochs), accumulation {job.micro_batches}, {settings.optimizer} at {settings.learning_rate:g}",
        f"Compute  {job.group.size} x {hardware}{backend}, {settings.precision}, {compute}",
    )
    return [line.replace("(1 threads)", "(1 thread)") for line in lines]


def start(job: Job, checkpoint: Checkpoint | None) -> None:
    for line in outline(job):
        log.info("%s", line)
    if checkpoint is not None:
        resuming(job, checkpoint)


def resuming(job: Job, checkpoint: Checkpoint) -> None:
    settings = job.settings
    log.info("Resuming from step %d", checkpoint.step)
    schedule, planned = job.trainer.schedule, checkpoint.record["settings"]["max_steps"]
    if planned != job.max_steps and isinstance(schedule, WarmupSchedule):
        before, updates = dataclasses.replace(schedule, total_steps=planned), job.trainer.updates
        log.warning(
            "--max-steps was %d and is now %d: the warmup stays %g steps, the %s schedule is redrawn to the new end, "
            "and the next learning rate is %.3g instead of %.3g",
            *(planned, job.max_steps, schedule.warmup_steps, schedule.shape, schedule(updates), before(updates)),
        )
    if settings.stop_at_step is not None and settings.stop_at_step < checkpoint.step:
        log.warning("--stop-at-step %d is behind the run, and has no effect", settings.stop_at_step)


def finish(job: Job, folder: RunFolder) -> None:
    filled = examples.Examples(next(iter(job.data.eval_sets.values())), job.data.tokenizer).filled(job.engine)
    facts, row = Facts.read(folder), last_row(folder)
    lines = [
        *([f"{examples.LEGEND}:"] if filled else []),
        *(f"  {line}" for line in filled),
        *(before_and_after(row, facts) if facts and row else []),
        f"The model is in {folder.model}",
        f"For a verdict and a plot: python -m pretrain report {shlex.quote(str(folder.path))}",
        f"For the dashboard: tensorboard --logdir {shlex.quote(str(folder.tensorboard))}  # {dashboard.ADDRESS}",
    ]
    print("\n".join(lines), flush=True)
