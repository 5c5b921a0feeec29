"""The plan: settings that were left open, settled from the model and the data."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from pretrain.config.settings import RAMP, SCHEDULE, Plan, Settings, overridden
from pretrain.errors import UserError
from pretrain.model import ModelConfig
from pretrain.optim.schedules import rate_for_width
from pretrain.plan.timeline import BatchRamp, Timeline
from pretrain.run.state import RunState

_STEPS, _MOST_STEPS = 400, 10**10
_WARMUP = 0.1


def make_plan(
    settings: Settings,
    objectives: Sequence[str],
    config: ModelConfig,
    samples_per_epoch: Sequence[int],
    earlier: RunState | None,
    budget_steps: int | None = None,
) -> Plan:
    """`objectives` and `samples_per_epoch` have an entry for each phase. `budget_steps` is what a budget buys."""
    phases = [settings.in_phase(index) for index in range(len(objectives))]
    natural = [_natural_length(each, samples) for each, samples in zip(phases, samples_per_epoch, strict=True)]
    lengths, at_first = _lengths(settings, phases, [steps for steps, _ in natural], earlier, budget_steps)
    factor = sum(at_first) / sum(steps for steps, _ in natural)
    stated = settings.phases or ({},)
    first_span = sum(lengths[: next((i for i, own in enumerate(stated) if i and own.keys() & SCHEDULE), None)])

    settled = []
    for index, (phase, own, steps, (_, ramp_steps)) in enumerate(zip(phases, stated, lengths, natural, strict=True)):
        # What a phase says in steps or tokens is scaled with it. What the run says is meant as it stands.
        ramp_steps = ramp_steps and max(1, round(ramp_steps * (factor if own.keys() & RAMP else 1)))
        if earlier and not (phase.batch_ramp_steps or phase.batch_ramp_tokens) and index < _phases_of(earlier):
            ramp_steps = earlier.settings.in_phase(index).batch_ramp_steps if phase.initial_batch_size else None
        elif phase.initial_batch_size and not ramp_steps:
            ramp_steps = steps
        values: dict[str, Any] = {"max_steps": steps}
        values |= {"initial_batch_size": phase.initial_batch_size, "batch_ramp_steps": ramp_steps} if ramp_steps else {}
        has_warmup = any(name.startswith("warmup_") for name in own)
        if index == 0 or has_warmup:
            basis = at_first[index] if has_warmup else earlier.warmup_basis if earlier else first_span
            values["warmup_steps"] = _warmup(phase, ramp_steps, basis, factor if has_warmup else 1)
        elif own.keys() & SCHEDULE:
            values["warmup_steps"] = 0.0
        settled.append(values | ({"objective": objectives[index]} if "objective" in own else {}))

    defaults = {
        "model": None if settings.init_from else "tiny",
        "learning_rate": usual_learning_rate(settings, config),
        "precision": "fp32" if settings.engine == "onnxruntime" else "fp16",
        "eval_every": max(100, sum(lengths) // 20),
    }
    whole = overridden(defaults | settings.model_dump(exclude_none=True), settled[0] | {"max_steps": sum(lengths)})
    whole["objective"] = next(
        (each for each, own in zip(objectives, stated, strict=True) if "objective" not in own), objectives[0]
    )
    whole["init_from"] = (earlier.settings if earlier else settings).init_from
    whole["earlier_lengths"] = settings.earlier_lengths or (earlier.settings.earlier_lengths if earlier else ())
    for names in (SCHEDULE, RAMP):  # the first phase's, unless they are its own, stay the run's, where flags reach them
        if not stated[0].keys() & names:
            settled[0] = {name: value for name, value in settled[0].items() if name not in names}
    whole["phases"] = [
        overridden(phase.model_dump(mode="json", include=set(own)), values)
        for phase, own, values in zip(phases, settings.phases, settled, strict=False)
    ]
    return Plan.model_validate(whole)


def with_lengths(plan: Plan, lengths: Sequence[int], step: int) -> Plan:
    """A plan whose phases have these lengths from `step` on, and that records what they were until then."""
    before = ",".join(str(each["max_steps"]) for each in plan.phases or [{"max_steps": plan.max_steps}])
    phases = [own | {"max_steps": steps} for own, steps in zip(plan.phases, lengths, strict=False)]
    earlier = (*plan.earlier_lengths, f"{step}:{before}")
    return Plan.model_validate(
        plan.model_dump() | {"max_steps": sum(lengths), "phases": phases, "earlier_lengths": earlier}
    )


def usual_learning_rate(settings: Settings, config: ModelConfig) -> float:
    at_128, power = (3e-3, 1.0) if settings.optimizer == "muon" else (2e-3, 1.285)
    # These have much of their learning ahead. With a new tokenizer, the whole rate has been measured only for Muon.
    is_remade = settings.resize or (settings.new_tokenizer and settings.optimizer == "muon")
    return rate_for_width(at_128 / (4 if settings.init_from and not is_remade else 1), config.hidden_size, power)


def _natural_length(phase: Settings, samples_per_epoch: int) -> tuple[int, int | None]:
    """The steps that a phase asks for, and those of its batch ramp where it says."""
    initial, final, ramp_steps = (
        phase.initial_batch_size or phase.global_batch_size,
        phase.global_batch_size,
        phase.batch_ramp_steps,
    )
    if phase.batch_ramp_tokens:
        ramp_steps = max(1, round(2 * phase.batch_ramp_tokens / phase.max_seq_length / (initial + final)))
    samples = (phase.max_tokens or 0) / phase.max_seq_length or (phase.epochs or 0) * samples_per_epoch
    if not samples:
        return phase.max_steps or _STEPS, ramp_steps
    if ramp_steps:
        return math.ceil(BatchRamp(initial, final, ramp_steps).steps_for(samples)), ramp_steps
    return math.ceil(2 * samples / (initial + final)), None


def _lengths(
    settings: Settings,
    phases: Sequence[Settings],
    natural: list[int],
    earlier: RunState | None,
    budget_steps: int | None,
) -> tuple[list[int], list[int]]:
    """The steps of each phase, now and as the run's own length first scaled them. Warmups and ramps keep to those."""
    total = budget_steps or (settings.max_steps if settings.phases else None)
    if settings.phases and settings.max_tokens:
        tokens = sum(
            steps * each.global_batch_size * each.max_seq_length for steps, each in zip(natural, phases, strict=True)
        )
        total = math.ceil(sum(natural) * settings.max_tokens / tokens)
    if earlier and (total or settings.budget_minutes) and _phases_of(earlier) == len(natural):
        # The phases keep the lengths that they had, and a new total moves the end of the last.
        lengths = [each.steps for each in Timeline(earlier.settings).phases]
        is_scaled = lengths != natural  # a run's config.yaml says everything as it is meant
        at_first = shared_out(earlier.first_total, natural) if earlier.first_total and is_scaled else natural
        lengths[-1] += (total or sum(lengths)) - sum(lengths)
        if lengths[-1] < 1:
            raise UserError(f"a length of {total} steps ends before the run's last phase begins")
        return lengths, at_first
    if not total:
        if sum(natural) > _MOST_STEPS:
            raise UserError(
                f"this plan has {sum(natural):,} steps, over the limit of {_MOST_STEPS:,}: raise --global-batch-size"
            )
        return natural, natural
    if total < len(natural):
        raise UserError(f"{total} steps are too few for {len(natural)} phases")
    lengths = shared_out(total, natural)
    return lengths, lengths


