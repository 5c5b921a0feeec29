"""metrics.jsonl and TensorBoard. A resumed run cuts both back to its checkpoint, so each step appears once."""

import contextlib
import functools
import io
import json
import mmap
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from pretrain.run.metric_rows import Row
from pretrain.store.files import finite, sync
from pretrain.store.run_folder import RunFolder

_EVENTS = "events.out.tfevents."
_LONGEST_ROW = 1 << 20  # bytes


class Sink(ABC):
    """Where rows of metrics go. It is made with the marks that a checkpoint holds, and cuts itself back to its own."""

    @abstractmethod
    def add_row(self, row: Row, derived: Mapping[str, float]) -> None:
        """`derived` follows from the rows, and is for charts."""

    def mark(self) -> dict[str, Any]:
        """Where it stands, under keys that no other sink uses."""
        return {}

    @abstractmethod
    def sync(self) -> None:
        """A checkpoint must not reach the disk before the rows that it counts on."""

    @abstractmethod
    def close(self) -> None: ...


class JsonLines(Sink):
    """It is cut back before it opens, by `end_of_rows`. Rows that cannot be written wait for the next try."""

    def __init__(self, folder: RunFolder) -> None:
        self._path, self._unwritten = folder.metrics, b""

    def add_row(self, row: Row, derived: Mapping[str, float]) -> None:
        self._unwritten += json.dumps(finite(row)).encode() + b"\n"
        self._write()

    def sync(self) -> None:
        if self._path.exists():  # a branch saves before its first row
            sync(self._path)

    def close(self) -> None:
        self._write()

    def _write(self) -> None:
        with self._path.open("ab", buffering=0) as file:
            while self._unwritten:
                self._unwritten = self._unwritten[file.write(self._unwritten) :]


def end_of_rows(folder: RunFolder, step: int) -> int:
    """How many bytes of metrics.jsonl are whole rows up to this step. It reads from the end, so it is quick."""
    if not folder.metrics.exists() or not folder.metrics.stat().st_size:
        return 0
    with folder.metrics.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        end = text.rfind(b"\n") + 1
        while end:
            start = text.rfind(b"\n", 0, end - 1) + 1
            with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
                if json.loads(text[start:end])["step"] <= step:
                    break
            end = start
    return end


class TensorBoard(Sink):
    def __init__(self, folder: RunFolder, step: int, marks: Mapping[str, Any]) -> None:
        folder.tensorboard.mkdir(exist_ok=True)
        last = marks.get("events_file", "")
        for path in folder.tensorboard.glob(f"{_EVENTS}*.pretrain"):
            if path.name > last:
                path.unlink()
            elif path.name == last and path.stat().st_size > marks["events"]:
                os.truncate(path, marks["events"])
        # A new file, since a TensorBoard that is already open only reads on. Names sort in the order of writing.
        number = int(last.split(".")[3]) + 1 if last else 0
        self._path = folder.tensorboard / f"{_EVENTS}{number:08d}.{time.time_ns()}.pretrain"
        self._file = self._path.open("wb", buffering=0)
        self._write(Event(wall_time=time.time(), step=step, file_version="brain.Event:2"))

    def add_row(self, row: Row, derived: Mapping[str, float]) -> None:
        scalars = chart_values({**row, **derived})
        self.add_summary(row["step"], Summary(value=[{"tag": tag, "simple_value": v} for tag, v in scalars.items()]))

    def add_summary(self, step: int, summary: Summary) -> None:
        self._write(Event(wall_time=time.time(), step=step, summary=summary))

    def mark(self) -> dict[str, Any]:
        return {"events_file": self._path.name, "events": self._file.tell()}

    def sync(self) -> None:
        sync(self._path)

    def close(self) -> None:
        self._file.close()

    def _write(self, event: Event) -> None:
        RecordWriter(record := io.BytesIO()).write(event.SerializeToString())
        if (written := self._file.write(record.getvalue())) < record.tell():  # half a record would hide all after it
            self._file.seek(self._file.truncate(self._file.tell() - written))
            raise OSError(f"{self._path} cannot grow")


def last_row(folder: RunFolder) -> dict[str, Any]:
    """Of a run that is not being written to. Empty if there is none."""
    with contextlib.suppress(OSError, ValueError, IndexError), folder.metrics.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _LONGEST_ROW))
        return dict(json.loads(file.read().splitlines()[-1]))
    return {}


def chart_values(row: Row) -> dict[str, float]:
    """Under the names that dashboards group them by."""
    return {_tag(name): float(value) for name, value in row.items() if name != "step" and value is not None}


@functools.cache
def _tag(name: str) -> str:
    if name.startswith("health/"):
        return name
    is_eval = name.startswith(("eval_", "unigram_"))
    return f"eval/{name.removeprefix('eval_')}" if is_eval else f"train/{name}"
