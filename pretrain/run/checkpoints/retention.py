"""A run's checkpoints: which to resume from, and which to keep."""

import contextlib
import logging
import re
import shutil
from pathlib import Path

from pretrain.errors import UserError
from pretrain.plan.timeline import Timeline
from pretrain.run.checkpoints.checkpoint import Checkpoint, Damaged
from pretrain.store.run_folder import RunFolder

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
    checkpoints = _readable(folder)
    states = {step: each.state for step, each in checkpoints.items()}
    keep = {*sorted(states)[-min(2, keep_last) :], *[s for s, state in states.items() if state.regular][-keep_last:]}
    keep |= {step for step, state in states.items() if state.permanent}
    if states:  # a phase that was the last when it ended may have been followed by another since
        keep |= {each.end for each in Timeline(states[max(states)].settings).phases[:-1]}
    if scored := [(state.eval_loss, step) for step, state in states.items() if state.eval_loss is not None]:
        keep.add(min(scored)[1])
    if states and (healthy := states[max(states)].healthy_step) is not None and healthy < max(states):
        keep.add(last_healthy(folder, healthy) or min(states))
    for step in states.keys() - keep:
        path = checkpoints[step].path
        if any(each.name not in checkpoints[step].files and each.name[0] != "." for each in path.iterdir()):
            continue  # someone has put a file of their own there
        path.rename(path.with_name(f".{path.name}.tmp"))  # so that a crash cannot leave half of one under its name
    remove_leftovers(folder)


def last_healthy(folder: RunFolder, healthy_step: int) -> int | None:
    """A step's loss vouches for the weights that it began with, so the checkpoint must be from before it."""
    return max((step for step in steps_in(folder) if step < healthy_step), default=None)


def _readable(folder: RunFolder) -> dict[int, Checkpoint]:
    found = {}
    for step in steps_in(folder):
        with contextlib.suppress(Damaged):
            found[step] = Checkpoint.open(path_of(folder, step), verify=False)
    return found


def remove_leftovers(folder: RunFolder) -> None:
    for path in folder.checkpoints.glob(".step-*.tmp"):
        shutil.rmtree(path, ignore_errors=True)
