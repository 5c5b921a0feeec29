"""A lock that allows one running job in a folder. It does not use `flock`, which shared file systems may lack.

The lock is a file that its owner rewrites every two seconds. An owner whose file stops changing is taken for dead, so
clocks need not agree, and a dead job's lock costs a short wait at most.

flufl.lock compares clocks. filelock's `SoftFileLease` takes the lock from a suspended job on the same node.
"""

import contextlib
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from pretrain.errors import UserError
from pretrain.parallel import Group

log = logging.getLogger(__name__)

BEAT_SECONDS = 2.0
DEAD_SECONDS = 20.0
LOCK = ".pretrain-lock"  # no file of the user's has this name


@contextlib.contextmanager
def locked(folder: Path, group: Group, name: str = LOCK) -> Iterator[None]:
    """Collective. Refuses a folder that another job holds. One that it makes is removed again if it stays empty."""
    lock = Lock(folder / name, group)
    group.on_root(lock.acquire)
    try:
        yield
    finally:
        lock.release()


class Lock:
    def __init__(self, path: Path, group: Group | None = None) -> None:
        """`group` is the job that must end if the lock is taken from it."""
        self._path, self._group = path, group or Group()
        self._owner = {
            "token": uuid.uuid4().hex,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "pids": _pid_space(),
        }
        self._made_folder = self._made_file = False
        self._released = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, name="lock", daemon=True)

    def acquire(self) -> None:
        folder = self._path.parent
        try:
            self._made_folder = not folder.is_dir()
            folder.mkdir(parents=True, exist_ok=True)
            try:
                self._write("x")
            except FileExistsError:
                self._take_over()
        except OSError as error:
            with contextlib.suppress(OSError):  # on a full disk the file is created, but stays empty
                if self._made_file and self._path.stat().st_size == 0:
                    self._path.unlink()
            raise UserError(f"cannot write in --output-dir {folder}: {error.strerror}") from error
        self._heartbeat.start()

    def release(self) -> None:
        if not self._heartbeat.is_alive():
            return
        self._released.set()
        self._heartbeat.join()
        with contextlib.suppress(OSError):
            if self._read().get("token") == self._owner["token"]:
                self._path.unlink()
            if self._made_folder:  # a job that was refused leaves no empty folder behind
                self._path.parent.rmdir()

    def _take_over(self) -> None:
        if not (self._path.name == LOCK or self._looks_like_a_lock() or (self._path.parent / "status.json").exists()):
            time.sleep(BEAT_SECONDS / 4)  # its owner may have made it this instant
            if self._path.exists() and not self._looks_like_a_lock():
                raise UserError(f"a run would overwrite {self._path}, which no run wrote: choose another --output-dir")
        self._wait_until_holder_is_dead()
        self._path.parent.mkdir(exist_ok=True)
        self._write("w")
        time.sleep(BEAT_SECONDS / 4)  # if two jobs take over together, the last to write keeps the lock
        if (holder := self._read()).get("token") != self._owner["token"]:
            raise self._refusal(holder)

    def _looks_like_a_lock(self) -> bool:
        with contextlib.suppress(OSError), self._path.open("rb") as file:
            return file.read(10) == b'{"token": '
        return False

    def _wait_until_holder_is_dead(self) -> None:
        holder, deadline = self._read(), time.monotonic() + DEAD_SECONDS
        is_local = holder.get("pids") == self._owner["pids"]
        if not is_local:
            log.info("%s is locked: waiting up to %d s to see if that job lives", self._path.parent, DEAD_SECONDS)
        while True:
            state = _state(holder["pid"]) if is_local else None
            if not self._path.exists() or state in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE):
                return
            if state == psutil.STATUS_STOPPED:  # by Ctrl-Z or the scheduler, and may go on at any moment
                raise self._refusal(holder)
            if (now := self._read()) and now != holder:
                raise self._refusal(now)
            if time.monotonic() > deadline:
                return
            time.sleep(BEAT_SECONDS / 10)

    def _beat(self) -> None:
        last = time.monotonic()
        while not self._released.wait(BEAT_SECONDS):
            holder, seemed_dead = self._read(), time.monotonic() - last > DEAD_SECONDS
            # A job that was frozen must not write beside its successor, or over what that has finished.
            if holder.get("token") != self._owner["token"] and (holder or (seemed_dead and not self._path.exists())):
                self._group.give_up(f"error: another job has taken over {self._path.parent}")
                return
            with contextlib.suppress(OSError):  # the next checkpoint reports a full disk
                self._write("r+" if holder else "w")
            last = time.monotonic()

    def _write(self, mode: str) -> None:
        with self._path.open(mode) as file:
            self._made_file = True
            file.write(json.dumps(self._owner | {"beat": uuid.uuid4().hex}))  # always the same length

    def _read(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._path.read_bytes()))
        except (OSError, ValueError, TypeError, RecursionError):
            return {}

    def _refusal(self, holder: dict[str, Any]) -> UserError:
        return UserError(
            f"another job is running in {self._path.parent} (process {holder.get('pid')} on {holder.get('host')}): "
            "wait for it, or choose another --output-dir"
        )


def _pid_space() -> str:
    """Names this boot and PID namespace. Processes with the same value can look up each other's ids."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return socket.gethostname()


def _state(pid: int) -> str:
    try:
        os.kill(pid, 0)  # /proc may hide other users' processes, but this tells hidden from gone
        return str(psutil.Process(pid).status())
    except (ProcessLookupError, psutil.NoSuchProcess):
        return str(psutil.STATUS_DEAD)
    except (PermissionError, psutil.AccessDenied):
        return str(psutil.STATUS_RUNNING)
