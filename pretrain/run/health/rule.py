"""What every rule has in common."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from pretrain.run.health.facts import Facts
from pretrain.run.metric_rows import Row


class Problem(NamedTuple):
    evidence: str
    remedy: str


@dataclass
class Trend:
    """The training loss on masked words, smoothed over about twenty steps."""

    steps: int = 0
    level: float = 0.0
    variance: float = 0.0
    noise: float = 0.0  # how far one step's loss strays by chance

    def add(self, loss: float, targets: float) -> None:
        self.steps += 1
        weight, difference = 1 / self.steps if self.steps < 20 else 0.05, loss - self.level
        if self.steps > 1:  # one wild step must not blind the rules for the next hundred
            limit = 0.5 + 3 * self.noise
            difference = difference if abs(difference) < limit else math.copysign(limit, difference)
        self.level += weight * difference
        self.variance = (1 - weight) * (self.variance + weight * difference * difference)
        # A single word's loss has a deviation of 3 to 4, which bounds the noise before it has been seen.
        self.noise = math.sqrt(max(self.variance, 16 / (targets + 1)))


@dataclass
class Rule(ABC):
    """A rule's fields are all that it remembers. They are JSON numbers, so that a checkpoint can carry them."""

    title: ClassVar[str]
    active: bool = False  # the rule clears it when the problem has passed

    @abstractmethod
    def look(self, row: Row, loss: float | None, trend: Trend, facts: Facts) -> Problem | None:
        """`loss` is None where it is not finite. `trend` covers the steps before this one."""