def shared_out(total: int, shares: Sequence[float]) -> list[int]:
    """Whole numbers of at least 1, in these proportions."""
    ends = [0]
    for number, part in enumerate(accumulate(shares), 1):
        ends.append(min(max(round(total * part / sum(shares)), ends[-1] + 1), total - len(shares) + number))
    return [end - start for start, end in pairwise(ends)]


def _warmup(phase: Settings, ramp_steps: int | None, basis: int, factor: float) -> float:
    if phase.warmup_tokens is not None:
        ramp = BatchRamp(phase.initial_batch_size or phase.global_batch_size, phase.global_batch_size, ramp_steps or 0)
        return round(ramp.steps_for(factor * phase.warmup_tokens / phase.max_seq_length), 6)
    if phase.warmup_steps is not None:
        return phase.warmup_steps * factor
    return round((_WARMUP if phase.warmup_proportion is None else phase.warmup_proportion) * basis, 6)


def _phases_of(state: RunState) -> int:
    return len(state.settings.phases) or 1


def first_lengths(timeline: Timeline) -> dict[str, int]:
    """What a run's state remembers of them, so that a longer run is not warmed up or ramped anew."""
    span = next((each.first_step for each in timeline.phases[1:] if each.begins_schedule), timeline.plan.max_steps)
    return {"warmup_basis": span, "first_total": timeline.plan.max_steps}
