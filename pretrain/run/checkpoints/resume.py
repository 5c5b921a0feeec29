"""Whether a command continues the run in its folder, and from which checkpoint."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pretrain.config.resume_rules import OnResume
from pretrain.config.settings import Plan, Settings, flag, settings_with
from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.plan.branch import branch_settings
from pretrain.plan.timeline import Timeline
from pretrain.run.checkpoints import retention
from pretrain.run.checkpoints.checkpoint import RECORD, Checkpoint
from pretrain.run.state import Branch, Identity, RunState
from pretrain.store.run_folder import RunFolder

log = logging.getLogger(__name__)


def find(folder: RunFolder, settings: Settings) -> Checkpoint | None:
    """The checkpoint to continue from. Changes nothing on the disk."""
    folder.read_status()
    latest = retention.newest(folder)
    if settings.resume_from is None:
        if latest is None:
            folder.refuse_to_overwrite()
        return latest
    if latest is not None and _repeats_last_rollback(settings, latest.state):
        log.info("This run has already rolled back to step %d with these settings", settings.resume_from)
        return latest
    return retention.at(folder, settings.resume_from)


def agree_on_checkpoint(folder: RunFolder, settings: Settings, group: Group) -> Checkpoint | None:
    """Collective. Rank 0 verifies the files for all. A branch with no checkpoint of its own takes its parent's."""

    def choose() -> tuple[str, bool] | None:
        if found := find(folder, settings):
            return str(found.path), False
        return (str(_branch_point(settings.branch_from).path), True) if settings.branch_from else None

    if (chosen := group.on_root(choose)) is None:
        return None
    checkpoint = group.build(lambda: Checkpoint.open(Path(chosen[0]), verify=False))
    if chosen[1]:
        branch = Branch(step=checkpoint.step, settings=checkpoint.state.settings)
        anew = dict.fromkeys(["records", "unfinished_row", "rollback", "best_eval_loss", "budget", "unusable"])
        return replace(checkpoint, state=checkpoint.state.model_copy(update=anew | {"branch": branch}))
    name, state = settings.branch_from, checkpoint.state
    if name and not state.branch:
        raise UserError(f"{folder.path} holds a run that is no branch: give --branch-from a new --output-dir")
    # The parent may have been moved or deleted, so only another step shows that another branch is meant.
    if name and state.branch and (step := re.search(r"step-(\d+)$", name)) and int(step[1]) != state.branch.step:
        raise _refusal(settings, f"--branch-from {state.settings.branch_from}")
    return checkpoint


def _branch_point(name: str) -> Checkpoint:
    if (Path(name) / RECORD).exists():
        return Checkpoint.open(Path(name), verify=True)
    if not Path(name).is_dir() or not (newest := retention.newest(RunFolder(Path(name)))):
        raise UserError(f"--branch-from {name} is neither a checkpoint (RUN/checkpoints/step-N) nor a run that has one")
    return newest


def carried_over(given: Settings, earlier: RunState | None) -> Settings:
    """A run keeps the conventions that it began with, and a branch all of its parent's settings."""
    if earlier and earlier.branch and given.branch_from:
        return branch_settings(given, earlier.branch.settings, earlier.branch.step)
    if earlier is None or "conventions" in given.model_fields_set:
        return given
    return Settings.model_validate(given.model_dump(exclude_unset=True) | {"conventions": earlier.settings.conventions})


def rollback_of(given: Settings) -> dict[str, Any] | None:
    """What identifies a request to roll back, from the settings as the user gave them."""
    tunable = settings_with(OnResume.TUNABLE)
    request = given.model_dump(mode="json", include={"resume_from", "precision", *tunable})
    for index in range(len(given.phases)):
        own = given.in_phase(index).model_dump(mode="json", include=given.phases[index].keys() & tunable)
        request |= {f"{name} of phase {index + 1}": value for name, value in own.items()}
    return request if given.resume_from else None


def _repeats_last_rollback(given: Settings, state: RunState) -> bool:
    """A requeued job repeats its command, and must not lose its progress by rolling back a second time."""
    request, last, in_force = rollback_of(given) or {}, state.rollback or {}, state.settings.stored()
    for number, phase in enumerate(state.settings.phases, 1):
        in_force |= {f"{name} of phase {number}": value for name, value in phase.items()}
    return all(value in (last.get(name, in_force.get(name)), in_force.get(name)) for name, value in request.items())


