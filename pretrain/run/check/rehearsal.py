"""The checks in order, cheapest first. Each prints its line, or raises what would have sunk the job."""

import logging
import math
import time
import uuid
from pathlib import Path

import psutil

from pretrain.config.settings import Settings
from pretrain.data.checks import unknown_rate
from pretrain.parallel import Group
from pretrain.run import announce
from pretrain.run.check import ranks, storage
from pretrain.run.check.memory import Gauge, Memory, require_room_for_weights
from pretrain.run.check.schedule import Schedule
from pretrain.run.check.timing import time_evaluation, time_steps
from pretrain.run.defaults import with_absolute_paths
from pretrain.run.folder import RunFolder
from pretrain.run.job import Job, build_job
from pretrain.run.saver import Saver
from pretrain.run.signals import INTERRUPTED, Signals
from pretrain.run.source import find_source
from pretrain.run.train import find_checkpoint
from pretrain.run.units import counted, duration, size
from pretrain.run.watchdog import Watchdog

log = logging.getLogger(__name__)

_MANY_EPOCHS = 100


def check(settings: Settings, group: Group) -> int:
    """Collective. Returns the exit code."""
    import_seconds = time.time() - psutil.Process().create_time()
    settings = with_absolute_paths(settings)
    folder = RunFolder(settings.output_dir)
    _say(group, "Launch", ranks.describe_launch(group))
    place = Path(group.on_root(lambda: str(storage.nearest_folder(folder))))
    started = time.perf_counter()
    checkpoint = find_checkpoint(folder, settings, group)
    verify_seconds = time.perf_counter() - started
    _say(group, "Output", f"{folder.path}: {f'resumes from step {checkpoint.step:,}' if checkpoint else 'a new run'}")

    source = None
    if name := settings.init_from:
        source = (
            str(checkpoint.path)
            if checkpoint
            else group.on_root(lambda: find_source(name, only_finished=True).location)
        )
    require_room_for_weights(settings, group, source)
    started = time.perf_counter()
    job = build_job(settings, group, checkpoint)
    # The run will find its corpus in the cache.
    start_seconds = import_seconds + verify_seconds + time.perf_counter() - started - getattr(job, "data_seconds", 0)
    _describe(job)
    if checkpoint:
        announce.resuming(job, checkpoint)
    schedule = Schedule(job.settings, job.trainer.steps)
    if schedule.steps == 0:
        _say(group, "Ready", f"but the run has already reached step {schedule.last:,}, so it has nothing to train")
        return 0
    scratch = RunFolder(place / f".pretrain-check-{group.on_root(lambda: uuid.uuid4().hex[:8])}")
    with Watchdog(group, scratch.path.with_suffix(".stall"), settings.stall_timeout, lambda _: None) as watchdog:
        return _rehearse(job, schedule, folder, scratch, watchdog, start_seconds)


def _rehearse(
    job: Job, schedule: Schedule, folder: RunFolder, scratch: RunFolder, watchdog: Watchdog, start_seconds: float
) -> int:
    group, settings, place = job.group, job.settings, scratch.path.parent
    if group.size > 1:
        _say(group, "Network", ranks.try_collectives(job))
    started = time.perf_counter()
    saver = Saver(job.trainer, job.model.config, job.data.tokenizer, scratch, 1)  # its copies count as memory
    start_seconds += time.perf_counter() - started
    gauge = Gauge(job)
    gauge.grow().require_fit()
    pace = time_steps(job, watchdog.beat)
    evaluation = time_evaluation(job)
    start_seconds += gauge.warm_up_seconds

    def room_for(checkpoint_bytes: float) -> tuple[float, int]:
        needed = schedule.disk_bytes(pace.step, checkpoint_bytes, storage.replaceable_checkpoints(folder))
        return needed, storage.require_space(place, needed)

    group.on_root(lambda: room_for(3 * job.trainer.buffers.values.nbytes))  # before the trial can fill the disk
    with Signals() as signals:  # so that Ctrl-C leaves no scratch folder
        saving = storage.try_saving(job, saver, scratch)
    if any(group.gather(signals.received)):
        return INTERRUPTED
    memory = gauge.settled()
    _describe_memory(job, memory)
    memory.require_fit()
    needed, free = group.on_root(lambda: room_for(saving.bytes))
    written = f"a checkpoint is {size(saving.bytes)}, written in {duration(saving.write_seconds)}"
    _say(group, "Disk", f"{written}; the run needs {size(needed)} of {size(free)} free")
    if saving.unseen_by:
        log.warning("%s cannot see %s, so the run could not resume there", ", ".join(saving.unseen_by), place)

    speed = f"{settings.global_batch_size / pace.step:,.1f} samples/s"
    _say(group, "Speed", f"{duration(pace.step)} a step, {speed}, from {counted(pace.timed_steps, 'rehearsed step')}")
    parts = {
        counted(schedule.steps, "step"): schedule.steps * pace.step,
        counted(schedule.evaluations, "evaluation"): schedule.evaluations * evaluation,
        counted(schedule.saves(pace.step), "checkpoint"): schedule.saving_seconds(pace.step, *saving[1:3]),
        "start-up": start_seconds,
    }
    total = sum(parts.values())
    _say(group, "Time", f"{duration(total)}: " + ", ".join(f"{name} {duration(each)}" for name, each in parts.items()))
    if settings.max_minutes and total > 60 * settings.max_minutes:
        jobs = math.ceil((total - start_seconds) / max(pace.step, 60 * settings.max_minutes - start_seconds))
        _say(group, "", f"which is about {counted(jobs, 'job')} of --max-minutes {settings.max_minutes:g}")
    _say(group, "Ready", "Nothing was found that would stop this run. All it needs is cached, so it can run offline.")
    return 0


def _describe(job: Job) -> None:
    group, data = job.group, job.data
    for line in announce.outline(job):
        _say(group, *line.split(maxsplit=1))
    sets = ", ".join(f"{name} ({counted(each.samples, 'sample')})" for name, each in data.eval_sets.items())
    unknown = unknown_rate(data.token_counts, data.tokenizer)
    _say(group, "Text", f"{unknown:.2%} of the tokens are unknown to the tokenizer; evaluation on {sets}")
    notes = ranks.waste(job)
    if (epochs := job.max_steps * job.settings.global_batch_size / data.samples_per_epoch) > _MANY_EPOCHS:
        notes.append(f"{epochs:,.0f} epochs are likely to overfit: add text, or shorten the run")
    for note in notes:
        log.warning("%s", note)


def _describe_memory(job: Job, memory: Memory) -> None:
    group, pool = job.group, memory.tightest
    others = f", {size(max(memory.host[1:]))} on each other rank" if group.size > 1 else ""
    gpus = f"{size(max(memory.device))} on each GPU; of host memory, " if memory.device else ""
    _say(group, "Memory", f"{gpus}{size(memory.host[0])} on rank 0{others}")
    _say(group, "", f"{size(pool.need)} in all on {pool.name}, where {pool.set_by} is {size(pool.limit)}")
    largest = max(1, memory.largest)
    _say(
        group, "", f"micro-batches have {counted(memory.samples, 'sample')}; the largest that fits is about {largest:,}"
    )


def _say(group: Group, label: str, text: str) -> None:
    if group.rank == 0:
        print(f"{label:9}{text}", flush=True)
