"""The operating system's errors as users see them: the path and the cause, without the number."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def in_words(error: Exception) -> str:
    """Any other error keeps its message."""
    if not (isinstance(error, OSError) and error.strerror):
        return str(error)
    return f"{error.filename2 or error.filename}: {error.strerror}" if error.filename else error.strerror


@contextmanager
def naming(path: str | os.PathLike[str], temporary: Path | None = None) -> Iterator[None]:
    """A failed write, as on a full disk, names no file. Its error gets `path`, as does one that names `temporary`."""
    try:
        yield
    except OSError as error:
        if not error.filename or (temporary and Path(str(error.filename)).is_relative_to(temporary)):
            error.strerror, error.filename = error.strerror or str(error), os.fspath(path)
        raise
