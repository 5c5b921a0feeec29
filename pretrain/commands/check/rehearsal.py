"""The checks in order, cheapest first. Each prints its line, or raises what would have sunk the job."""

import logging
import math
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from pretrain.commands.check import ranks, storage
from pretrain.commands.check.lines import say
from pretrain.commands.check.memory import Gauge, Memory
from pretrain.commands.check.schedule import Schedule
from pretrain.commands.check.timing import Pace, time_evaluation, time_steps
from pretrain.config.request import Request
from pretrain.data.corpus.checks import unknown_rate
from pretrain.errors import UserError
from pretrain.kernels.cpu import build
from pretrain.parallel import Group
from pretrain.parallel.backends import nccl
from pretrain.plan.resume import find_stored_run
from pretrain.run import console
from pretrain.run.checkpoints.writer import CheckpointWriter
from pretrain.run.health.text import phase_facts
from pretrain.run.job import Job
from pretrain.run.setup import build_job
from pretrain.run.supervision.signals import Signals
from pretrain.run.supervision.watchdog import Watchdog, watch_start_up
from pretrain.run.trackers.tracker import require_clients
from pretrain.store.run_folder import RunFolder
from pretrain.units import counted, duration, size

log = logging.getLogger(__name__)

_MANY_EPOCHS = 100


def rehearse(request: Request, group: Group) -> dict[str, Any] | None:
    """Collective. Returns the fields of a `CheckResult`, or None after a signal."""
    with nccl.logged() as nccl_network:
        return _check(request, group, nccl_network)


def _check(request: Request, group: Group, nccl_network: Callable[[], str | None]) -> dict[str, Any] | None:
    import_seconds = time.time() - psutil.Process().create_time()
    folder = RunFolder(request.output_dir)
    say(group, "Launch", ranks.describe_launch(group))
    place = Path(group.on_root(lambda: str(storage.nearest_folder(folder))))
    started = time.perf_counter()
    stored = find_stored_run(request, group)
    verify_seconds = time.perf_counter() - started
    if stored is None:
        group.on_root(lambda: require_clients(request))
    plans = f"resumes from step {stored.checkpoint.step:,}" if stored else "a new run"
    say(group, "Output", f"{folder.path}: {plans}")

    scratch = RunFolder(place / f".pretrain-check-{group.on_root(lambda: uuid.uuid4().hex[:8])}")
    with watch_start_up(group, place, request.setting("stall_timeout"), f"{scratch.path.name}.alive-"):
        started, compiled = time.perf_counter(), len(build.seconds_for_cache)
        job = build_job(request, group, stored)
    cached = job.inputs.data_seconds + sum(build.seconds_for_cache[compiled:])  # the run will find these in the cache
    start_seconds = import_seconds + verify_seconds + time.perf_counter() - started - cached
    _describe(job)
    if stored:
        console.resuming(job, stored)
    schedule = Schedule.of(job)
    if schedule.steps == 0:
        say(group, "Ready", f"but the run has already reached step {schedule.last:,}, so it has nothing to train")
        return {"is_estimate": False, "steps": 0, "seconds": 0.0}
    with Watchdog(group, scratch.path.with_suffix(".stall"), job.plan.output.stall_timeout, lambda _: None) as watchdog:
        if group.size > 1:
            say(group, "Network", ranks.try_collectives(job, nccl_network))
        return _rehearse(job, schedule, folder, scratch, watchdog, start_seconds)


