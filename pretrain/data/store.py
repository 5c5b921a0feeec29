"""Folders that are built once, by whichever job gets there first, and never change afterwards."""

import errno
import json
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pretrain.errors import UserError
from pretrain.files import default_cache_dir, publish_folder, write_text


def open_cache(chosen: Path | None) -> Path:
    folder = (chosen or default_cache_dir()).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not any(folder.iterdir()):  # the standard mark of a cache; a folder with other content is not only that
            write_text(folder / "CACHEDIR.TAG", "Signature: 8a477f597d28d172789f06886806bc55\n")
    except OSError as error:
        raise UserError(f"cannot write the cache {folder}: {error.strerror}; choose another with --cache-dir") from None
    return folder


def work_folder(final: Path) -> Path:
    """Where the parts of `final` are kept until it is whole."""
    return final.with_name(f".{final.name}.partial")


def build_once(final: Path, write: Callable[[Path], object]) -> None:
    """Have `write` fill a folder, which then becomes `final` in one step, unless that exists.

    It takes no lock, as shared file systems may have none. Jobs that race build the same content, and the first to
    finish clears away the work of all, which makes the others fail once there is nothing left for them to do.
    """
    if final.exists():
        return
    temporary = work_folder(final) / uuid.uuid4().hex
    try:
        with working_on(final):
            temporary.mkdir(parents=True)
            write(temporary)
            publish_folder(temporary, final)
    finally:
        shutil.rmtree(work_folder(final) if final.exists() else temporary, ignore_errors=True)


@contextmanager
def working_on(final: Path) -> Iterator[None]:
    """Drops an error if another job has built `final` meanwhile, and explains a full or read-only disk."""
    try:
        yield
    except (OSError, UserError) as error:
        if final.exists():
            return
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
            raise UserError(
                f"cannot write in {final.parent}: {error.strerror}; "
                "make room, or choose another --cache-dir (for `prepare`, another --output-dir)"
            ) from None
        raise


def read_record(path: Path, version: int) -> dict[str, Any]:
    """A JSON file of ours, unless it is damaged or from a later release."""
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        if record["version"] > version:
            raise UserError(
                f"{path.parent} has format {record['version']}, newer than this release reads: upgrade pretrain"
            )
    except FileNotFoundError:
        raise UserError(f"{path} is missing: all nodes must see the same data and --cache-dir") from None
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged: delete {path.parent} and prepare the data again") from None
    return record


def check_sizes(folder: Path, sizes: dict[str, int]) -> None:
    """An interrupted copy, or a scratch file system's purge, must not pass for less data."""
    for name, size in sizes.items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            raise UserError(f"{folder / name} is missing or cut short: copy it again, or delete {folder} to rebuild it")


def file_sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in sorted(folder.glob("*.bin"))}
