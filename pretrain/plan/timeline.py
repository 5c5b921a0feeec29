"""A plan laid out in steps. All here is a pure function of the plan and the step's number."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from pretrain.config.settings import SCHEDULE, Plan, Settings
from pretrain.optim.schedules import WarmupSchedule

DECAY = 0.2  # the share of its steps over which wsd decays, by default


@dataclass(frozen=True)
class BatchRamp:
    """The batch moves in a straight line from `initial` to `final` samples over `steps` steps."""

    initial: int
    final: int
    steps: int

    @classmethod
    def of(cls, settings: Settings) -> Self:
        final = settings.global_batch_size
        return cls(settings.initial_batch_size or final, final, settings.batch_ramp_steps or 0)

    def samples(self, steps: int) -> int:
        """In the first so many steps."""
        ramped = min(steps, self.steps)
        extra = (self.final - self.initial) * ramped * (ramped - 1) // (2 * self.steps) if ramped else 0
        return self.initial * ramped + extra + self.final * (steps - ramped)

    def after(self, steps: int) -> Self:
        """What is left of the ramp, from the batch that follows so many steps."""
        return type(self)(self.samples(steps + 1) - self.samples(steps), self.final, max(0, self.steps - steps))

    def steps_for(self, samples: float) -> float:
        """The inverse, with a fraction of a step."""
        whole = bisect.bisect_right(range(10**16), samples, key=self.samples) - 1
        return whole + (samples - self.samples(whole)) / (self.samples(whole + 1) - self.samples(whole))

    def progress(self, steps: float) -> float:
        """In steps of the final size. A schedule advances by this, and so in proportion to the tokens."""
        whole = int(steps)
        if self.initial == self.final:
            return steps
        return (self.samples(whole) + (steps - whole) * (self.samples(whole + 1) - self.samples(whole))) / self.final


@dataclass(frozen=True)
class Phase:
    index: int
    settings: Settings  # its own, over the run's; those of its schedule are in `Timeline.schedule`
    stated: frozenset[str]
    first_step: int
    steps: int
    first_sample: int

    @property
    def end(self) -> int:
        return self.first_step + self.steps

    @cached_property
    def ramp(self) -> BatchRamp:
        return BatchRamp.of(self.settings)

    @property
    def begins_schedule(self) -> bool:
        """A phase that says nothing of the learning rate carries on the schedule that is in force."""
        return self.index == 0 or not self.stated.isdisjoint(SCHEDULE)

    def samples(self, step: int) -> tuple[int, int]:
        """The position in the run of this step's first sample, and how many it has."""
        before = self.ramp.samples(step - self.first_step)
        return self.first_sample + before, self.ramp.samples(step - self.first_step + 1) - before


class Timeline:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._settings = [plan.in_phase(index) for index in range(len(plan.phases) or 1)]
        self.phases = self._laid_out([each.max_steps or 0 for each in self._settings])
        self._earlier: list[tuple[int, list[Phase]]] = []
        for entry in plan.earlier_lengths:
            until, lengths = int(entry.partition(":")[0]), [*map(int, entry.partition(":")[2].split(","))]
            self._earlier.append(
                (until, self._laid_out(lengths + [each.steps for each in self.phases[len(lengths) :]]))
            )
        self.revisions = [until for until, _ in self._earlier]  # the steps at which a budget changed the lengths

    def phase(self, step: int) -> Phase:
        """Of the step that follows `step` finished ones."""
        return _containing(self.phases, step)

    def schedule(self, step: int) -> tuple[int, Callable[[int], float]]:
        """The step at which the schedule in force began, and the rate as a function of the updates since."""
        phases = self._as_planned_at(step)
        current = _containing(phases, step).index
        first = next(each for each in phases[current::-1] if each.begins_schedule)
        end = next((each.index for each in phases[current + 1 :] if each.begins_schedule), len(phases))

        def progress(steps: float) -> float:
            return progress_through(phases[first.index : end], steps + first.first_step)

        own, total = first.settings, phases[end - 1].end - first.first_step
        warmup = own.warmup_steps or 0
        schedule = WarmupSchedule(
            own.lr_schedule,
            own.learning_rate or 0,
            progress(total),
            progress(warmup) if warmup <= total else progress(total) + warmup - total,
            power=own.lr_power,
            decay_proportion=DECAY if own.decay_proportion is None else own.decay_proportion,
            decay_shape=own.decay_shape,
            final_ratio=own.final_lr_ratio,
        )
        return first.first_step, lambda updates: schedule(progress(updates))

    def mask_rate(self, step: int) -> float:
        phases = self._as_planned_at(step)
        phase = _containing(phases, step)
        rate, final = phase.settings.mask_rate, phase.settings.final_mask_rate
        first, end = (phase.first_step, phase.end) if "final_mask_rate" in phase.stated else (0, phases[-1].end)
        return rate if final is None else rate + (final - rate) * min(1, (step - first) / max(1, end - first - 1))

    def _as_planned_at(self, step: int) -> list[Phase]:
        return next((phases for until, phases in self._earlier if step < until), self.phases)

    def _laid_out(self, lengths: Sequence[int]) -> list[Phase]:
        phases, step, sample = [], 0, 0
        for index, (settings, steps) in enumerate(zip(self._settings, lengths, strict=False)):
            stated = frozenset(self.plan.phases[index] if self.plan.phases else ())
            phases.append(Phase(index, settings, stated, step, steps, sample))
            step, sample = step + steps, sample + phases[-1].ramp.samples(steps)
        return phases


def progress_through(phases: Sequence[Phase], step: float) -> float:
    """How far these phases have advanced a schedule by this step of the run."""
    return sum(each.ramp.progress(min(step - each.first_step, each.steps)) for each in phases if step > each.first_step)


def _containing(phases: Sequence[Phase], step: int) -> Phase:
    return next((each for each in phases if step < each.end), phases[-1])
