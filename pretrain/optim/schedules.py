"""Learning-rate schedules. Any function from the number of applied updates to a learning rate is one."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

Shape = Literal["constant", "linear", "cosine", "polynomial"]


@dataclass(frozen=True)
class WarmupSchedule:
    """Rises in a straight line from 0 to `peak`, so the first update has rate 0, then follows `shape`."""

    shape: Shape
    peak: float
    total_steps: int
    warmup_steps: float = 0
    _: KW_ONLY
    power: float = 1.0  # polynomial only
    end: float = 0.0  # polynomial only
    cycles: float = 0.5  # cosine only

    def __post_init__(self) -> None:
        if self.shape not in get_args(Shape):
            raise ValueError(f"shape must be one of {', '.join(get_args(Shape))}, not {self.shape!r}")
        if self.total_steps < 1 or min(self.peak, self.warmup_steps, self.power, self.end) < 0:
            raise ValueError(f"a schedule needs at least one step and no negative setting: {self}")

    def __call__(self, updates: int) -> float:
        if updates < self.warmup_steps:
            return self.peak * updates / max(1, self.warmup_steps)
        past, span = updates - self.warmup_steps, self.total_steps - self.warmup_steps
        match self.shape:
            case "constant":
                return self.peak
            case "linear":
                return self.peak * max(0, (span - past) / max(1, span))
            case "cosine":
                return self.peak * (1 + math.cos(2 * math.pi * self.cycles * past / max(1, span))) / 2
            case "polynomial":
                if past > span or span <= 0:
                    return self.end
                return (self.peak - self.end) * math.pow(1 - past / span, self.power) + self.end
