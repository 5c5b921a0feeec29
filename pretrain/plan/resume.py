"""The stored run that a request continues, and the values that the request then lays over that run's plan."""

import logging
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from pretrain.config.phases import Values, only, without
from pretrain.config.request import Request
from pretrain.config.resume_rules import OnResume
from pretrain.config.settings import settings_with
from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.plan.branch import Fork
from pretrain.plan.plan import Branch, Plan
from pretrain.store import checkpoints
from pretrain.store.checkpoints import RECORD, Checkpoint
from pretrain.store.run_folder import RunFolder

log = logging.getLogger(__name__)

_TUNABLE = ("precision", *settings_with(OnResume.TUNABLE))


@dataclass(frozen=True)
class StoredRun:
    checkpoint: Checkpoint
    plan: Plan
    is_parent: bool  # of a branch that begins now

    @property
    def branch(self) -> Branch | None:
        if self.is_parent:
            return Branch(step=self.checkpoint.step, settings=self.plan.settings)
        return self.plan.history.branch

    def changes(self, request: Request) -> Values:
        """What the request asks of this run. Whatever it leaves out stays as the plan has it."""
        if (recipe := self.plan.history.recipe) and request.file.is_recipe and request.file.name == recipe[0]:
            request = replace(request, file=request.file._replace(values=recipe[1]))
        given = request.values()
        # A branch's own config.yaml states its phases already.
        is_complete = request.file.is_generated and "branch_from" not in request.flags and not self.is_parent
        if self.branch and given.get("branch_from") and not is_complete:
            given = Fork(self.branch).values(given)
        before = self.plan.settings
        kept = [name for name in ("model", "init_from", "tokenizer") if _is_gone(given.get(name), before[name])]
        return ({"report_to": []} if self.is_parent else {}) | without(given, *kept)

    def rollback(self, request: Request) -> Values | None:
        """What tells the last rollback once this request is carried out."""
        last = None if self.is_parent else self.plan.history.rollback
        if not request.job.resume_from or _repeats_last_rollback(request, self.plan):
            return last
        asked, in_force = _tunable(request.values()), _tunable(self.plan.settings)
        changed = [name for name, value in asked.items() if in_force.get(name) not in (None, value)]
        return {"resume_from": request.job.resume_from, "changed": changed} | asked


def find_stored_run(request: Request, group: Group) -> StoredRun | None:
    """Collective. Changes nothing on the disk. A branch with no checkpoint of its own takes its parent's."""
    folder, parent = RunFolder(request.output_dir), request.setting("branch_from")

    def choose() -> tuple[str, bool] | None:
        if found := _own_checkpoint(folder, request):
            return str(found.path), False
        return (str(_branch_point(parent).path), True) if parent else None

    if (chosen := group.on_root(choose)) is None:  # rank 0 verifies the files for all
        return None
    checkpoint = group.build(lambda: Checkpoint.open(Path(chosen[0]), verify=False))
    stored = StoredRun(checkpoint, Plan.load(checkpoint.record), is_parent=chosen[1])
    if parent and not stored.branch:
        raise UserError(f"{folder.path} holds a run that is no branch: give --branch-from a new --output-dir")
    # The parent may have been moved or deleted, so only another step shows that another branch is meant.
    if parent and stored.branch and (step := re.search(r"step-(\d+)$", parent)) and int(step[1]) != stored.branch.step:
        raise another_run(folder.path, f"--branch-from {stored.plan.output.branch_from}")
    return stored


def another_run(folder: Path | str, what: str, hint: str = "") -> UserError:
    hint = hint or f"to continue it, use --config {RunFolder(Path(folder)).config}"
    return UserError(f"{folder} holds a run with {what}: {hint}; for a new run, choose another --output-dir")


def _own_checkpoint(folder: RunFolder, request: Request) -> Checkpoint | None:
    folder.read_status()  # refuses a folder whose status.json is not ours
    latest, step = checkpoints.newest(folder), request.job.resume_from
    if step is None:
        if latest is None:
            folder.refuse_to_overwrite()
        return latest
    if latest is not None and _repeats_last_rollback(request, Plan.load(latest.record)):
        log.info("This run has already rolled back to step %d with these settings", step)
        return latest
    return checkpoints.at(folder, step)


def _branch_point(name: str) -> Checkpoint:
    if (Path(name) / RECORD).exists():
        return Checkpoint.open(Path(name), verify=True)
    if not Path(name).is_dir() or not (newest := checkpoints.newest(RunFolder(Path(name)))):
        raise UserError(f"--branch-from {name} is neither a checkpoint (RUN/checkpoints/step-N) nor a run that has one")
    return newest


def _repeats_last_rollback(request: Request, plan: Plan) -> bool:
    """A requeued job repeats its command, and must not lose its progress by rolling back a second time."""
    last, asked, in_force = plan.history.rollback or {}, _tunable(request.values()), _tunable(plan.settings)
    if last.get("resume_from") != request.job.resume_from or not asked.keys() >= set(last.get("changed", ())):
        return False
    return all(value in (last.get(name, in_force.get(name)), in_force.get(name)) for name, value in asked.items())


def _tunable(values: Values) -> Values:
    """Those that a rollback may change, the phases' own included."""
    found = only(values, *_TUNABLE)
    for number, phase in enumerate(values.get("phases", ()), 1):
        found |= {f"{name} of phase {number}": value for name, value in only(phase, *_TUNABLE).items()}
    return found


def _is_gone(name: str | None, stored: str | None) -> bool:
    """Whether `name` is what the run was given, and is not on the disk. Either may be relative to any folder."""
    if not name or not stored or Path(name).expanduser().exists():
        return False
    now, then = (
        tuple(p for p in Path(os.path.normpath(each)).expanduser().parts if p != "..") for each in (name, stored)
    )
    shorter = min(len(now), len(then))
    return now[-shorter:] == then[-shorter:]
