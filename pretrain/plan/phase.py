"""One phase of a plan, with every value resolved."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from pydantic import BaseModel

from pretrain.config.data import DataSettings
from pretrain.config.model import RotarySettings
from pretrain.config.phases import Values, phases_of
from pretrain.config.settings import SCHEDULE, BatchSettings, MixingSettings, OptimizerSettings
from pretrain.optim.schedules import Shape
from pretrain.plan.batch_ramp import BatchRamp

S = TypeVar("S", bound=BaseModel)


class Schedule(BaseModel, frozen=True):
    learning_rate: float
    lr_schedule: Shape
    warmup_steps: float
    lr_power: float
    decay_proportion: float
    decay_shape: Literal["linear", "1-sqrt"]
    final_lr_ratio: float


@dataclass(frozen=True)
class Phase:
    index: int
    first_step: int
    steps: int
    first_sample: int
    data: DataSettings  # its text, objective, length and masks
    mixing: MixingSettings
    batch: BatchSettings
    ramp: BatchRamp
    schedule: Schedule | None  # None carries on the schedule that is in force, which then spans both phases
    optimizer: OptimizerSettings
    rotary: RotarySettings
    values: Values  # all of the above under the names of the flags, for comparing two phases
    stated: frozenset[str]  # the names that it does not inherit from the run

    @property
    def end(self) -> int:
        return self.first_step + self.steps

    def samples(self, step: int) -> tuple[int, int]:
        """The position in the run of this step's first sample, and how many it has."""
        return self.first_sample + self.ramp.samples(step - self.first_step), self.ramp.size(step - self.first_step)


def lay_out(settings: Values, lengths: Sequence[int] = ()) -> tuple[Phase, ...]:
    """The phases of a run's resolved settings. `lengths` stand in for those of the first ones."""
    phases, step, sample = [], 0, 0
    stated: list[Values] = settings["phases"] or [{}]
    for index, (flags, own) in enumerate(zip(phases_of(settings), stated, strict=True)):
        has_schedule = index == 0 or bool(own.keys() & SCHEDULE)
        values: Values = flags.model_dump(mode="json") | dict.fromkeys(() if has_schedule else SCHEDULE)
        phase = Phase(
            index=index,
            first_step=step,
            steps=lengths[index] if index < len(lengths) else values["max_steps"],
            first_sample=sample,
            data=section(DataSettings, values),
            mixing=section(MixingSettings, values),
            batch=section(BatchSettings, values),
            ramp=BatchRamp.of(flags, flags.batch_ramp_steps),
            schedule=section(Schedule, values) if has_schedule else None,
            optimizer=section(OptimizerSettings, values),
            rotary=section(RotarySettings, values),
            values=values,
            stated=frozenset(own),
        )
        phases.append(phase)
        step, sample = phase.end, sample + phase.ramp.samples(phase.steps)
    return tuple(phases)


def section(kind: type[S], values: Mapping[str, Any]) -> S:
    """Every field must be among the values, so that no default can enter a plan."""
    return kind.model_validate({name: values[name] for name in kind.model_fields})


def phase_at(phases: Sequence[Phase], step: int) -> Phase:
    """That of the step which follows `step` finished ones."""
    return next((each for each in phases if step < each.end), phases[-1])


def under_one_schedule(phases: Sequence[Phase], step: int) -> tuple[Schedule, Sequence[Phase]]:
    """The schedule that is in force after `step` steps, and the phases that it spans."""
    current = phase_at(phases, step).index
    first, schedule = next((each.index, each.schedule) for each in phases[current::-1] if each.schedule)
    end = next((each.index for each in phases[current + 1 :] if each.schedule), len(phases))
    return schedule, phases[first:end]


def progress_through(phases: Sequence[Phase], step: float) -> float:
    """How far these phases have advanced a schedule by this step of the run."""
    return sum(each.ramp.progress(min(step - each.first_step, each.steps)) for each in phases if step > each.first_step)


def mask_rate_at(phases: Sequence[Phase], step: int) -> float:
    """A change of the rate spans the phase that states it, or else the run."""
    phase = phase_at(phases, step)
    rate, final = phase.data.mask_rate, phase.mixing.final_mask_rate
    first, end = (phase.first_step, phase.end) if "final_mask_rate" in phase.stated else (0, phases[-1].end)
    return rate if final is None else rate + (final - rate) * min(1, (step - first) / max(1, end - first - 1))