def check_settings(before: Plan, settings: Settings, objective: str) -> None:
    """What can be refused before any data is read. `settings` are the first phase's."""
    now = settings.model_dump(mode="json") | {"objective": objective}
    if settings.init_from and str(Path(settings.init_from).expanduser().absolute()) == before.init_from:
        now["init_from"] = before.init_from  # it has been deleted since
    now |= before.in_phase(0).model_dump(include={"batch_ramp_steps", "batch_ramp_tokens"})  # not yet settled
    if changed := _changes(before.in_phase(0), now, OnResume.FIXED):
        raise _refusal(settings, changed)


def check_contents(state: RunState, timeline: Timeline, identity: Identity) -> None:
    """The phases that have begun must stay what they were. Later ones may change, and more may be added."""
    plan, before = timeline.plan, state.identity
    changes = partial(_changes, state.settings.in_phase(0), plan.in_phase(0).model_dump(mode="json"))
    if identity.tokenizer != before.tokenizer:
        if changed := changes(OnResume.TOKENIZER):
            raise _refusal(plan, f"another tokenizer ({changed})")
        if plan.tokenizer:
            raise _refusal(plan, f"another tokenizer than --tokenizer {plan.tokenizer} now holds")
    if (identity.data, identity.eval_data, identity.tokenizer) != (before.data, before.eval_data, before.tokenizer):
        changed = changes(OnResume.DATA) or "the files of --data or --eval-data have changed"
        raise _refusal(plan, f"other data ({changed})")
    if identity.teacher != before.teacher:
        was, is_changed = state.settings.teacher, plan.teacher == state.settings.teacher
        what = f"--teacher {was or 'unset'}, not {plan.teacher or 'unset'}"
        hint = "put the old one back, or name a copy of it with --teacher" * is_changed
        raise _refusal(plan, f"other weights than --teacher {was} now holds" if is_changed else what, hint)
    model_changes = [name for name, value in before.model.items() if identity.model.get(name) != value]
    for name in model_changes:
        if "dropout" not in name and name not in ("bos_token_id", "eos_token_id"):  # training does not read these
            raise _refusal(plan, f"another --model ({name} {before.model[name]}, not {identity.model.get(name)})")
    if plan.max_steps < state.step:
        raise UserError(f"--max-steps {plan.max_steps} is before step {state.step}, which the run has reached")

    is_branching = state.branch is not None and state.records is None
    may_tune, hint = plan.resume_from or is_branching, f"to change it from here on, add --resume-from {state.step}"
    for old in (each for each in Timeline(state.settings).phases if each.first_step < max(1, state.step)):
        where = f"phase {old.index + 1} of " if state.settings.phases else ""
        new = timeline.phases[old.index] if old.index < len(timeline.phases) else None
        if new is None or new.first_step != old.first_step or min(new.end, state.step) != min(old.end, state.step):
            raise _refusal(plan, f"{where}{old.steps} steps, which it has trained up to step {state.step}")
        changes = partial(_changes, old.settings, new.settings.model_dump(mode="json"))
        if changed := changes(OnResume.FIXED):
            raise _refusal(plan, where + changed)
        if old.index and identity.phases[old.index] != before.phases[old.index]:
            raise _refusal(plan, f"{where}other data ({changes(OnResume.DATA) or 'its files have changed'})")
        if (changed := changes(OnResume.TUNABLE)) and not may_tune:
            changed = changed.replace("--warmup-steps", "a warmup (--warmup-steps or --warmup-proportion) of")
            raise _refusal(plan, where + changed, hint)
        if changed := changes(OnResume.TUNABLE, OnResume.NOTED):
            log.log(logging.INFO if is_branching else logging.WARNING, "the run so far had %s%s", where, changed)
    if any("dropout" in name for name in model_changes) and not may_tune:
        raise _refusal(plan, "another dropout in its --model", hint)


def _changes(plan: Settings, now: Mapping[str, Any], *rules: OnResume) -> str:
    def shown(value: Any) -> str:
        return "unset" if value in (None, []) else " ".join(map(str, value)) if isinstance(value, list) else str(value)

    before = plan.model_dump(mode="json")
    changed = [name for name in settings_with(*rules) if before[name] != now[name]]
    return "; ".join(f"{flag(name)} {shown(before[name])}, not {shown(now[name])}" for name in changed)


def _refusal(settings: Settings, what: str, hint: str = "") -> UserError:
    hint = hint or f"to continue it, use --config {RunFolder(settings.output_dir).config}"
    return UserError(
        f"{settings.output_dir} holds a run with {what}: {hint}; for a new run, choose another --output-dir"
    )
