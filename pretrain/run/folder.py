"""What is where in a run's folder."""

import json
import os
import time
from pathlib import Path
from typing import Any, Literal

from pretrain.errors import UserError
from pretrain.files import write_json

VERSION = 1
State = Literal["running", "finished", "stopped", "interrupted", "failed"]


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

    def read_status(self) -> dict[str, Any] | None:
        """None where no run has started."""
        if not self.status.is_file():
            return None
        try:
            status: dict[str, Any] = json.loads(self.status.read_bytes())
            version, _ = int(status["version"]), status["state"]
        except (ValueError, TypeError, KeyError):
            raise UserError(f"{self.status} is not a run's status: delete it, or name another folder") from None
        if version > VERSION:
            raise UserError(f"{self.path} was written by a newer release of pretrain")
        return status

    def write_status(self, state: State, step: int, max_steps: int, **details: Any) -> None:
        time_now = time.strftime("%Y-%m-%dT%H:%M:%S%z")
        status = {"version": VERSION, "state": state, "step": step, "max_steps": max_steps, "time": time_now}
        write_json(self.status, status | {"slurm_job": os.environ.get("SLURM_JOB_ID")} | details)

    def refuse_to_overwrite(self) -> None:
        """Called when there is no checkpoint to resume, so training would start from nothing."""
        if self.model.exists():
            raise UserError(f"{self.path} already holds a model but no checkpoint: choose another --output-dir")
        for path in (self.config, self.metrics, self.tensorboard, self.checkpoints):
            if path.exists() and self.read_status() is None:
                raise UserError(f"a run would overwrite {path}, which no run wrote: choose another --output-dir")

    def set_aside(self, paths: list[Path], label: str) -> Path:
        """Move things out of a run's way without losing them. Returns the new folder that holds them."""
        names = (f"{label}-{number}" if number > 1 else label for number in range(1, 10**6))
        place = next(path for name in names if not (path := self.path / "set-aside" / name).exists())
        place.mkdir(parents=True)
        for path in paths:
            path.rename(place / path.name)
        return place
