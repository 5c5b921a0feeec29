"""The stored run that a request continues, and the values that the request then lays over that run's plan."""

import logging
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pretrain.config.phases import Values, only, without
from pretrain.config.request import Request, say_what_phases_keep
from pretrain.config.resume_rules import OnResume
from pretrain.config.settings import LENGTHS, RAMP, flag, settings_with
from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.plan.branch import BranchPoint
from pretrain.plan.plan import Branch, Plan
from pretrain.store import checkpoints
from pretrain.store.checkpoints import RECORD, Checkpoint
from pretrain.store.migrations.recipes import recipe_as_given
from pretrain.store.run_folder import RunFolder

log = logging.getLogger(__name__)

_TUNABLE = ("precision", *settings_with(OnResume.TUNABLE))
_READ_ONCE = ("init_from", "tokenizer", "model")  # a checkpoint has all that a run needs of these


@dataclass(frozen=True)
class StoredRun:
    checkpoint: Checkpoint
    plan: Plan  # the checkpoint's
    settings: Values  # of the run's newest plan, which is a later one than `plan` in a rollback
    is_parent: bool  # of a branch that begins now
    budget_minutes: float | None = None  # that the newest plan's lengths were being fitted to

    @property
    def branch(self) -> Branch | None:
        if self.is_parent:
            return Branch(step=self.checkpoint.step, settings=self.plan.settings)
        return self.plan.history.branch

    def changes(self, request: Request) -> Values:
        """What the request asks of this run. Whatever it leaves out stays as `settings` has it."""
        if request.file.is_recipe:
            values = recipe_as_given(self.plan.history.recipe, request.file.name, request.file.values)
            request = replace(request, file=request.file._replace(values=values))
        given = request.values()
        # A branch's own config.yaml states its phases already.
        is_complete = request.file.is_generated and "branch_from" not in request.flags and not self.is_parent
        if self.branch and given.get("branch_from") and not is_complete:
            given = self._as_branch(self.branch, given)
        if "phases" not in given:
            say_what_phases_keep(request.flags.keys() & given, self.settings["phases"])
        if given.keys() & RAMP == {"initial_batch_size"}:  # its stored steps were derived, and must not count as stated
            given |= {"batch_ramp_steps": None}
        if self.budget_minutes and not given.keys() & {*LENGTHS, "phases"}:
            given |= {"budget_minutes": self.budget_minutes}
        if "budget_minutes" in given:  # the clock corrects the lengths anew from this checkpoint on
            given |= {"earlier_lengths": self.plan.settings["earlier_lengths"]}
        deleted = [name for name in _READ_ONCE if _is_deleted(given.get(name), self.settings[name])]
        return ({"report_to": []} if self.is_parent else {}) | without(given, *deleted)

    def last_rollback(self, request: Request) -> Values | None:
        """For the new plan's history: this request's step and values if it rolls back, and else the stored ones."""
        if request.job.resume_from and not _repeats_last_rollback(request, self.plan):
            return {"resume_from": request.job.resume_from} | _tunable(request.values())
        return None if self.is_parent else self.plan.history.rollback

    def _as_branch(self, branch: Branch, given: Values) -> Values:
        asked = BranchPoint(branch).values(given)
        if "phases" not in asked and self.plan.settings["phases"] != branch.settings["phases"]:
            # These flags state the parent's values, but the branch has begun with a phase of its own.
            own = only(self.plan.phase(branch.step).values, *given.keys() - asked.keys())
            if changed := differences(own, given, *OnResume):
                raise another_run(given["output_dir"], changed)
        return asked


