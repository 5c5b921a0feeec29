"""A branch: a new run that goes on from another's checkpoint. Its flags become phases after those of its parent."""

import glob
import logging
import os

from pretrain.config.phases import OF_A_PHASE, Values, only, overridden, without
from pretrain.config.resume_rules import OnResume
from pretrain.config.settings import LENGTHS, RAMP, SCHEDULE, settings_with
from pretrain.errors import UserError
from pretrain.plan.batch_ramp import BatchRamp
from pretrain.plan.phase import lay_out, mask_rate_at, phase_at, progress_through, under_one_schedule
from pretrain.plan.plan import Branch

log = logging.getLogger(__name__)

_NO_RAMP = BatchRamp(initial=1, final=1, steps=0)
_NOT_IN_STEPS = set(LENGTHS) - {"max_steps"}


class BranchPoint:
    """The parent's phases, as they stand at the step of the branch."""

    def __init__(self, branch: Branch) -> None:
        self._step, self._parent = branch.step, branch.settings
        self._phases = lay_out(branch.settings)
        self._last = phase_at(self._phases, max(0, branch.step - 1))
        self._schedule, spanned = under_one_schedule(self._phases, max(0, branch.step - 1))
        self._has_one_schedule = spanned[0].index == 0

    def values(self, given: Values) -> Values:
        """What a branch's flags ask of the whole run. A value that is fixed within a phase changes in a new one."""
        if given.get("phases"):
            return given
        in_a_phase = self._settings_of_a_phase()
        in_force = self._last.values | self._schedule.model_dump(exclude={"warmup_steps"})
        changed = {name: value for name, value in only(given, *in_a_phase).items() if value != in_force[name]}
        asked, has_phases = without(given, *in_a_phase), bool(self._parent["phases"])

        is_new_batch = changed.keys() & {"global_batch_size", *RAMP}
        ramp = _NO_RAMP if is_new_batch else self._last.ramp.after(self._step - self._last.first_step)
        if (decay := self._decay(given, ramp if changed or has_phases else None)) is not None:
            if self._has_one_schedule and changed.keys() & RAMP:
                raise UserError("this branch begins a batch ramp of its own, so give its decay with --decay-proportion")
            (asked if self._has_one_schedule else changed)["decay_proportion"] = decay
        if not changed and not (has_phases and asked.keys() & {*LENGTHS, *SCHEDULE}):
            return asked
        added = overridden(self._carried_on(changed, ramp), changed | {"max_steps": self._added_steps(given)})
        return without(asked, "max_steps") | {"phases": [*self._past_phases(asked), added]}

    def _settings_of_a_phase(self) -> set[str]:
        """Those whose change begins a new phase."""
        names = set(OF_A_PHASE) & set(settings_with(OnResume.FIXED, OnResume.DATA))
        if self._parent["phases"]:
            names = set(OF_A_PHASE) - set(settings_with(OnResume.FREE)) - set(SCHEDULE * self._has_one_schedule)
        # --data may only say where the parent's data has moved to, which the fingerprints then confirm.
        return names - {"data"} if any(map(_is_missing, self._parent["data"])) else names

    def _total(self, given: Values) -> int:
        return int(given.get("max_steps") or self._phases[-1].end)

    def _decay(self, given: Values, ramp: BatchRamp | None) -> float | None:
        """wsd's share, so that the rate does not drop at once at the branch. `ramp` is that of an added phase."""
        total, planned, was_wsd = self._total(given), self._phases[-1].end, self._schedule.lr_schedule == "wsd"
        if "decay_proportion" in given:
            return None
        done, steps = progress_through(self._phases, self._step), max(1, total - self._step)
        whole = done + ramp.progress(steps) if ramp else self._phases[0].ramp.progress(self._step + steps)
        share = (whole - done) / whole  # of the run, as a schedule counts it, that follows the branch
        if given.get("lr_schedule") == "wsd":
            if given.keys() & _NOT_IN_STEPS:
                raise UserError("a decay spans the steps that the branch adds: give --max-steps, or --decay-proportion")
            if total > self._step and (total != planned or not was_wsd):
                return share if self._has_one_schedule else 1.0  # a later schedule begins anew at the branch
        elif was_wsd and self._has_one_schedule and self._step < total < planned and "lr_schedule" not in given:
            return min(share, self._schedule.decay_proportion)
        return None

    def _added_steps(self, given: Values) -> int:
        if given.keys() & _NOT_IN_STEPS:
            raise UserError("this branch adds a phase, so give the length of the whole run with --max-steps")
        if (total := self._total(given)) <= self._step:
            raise UserError(
                f"--max-steps {total} counts from the start of the run, and the branch is at step {self._step}"
            )
        if "max_steps" not in given and self._last.end < total:
            number = self._last.index + 1
            log.warning("the branch leaves out its parent's phases after phase %d, but keeps their steps", number)
        return total - self._step

    def _past_phases(self, asked: Values) -> list[Values]:
        """Up to the branch. A change to the run's only schedule must reach the first phase's own values too."""
        past = list(self._parent["phases"][: self._last.index + 1] or [{}])
        past[-1] = past[-1] | {"max_steps": self._step - self._last.first_step}
        past[0] = overridden(past[0], only(asked, *SCHEDULE))
        return past

    def _carried_on(self, changed: Values, ramp: BatchRamp) -> Values:
        """The values with which an added phase continues the one that it cuts short."""
        last = self._last
        own = without(only(last.values, *last.stated), *SCHEDULE, *RAMP, "final_mask_rate")
        if "data" in changed:
            own = without(own, "data_weights")
        if "final_mask_rate" in last.stated and "mask_rate" not in changed:
            rate = mask_rate_at(self._phases, max(0, self._step - 1))
            own |= {"mask_rate": rate, "final_mask_rate": last.mixing.final_mask_rate}
        if ramp.steps:
            own |= {"initial_batch_size": ramp.initial, "batch_ramp_steps": ramp.steps}
        if changed.keys() & SCHEDULE:
            own |= self._schedule.model_dump(exclude={"warmup_steps"})
        return own


def _is_missing(argument: str) -> bool:
    return os.path.isabs(argument) and not os.path.exists(argument) and not glob.glob(argument, recursive=True)
