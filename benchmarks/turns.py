"""Whole training programs that take turns on the machine, so that changes in its load affect all of them equally."""

import contextlib
import json
import os
import re
import subprocess
import time
from pathlib import Path

import psutil


class Contender:
    """An unmodified program that appends a line to `folder`/metrics.jsonl a step. It is frozen between its turns."""

    def __init__(self, command: list[str], env: dict[str, str], folder: Path, cpu_time: bool = False) -> None:
        self._clock = self._cpu_seconds if cpu_time else time.perf_counter
        self._rows, self._log = folder / "metrics.jsonl", folder.with_suffix(".log")
        with self._log.open("w") as log:
            self._process = psutil.Popen(
                command, env=os.environ | env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self._family = [self._process]
        self.steps = 0

    def take_turn(self, seconds: float, steps: int = 1) -> tuple[range, float]:
        """Run for at least so long and so many steps, up to the end of a step. Returns those steps and their time."""
        first, started = self.steps, self._clock()
        self.resume()
        size = self._size()
        while True:
            time.sleep(0.002)
            self._require_running()
            if (now := self._size()) != size:
                elapsed, size, self.steps = self._clock() - started, now, self._rows.read_bytes().count(b"\n")
                if elapsed >= seconds and self.steps >= first + steps:
                    break
        if first == 0:
            self._family = [self._process, *self._process.children(recursive=True)]
        self.suspend()
        return range(first, self.steps), elapsed

    def resume(self) -> None:
        for process in self._family:
            process.resume()

    def suspend(self) -> None:
        for process in self._family:
            process.suspend()

    def last_step(self) -> tuple[int, float]:
        """The size of its metrics, which says where the last row ends, and the time when that was written."""
        self._require_running()
        status = self._rows.stat()
        return status.st_size, status.st_mtime

    def rows(self, start: int, end: int) -> list[dict[str, float]]:
        """Between two sizes of its metrics."""
        return [json.loads(line) for line in self._rows.read_bytes()[start:end].splitlines()]

    def peak_memory(self) -> int:
        """The most resident bytes that its largest process has had, Python and libraries included."""
        peaks = (re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{p.pid}/status").read_text()) for p in self._family)
        return max(int(peak[1]) * 1024 for peak in peaks if peak)

    def end(self) -> None:
        if self._process.returncode is not None:
            return
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in {*self._family, *self._process.children(recursive=True)}:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self._process.wait()

    def _require_running(self) -> None:
        if self._process.poll() is not None:
            raise RuntimeError(f"a contender has ended:\n{self._log.read_text()[-3000:]}")

    def _cpu_seconds(self) -> float:
        """Of its busiest process."""
        return max(sum(process.cpu_times()[:2]) for process in self._family)

    def _size(self) -> int:
        return self._rows.stat().st_size if self._rows.exists() else 0