def find_stored_run(request: Request, group: Group) -> StoredRun | None:
    """Collective. Changes nothing on the disk. A branch with no checkpoint of its own takes its parent's."""
    folder, parent = RunFolder(request.output_dir), request.setting("branch_from")

    def choose() -> tuple[str, Values, Values, bool, float | None] | None:
        folder.read_status()  # refuses a folder whose status.json is not ours
        newest, step = checkpoints.to_resume(folder), request.job.resume_from
        found = newest
        if step and newest and _repeats_last_rollback(request, Plan.load(newest.record)):
            log.info("This run has already rolled back to step %d with these settings", step)
        elif step:
            found = checkpoints.at(folder, step)
        if found and newest:
            return str(found.path), found.record, newest.record["settings"], False, newest.record.get("budget_minutes")
        _refuse_to_hide(request)
        folder.refuse_to_overwrite()
        found = _parents_checkpoint(parent) if parent else None
        return (str(found.path), found.record, found.record["settings"], True, None) if found else None

    if (chosen := group.on_root(choose)) is None:  # rank 0 verifies the files for all
        return None
    path, record = Path(chosen[0]), chosen[1]
    group.build(lambda: Checkpoint.open(path, verify=False))  # every rank must see it
    stored = StoredRun(Checkpoint(path, record), Plan.load(record), *chosen[2:])
    if parent and not stored.branch:
        raise UserError(f"{folder.path} holds a run that is no branch: give --branch-from a new --output-dir")
    # The parent may have been moved or deleted, so only another step shows that another branch is meant.
    if parent and stored.branch and (step := re.search(r"step-(\d+)$", parent)) and int(step[1]) != stored.branch.step:
        raise another_run(folder.path, f"--branch-from {stored.plan.output.branch_from}")
    return stored


def differences(before: Values, now: Values, *rules: OnResume) -> str:
    """In words, the settings with these rules that `now` changes. Empty if there are none."""

    def shown(value: Any) -> str:
        return "unset" if value in (None, []) else " ".join(map(str, value)) if isinstance(value, list) else str(value)

    changed = [name for name in settings_with(*rules) if name in before and before[name] != now[name]]
    changed = [name for name in changed if not (name in _READ_ONCE and has_moved(before[name], now[name]))]
    return "; ".join(f"{flag(name)} {shown(before[name])}, not {shown(now[name])}" for name in changed)


def has_moved(old: str | None, new: str | None) -> bool:
    """Whether `new` has the name of `old`, which is a path that no longer exists."""
    return bool(old and new and Path(old).name == Path(new).name and Path(old).is_absolute() and not Path(old).exists())


def another_run(folder: Path | str, what: str, hint: str = "") -> UserError:
    hint = hint or f"to continue it, use --config {RunFolder(Path(folder)).config}"
    return UserError(f"{folder} holds a run with {what}: {hint}; for a new run, choose another --output-dir")


def _refuse_to_hide(request: Request) -> None:
    """The name of a run's folder stands for that run's model, even where it is also a name on the hub."""
    for name in ("init_from", "teacher"):
        if (model := request.setting(name)) and Path(model).resolve() == request.output_dir.resolve():
            raise UserError(f"a run in {model} would hide {flag(name)} {model}: choose another --output-dir")


def _parents_checkpoint(name: str) -> Checkpoint:
    if (Path(name) / RECORD).exists():
        return Checkpoint.open(Path(name), verify=True)
    if not Path(name).is_dir() or not (newest := checkpoints.newest(RunFolder(Path(name)))):
        raise UserError(f"--branch-from {name} is neither a checkpoint (RUN/checkpoints/step-N) nor a run that has one")
    return newest


def _repeats_last_rollback(request: Request, plan: Plan) -> bool:
    """A requeued job repeats its command, and must not lose its progress by rolling back a second time."""
    last, asked, in_force = plan.history.rollback or {}, _tunable(request.values()), _tunable(plan.settings)
    is_same = (value in (last.get(name, in_force.get(name)), in_force.get(name)) for name, value in asked.items())
    return last.get("resume_from") == request.job.resume_from and all(is_same)


def _tunable(values: Values) -> Values:
    """Those that a rollback may change, the phases' own included."""
    found = only(values, *_TUNABLE)
    for number, phase in enumerate(values.get("phases", ()), 1):
        found |= {f"{name} of phase {number}": value for name, value in only(phase, *_TUNABLE).items()}
    return found


def _is_deleted(name: str | None, stored: str | None) -> bool:
    """Whether `name` is what the run was given, and is not on the disk. Either may be relative to any folder."""
    if not name or not stored or Path(name).expanduser().exists():
        return False
    now, then = (
        tuple(p for p in Path(os.path.normpath(each)).expanduser().parts if p != "..") for each in (name, stored)
    )
    shorter = min(len(now), len(then))
    return now[-shorter:] == then[-shorter:]
