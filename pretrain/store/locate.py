"""What a name on the command line means: a run, a checkpoint, a `transformers` folder or a hub model."""

import contextlib
import logging
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.store import checkpoints
from pretrain.store.checkpoints import RECORD, Checkpoint, DamagedCheckpoint
from pretrain.store.run_folder import RunFolder

log = logging.getLogger(__name__)


class SavedModel(NamedTuple):
    location: str  # a transformers folder, or a hub name
    record: dict[str, Any] | None = None  # the checkpoint's, where a run made the model
    run: str | None = None  # that run's folder

    def describe(self) -> dict[str, Any]:
        return {"model": self.location} | ({"step": self.record["step"]} if self.record else {})


def agree_on_source(name: str, step: int | None, group: Group) -> SavedModel:
    """Collective. Rank 0 looks, so that all ranks take the same checkpoint of a live run."""
    return SavedModel(*group.on_root(lambda: find_source(name, step)))


def find_source(name: str, step: int | None = None, *, only_finished: bool = False) -> SavedModel:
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
        return SavedModel(location=name)
    if (path / RECORD).exists():
        return _of(Checkpoint.open(path, verify=True))
    run = RunFolder(path.resolve().parent)
    if run.model == path.resolve() and (status := run.read_status()) is not None and status["state"] == "finished":
        return _finished(run, status["step"])
    return SavedModel(location=str(path))


def _in_run(run: RunFolder, state: str, reached: int | None, step: int | None, only_finished: bool) -> SavedModel:
    if step is not None:
        return _of(checkpoints.at(run, step))
    if state == "finished" and run.model.is_dir():
        return _finished(run, reached or 0)
    if state != "finished" and only_finished:
        steps = checkpoints.steps_in(run)
        other = f", or name a checkpoint, such as {checkpoints.path_of(run, steps[-1])}" if steps else ""
        raise UserError(f"the run in {run.path} has not finished ({state}): finish it{other}")
    if (checkpoint := checkpoints.newest(run)) is None:
        raise UserError(f"the run in {run.path} ({state}) has no checkpoint")
    _refuse_diverged(run, checkpoint)
    why = "has no model/" if state == "finished" else f"has not finished ({state})"
    log.warning("the run in %s %s: using its checkpoint of step %d", run.path, why, checkpoint.step)
    return _of(checkpoint)


def _refuse_diverged(run: RunFolder, checkpoint: Checkpoint) -> None:
    """A run writes no model of such weights, so its folder does not stand for them. Their own path still does."""
    health = checkpoint.record["observers"].get("health", {})
    if health.get("unusable") or health.get("monitor", {}).get("diverged", {}).get("active"):
        step = checkpoints.last_healthy(run, health["healthy_step"])
        way = f"the last healthy one is {checkpoints.path_of(run, step)}" if step else "none is known to be healthy"
        raise UserError(f"the run in {run.path} has diverged, so name one of its checkpoints instead: {way}")


def _finished(run: RunFolder, step: int) -> SavedModel:
    """With the record of the last checkpoint, unless that has been deleted."""
    with contextlib.suppress(DamagedCheckpoint):
        record = Checkpoint.open(checkpoints.path_of(run, step), verify=False).record
        return SavedModel(location=str(run.model), record=record, run=str(run.path))
    return SavedModel(location=str(run.model))


def _of(checkpoint: Checkpoint) -> SavedModel:
    return SavedModel(str(checkpoint.path), checkpoint.record, str(checkpoint.path.absolute().parent.parent))
