"""What is where in a run's folder."""

import contextlib
import json
import os
import threading
import time
from pathlib import Path
from typing import Any, Literal, get_args

from pretrain.errors import UserError
from pretrain.store.files import WEIGHT_FILES, write_json
from pretrain.store.migrations.runs import migrate_status

VERSION = 1
State = Literal["running", "finished", "stopped", "interrupted", "failed"]
_WEIGHTS = [name + index for name in WEIGHT_FILES for index in ("", ".index.json")]
_WRITING_STATUS = threading.Lock()  # the thread that saves checkpoints writes it too


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.status = path / "status.json"
        self.metrics = path / "metrics.jsonl"
        self.tensorboard = path / "tensorboard"
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"
        self.lock = path / "lock"
        self.ranks = path / "ranks.json"
        self.health = path / "health.json"
        self.trackers = path / "trackers.json"
        self.stall = path / "stall"
        self.rollback = self.checkpoints / "rollback.json"  # of a rollback that has not saved yet

    def read_status(self) -> dict[str, Any] | None:
        """None where no run has started."""
        if not self.status.is_file():
            return None
        try:
            status: dict[str, Any] = json.loads(self.status.read_bytes())
            if int(status["version"]) > VERSION:
                raise UserError(f"{self.path} was written by a newer release of pretrain")
            if status["state"] in get_args(State):
                was_saving = any(self.checkpoints.glob(".step-*.tmp"))
                return migrate_status(status, self.checkpoints.is_dir(), was_saving)
        except (ValueError, TypeError, KeyError, RecursionError):
            pass
        raise UserError(f"{self.status} is not a run's status: delete it, or name another folder")

    def write_status(self, state: State, step: int, max_steps: int, **details: Any) -> None:
        status = {"version": VERSION, "state": state, "step": step, "max_steps": max_steps}
        job = {"time": time.strftime("%Y-%m-%dT%H:%M:%S%z"), "slurm_job": os.environ.get("SLURM_JOB_ID")}
        with _WRITING_STATUS:
            write_json(self.status, status | job | {"has_saved": self._has_saved()} | details)

    def note_saved(self) -> None:
        """So that a purged run is not taken for one that never got as far as a checkpoint."""
        with _WRITING_STATUS, contextlib.suppress(OSError, UserError):
            self.rollback.unlink(missing_ok=True)
            if (status := self.read_status()) and not status.get("has_saved"):
                write_json(self.status, status | {"has_saved": True})

    def refuse_to_overwrite(self) -> None:
        """Called when there is no checkpoint to resume, so training would start from nothing."""
        if self.model.exists():
            raise UserError(f"{self.path} already holds a model but no checkpoint: choose another --output-dir")
        if weights := next((name for name in _WEIGHTS if (self.path / name).exists()), None):
            raise UserError(
                f"{self.path} holds a model ({weights}), which a run there would hide: choose another --output-dir"
            )
        if self._has_saved():
            raise UserError(
                f"the run in {self.path} has saved checkpoints, but {self.checkpoints} holds none now: "
                "restore one or, to start again, choose another --output-dir"
            )
        ours = (self.config, self.metrics, self.tensorboard, self.ranks, self.health, self.trackers, self.stall)
        # An empty checkpoints/ may be a link that puts them on another disk.
        taken = [path for path in ours if os.path.lexists(path)]
        taken += [self.checkpoints] * _holds_anything(self.checkpoints)
        if taken and self.read_status() is None:
            raise UserError(f"a run would overwrite {taken[0]}, which no run wrote: choose another --output-dir")

    def new_place_aside(self, label: str) -> Path:
        names = (f"{label}-{number}" if number > 1 else label for number in range(1, 10**6))
        place = next(path for name in names if not (path := self.path / "set-aside" / name).exists())
        place.mkdir(parents=True)
        return place

    def _has_saved(self) -> bool:
        return bool((status := self.read_status()) and status["has_saved"])


def _holds_anything(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else os.path.lexists(path)
