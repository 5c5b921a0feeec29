"""A run from end to end: take the folder, continue what is there, train, and leave the folder in order."""

import contextlib
import logging
import math
import shutil
import time
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from pretrain.config.settings import Settings
from pretrain.config.yaml_files import write_config
from pretrain.errors import UserError
from pretrain.files import publish_folder, write_json
from pretrain.model.stock import save_stock, save_tokenizer
from pretrain.parallel import Group
from pretrain.run import announce, history, resume
from pretrain.run.checkpoint import Checkpoint
from pretrain.run.defaults import with_absolute_paths
from pretrain.run.folder import RunFolder
from pretrain.run.job import Job, build_job, identity
from pretrain.run.lock import Lock
from pretrain.run.loop import Ending, Loop
from pretrain.run.reporter import Reporter
from pretrain.run.saver import Saver
from pretrain.run.signals import INTERRUPTED, Signals
from pretrain.run.watchdog import Watchdog, watch_start_up

log = logging.getLogger(__name__)

_THIS_START_ONLY = {"resume_from", "stop_at_step", "max_minutes"}


def train(settings: Settings, group: Group) -> int:
    """Collective. Returns the exit code."""
    deadline = time.monotonic() + 60 * (settings.max_minutes or math.inf)
    settings = with_absolute_paths(settings)
    folder = RunFolder(settings.output_dir)
    lock = Lock(folder.lock)
    group.on_root(lock.acquire)
    try:
        with watch_start_up(group, folder.path, settings.stall_timeout):
            checkpoint = find_checkpoint(folder, settings, group)
            job = build_job(settings, group, checkpoint)
        if job.trainer.steps == job.max_steps and group.on_root(lambda: _is_finished(folder, job)):
            log.info("%s has already finished its %d steps: raise --max-steps to go on", folder.path, job.max_steps)
            return 0
        with Signals() as signals:
            record = _record(job, checkpoint, resume.rollback_of(settings))
            return _run(job, folder, checkpoint, record, signals, deadline)
    finally:
        lock.release()


def find_checkpoint(folder: RunFolder, settings: Settings, group: Group) -> Checkpoint | None:
    """Collective. Rank 0 verifies the files for all."""
    path = group.on_root(lambda: str(found.path) if (found := resume.find(folder, settings)) else None)
    if path is None:
        return None
    group.each(lambda: Checkpoint.open(Path(path), verify=False).step)
    return Checkpoint.open(Path(path), verify=False)


def _run(
    job: Job,
    folder: RunFolder,
    checkpoint: Checkpoint | None,
    record: dict[str, Any],
    signals: Signals,
    deadline: float,
) -> int:
    group, trainer, settings = job.group, job.trainer, job.settings

    def fail(reason: str) -> None:
        folder.write_status("failed", trainer.steps, job.max_steps, reason=reason)

    group.on_root(lambda: _open_folder(folder, job))
    announce.start(job, checkpoint)
    try:
        with Watchdog(group, folder.path / "stall", settings.stall_timeout, fail) as watchdog:
            with contextlib.ExitStack() as stack:
                saver = Saver(trainer, job.model.config, job.data.tokenizer, folder, settings.keep_last)
                stack.callback(saver.close)
                reporter = Reporter(job, folder, record["records"]) if group.rank == 0 else None
                if reporter:
                    stack.callback(reporter.close)
                ending = Loop(job, saver, reporter, signals, watchdog.beat, record, deadline).run()
            group.on_root(lambda: _close_folder(folder, job, ending, record))
    except Exception as error:
        if group.rank == 0 or not isinstance(error, UserError):
            with contextlib.suppress(OSError):
                fail(str(error))
        if isinstance(error, OSError):
            raise UserError(f"the run in {folder.path} cannot go on: {error}; its checkpoints are whole") from error
        raise
    return INTERRUPTED if ending and ending.by_signal else 0


def _record(job: Job, checkpoint: Checkpoint | None, rollback: dict[str, Any] | None) -> dict[str, Any]:
    """What checkpoints say of the run. The loop keeps the changing parts current."""
    carried = {
        "warmup_basis": job.max_steps,
        "records": None,
        "unfinished_row": None,
        "best_eval_loss": None,
        "eval_before": None,
    }
    if checkpoint:
        carried = {name: checkpoint.record[name] for name in carried}
    corpus = {"tokens": job.data.tokens, "documents": job.data.documents, "samples": job.data.samples_per_epoch}
    return carried | {
        "settings": job.settings.model_dump(mode="json", exclude=_THIS_START_ONLY),
        "identity": identity(job.model.config, job.data),
        "corpus": corpus,
        "ranks": job.group.size,
        "rollback": rollback,
    }


def _is_finished(folder: RunFolder, job: Job) -> bool:
    status = folder.read_status() or {}
    return folder.model.exists() and (status.get("state"), status.get("step")) == ("finished", job.max_steps)


def _open_folder(folder: RunFolder, job: Job) -> None:
    """Whatever lies beyond the step that training starts from is moved aside, never deleted."""
    step = job.trainer.steps
    folder.write_status("running", step, job.max_steps)
    beyond = [history.path_of(folder, later) for later in history.steps_in(folder) if later > step]
    beyond += [folder.model] if folder.model.exists() else []
    if beyond:
        place = folder.set_aside(beyond, f"before-resuming-step-{step}")
        if job.settings.resume_from and folder.metrics.exists():
            shutil.copy(folder.metrics, place)
        log.info("Moved %s to %s", ", ".join(path.name for path in beyond), place)
    history.remove_leftovers(folder)
    ranks = [{"host": host, "pid": pid} for host, pid in job.group.processes]
    write_json(folder.path / "ranks.json", {"version": 1, "ranks": ranks})  # a launcher names a dead rank by its pid
    write_config(folder.config, job.settings.model_dump(mode="json", exclude=_THIS_START_ONLY))


def _close_folder(folder: RunFolder, job: Job, ending: Ending | None, record: dict[str, Any]) -> None:
    step = job.trainer.steps
    if ending is not None and (step < job.max_steps or record["unfinished_row"]):
        folder.write_status("interrupted" if ending.by_signal else "stopped", step, job.max_steps, reason=ending.reason)
        log.info("Stopped at step %d by %s, with nothing lost: the run resumes from there", step, ending.reason)
        return
    temporary = folder.path / ".model.tmp"
    shutil.rmtree(temporary, ignore_errors=True)
    temporary.mkdir()
    try:
        save_stock(job.model, temporary)
    except SafetensorError as error:
        raise UserError(f"cannot write {folder.model}: {error}; run the command again when there is room") from error
    save_tokenizer(job.data.tokenizer, job.model.config, temporary)
    publish_folder(temporary, folder.model)
    folder.write_status("finished", step, job.max_steps, eval_before=record["eval_before"])
    announce.finish(job, folder)
