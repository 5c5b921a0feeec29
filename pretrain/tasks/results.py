"""Rounding for JSON results, and output files that are written atomically and never replace another file."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pretrain.errors import UserError
from pretrain.store import files


def rounded(value: Any) -> Any:
    """Later digits depend on the order of sums, and so on the number of ranks. JSON has no infinity or NaN."""
    if isinstance(value, dict):
        return {name: rounded(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [rounded(each) for each in value]
    if isinstance(value, float):
        return round(value, 6) if math.isfinite(value) else None
    return value


def check_new(path: Path, flag: str, output_dir: Path | None = None) -> None:
    """A name that cannot be written must fail before the work, and not after it."""
    path = path.expanduser().absolute()
    if os.path.lexists(path):
        raise UserError(f"{flag} {path} already exists: choose another name")
    if output_dir and output_dir.expanduser().resolve().is_relative_to(path.resolve()):
        raise UserError(f"{flag} {path} is the place of --output-dir: choose another name")
    nearest = next(parent for parent in path.parents if parent.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UserError(f"cannot write {flag} {path}: {nearest} is not a folder that you can write to")


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """A scratch file, which becomes `path` if the block succeeds."""
    path = path.expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.new_file(path) as scratch, files.before_a_signal(lambda: scratch.unlink(missing_ok=True)):
            yield scratch
            if os.path.lexists(path):
                raise UserError(f"something else has meanwhile written {path}: choose another name")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from error
