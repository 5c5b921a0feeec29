"""metrics.jsonl and TensorBoard. A resumed run cuts both back to its checkpoint, so each step appears once."""

import contextlib
import functools
import json
import math
import os
import time
from collections.abc import Mapping
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from pretrain.files import sync
from pretrain.run.folder import RunFolder

_EVENTS = "events.out.tfevents."
_LONGEST_ROW = 1 << 20  # bytes


class Records:
    def __init__(self, folder: RunFolder, step: int, mark: Mapping[str, Any] | None) -> None:
        """Carry on after `step`, from what `mark` returned then."""
        self._folder = folder
        mark = mark or {"metrics": 0, "events_file": "", "events": 0}
        self.health: dict[str, Any] | None = mark.get("health")  # what the rules remember of the rows so far
        folder.tensorboard.mkdir(exist_ok=True)
        for path in folder.tensorboard.glob(f"{_EVENTS}*.pretrain"):
            if path.name > mark["events_file"]:
                path.unlink()
            elif path.name == mark["events_file"] and path.stat().st_size > mark["events"]:
                os.truncate(path, mark["events"])
        # A new file, since a TensorBoard that is already open only reads on. Names sort in the order of writing.
        number = int(mark["events_file"].split(".")[3]) + 1 if mark["events_file"] else 0
        self._events_path = folder.tensorboard / f"{_EVENTS}{number:08d}.{time.time_ns()}.pretrain"
        self._events = self._events_path.open("wb")
        self._metrics = folder.metrics.open("ab")
        if self._metrics.tell() > mark["metrics"]:
            self._metrics.seek(self._metrics.truncate(mark["metrics"]))
        self._write(Event(wall_time=time.time(), step=step, file_version="brain.Event:2"))

    def add_row(self, row: Mapping[str, Any], derived: Mapping[str, float]) -> None:
        """`derived` goes to TensorBoard only."""
        finite = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in row.items()}
        self._metrics.write(json.dumps(finite).encode() + b"\n")
        self._metrics.flush()
        self.add_scalars(row["step"], {name: value for name, value in {**row, **derived}.items() if name != "step"})

    def add_scalars(self, step: int, scalars: Mapping[str, float | None]) -> None:
        event = Event(wall_time=time.time(), step=step)
        for name, value in scalars.items():
            if value is not None:
                event.summary.value.add(tag=_tag(name), simple_value=value)
        self._write(event)

    def add_summary(self, step: int, summary: Summary) -> None:
        self._write(Event(wall_time=time.time(), step=step, summary=summary))

    def mark(self) -> dict[str, Any]:
        places = {"metrics": self._metrics.tell(), "events_file": self._events_path.name, "events": self._events.tell()}
        return places | {"health": self.health}

    def sync(self) -> None:
        """A checkpoint must not reach the disk before the rows that it counts on."""
        sync(self._folder.metrics)
        sync(self._events_path)

    def close(self) -> None:
        with self._metrics, self._events:
            pass

    def _write(self, event: Event) -> None:
        RecordWriter(self._events).write(event.SerializeToString())
        self._events.flush()


def last_row(folder: RunFolder) -> dict[str, Any]:
    """Of a run that is not being written to. Empty if there is none."""
    with contextlib.suppress(OSError, ValueError, IndexError), folder.metrics.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _LONGEST_ROW))
        return dict(json.loads(file.read().splitlines()[-1]))
    return {}


@functools.cache
def _tag(name: str) -> str:
    if name.startswith("health/"):
        return name
    is_eval = name.startswith(("eval_", "unigram_"))
    return f"eval/{name.removeprefix('eval_')}" if is_eval else f"train/{name}"
