"""The batch size of each step of a phase, and the samples that its steps add up to."""

import bisect
from dataclasses import dataclass
from typing import Self

from pretrain.config.settings import BatchSettings


@dataclass(frozen=True)
class BatchRamp:
    """The batch moves in a straight line from `initial` to `final` samples over `steps` steps."""

    initial: int
    final: int
    steps: int

    @classmethod
    def of(cls, batch: BatchSettings, steps: int | None) -> Self:
        return cls(batch.initial_batch_size or batch.global_batch_size, batch.global_batch_size, steps or 0)

    def samples(self, steps: int) -> int:
        """In the first so many steps."""
        ramped = min(steps, self.steps)
        extra = (self.final - self.initial) * ramped * (ramped - 1) // (2 * self.steps) if ramped else 0
        return self.initial * ramped + extra + self.final * (steps - ramped)

    def size(self, step: int) -> int:
        """Of the batch that follows so many steps."""
        return self.samples(step + 1) - self.samples(step)

    def after(self, steps: int) -> Self:
        """What is left of the ramp after so many steps."""
        return type(self)(self.size(steps), self.final, max(0, self.steps - steps))

    def steps_for(self, samples: float) -> float:
        """The inverse of `samples`, with a fraction of a step."""
        whole = bisect.bisect_right(range(10**16), samples, key=self.samples) - 1
        return whole + (samples - self.samples(whole)) / self.size(whole)

    def progress(self, steps: float) -> float:
        """In steps of the final size. A schedule advances by this, and so in proportion to the tokens."""
        whole = int(steps)
        if self.initial == self.final:
            return steps
        return (self.samples(whole) + (steps - whole) * self.size(whole)) / self.final
