"""A run's checkpoints on the disk. Each is a folder of files, with a record that holds their checksums."""

import json
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pretrain.errors import UserError
from pretrain.store.digests import digest, file_digest
from pretrain.store.files import finite, new_folder, sync, write_json
from pretrain.store.migrations.runs import RUN_VERSION, migrate_checkpoint
from pretrain.store.run_folder import RunFolder

log = logging.getLogger(__name__)

RECORD = "checkpoint.json"


class DamagedCheckpoint(UserError):
    """A checkpoint is not as it was written."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    record: dict[str, Any]  # in today's format: the plan, the run's state, and the files' checksums

    @classmethod
    def open(cls, path: Path, *, verify: bool) -> "Checkpoint":
        """`verify` reads every file. The record itself is always checked."""
        record = _read_record(path / RECORD)
        for name, expected in record["files"].items() if verify else ():
            if not (path / name).is_file() or file_digest(path / name) != expected:
                raise DamagedCheckpoint(f"{path / name} does not match its checksum")
        return cls(path, record)

    @property
    def step(self) -> int:
        return int(self.record["step"])

    def amend(self, entries: Mapping[str, Any]) -> None:
        """Replaces these entries of the record on the disk."""
        _write_record(self.path / RECORD, {**self.record, **entries})


def write_checkpoint(path: Path, record: Mapping[str, Any], write_files: Callable[[Path], None]) -> None:
    """The folder gets its name only when it is whole and on the disk."""
    with new_folder(path) as temporary:
        write_files(temporary)
        files = {file.name: file_digest(file) for file in sorted(temporary.iterdir())}
        _write_record(temporary / RECORD, {"version": RUN_VERSION, **record, "files": files})


def path_of(folder: RunFolder, step: int) -> Path:
    return folder.checkpoints / f"step-{step:08d}"


def steps_in(folder: RunFolder) -> list[int]:
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in folder.checkpoints.glob("step-*"))
    return sorted(int(name[1]) for name in names if name)


def last_healthy(folder: RunFolder, healthy_step: int) -> int | None:
    """A sound loss at step N shows that the weights of step N - 1 were healthy, and says nothing of later ones."""
    return max((step for step in steps_in(folder) if step < healthy_step), default=None)


def newest(folder: RunFolder) -> Checkpoint | None:
    """The latest checkpoint that is whole. Changes nothing on the disk."""
    steps = steps_in(folder)
    for step in reversed(steps):
        try:
            return Checkpoint.open(path_of(folder, step), verify=True)
        except DamagedCheckpoint as error:
            log.warning("%s: falling back to an earlier checkpoint", error)
    if steps:
        raise UserError(
            f"every checkpoint in {folder.checkpoints} is damaged: restore one, or use another --output-dir"
        )
    return None


def at(folder: RunFolder, step: int) -> Checkpoint:
    if step not in (steps := steps_in(folder)):
        there = f"it has steps {', '.join(map(str, steps))}" if steps else "it has none"
        raise UserError(f"{folder.path} has no checkpoint of step {step}: {there}")
    return Checkpoint.open(path_of(folder, step), verify=True)


def begin_rollback(folder: RunFolder, to: Checkpoint, entries: Mapping[str, Any]) -> None:
    """Until the run saves again, it goes on from `to` with these entries in its record, whatever happens to the job."""
    _write_record(folder.rollback, {**to.record, **entries})
    sync(folder.checkpoints)


def to_resume(folder: RunFolder) -> Checkpoint | None:
    """The newest, unless a rollback has begun and has not saved yet. Changes nothing on the disk."""
    latest = newest(folder)
    if latest is None or not folder.rollback.exists():
        return latest
    try:
        record = _read_record(folder.rollback)
        if latest.step > record["step"] and latest.record["history"]["rollback"] == record["history"]["rollback"]:
            return latest  # the job was killed just after that save
        return Checkpoint(at(folder, record["step"]).path, record)
    except UserError as error:
        log.warning("%s, so the last --resume-from is undone, and must be given again", error)
        return latest


def _read_record(file: Path) -> dict[str, Any]:
    try:
        record = dict(json.loads(file.read_bytes()))
        checksum = record.pop("checksum")
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, KeyError, RecursionError):
        raise DamagedCheckpoint(f"{file} is missing or unreadable") from None
    if checksum != digest(record):
        raise DamagedCheckpoint(f"{file} does not match its checksum")
    return migrate_checkpoint(record, str(file.parent))


def _write_record(file: Path, record: dict[str, Any]) -> None:
    record = finite(record)
    write_json(file, record | {"checksum": digest(record)})
