"""Which of a run's checkpoints to keep."""

import contextlib
import shutil

from pretrain.plan.plan import Plan
from pretrain.store.checkpoints import RECORD, Checkpoint, DamagedCheckpoint, last_healthy, path_of, steps_in
from pretrain.store.run_folder import RunFolder


def prune(folder: RunFolder, keep_last: int) -> None:
    """Called after a checkpoint is safely written. One that was saved only as the best takes no recent one's place."""
    if not (checkpoints := readable(folder)):
        return
    states = {step: each.record["observers"] for step, each in checkpoints.items()}
    last, regular = max(states), [step for step, each in states.items() if each["checkpoints"]["regular"]]
    keep = {*sorted(states)[-min(2, keep_last) :], *regular[-keep_last:]}
    keep |= {step for step, each in states.items() if each["checkpoints"]["permanent"]}
    # A phase that was the last when it ended may have been followed by another since.
    keep |= {each.end for each in Plan.load(checkpoints[last].record).phases[:-1]}
    if scored := [(loss, step) for step, each in states.items() if (loss := each["evaluation"]["loss"]) is not None]:
        keep.add(min(scored)[1])
    if (healthy := states[last]["health"]["healthy_step"]) < last:
        keep.add(last_healthy(folder, healthy) or min(states))
    for step in states.keys() - keep:
        path, ours = checkpoints[step].path, {RECORD, *checkpoints[step].record["files"]}
        if any(each.name not in ours and each.name[0] != "." for each in path.iterdir()):
            continue  # someone has put a file of their own there
        path.rename(path.with_name(f".{path.name}.tmp"))  # so that a crash cannot leave half of one under its name
    remove_leftovers(folder)


def readable(folder: RunFolder) -> dict[int, Checkpoint]:
    found = {}
    for step in steps_in(folder):
        with contextlib.suppress(DamagedCheckpoint):
            found[step] = Checkpoint.open(path_of(folder, step), verify=False)
    return found


def remove_leftovers(folder: RunFolder) -> None:
    for path in folder.checkpoints.glob(".step-*.tmp"):
        shutil.rmtree(path, ignore_errors=True)
