"""One live job to a folder, without `flock`, which shared file systems may lack.

The lock is a file that its owner rewrites every two seconds. Whether it changes says whether the owner lives, so
clocks need not agree, and a dead job's lock costs a short wait at most.
"""

import contextlib
import json
import logging
import os
import socket
import sys
import threading
import time
import uuid
from pathlib import Path
from typing import Any

import psutil

from pretrain.errors import UserError

log = logging.getLogger(__name__)

BEAT_SECONDS = 2.0
DEAD_SECONDS = 20.0


class Lock:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._owner = {
            "token": uuid.uuid4().hex,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "pids": _pid_space(),
        }
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="lock", daemon=True)

    def acquire(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._write("x")
        except FileExistsError:
            self._wait_for_proof_of_death()
            self._write("w")
            time.sleep(BEAT_SECONDS / 4)  # of two jobs that take over together, the last to write stays
            if (holder := self._read()).get("token") != self._owner["token"]:
                raise self._refusal(holder) from None
        self._heart.start()

    def release(self) -> None:
        if self._heart.is_alive():
            self._released.set()
            self._heart.join()
            if self._read().get("token") == self._owner["token"]:
                self._path.unlink()
            with contextlib.suppress(OSError):  # a job that was refused leaves no empty folder behind
                self._path.parent.rmdir()

    def _wait_for_proof_of_death(self) -> None:
        holder, deadline = self._read(), time.monotonic() + DEAD_SECONDS
        while time.monotonic() < deadline:
            if not self._path.exists() or (holder.get("pids") == self._owner["pids"] and not _runs(holder["pid"])):
                return
            time.sleep(BEAT_SECONDS / 10)
            if (now := self._read()) and now != holder:
                raise self._refusal(now)
        log.info("Taking over %s from a job that has been silent for %d s", self._path.parent, DEAD_SECONDS)

    def _beat(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            holder = self._read()
            if holder and holder.get("token") != self._owner["token"]:
                # This job was frozen for long enough to seem dead. It must not write beside its successor.
                print(f"pretrain: error: another job has taken over {self._path.parent}", file=sys.stderr, flush=True)
                os._exit(1)
            with contextlib.suppress(OSError):  # a full disk is for the checkpoint to report
                self._write("r+" if holder else "w")

    def _write(self, mode: str) -> None:
        with self._path.open(mode) as file:
            file.write(json.dumps(self._owner | {"beat": uuid.uuid4().hex}))  # always the same length

    def _read(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._path.read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def _refusal(self, holder: dict[str, Any]) -> UserError:
        return UserError(
            f"another job is running in {self._path.parent} (process {holder.get('pid')} on {holder.get('host')}): "
            "wait for it, or choose another --output-dir"
        )


def _pid_space() -> str:
    """Equal for two processes that mean the same thing by a process id."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return socket.gethostname()


def _runs(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
