"""What a name on the command line means: a run, a checkpoint, a `transformers` folder or a hub model."""

import contextlib
import logging
from dataclasses import asdict
from pathlib import Path

from pretrain.errors import UserError
from pretrain.evaluate.saved import Source
from pretrain.parallel import Group
from pretrain.run import history
from pretrain.run.checkpoint import RECORD, Checkpoint, Damaged
from pretrain.run.folder import RunFolder

log = logging.getLogger(__name__)


def agree_on_source(name: str, step: int | None, group: Group) -> Source:
    """Collective. Rank 0 looks, so that all ranks take the same checkpoint of a live run."""
    return Source(**group.on_root(lambda: asdict(find_source(name, step))))


def find_source(name: str, step: int | None = None, *, only_finished: bool = False) -> Source:
    """A run that has not finished stands for its newest whole checkpoint, unless `only_finished`."""
    path = Path(name).expanduser()
    if not path.is_dir():
        if path.exists():
            raise UserError(f"{name} is a file: name the model's folder")
        if name.startswith(("/", ".", "~")) or name.endswith("/") or name.count("/") > 1:
            raise UserError(f"{name}: no such folder")
    if path.is_dir() and (status := RunFolder(path).read_status()) is not None:
        return _in_run(RunFolder(path), status["state"], status.get("step"), step, only_finished)
    if step is not None:
        raise UserError(f"--step picks a checkpoint of a run, and {name} is not a run's folder")
    if not path.is_dir():
        return Source(name)
    if (path / RECORD).exists():
        return _of(Checkpoint.open(path, verify=True))
    run = RunFolder(path.resolve().parent)
    if run.model == path.resolve() and (status := run.read_status()) is not None and status["state"] == "finished":
        return _finished(run, status["step"])
    return Source(str(path))


def _in_run(run: RunFolder, state: str, reached: int | None, step: int | None, only_finished: bool) -> Source:
    if step is not None:
        return _of(history.at(run, step))
    if state == "finished" and run.model.is_dir():
        return _finished(run, reached or 0)
    if state != "finished" and only_finished:
        steps = history.steps_in(run)
        other = f", or name a checkpoint, such as {history.path_of(run, steps[-1])}" if steps else ""
        raise UserError(f"the run in {run.path} has not finished ({state}): finish it{other}")
    if (checkpoint := history.newest(run)) is None:
        raise UserError(f"the run in {run.path} ({state}) has no checkpoint")
    why = "has no model/" if state == "finished" else f"has not finished ({state})"
    log.warning("the run in %s %s: using its checkpoint of step %d", run.path, why, checkpoint.step)
    return _of(checkpoint)


def _finished(run: RunFolder, step: int) -> Source:
    """The last checkpoint tells the model's story, unless it has been cleared away."""
    with contextlib.suppress(Damaged):
        return Source(str(run.model), Checkpoint.open(history.path_of(run, step), verify=False).record, str(run.path))
    return Source(str(run.model))


def _of(checkpoint: Checkpoint) -> Source:
    return Source(str(checkpoint.path), checkpoint.record, str(checkpoint.path.absolute().parent.parent))
