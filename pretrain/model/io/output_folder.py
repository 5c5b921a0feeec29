"""Writing a model's folder: whole or not at all, and never over anything.

The model is made in a hidden working folder under a lock, so the next command can tell what a killed one has left
from the work of a live one.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from pretrain.errors import UserError, first_line
from pretrain.store import files
from pretrain.store.lock import LOCK, Lock

_WORK = ".pretrain-saving"
_WHOLE, _MOVED = "model", "moved.json"  # in the working folder


def check_free(folder: Path) -> None:
    """Asked before the work, which a bad --output-dir would waste. It removes what a killed save has left."""
    folder = folder.expanduser().resolve()
    for work in filter(Path.is_dir, (folder / _WORK, _beside(folder))):
        with _working_in(work, folder):
            pass
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--output-dir {folder} already exists and is not a folder: choose another")
    if folder.exists() and (held := min(os.listdir(folder), default=None)):
        raise UserError(f"--output-dir {folder} already exists and is not an empty folder ({held}): choose another")
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UserError(f"cannot write --output-dir {folder}: {nearest} is not a folder that you can write to")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A scratch folder, whose files become `folder` if the block succeeds."""
    check_free(folder := folder.expanduser().resolve())
    # An empty folder that is already there may be a mount point, which cannot be replaced.
    work = folder / _WORK if folder.exists() else _beside(folder)
    try:
        with _working_in(work, folder):
            with files.new_folder(work / _WHOLE) as scratch:
                yield scratch
            if folder.exists() and set(folder.iterdir()) - {work}:
                raise UserError(f"something else has meanwhile written to --output-dir {folder}: choose another")
            if work.parent == folder:
                _move_up(work, folder)
            else:
                (work / _WHOLE).rename(folder)
            files.sync(work.parent)
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot write {folder}: {getattr(error, 'strerror', None) or first_line(error)}") from error


def _beside(folder: Path) -> Path:
    return folder.parent / f".{folder.name}{_WORK}"


@contextmanager
def _working_in(work: Path, folder: Path) -> Iterator[None]:
    (lock := Lock(work / LOCK)).acquire()

    def leave() -> None:
        _discard(work, folder)
        lock.release()
        with suppress(OSError):
            work.rmdir()

    (once := ExitStack()).callback(leave)
    with files.before_a_signal(once.close), once:
        _discard(work, folder)
        yield


def _move_up(work: Path, folder: Path) -> None:
    """config.json comes last, since no program takes a folder without it for a model."""
    paths = sorted((work / _WHOLE).iterdir(), key=lambda path: path.name == "config.json")
    files.write_json(work / _MOVED, {path.name: _stamps(path) for path in paths})
    for path in paths:
        path.rename(folder / path.name)


def _discard(work: Path, folder: Path) -> None:
    """Empties `work` but for its lock. Of a move that was cut short, it takes back what nobody has changed since."""
    with suppress(OSError, ValueError):
        moved = json.loads((work / _MOVED).read_bytes()) if any((work / _WHOLE).iterdir()) else {}
        for path in list(folder.iterdir()):
            if path.name in moved and moved[path.name] == _stamps(path):
                path.rename(work / _WHOLE / path.name)
    for path in list(work.glob("*")):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        elif path.name != LOCK:
            path.unlink()


def _stamps(path: Path) -> dict[str, list[int]]:
    """The size and time of a file, or of each file in a folder."""
    found = (each for each in (path, *path.rglob("*")) if each.is_file())
    return {str(each.relative_to(path)): [each.stat().st_size, each.stat().st_mtime_ns] for each in found}
