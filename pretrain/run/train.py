"""A run from end to end: take the folder, continue what is there, train, and leave the folder in order."""

import contextlib
import logging
import math
import time

from safetensors import SafetensorError

from pretrain.config.request import Request
from pretrain.config.yaml_files import write_config
from pretrain.errors import DivergedError, UserError
from pretrain.model.io.huggingface import save_stock, save_tokenizer
from pretrain.os_errors import in_words
from pretrain.parallel import Group
from pretrain.plan.resume import find_stored_run
from pretrain.run import console
from pretrain.run.checkpoints import retention
from pretrain.run.checkpoints.checkpointer import Checkpointer
from pretrain.run.evaluator import Evaluator
from pretrain.run.job import Job
from pretrain.run.loop import Ending, Loop
from pretrain.run.observers import Observers
from pretrain.run.observers.health import Health
from pretrain.run.observers.metrics_file import MetricsFile
from pretrain.run.observers.progress_bar import Progress
from pretrain.run.observers.status_files import StatusFiles
from pretrain.run.observers.tensorboard import TensorBoard
from pretrain.run.set_aside import clear_the_way
from pretrain.run.setup import build_job
from pretrain.run.supervision.signals import INTERRUPTED, Signals
from pretrain.run.supervision.watchdog import Watchdog, watch_start_up
from pretrain.run.trackers.tracker import require_clients, tracking
from pretrain.run.training_card import write_run_card
from pretrain.store import checkpoints
from pretrain.store.files import new_folder, write_json
from pretrain.store.lock import locked
from pretrain.store.run_folder import RunFolder

log = logging.getLogger(__name__)


def train(request: Request, group: Group, signals: Signals) -> int:
    """Collective. Returns the exit code. The caller can see afterwards in `signals` which one came."""
    deadline = time.monotonic() + 60 * (request.job.max_minutes or math.inf)
    folder = RunFolder(request.output_dir)
    with locked(folder.path, group, folder.lock.name):
        with watch_start_up(group, folder.path, request.setting("stall_timeout")):
            if (stored := find_stored_run(request, group)) is None:
                group.on_root(lambda: require_clients(request))
            job = build_job(request, group, stored)
        if job.trainer.steps == job.plan.max_steps and group.on_root(lambda: _is_finished(folder, job)):
            log.info(
                "%s has already finished its %d steps: raise --max-steps to go on", folder.path, job.plan.max_steps
            )
            with tracking(job, folder, Evaluator(job)):  # they get the rows that they lack
                return 0
        with signals:
            return _run(job, folder, signals, deadline)


def _run(job: Job, folder: RunFolder, signals: Signals, deadline: float) -> int:
    group, evaluator = job.group, Evaluator(job, stop=lambda: bool(signals.received))
    health, observers = Health(job, evaluator), Observers(job.stored_states)

    def fail(reason: str) -> None:
        folder.write_status("failed", job.trainer.steps, job.plan.max_steps, reason=reason)

    try:
        group.on_root(lambda: _open_folder(folder, job, evaluator))
        console.start(job)
        with (
            tracking(job, folder, evaluator) as trackers,
            Watchdog(group, folder.stall, job.plan.output.stall_timeout, fail) as watchdog,
        ):
            checkpointer = Checkpointer(job, folder, evaluator, observers)
            with contextlib.closing(observers), contextlib.closing(checkpointer.writer):
                if group.rank == 0:
                    observers.add(health, MetricsFile(folder), *trackers, Progress(job, lambda: bool(signals.received)))
                    observers.try_to_add(StatusFiles, job, folder, health)
                    observers.try_to_add(TensorBoard, job, folder, health)
                ending = Loop(job, evaluator, observers, checkpointer, signals, watchdog.beat, deadline).run()
            group.on_root(lambda: _close_folder(folder, job, evaluator, health, ending))
    except Exception as error:
        if isinstance(error, DivergedError):
            error.args = (f"{error}. {_way_back(folder, health)}",)
        # Rank 0 may never learn of an error on another rank. The first to record one has the cause.
        with contextlib.suppress(OSError, UserError):
            if (folder.read_status() or {}).get("state") != "failed":
                fail(in_words(error))
        if isinstance(error, OSError):
            cause = f"the run in {folder.path} cannot go on: {in_words(error)}"
            raise UserError(f"{cause}; its checkpoints are whole") from error
        raise
    return INTERRUPTED if ending and ending.by_signal else 0


def _is_finished(folder: RunFolder, job: Job) -> bool:
    status = folder.read_status() or {}
    return folder.model.exists() and (status.get("state"), status.get("step")) == ("finished", job.plan.max_steps)


def _open_folder(folder: RunFolder, job: Job, evaluator: Evaluator) -> None:
    folder.write_status("running", job.trainer.steps, job.plan.max_steps)
    if job.stored and job.limits.resume_from == job.trainer.steps:
        checkpoints.begin_rollback(folder, job.stored.checkpoint, job.record())
    repeats_row = evaluator.state.unfinished_row is not None
    clear_the_way(folder, job.trainer.steps, repeats_row, rolls_back=job.limits.resume_from is not None)
    retention.remove_leftovers(folder)
    ranks = [{"host": host, "pid": pid} for host, pid in job.group.processes]
    write_json(folder.ranks, {"version": 1, "ranks": ranks})  # a launcher names a dead rank by its pid
    write_config(folder.config, job.plan.settings)


def _close_folder(folder: RunFolder, job: Job, evaluator: Evaluator, health: Health, ending: Ending | None) -> None:
    step = job.trainer.steps
    if ending is not None and (step < job.plan.max_steps or evaluator.state.unfinished_row):
        folder.write_status(
            "interrupted" if ending.by_signal else "stopped", step, job.plan.max_steps, reason=ending.reason
        )
        log.info("Stopped at step %d by %s, with nothing lost: the run resumes from there", step, ending.reason)
        return
    is_finite = all(weight.isfinite().all() for weight in job.model.parameters())
    if unusable := health.unusable if is_finite else "its weights are not finite":
        cause = f"the run has reached step {step}, but has diverged: {unusable}, so no model is written"
        raise UserError(f"{cause}. {_way_back(folder, health)}")
    if not job.trainer.updates:
        log.warning("every update was skipped for overflow, so the model is as it began: lower --loss-scale")
    write_config(folder.config, job.plan.settings)
    if job.objective.is_saved_alone:
        job.model.drop_attached()
    try:
        with new_folder(folder.model) as temporary:
            save_stock(job.model, temporary, job.saved_config)
            save_tokenizer(job.data.tokenizer, job.model.config, temporary)
            record = job.record() | {"observers": {"evaluation": evaluator.state.model_dump()}}
            write_run_card(job.model, record, folder, temporary)
    except SafetensorError as error:
        raise UserError(f"cannot write {folder.model}: {error}; run the command again when there is room") from error
    folder.write_status("finished", step, job.plan.max_steps, eval_before=evaluator.state.before)
    with contextlib.suppress(OSError):  # the log's reader may have gone
        console.finish(job, folder)


def _way_back(folder: RunFolder, health: Health) -> str:
    if step := checkpoints.last_healthy(folder, health.healthy_step):
        return (
            f"The last healthy checkpoint is {checkpoints.path_of(folder, step)}: "
            f"go back to it with --resume-from {step} and a lower --learning-rate"
        )
    kept = "".join(f" (the earliest is of step {step})" for step in checkpoints.steps_in(folder)[:1])
    return (
        f"No checkpoint is known to be healthy{kept}: start again in a new --output-dir, with a lower --learning-rate"
    )
