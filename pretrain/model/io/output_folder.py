"""Writing a model's folder: whole or not at all, and never over anything."""

import os
import shutil
import signal
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from pretrain.errors import UserError
from pretrain.store import files


def check_free(folder: Path) -> None:
    """Asked before the work, which a bad --output-dir would waste."""
    folder = folder.expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"--output-dir {folder} already exists and is not an empty folder: choose another")
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UserError(f"cannot write --output-dir {folder}: {nearest} is not a folder that you can write to")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A scratch folder, whose files become `folder` if the block succeeds."""
    check_free(folder := folder.expanduser().resolve())
    # An empty folder that is already there may be a mount point, which cannot be replaced.
    scratch = (folder if folder.exists() else folder.parent) / f".{folder.name}.{uuid.uuid4().hex[:8]}.tmp"
    try:
        with _removed_on_signal(scratch), files.new_folder(folder, scratch):
            yield scratch
            if scratch.parent == folder and list(folder.iterdir()) != [scratch]:
                raise UserError(f"something else has meanwhile written to --output-dir {folder}: choose another")
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot write {folder}: {error}") from error


@contextmanager
def _removed_on_signal(scratch: Path) -> Iterator[None]:
    """The command line leaves at once on a signal, without running any `finally`."""
    previous: dict[int, Any] = {}

    def remove(number: int, _frame: object) -> None:
        shutil.rmtree(scratch, ignore_errors=True)
        signal.signal(number, previous[number])
        signal.raise_signal(number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    previous[number] = signal.signal(number, remove)
                    stack.callback(signal.signal, number, previous[number])
        yield
