"""Lengths as users give them: of a run, a phase, a warmup or a batch ramp."""

import re
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

_POWERS = {"": 0, "K": 3, "M": 6, "B": 9, "G": 9, "T": 12}


def _count(value: Any) -> Any:
    """Such as 10M, 1.7B or 2e9."""
    found = re.fullmatch(r"(\d[\d_]*\.?\d*(?:E\+?\d{1,2})?) ?([KMBGT]?)", str(value).strip().upper())
    if not found:
        raise ValueError("should be a count, such as 5000, 10M or 1.7B")
    return int(Decimal(found[1]).scaleb(_POWERS[found[2]]))


Count = Annotated[int, BeforeValidator(_count), Field(ge=0, le=10**15)]


class Duration(NamedTuple):
    value: float
    unit: Literal["steps", "tokens", "epochs", "proportion"]

    @classmethod
    def of(cls, **by_unit: float | None) -> "Duration | None":
        """From the flags that say one length in different units. None if none of them is set."""
        given: list[Any] = [(value, unit) for unit, value in by_unit.items() if value is not None]
        return cls(*given[0]) if given else None

    def samples(self, max_seq_length: int, samples_per_epoch: int = 0) -> float:
        """For a length in tokens or epochs. A sample counts as `max_seq_length` tokens."""
        return self.value / max_seq_length if self.unit == "tokens" else self.value * samples_per_epoch
