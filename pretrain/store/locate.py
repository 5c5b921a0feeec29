"""What a name on the command line means: a run, a checkpoint, a `transformers` folder or a hub model."""

import contextlib
import logging
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.run.checkpoints import retention
from pretrain.run.checkpoints.checkpoint import RECORD, Checkpoint, Damaged
from pretrain.run.state import RunState
from pretrain.store.run_folder import RunFolder

log = logging.getLogger(__name__)


class Source(BaseModel):
    location: str  # a transformers folder, or a hub name
    state: RunState | None = None  # the checkpoint's, where a run made the model
    run: str | None = None  # that run's folder

    def describe(self) -> dict[str, Any]:
        return {"model": self.location} | ({"step": self.state.step} if self.state else {})


def agree_on_source(name: str, step: int | None, group: Group) -> Source:
    """Collective. Rank 0 looks, so that all ranks take the same checkpoint of a live run."""
    return Source.model_validate(group.on_root(lambda: find_source(name, step).model_dump(mode="json")))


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
        return Source(location=name)
    if (path / RECORD).exists():
        return _of(Checkpoint.open(path, verify=True))
    run = RunFolder(path.resolve().parent)
    if run.model == path.resolve() and (status := run.read_status()) is not None and status["state"] == "finished":
        return _finished(run, status["step"])
    return Source(location=str(path))


def _in_run(run: RunFolder, state: str, reached: int | None, step: int | None, only_finished: bool) -> Source:
    if step is not None:
        return _of(retention.at(run, step))
    if state == "finished" and run.model.is_dir():
        return _finished(run, reached or 0)
    if state != "finished" and only_finished:
        steps = retention.steps_in(run)
        other = f", or name a checkpoint, such as {retention.path_of(run, steps[-1])}" if steps else ""
        raise UserError(f"the run in {run.path} has not finished ({state}): finish it{other}")
    if (checkpoint := retention.newest(run)) is None:
        raise UserError(f"the run in {run.path} ({state}) has no checkpoint")
    why = "has no model/" if state == "finished" else f"has not finished ({state})"
    log.warning("the run in %s %s: using its checkpoint of step %d", run.path, why, checkpoint.step)
    return _of(checkpoint)


def _finished(run: RunFolder, step: int) -> Source:
    """The last checkpoint tells the model's story, unless it has been cleared away."""
    with contextlib.suppress(Damaged):
        state = Checkpoint.open(retention.path_of(run, step), verify=False).state
        return Source(location=str(run.model), state=state, run=str(run.path))
    return Source(location=str(run.model))


def _of(checkpoint: Checkpoint) -> Source:
    return Source(
        location=str(checkpoint.path), state=checkpoint.state, run=str(checkpoint.path.absolute().parent.parent)
    )
