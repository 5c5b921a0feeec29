"""What a run says as it starts and as it ends."""

import logging
import shlex

import torch

from pretrain.model.encoder import ATTACHED
from pretrain.plan.phase import Phase
from pretrain.plan.resume import StoredRun
from pretrain.run.health import Facts
from pretrain.run.health.change import before_and_after
from pretrain.run.job import Job
from pretrain.run.observers import dashboard
from pretrain.run.observers.filled_masks import filled_masks
from pretrain.run.observers.metrics_file import last_row
from pretrain.store.run_folder import RunFolder

log = logging.getLogger(__name__)


def outline(job: Job) -> list[str]:
    plan, config, data, device = job.plan, job.model.config, job.data, job.objective.device
    parameters = sum(each.numel() for name, each in job.model.named_parameters() if not name.startswith(ATTACHED))
    hardware = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({torch.get_num_threads()} threads)"
    )
    backend = "" if job.group.size == 1 else f" over {job.trainer.buffers.transport.name}"
    compute = job.objective.ops.describe() if plan.compute.engine == "torch" else "ONNX Runtime"
    name = plan.model.init_from or plan.model.model
    lines = (
        f"Model    {name}: {config.num_hidden_layers} layers x {config.hidden_size}, "
        f"{config.vocab_size:,} words, {parameters / 1e6:.1f}M parameters",
        *([f"With     {beside}"] if (beside := job.objective.describe()) else []),
        f"Data     {data.tokens:,} tokens in {data.documents:,} documents, {plan.first.data.objective}",
        *(_describe_phase(job, each) for each in job.plan.phases),
        f"Compute  {job.group.size} x {hardware}{backend}, {plan.compute.precision}, {compute}",
        *(f"{'' if number else 'Chosen':9}{line}" for number, line in enumerate(job.inputs.reasons.values())),
    )
    return [line.replace("(1 threads)", "(1 thread)") for line in lines]


def _describe_phase(job: Job, phase: Phase) -> str:
    ramp, has_phases = phase.ramp, len(job.plan.phases) > 1
    batch = f"{ramp.initial:,} to " * (ramp.initial != ramp.final) + f"{ramp.final:,}"
    accumulation = job.micro_batch_count(phase, ramp.final)
    rate = f", {phase.optimizer.optimizer} at {phase.schedule.learning_rate:g}" if phase.schedule else ""
    label = f"Phase {phase.index + 1}" if has_phases else "Plan"
    return (
        f"{label:9}{'about ' * bool(job.pacer.state())}{phase.steps:,} steps of "
        f"{batch} x {phase.data.max_seq_length} ({job.epochs(phase):.3g} epochs), accumulation {accumulation}{rate}"
    )


def start(job: Job) -> None:
    for line in outline(job):
        log.info("%s", line)
    if job.stored:
        resuming(job, job.stored)


def resuming(job: Job, stored: StoredRun) -> None:
    before, step = stored.plan, stored.checkpoint.step
    log.info("%s from step %d", "Branching" if stored.is_parent else "Resuming", step)
    first, rate = before.schedule(step)
    old = rate(0 if first == step else job.trainer.updates - stored.checkpoint.record["schedule_origin"])
    new = job.trainer.schedule(job.trainer.updates) if job.trainer.schedule else old
    if before.max_steps != job.plan.max_steps and not job.pacer.state():
        log.log(
            logging.INFO if old == new or job.phase.first_step == step else logging.WARNING,
            "--max-steps was %d and is now %d: the warmup stays, the schedule is redrawn to the new end, "
            "and the next learning rate is %.3g instead of %.3g%s",
            *(before.max_steps, job.plan.max_steps, new, old),
            ". The mask rate is redrawn too, which moves the training loss" * bool(job.phase.values["final_mask_rate"]),
        )
    if (job.limits.stop_at_step or step) < step:
        log.warning("the run is past --stop-at-step %d, so it stops at once", job.limits.stop_at_step)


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
    if before := job.plan.model.init_from:
        models = shlex.join([before, str(folder.model)])
        files = "--epochs 0 --test" if job.plan.first.data.embeds else "--train TRAIN_FILE --test"
        lines += [
            "A lower loss is not proof of a better model for your task. To find out, with your own labelled files:",
            f"  python -m pretrain compare {models} {files} TEST_FILE",
        ]
    print("\n".join(lines), flush=True)
