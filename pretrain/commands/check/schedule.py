"""From the cost of a step, an evaluation and a checkpoint to the time and the disk space of the whole run."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from pretrain.config.settings import OutputSettings
from pretrain.run.job import Job

_LOG_BYTES = 1100  # a step, in metrics.jsonl and TensorBoard


@dataclass(frozen=True)
class Schedule:
    """The steps after `first`, up to `last`."""

    settings: OutputSettings
    first: int
    last: int
    finishes: bool  # whether `last` is the run's last step
    evaluates_first: bool
    phase_ends: tuple[int, ...] = ()  # all but the last. Each is saved, and kept for good

    @classmethod
    def of(cls, job: Job) -> Self:
        first, end = job.trainer.steps, job.plan.max_steps
        last = min(max(job.limits.stop_at_step or end, first), end)
        ends = tuple(each.end for each in job.plan.phases[:-1])
        return cls(job.plan.output, first, last, last == end, first == 0 and bool(job.plan.model.init_from), ends)

    @property
    def steps(self) -> int:
        return self.last - self.first

    @property
    def evaluations(self) -> int:
        return self.evaluates_first + self._multiples(self.settings.eval_every, also=[self.last] * self.finishes)

    def saves(self, step_seconds: float) -> int:
        """In a healthy run every evaluation is the best so far, and is saved. Each save restarts the clock."""
        settings = self.settings
        intervals = settings.eval_every, settings.checkpoint_every, settings.keep_every
        by_step = self._multiples(*intervals, also=(*self.phase_ends, self.last))
        between = self.steps / max(1, by_step)
        by_clock = math.ceil(60 * settings.checkpoint_minutes / step_seconds)  # steps
        return by_step * math.ceil(between / by_clock)

    def saving_seconds(self, step_seconds: float, copy_seconds: float, write_seconds: float) -> float:
        """Training waits for each copy, for a write that outlasts the gap to the next save, and for the last ones."""
        if not (saves := self.saves(step_seconds)):
            return 0.0
        overrun = max(0.0, write_seconds - self.steps * step_seconds / saves)
        return saves * copy_seconds + (saves - 1) * overrun + write_seconds * (1 + self.finishes / 3)

    def disk_bytes(self, step_seconds: float, checkpoint_bytes: float, replaceable: int) -> float:
        """The most that the run adds to its folder, which holds `replaceable` checkpoints that it will prune."""
        permanent = self._multiples(self.settings.keep_every, also=self.phase_ends)
        # Beside the recent ones there are the best, and the one being written.
        passing = min(self.saves(step_seconds) - permanent, max(1, self.settings.keep_last + 2 - replaceable))
        return (permanent + passing + self.finishes / 3) * checkpoint_bytes + self.steps * _LOG_BYTES

    def _multiples(self, *intervals: int | None, also: Iterable[int]) -> int:
        """How many steps are a multiple of any of the intervals, or are among `also`."""
        given, total = [each for each in intervals if each], 0
        for count in range(1, len(given) + 1):
            for some in itertools.combinations(given, count):
                total -= (-1) ** count * (self.last // math.lcm(*some) - self.first // math.lcm(*some))
        return total + sum(self.first < step <= self.last and all(step % each for each in given) for step in set(also))
