"""A branch: a new run that goes on from another's checkpoint, with whatever settings it is not given."""

import glob
import logging
import os

from pretrain.config.resume_rules import OnResume
from pretrain.config.settings import LENGTHS, OF_A_PHASE, RAMP, SCHEDULE, Plan, Settings, overridden, settings_with
from pretrain.errors import UserError
from pretrain.plan.timeline import DECAY, BatchRamp, Timeline, progress_through

log = logging.getLogger(__name__)

_NOT_INHERITED = {"output_dir", "report_to", "branch_from"}
_NO_RAMP = BatchRamp(initial=1, final=1, steps=0)


def branch_settings(given: Settings, parent: Plan, step: int) -> Settings:
    """What cannot change within a phase, such as the data, changes in a new one that begins at the branch."""
    inherited = {
        name: value for name, value in parent.stored().items() if name not in _NOT_INHERITED and value is not None
    }
    asked, timeline = given.model_dump(mode="json", exclude_unset=True), Timeline(parent)
    if given.phases:
        del inherited["max_steps"]
        return Settings.model_validate(overridden(inherited, asked))

    last = timeline.phase(max(0, step - 1))
    into = step - last.first_step
    first = next(each for each in timeline.phases[last.index :: -1] if each.begins_schedule)
    schedule = first.settings.model_dump(mode="json", include={name for name in SCHEDULE if "warmup" not in name})
    in_force = last.settings.model_dump(mode="json") | schedule
    total, has_one_schedule = given.max_steps or parent.max_steps, first.index == 0
    by_phase = set(settings_with(OnResume.FIXED, OnResume.DATA)) & set(OF_A_PHASE)
    if parent.phases:
        by_phase = set(OF_A_PHASE) - set(settings_with(OnResume.FREE)) - set(SCHEDULE * has_one_schedule)
    if any(
        os.path.isabs(each) and not os.path.exists(each) and not glob.glob(each, recursive=True) for each in parent.data
    ):
        by_phase -= {"data"}  # it says where the parent's data has moved to, which the fingerprints then confirm
    changed = {name: asked.pop(name) for name in by_phase & asked.keys()}
    changed = {name: value for name, value in changed.items() if value != in_force[name]}
    ramp = _NO_RAMP if changed.keys() & {"global_batch_size", *RAMP} else last.ramp.after(into)
    share = _added_share(timeline, step, total, ramp if changed or parent.phases else None)
    if (decay := _decay(given, first.settings, parent.max_steps, step, share, has_one_schedule)) is not None:
        if has_one_schedule and changed.keys() & RAMP:
            raise UserError("this branch begins a batch ramp of its own, so give its decay with --decay-proportion")
        (asked if has_one_schedule else changed)["decay_proportion"] = decay
    if changed or (parent.phases and asked.keys() & {*LENGTHS, *SCHEDULE}):
        if given.epochs or given.max_tokens or given.budget_minutes:
            raise UserError("this branch adds a phase, so give the length of the whole run with --max-steps")
        if total <= step:
            raise UserError(f"--max-steps {total} counts from the start of the run, and the branch is at step {step}")
        if not given.max_steps and last.end < total:
            log.warning(
                "the branch leaves out its parent's phases after phase %d, but keeps their steps", last.index + 1
            )
        past = [*(parent.phases[: last.index + 1] or [{}])]
        own = {name: value for name, value in past[-1].items() if name not in (*SCHEDULE, *RAMP, "final_mask_rate")}
        own = {name: value for name, value in own.items() if name != "data_weights" or "data" not in changed}
        if "final_mask_rate" in last.stated and "mask_rate" not in changed:  # the ramp goes on from where it is
            own |= {"mask_rate": timeline.mask_rate(max(0, step - 1)), "final_mask_rate": last.settings.final_mask_rate}
        if ramp.steps:
            own |= {"initial_batch_size": ramp.initial, "batch_ramp_steps": ramp.steps}
        past[-1] = past[-1] | {"max_steps": into}
        past[0] = overridden(past[0], {name: asked[name] for name in SCHEDULE if name in asked})
        if changed.keys() & SCHEDULE:
            own |= schedule
        asked["phases"] = [*past, overridden(own, changed | {"max_steps": total - step})]
        asked.pop("max_steps", None)
    if asked.get("phases") or parent.phases:
        del inherited["max_steps"]
    return Settings.model_validate(overridden(inherited, asked))


def _added_share(timeline: Timeline, step: int, total: int, ramp: BatchRamp | None) -> float:
    """The part of the whole run that follows `step`, as a schedule counts it. `ramp` is that of an added phase."""
    done = progress_through(timeline.phases, step)
    steps = max(1, total - step)
    whole = done + ramp.progress(steps) if ramp else timeline.phases[0].ramp.progress(step + steps)
    return (whole - done) / whole


def _decay(
    given: Settings, in_force: Settings, planned: int, step: int, share: float, has_one_schedule: bool
) -> float | None:
    """wsd's share, so that the rate does not fall off a cliff at the branch. A later schedule is begun anew there."""
    total, was_wsd = given.max_steps or planned, in_force.lr_schedule == "wsd"
    if "decay_proportion" in given.model_fields_set:
        return None
    if given.lr_schedule == "wsd":
        if given.epochs or given.max_tokens or given.budget_minutes:
            raise UserError("a decay spans the steps that the branch adds: give --max-steps, or --decay-proportion")
        if total > step and (total != planned or not was_wsd):
            return share if has_one_schedule else 1.0
    elif was_wsd and has_one_schedule and step < total < planned and "lr_schedule" not in given.model_fields_set:
        return min(share, DECAY if in_force.decay_proportion is None else in_force.decay_proportion)
    return None