def _rehearse(
    job: Job, schedule: Schedule, folder: RunFolder, scratch: RunFolder, watchdog: Watchdog, start_seconds: float
) -> dict[str, Any] | None:
    group, settings, place = job.group, job.limits, scratch.path.parent
    started = time.perf_counter()
    writer = CheckpointWriter(job, scratch)  # its copies count as memory
    start_seconds += time.perf_counter() - started
    evaluation, paces, peaks, tokens = time_evaluation(job), [], [], 0.0
    for phase in job.plan.phases:
        steps = min(phase.end, schedule.last) - max(phase.first_step, schedule.first)
        if phase.end > schedule.first:  # even beyond --stop-at-step, since a later job would meet it
            job.begin(phase.first_step)
            pace, memory, warm_up_seconds = _rehearse_phase(job, watchdog)
            first = max(0, schedule.first - phase.first_step)
            full_steps = (phase.ramp.samples(first + max(0, steps)) - phase.ramp.samples(first)) / job.largest_batch
            paces.append(full_steps * pace.step)
            peaks.append((max(memory.device or memory.host), memory.samples))
            tokens += full_steps * job.largest_batch * phase.data.max_seq_length
            start_seconds += warm_up_seconds
    step_seconds = sum(paces) / schedule.steps

    def room_for(checkpoint_bytes: float) -> tuple[float, int]:
        needed = schedule.disk_bytes(step_seconds, checkpoint_bytes, storage.replaceable_checkpoints(folder))
        return needed, storage.require_space(place, needed)

    group.on_root(lambda: room_for(3 * job.trainer.buffers.values.nbytes))  # before the trial can fill the disk
    with Signals() as signals:  # so that Ctrl-C leaves no scratch folder
        saving = storage.try_saving(job, writer, scratch)
    if any(group.gather(signals.received)):
        return None
    needed, free = group.on_root(lambda: room_for(saving.bytes))
    written = f"a checkpoint is {size(saving.bytes)}, written in {duration(saving.write_seconds)}"
    say(group, "Disk", f"{written}; the run needs {size(needed)} of {size(free)} free")
    if saving.unseen_by:
        raise UserError(
            f"{', '.join(saving.unseen_by)} cannot see {place}, so the run could not be resumed or requeued: "
            "choose an --output-dir that all nodes share"
        )

    parts = {
        counted(schedule.steps, "step"): schedule.steps * step_seconds,
        counted(schedule.evaluations, "evaluation"): schedule.evaluations * evaluation,
        counted(schedule.saves(step_seconds), "checkpoint"): schedule.saving_seconds(step_seconds, *saving[1:3]),
        "start-up": start_seconds,
    }
    total = sum(parts.values())
    say(group, "Time", f"{duration(total)}: " + ", ".join(f"{name} {duration(each)}" for name, each in parts.items()))
    if settings.max_minutes and total > 60 * settings.max_minutes:
        jobs = math.ceil((total - start_seconds) / max(step_seconds, 60 * settings.max_minutes - start_seconds))
        say(group, "", f"which is about {counted(jobs, 'job')} of --max-minutes {settings.max_minutes:g}")
    say(group, "Ready", "Nothing was found that would stop this run. All it needs is cached, so it can run offline.")
    outcome = {
        "is_estimate": False,
        "steps": schedule.steps,
        "seconds": total,
        "tokens_per_second": tokens / sum(paces),
    }
    return outcome | dict(zip(("memory", "micro_batch_size"), max(peaks), strict=True))


def _rehearse_phase(job: Job, watchdog: Watchdog) -> tuple[Pace, Memory, float]:
    """Also returns what its first step takes beyond the others."""
    if has_phases := len(job.plan.phases) > 1:
        say(job.group, "Phase", str(job.phase.index + 1))
    try:
        gauge = Gauge(job)
        gauge.grow().require_fit()
        pace = time_steps(job, watchdog.beat)
        memory = gauge.settled()
        _describe_memory(job, memory)
        memory.require_fit()
    except UserError as error:
        error.args = (f"in phase {job.phase.index + 1}, " * has_phases + str(error),)
        raise
    speed = f"{job.largest_batch / pace.step:,.1f} samples/s"
    say(
        job.group, "Speed", f"{duration(pace.step)} a step, {speed}, from {counted(pace.timed_steps, 'rehearsed step')}"
    )
    return pace, memory, gauge.warm_up_seconds


def _describe(job: Job) -> None:
    group, data = job.group, job.data
    for line in console.outline(job):
        say(group, "", line, indent=0)
    sets = ", ".join(f"{name} ({counted(each.samples, 'sample')})" for name, each in data.eval_sets.items())
    unknown = unknown_rate(data.token_counts, data.tokenizer)
    say(group, "Text", f"{unknown:.2%} of the tokens are unknown to the tokenizer; evaluation on {sets}")
    notes = ranks.waste(job)
    facts = zip(phase_facts(job.plan.phases, job.inputs.blends), job.plan.phases, strict=True)
    if (epochs := max(each.epochs(phase.end) or 0 for each, phase in facts)) > _MANY_EPOCHS:
        notes.append(f"{epochs:,.0f} epochs are likely to overfit: add text, or shorten the run")
    for note in notes:
        log.warning("%s", note)


def _describe_memory(job: Job, memory: Memory) -> None:
    group, pool = job.group, memory.tightest
    others = f", {size(max(memory.host[1:]))} on each other rank" if group.size > 1 else ""
    gpus = f"{size(max(memory.device))} on each GPU; of host memory, " if memory.device else ""
    say(group, "Memory", f"{gpus}{size(memory.host[0])} on rank 0{others}")
    say(group, "", f"{size(pool.need)} in all on {pool.name}, where {pool.set_by} is {size(pool.limit)}")
    largest = max(1, memory.largest)
    say(
        group, "", f"micro-batches have {counted(memory.samples, 'sample')}; the largest that fits is about {largest:,}"
    )
