"""Files that are either whole or absent after a crash."""

import json
import math
import os
import shutil
import signal
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pretrain.os_errors import naming

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # of a `transformers` folder


def sync(path: Path) -> None:
    """Force a file's bytes, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def new_file(final: str | os.PathLike[str]) -> Iterator[Path]:
    """A temporary name to write to. If the block succeeds, that file replaces `final` in one step."""
    temporary = Path(final).with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with naming(final, temporary):
            yield temporary
            sync(temporary)
            temporary.replace(final)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def new_folder(final: Path, temporary: Path | None = None) -> Iterator[Path]:
    """An empty folder to fill. If the block succeeds, it becomes `final`, which must not hold files."""
    temporary = temporary or final.with_name(f".{final.name}.tmp")
    shutil.rmtree(temporary, ignore_errors=True)  # left by a process that was killed
    try:
        with naming(final, temporary):
            temporary.mkdir(parents=True)
            yield temporary
            _sync_all(temporary)
            temporary.rename(final)
            sync(final.parent)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _sync_all(folder: Path) -> None:
    readable = folder.stat().st_mode & 0o666
    for path in folder.rglob("*"):
        if path.suffix == ".safetensors":  # that library writes for the owner alone, whatever the umask
            path.chmod(readable)
        sync(path)
    sync(folder)


@contextmanager
def before_a_signal(clean_up: Callable[[], None]) -> Iterator[None]:
    """The command line leaves at once on a signal, without running any `finally`."""
    previous: dict[int, Any] = {}

    def handle(number: int, _frame: object) -> None:
        clean_up()
        signal.signal(number, previous[number])
        signal.raise_signal(number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    previous[number] = signal.signal(number, handle)
                    stack.callback(signal.signal, number, previous[number])
        yield


def write_text(path: Path, text: str) -> None:
    with new_file(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(finite(value), indent=2) + "\n")


def finite(value: Any) -> Any:
    """With None for every number that JSON cannot hold."""
    if isinstance(value, dict):
        return {key: finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def default_cache_dir() -> Path:
    """Where tokenized corpora and compiled kernels are kept when no flag says otherwise."""
    if chosen := os.environ.get("PRETRAIN_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pretrain"
