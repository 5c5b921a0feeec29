"""What a run says as it starts and as it ends."""

import logging
import shlex

import torch

from pretrain.model.encoder import ATTACHED
from pretrain.plan.timeline import Phase, Timeline
from pretrain.run.checkpoints.checkpoint import Checkpoint
from pretrain.run.health import Facts
from pretrain.run.health.change import before_and_after
from pretrain.run.job import Job
from pretrain.run.logging import dashboard
from pretrain.run.logging.filled_masks import filled_masks
from pretrain.run.logging.sinks import last_row
from pretrain.run.micro_batches import micro_batch_count
from pretrain.store.run_folder import RunFolder

log = logging.getLogger(__name__)


def outline(job: Job) -> list[str]:
    settings, config, data, device = job.plan, job.model.config, job.data, job.objective.device
    parameters = sum(each.numel() for name, each in job.model.named_parameters() if not name.startswith(ATTACHED))
    hardware = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({torch.get_num_threads()} threads)"
    )
    backend = "" if job.group.size == 1 else f" over {job.trainer.buffers.transport.name}"
    compute = job.objective.ops.describe() if settings.engine == "torch" else "ONNX Runtime"
    lines = (
        f"Model    {settings.init_from or settings.model}: {config.num_hidden_layers} layers x {config.hidden_size}, "
        f"{config.vocab_size:,} words, {parameters / 1e6:.1f}M parameters",
        *([f"With     {beside}"] if (beside := job.objective.describe()) else []),
        f"Data     {data.tokens:,} tokens in {data.documents:,} documents, {job.timeline.phases[0].settings.objective}",
        *(_describe_phase(job, each) for each in job.timeline.phases),
        f"Compute  {job.group.size} x {hardware}{backend}, {settings.precision}, {compute}",
    )
    return [line.replace("(1 threads)", "(1 thread)") for line in lines]


def _describe_phase(job: Job, phase: Phase) -> str:
    own, ramp, has_phases = phase.settings, phase.ramp, len(job.timeline.phases) > 1
    epochs = ramp.samples(phase.steps) / job.blends[phase.index].samples_per_epoch
    batch = f"{ramp.initial:,} to " * (ramp.initial != ramp.final) + f"{ramp.final:,}"
    accumulation = micro_batch_count(own, ramp.final, job.micro_batch_limits[phase.index], job.group)
    rate = f", {own.optimizer} at {own.learning_rate:g}" * phase.begins_schedule
    label = f"Phase {phase.index + 1}" if has_phases else "Plan"
    return (
        f"{label:9}{'about ' * bool(job.state.budget)}{phase.steps:,} steps of "
        f"{batch} x {own.max_seq_length} ({epochs:.3g} epochs), accumulation {accumulation}{rate}"
    )


def start(job: Job, checkpoint: Checkpoint | None) -> None:
    for line in outline(job):
        log.info("%s", line)
    if checkpoint is not None:
        resuming(job, checkpoint)


def resuming(job: Job, checkpoint: Checkpoint) -> None:
    settings = job.plan
    before, step, is_branching = checkpoint.state, checkpoint.step, job.state.branch and job.state.records is None
    log.info("%s from step %d", "Branching" if is_branching else "Resuming", step)
    first, rate = Timeline(before.settings).schedule(step)
    old = rate(0 if first == step else job.trainer.updates - before.schedule_origin)
    new = job.trainer.schedule(job.trainer.updates) if job.trainer.schedule else old
    if before.settings.max_steps != settings.max_steps and not job.state.budget:
        log.log(
            logging.INFO if old == new or job.phase.first_step == step else logging.WARNING,
            "--max-steps was %d and is now %d: the warmup stays, the schedule is redrawn to the new end, "
            "and the next learning rate is %.3g instead of %.3g",
            *(before.settings.max_steps, settings.max_steps, new, old),
        )
    if settings.stop_at_step is not None and settings.stop_at_step < checkpoint.step:
        log.warning("--stop-at-step %d is behind the run, and has no effect", settings.stop_at_step)


def finish(job: Job, folder: RunFolder) -> None:
    filled = filled_masks(job.objective, job.data)
    facts, row = Facts.read(folder), last_row(folder)
    lines = [
        *([f"{job.objective.legend}:"] if filled else []),
        *(f"  {line}" for line in filled),
        *(before_and_after(row, facts) if facts and row else []),
        f"The model is in {folder.model}",
        f"For a verdict and a plot: python -m pretrain report {shlex.quote(str(folder.path))}",
        f"For the dashboard: tensorboard --logdir {shlex.quote(str(folder.tensorboard))}  # {dashboard.ADDRESS}",
    ]
    if before := job.plan.init_from:
        models = shlex.join([before, str(folder.model)])
        lines += [
            "A lower loss is not proof of a better model for your task. To find out, with your own labelled files:",
            f"  python -m pretrain compare {models} --train TRAIN_FILE --test TEST_FILE",
        ]
    print("\n".join(lines), flush=True)
