"""trackers.json: which run of each tracker this folder is, so that all of its jobs continue that one."""

import contextlib
import json
import threading
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from pretrain.errors import UserError
from pretrain.run.trackers.clients import NO_STEP
from pretrain.store.files import write_json
from pretrain.store.run_folder import RunFolder

VERSION = 2
_WRITING = threading.Lock()  # each tracker has a thread


class TrackedRun(BaseModel):
    id: str | None = None
    given_id: str | None = None  # the environment's last, which is followed only once
    step: int = NO_STEP  # the last one that was sent
    folder: str
    rollback: dict[str, Any] | None  # as in the plan's history


def read(folder: RunFolder) -> dict[str, TrackedRun]:
    """A file that is missing or damaged only costs a new run in the tracker."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        values = json.loads(folder.trackers.read_bytes())
        if values.pop("version") > VERSION:
            raise UserError(f"{folder.trackers} was written by a newer release of pretrain")
        return {name: TrackedRun.model_validate(each) for name, each in values.items()}
    return {}


def write(folder: RunFolder, name: str, run: TrackedRun) -> None:
    with _WRITING:
        runs = read(folder) | {name: run}
        write_json(folder.trackers, {"version": VERSION} | {key: each.model_dump() for key, each in runs.items()})


def run_to_continue(folder: RunFolder, name: str, step: int, rollback: dict[str, Any] | None) -> TrackedRun:
    """A tracker cannot forget rows. So a history that parts from the one that it has gets a new run there."""
    new = TrackedRun(folder=str(folder.path.resolve()), rollback=rollback)
    if (old := read(folder).get(name)) is None:
        return new
    new.given_id = old.given_id
    original = read(RunFolder(Path(old.folder))).get(name) if old.folder != new.folder else None
    is_copy = original is not None and original.id == old.id
    has_gone_back = old.step > step and (old.rollback != rollback or step == 0)
    return new if is_copy or has_gone_back else new.model_copy(update={"id": old.id, "step": old.step})
