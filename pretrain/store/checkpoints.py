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
from pretrain.store.files import finite, new_folder, write_json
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
        try:
            record = dict(json.loads((path / RECORD).read_bytes()))
            checksum = record.pop("checksum")
        except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, KeyError, RecursionError):
            raise DamagedCheckpoint(f"{path / RECORD} is missing or unreadable") from None
        if checksum != digest(record):
            raise DamagedCheckpoint(f"{path / RECORD} does not match its checksum")
        record = migrate_checkpoint(record, str(path))
        for name, expected in record["files"].items() if verify else ():
            if not (path / name).is_file() or file_digest(path / name) != expected:
                raise DamagedCheckpoint(f"{path / name} does not match its checksum")
        return cls(path, record)

    @property
    def step(self) -> int:
        return int(self.record["step"])

    def amend(self, entries: Mapping[str, Any]) -> None:
        """Replaces these entries of the record on the disk."""
        _write_record(self.path, {**self.record, **entries})


def write_checkpoint(path: Path, record: Mapping[str, Any], write_files: Callable[[Path], None]) -> None:
    """The folder gets its name only when it is whole and on the disk."""
    with new_folder(path) as temporary:
        write_files(temporary)
        files = {file.name: file_digest(file) for file in sorted(temporary.iterdir())}
        _write_record(temporary, {"version": RUN_VERSION, **record, "files": files})


def path_of(folder: RunFolder, step: int) -> Path:
    return folder.checkpoints / f"step-{step:08d}"


def steps_in(folder: RunFolder) -> list[int]:
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in folder.checkpoints.glob("step-*"))
    return sorted(int(name[1]) for name in names if name)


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


def _write_record(folder: Path, record: dict[str, Any]) -> None:
    record = finite(record)
    write_json(folder / RECORD, record | {"checksum": digest(record)})
