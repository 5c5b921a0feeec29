"""A run's checkpoints: which to resume from, and which to keep."""

import contextlib
import logging
import re
import shutil
from pathlib import Path

from pretrain.errors import UserError
from pretrain.run.checkpoint import Checkpoint, Damaged
from pretrain.run.folder import RunFolder

log = logging.getLogger(__name__)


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
        except Damaged as error:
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


def prune(folder: RunFolder, keep_last: int) -> None:
    """Called after a checkpoint is safely written. One that was saved only as the best takes no recent one's place."""
    records = {}
    for step in steps_in(folder):
        with contextlib.suppress(Damaged):
            records[step] = Checkpoint.open(path_of(folder, step), verify=False).record
    keep = {
        *sorted(records)[-min(2, keep_last) :],
        *[s for s, record in records.items() if record["regular"]][-keep_last:],
    }
    keep |= {step for step, record in records.items() if record["permanent"]}
    if scored := [(record["eval_loss"], step) for step, record in records.items() if record["eval_loss"] is not None]:
        keep.add(min(scored)[1])
    for step in records.keys() - keep:
        path = path_of(folder, step)
        path.rename(path.with_name(f".{path.name}.tmp"))  # so that a crash cannot leave half of one under its name
    remove_leftovers(folder)


def remove_leftovers(folder: RunFolder) -> None:
    for path in folder.checkpoints.glob(".step-*.tmp"):
        shutil.rmtree(path, ignore_errors=True)
