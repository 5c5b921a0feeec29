"""What a resume may not change. The phases that have begun must stay as they were; later ones are free."""

import logging
from pathlib import Path

from pretrain.config.phases import Values, without
from pretrain.config.resume_rules import OnResume
from pretrain.config.settings import Settings
from pretrain.data.read.documents import READERS
from pretrain.data.read.folders import is_corpus
from pretrain.errors import UserError
from pretrain.plan.phase import Phase
from pretrain.plan.plan import Plan
from pretrain.plan.resume import StoredRun, another_run, differences, has_moved

log = logging.getLogger(__name__)


def check_first_phase(stored: StoredRun, first: Settings) -> None:
    """What can be refused before any data is read. The length of a batch ramp is not resolved yet."""
    before = without(stored.plan.first.values, "batch_ramp_steps", "batch_ramp_tokens")
    if changed := differences(before, first.model_dump(mode="json"), OnResume.FIXED):
        raise another_run(first.output_dir, changed)


def check_continues(stored: StoredRun, plan: Plan, resume_from: int | None) -> None:
    step, folder = stored.checkpoint.step, plan.output.output_dir
    may_tune, hint = resume_from or stored.is_parent, f"to change it from here on, add --resume-from {step}"
    _check_text(stored, plan)
    _check_teacher(stored.plan, plan)
    is_other_dropout = _check_model(stored.plan, plan)
    if plan.max_steps < step:
        raise UserError(f"--max-steps {plan.max_steps} is before step {step}, which the run has reached")
    is_changed = is_other_dropout
    for old in (each for each in stored.plan.phases if each.first_step < max(1, step)):
        where = f"phase {old.index + 1} of " if old.stated else ""
        new = _same_phase(stored, plan, old, where)
        if (changed := differences(old.values, new.values, OnResume.TUNABLE)) and not may_tune:
            changed = changed.replace("--warmup-steps", "a warmup (--warmup-steps or --warmup-proportion) of")
            raise another_run(folder, where + changed, hint)
        if changed := differences(old.values, new.values, OnResume.TUNABLE, OnResume.NOTED):
            log.log(logging.INFO if stored.is_parent else logging.WARNING, "the run so far had %s%s", where, changed)
            is_changed = True
    if is_other_dropout and not may_tune:
        raise another_run(folder, "another dropout in its --model", hint)
    if resume_from == step and not is_changed and plan.max_steps == stored.plan.max_steps:
        log.warning("this rollback changes no setting, so it repeats the same steps: a flag that is left out is kept")


def had_other_readers(stored: StoredRun, now: Values) -> bool:
    """Whether `now` names the run's own raw files, which other readers than today's have made into its documents."""
    before = stored.plan.first.values
    if stored.plan.identity.readers == READERS or differences(without(before, "data", "eval_data"), now, OnResume.DATA):
        return False
    old, new = before["data"] + before["eval_data"], now["data"] + now["eval_data"]
    has_raw_files = not all(is_corpus(Path(each)) for each in new)
    return (
        has_raw_files and len(old) == len(new) and all(a == b or has_moved(a, b) for a, b in zip(old, new, strict=True))
    )


def _check_text(stored: StoredRun, plan: Plan) -> None:
    before, now, folder = stored.plan.identity, plan.identity, plan.output.output_dir
    settings = stored.plan.first.values, plan.first.values
    if now.tokenizer != before.tokenizer:
        raise another_run(folder, f"another tokenizer ({differences(*settings, OnResume.TOKENIZER)})")
    if (now.data, now.eval_data) == (before.data, before.eval_data):
        return
    if not had_other_readers(stored, plan.first.values):
        changed = differences(*settings, OnResume.DATA) or "the files of --data or --eval-data have changed"
        raise another_run(folder, f"other data ({changed})")
    log.warning(
        "this run's files now give other samples than it began with, and the cache no longer has those. It goes on "
        "from its weights, optimizer and step with today's reading, so its held-out text may have been trained on"
    )


def _check_teacher(before: Plan, plan: Plan) -> None:
    if plan.identity.teacher == before.identity.teacher:
        return
    was, now, folder = before.objective.teacher, plan.objective.teacher, plan.output.output_dir
    if was == now:
        hint = "put the old one back, or name a copy of it with --teacher"
        raise another_run(folder, f"other weights than --teacher {was} now holds", hint)
    raise another_run(folder, f"--teacher {was or 'unset'}, not {now or 'unset'}")


def _check_model(before: Plan, plan: Plan) -> bool:
    """Returns whether its dropout differs, which a rollback may change."""
    old, new = without(before.identity.model, "bos_token_id", "eos_token_id"), plan.identity.model  # never read
    changed = [name for name, value in old.items() if new.get(name) != value]
    if name := next((name for name in changed if "dropout" not in name), None):
        raise another_run(plan.output.output_dir, f"another --model ({name} {old[name]}, not {new.get(name)})")
    return bool(changed)


def _same_phase(stored: StoredRun, plan: Plan, old: Phase, where: str) -> Phase:
    """The new plan's phase that stands for `old`, which has begun."""
    step, folder = stored.checkpoint.step, plan.output.output_dir
    new = plan.phases[old.index] if old.index < len(plan.phases) else None
    if new is None or new.first_step != old.first_step or min(new.end, step) != min(old.end, step):
        raise another_run(folder, f"{where}{old.steps} steps, which it has trained up to step {step}")
    if changed := differences(old.values, new.values, OnResume.FIXED):
        raise another_run(folder, where + changed)
    is_comparable = old.index and not had_other_readers(stored, plan.first.values)
    if is_comparable and plan.identity.phases[old.index] != stored.plan.identity.phases[old.index]:
        changed = differences(old.values, new.values, OnResume.DATA) or "its files have changed"
        raise another_run(folder, f"{where}other data ({changed})")
    return new
