"""Learning-rate schedules. Any function from the number of applied updates to a learning rate is one."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args

Shape = Literal["constant", "linear", "cosine", "polynomial", "polynomial-from-start", "wsd"]


@dataclass(frozen=True)
class WarmupSchedule:
    """Rises in a straight line from 0 to `peak`, so the first update has rate 0, then follows `shape`."""

    shape: Shape
    peak: float
    total_steps: float
    warmup_steps: float = 0
    _: KW_ONLY
    power: float = 1.0  # the two polynomials only
    end: float = 0.0  # polynomial only
    cycles: float = 0.5  # cosine only
    decay_proportion: float = 0.2  # wsd only: the share of all steps, at the end, over which it decays
    decay_shape: Any = "linear"  # wsd only; or "1-sqrt"
    final_ratio: float = 0.0  # a decay ends at this share of the peak

    def __post_init__(self) -> None:
        if self.shape not in get_args(Shape):
            raise ValueError(f"shape must be one of {', '.join(get_args(Shape))}, not {self.shape!r}")
        if self.total_steps <= 0 or min(self.peak, self.warmup_steps, self.power, self.end) < 0:
            raise ValueError(f"a schedule needs at least one step and no negative setting: {self}")
        if not (0 <= self.decay_proportion <= 1 and 0 <= self.final_ratio <= 1):
            raise ValueError("decay_proportion and final_ratio must be between 0 and 1")
        if self.decay_shape not in ("linear", "1-sqrt"):
            raise ValueError(f"decay_shape must be linear or 1-sqrt, not {self.decay_shape!r}")

    def __call__(self, updates: float) -> float:
        if updates < self.warmup_steps:
            return self.peak * updates / max(1, self.warmup_steps)
        rate = self._after_warmup(updates)
        return rate + self.final_ratio * (self.peak - rate)

    def _after_warmup(self, updates: float) -> float:
        past, span = updates - self.warmup_steps, self.total_steps - self.warmup_steps
        match self.shape:
            case "constant":
                return self.peak
            case "linear":
                return self.peak * max(0, (span - past) / max(1, span))
            case "cosine":
                return self.peak * (1 + math.cos(2 * math.pi * self.cycles * past / max(1, span))) / 2
            case "wsd":
                decay = min(span, round(self.decay_proportion * self.total_steps, 6))
                progress = min(1, max(0, past - span + decay) / decay) if decay > 0 else 0
                return self.peak * (1 - (math.sqrt(progress) if self.decay_shape == "1-sqrt" else progress))
            case "polynomial-from-start":  # Google's and NVIDIA's: the warmup hides the first part of the decay
                return self.peak * math.pow(max(0, 1 - updates / self.total_steps), self.power)
            case "polynomial":
                if past > span or span <= 0:
                    return self.end
                return (self.peak - self.end) * math.pow(1 - past / span, self.power) + self.end


def rate_for_width(at_128: float, width: int, power: float = 1.285) -> float:
    """A default peak rate. The power takes Adam from 2e-3 at a width of 128 to 2e-4 at 768."""
    return float(f"{at_128 * (128 / max(128, width)) ** power:.2g}")
