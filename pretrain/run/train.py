"""A run from end to end: take the folder, continue what is there, train, and leave the folder in order."""

import contextlib
import logging
import math
import shutil
import time

from safetensors import SafetensorError

from pretrain.config.settings import Settings
from pretrain.config.yaml_files import write_config
from pretrain.errors import DivergedError, UserError
from pretrain.model.io.huggingface import save_stock, save_tokenizer
from pretrain.parallel import Group
from pretrain.run.checkpoints import resume, retention
from pretrain.run.checkpoints.async_save import CheckpointWriter
from pretrain.run.checkpoints.checkpoint import Checkpoint
from pretrain.run.job import Job
from pretrain.run.logging import console
from pretrain.run.logging.run_logger import RunLogger
from pretrain.run.loop import Ending, Loop
from pretrain.run.set_aside import clear_the_way
from pretrain.run.setup import build_job
from pretrain.run.supervision.signals import INTERRUPTED, Signals
from pretrain.run.supervision.watchdog import Watchdog, watch_start_up
from pretrain.run.trackers.tracker import require_clients, tracking
from pretrain.store.files import publish_folder, write_json
from pretrain.store.lock import Lock
from pretrain.store.run_folder import RunFolder

log = logging.getLogger(__name__)


def train(settings: Settings, group: Group, signals: Signals | None = None) -> int:
    """Collective. Returns the exit code. A caller that brings `signals` can see afterwards which one came."""
    deadline = time.monotonic() + 60 * (settings.max_minutes or math.inf)
    folder = RunFolder(settings.output_dir)
    lock = Lock(folder.lock)
    group.on_root(lock.acquire)
    try:
        with watch_start_up(group, folder.path, settings.stall_timeout):
            checkpoint = resume.agree_on_checkpoint(folder, settings, group)
            if checkpoint is None:
                group.on_root(lambda: require_clients(settings))
            job = build_job(settings, group, checkpoint)
        if job.trainer.steps == job.plan.max_steps and group.on_root(lambda: _is_finished(folder, job)):
            log.info(
                "%s has already finished its %d steps: raise --max-steps to go on", folder.path, job.plan.max_steps
            )
            with tracking(job, folder):  # they get the rows that they lack
                return 0
        with signals or Signals() as signals:
            return _run(job, folder, checkpoint, signals, deadline)
    finally:
        lock.release()


def _run(job: Job, folder: RunFolder, checkpoint: Checkpoint | None, signals: Signals, deadline: float) -> int:
    group, trainer, settings = job.group, job.trainer, job.plan

    def fail(reason: str) -> None:
        folder.write_status("failed", trainer.steps, job.plan.max_steps, reason=reason)

    try:
        group.on_root(lambda: _open_folder(folder, job))
        console.start(job, checkpoint)
        with (
            tracking(job, folder) as trackers,
            Watchdog(group, folder.stall, settings.stall_timeout, fail) as watchdog,
        ):
            with contextlib.ExitStack() as stack:
                writer = CheckpointWriter(trainer, job.model, job.data.tokenizer, folder, settings.keep_last)
                stack.callback(writer.close)
                logger = RunLogger(job, folder, trackers) if group.rank == 0 else None
                if logger:
                    stack.callback(logger.close)
                ending = Loop(job, writer, logger, signals, watchdog.beat, deadline).run()
            group.on_root(lambda: _close_folder(folder, job, ending))
    except Exception as error:
        if isinstance(error, DivergedError):
            error.args = (f"{error}. {_way_back(folder, job)}",)
        # Rank 0 may never learn of an error on another rank. The first to record one has the cause.
        with contextlib.suppress(OSError, UserError):
            if (folder.read_status() or {}).get("state") != "failed":
                fail(str(error))
        if isinstance(error, OSError):
            raise UserError(f"the run in {folder.path} cannot go on: {error}; its checkpoints are whole") from error
        raise
    return INTERRUPTED if ending and ending.by_signal else 0


def _is_finished(folder: RunFolder, job: Job) -> bool:
    status = folder.read_status() or {}
    return folder.model.exists() and (status.get("state"), status.get("step")) == ("finished", job.plan.max_steps)


def _open_folder(folder: RunFolder, job: Job) -> None:
    folder.write_status("running", job.trainer.steps, job.plan.max_steps)
    clear_the_way(folder, job.trainer.steps, job.state.unfinished_row is not None, job.plan.resume_from is not None)
    retention.remove_leftovers(folder)
    ranks = [{"host": host, "pid": pid} for host, pid in job.group.processes]
    write_json(folder.ranks, {"version": 1, "ranks": ranks})  # a launcher names a dead rank by its pid
    write_config(folder.config, job.plan.stored())


def _close_folder(folder: RunFolder, job: Job, ending: Ending | None) -> None:
    step = job.trainer.steps
    if ending is not None and (step < job.plan.max_steps or job.state.unfinished_row):
        folder.write_status(
            "interrupted" if ending.by_signal else "stopped", step, job.plan.max_steps, reason=ending.reason
        )
        log.info("Stopped at step %d by %s, with nothing lost: the run resumes from there", step, ending.reason)
        return
    if not all(weight.isfinite().all() for weight in job.model.parameters()):
        job.state.unusable = "its weights are not finite"
    if job.state.unusable:
        cause = f"the run has reached step {step}, but has diverged: {job.state.unusable}, so no model is written"
        raise UserError(f"{cause}. {_way_back(folder, job)}")
    if not job.trainer.updates:
        log.warning("every update was skipped for overflow, so the model is as it began: lower --loss-scale")
    write_config(folder.config, job.plan.stored())
    temporary = folder.path / ".model.tmp"
    shutil.rmtree(temporary, ignore_errors=True)
    temporary.mkdir()
    try:
        save_stock(job.model, temporary)
    except SafetensorError as error:
        raise UserError(f"cannot write {folder.model}: {error}; run the command again when there is room") from error
    save_tokenizer(job.data.tokenizer, job.model.config, temporary)
    publish_folder(temporary, folder.model)
    folder.write_status("finished", step, job.plan.max_steps, eval_before=job.state.eval_before)
    with contextlib.suppress(OSError):  # the log's reader may have gone
        console.finish(job, folder)


def _way_back(folder: RunFolder, job: Job) -> str:
    if step := retention.last_healthy(folder, job.state.healthy_step or 0):
        return (
            f"The last healthy checkpoint is {retention.path_of(folder, step)}: "
            f"go back to it with --resume-from {step} and a lower --learning-rate"
        )
    kept = "".join(f" (the earliest is of step {step})" for step in retention.steps_in(folder)[:1])
    return (
        f"No checkpoint is known to be healthy{kept}: start again in a new --output-dir, with a lower --learning-rate"
    )
