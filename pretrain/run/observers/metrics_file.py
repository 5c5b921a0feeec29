"""metrics.jsonl. A resumed run cuts it back to its checkpoint, so each step appears once."""

import contextlib
import json
import mmap
import os
from typing import Any

from pretrain.run.metric_rows import Row
from pretrain.run.observers import Observer
from pretrain.store.files import finite, sync
from pretrain.store.run_folder import RunFolder

_LONGEST_ROW = 1 << 20  # bytes


class MetricsFile(Observer):
    """It is cut back before it opens, by `end_of_rows`. Rows that cannot be written wait for the next try."""

    name = "metrics.jsonl"

    def __init__(self, folder: RunFolder) -> None:
        self._path, self._unwritten = folder.metrics, b""

    def observe(self, row: Row) -> None:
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


def last_row(folder: RunFolder) -> dict[str, Any]:
    """Of a run that is not being written to. Empty if there is none."""
    with contextlib.suppress(OSError, ValueError, IndexError), folder.metrics.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _LONGEST_ROW))
        return dict(json.loads(file.read().splitlines()[-1]))
    return {}
