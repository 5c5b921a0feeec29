"""A run that is ready to step, and what each of its steps gets."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from pretrain.config.settings import ROTARY, Plan
from pretrain.data import Batch, TrainingData
from pretrain.data.sampling.masking import Drawn
from pretrain.data.sampling.order import micro_batches_of
from pretrain.model import Encoder
from pretrain.objectives import Objective
from pretrain.objectives.objective import Weighted
from pretrain.parallel import Group
from pretrain.plan.phase_data import Blend, mixtures
from pretrain.plan.timeline import Phase, Timeline
from pretrain.run.micro_batches import micro_batch_count
from pretrain.run.state import RunState
from pretrain.run.trainer_setup import optimizer_of
from pretrain.tasks.read.minimal_pairs import MinimalPairs
from pretrain.trainer import Trainer
from pretrain.trainer.out_of_memory import halving_until_it_fits
from pretrain.units import counted

log = logging.getLogger(__name__)

T = TypeVar("T")

_BRIEF_RAMP = 10_000  # steps. A longer one stays at each size long enough to pay for that size's CUDA graphs


class Pacer:
    """May change a run's length as it goes. This one never does."""

    def is_due(self) -> bool:
        """Not collective."""
        return False

    def look(self) -> None:
        """Collective, when it is due on any rank."""


@dataclass
class Job:
    timeline: Timeline
    state: RunState  # the loop keeps it current
    group: Group
    data: TrainingData  # the first phase's, with the evaluation sets
    blends: Sequence[Blend]  # for each phase, as are the next
    micro_batch_limits: list[int]
    objective: Objective
    trainer: Trainer
    data_seconds: float  # spent opening the data, tokenizing included
    pairs: MinimalPairs | None = None  # of --eval-pairs
    pacer: Pacer = field(default_factory=Pacer)

    def __post_init__(self) -> None:
        self._orders = mixtures(self.timeline, self.blends, self.data)
        self.phase = self.timeline.phases[0]
        self.begin(self.trainer.steps)

    @property
    def plan(self) -> Plan:
        return self.timeline.plan

    @property
    def model(self) -> Encoder:
        return self.objective.model

    @property
    def micro_batches(self) -> int:
        """Of this phase's largest step."""
        return self._micro_batches(self.phase, self.largest_batch)

    @property
    def largest_batch(self) -> int:
        return max(self.phase.ramp.initial, self.phase.ramp.final)

    @property
    def micro_batch_size(self) -> int:
        return -(-self.largest_batch // (self.group.size * self.micro_batches))

    @property
    def eval_batch_size(self) -> int:
        """Evaluation keeps the first phase's length, so that its losses can be compared."""
        tokens = max(self.micro_batch_size * self.phase.settings.max_seq_length, 1024)
        return max(1, tokens // self.timeline.phases[0].settings.max_seq_length)

    def begin(self, step: int) -> range:
        """Collective. Sets the trainer up for the phase that follows `step` steps. Returns the steps left in it."""
        trainer, state, before, self.phase = self.trainer, self.state, self.phase, self.timeline.phase(step)
        if self.phase.index != before.index:
            trainer.engine.reset()
            trainer.change_optimizer(optimizer_of(self.phase.settings, self.objective))
            if any(each.stated.intersection(ROTARY) for each in self.timeline.phases):
                own = self.phase.settings  # the identity has the model as it began
                self.model.set_rope_theta(*(getattr(own, name) or state.identity.model[name] for name in ROTARY))
        first, rate = self.timeline.schedule(step)
        if first == trainer.steps:
            state.schedule_origin = trainer.updates
        trainer.schedule = lambda updates: rate(updates - state.schedule_origin)
        return range(step, min([self.phase.end, *(each for each in self.timeline.revisions if each > step)]))

    def batches(self, step: int, samples: int | None = None, micro_batches: int | None = None) -> list[Batch]:
        """This rank's micro-batches of a step, counted from 0. A rehearsal asks for smaller steps than the plan's."""
        phase, rate = self.timeline.phase(step), self.timeline.mask_rate(step)
        (first, count), whole_words = phase.samples(step), phase.settings.whole_word_masking
        split = self.group.rank, self.group.size, micro_batches or self._micro_batches(phase, count)

        def corrupt(drawn: Drawn) -> Batch:
            return self.objective.corrupt(replace(drawn, mask_rate=rate, whole_words=whole_words))

        return micro_batches_of(self._orders[phase.index], first, samples or count, *split, corrupt)

    def recut(self, batches: list[Batch]) -> list[Batch]:
        """The next step's micro-batches, built anew if `within_memory` has changed their size since."""
        is_current = len(batches) == self._micro_batches(self.phase, self.phase.samples(self.trainer.steps)[1])
        return batches if is_current else self.batches(self.trainer.steps)

    def weigh(self, batches: list[Batch]) -> list[Weighted | None]:
        """Collective. What the trainer's next step takes: the micro-batches, weighted by the counts of all ranks."""
        weighted, terms = self.objective.weigh(batches, self.group)
        self.trainer.scale_for(terms)
        ramp = self.phase.ramp
        is_transient = 0 <= self.trainer.steps - self.phase.first_step < ramp.steps <= _BRIEF_RAMP
        return [each and replace(each, is_transient=is_transient) for each in weighted]

    def within_memory(self, attempt: Callable[[], T]) -> T:
        """Collective. Repeats `attempt` with ever smaller micro-batches, which stay for the phase, until they fit."""

        def halve() -> bool:
            samples = self.phase.samples(self.trainer.steps)[1]
            size = -(-samples // (self.group.size * self._micro_batches(self.phase, samples)))
            if size == 1:
                return False
            self.micro_batch_limits[self.phase.index] = half = -(-size // 2)
            self.trainer.engine.reset()
            log.warning(
                "step %d ran out of GPU memory with micro-batches of %s, so all ranks go on with at most %d. "
                "The global batch stays as it is",
                *(self.trainer.steps + 1, counted(size, "sample"), half),
            )
            return True

        return halving_until_it_fits(attempt, halve)

    def adopt(self, plan: Plan) -> None:
        """The same run with other lengths."""
        self.timeline, self.state.settings = Timeline(plan), plan
        self._orders = mixtures(self.timeline, self.blends, self.data)

    def _micro_batches(self, phase: Phase, samples: int) -> int:
        return micro_batch_count(phase.settings, samples, self.micro_batch_limits[phase.index], self.group)
