"""metrics.jsonl and TensorBoard. A resumed run cuts both back to its checkpoint, so each step appears once."""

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


class Records:
    def __init__(self, folder: RunFolder, step: int, mark: Mapping[str, Any] | None) -> None:
        """Carry on after `step`, from what `mark` returned then."""
        self._folder = folder
        mark = mark or {"metrics": 0, "events_file": "", "events": 0}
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

    def add_row(self, row: Mapping[str, Any]) -> None:
        finite = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in row.items()}
        self._metrics.write(json.dumps(finite).encode() + b"\n")
        self._metrics.flush()
        self.add_scalars(row["step"], {name: value for name, value in row.items() if name != "step"})

    def add_scalars(self, step: int, scalars: Mapping[str, float | None]) -> None:
        values = [Summary.Value(tag=_tag(name), simple_value=v) for name, v in scalars.items() if v is not None]
        self.add_summary(step, Summary(value=values))

    def add_summary(self, step: int, summary: Summary) -> None:
        self._write(Event(wall_time=time.time(), step=step, summary=summary))

    def mark(self) -> dict[str, Any]:
        return {"metrics": self._metrics.tell(), "events_file": self._events_path.name, "events": self._events.tell()}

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


def _tag(name: str) -> str:
    is_eval = name.startswith(("eval_", "unigram_"))
    return f"eval/{name.removeprefix('eval_')}" if is_eval else f"train/{name}"
