"""A new run's values, as choices fill them in."""

from dataclasses import dataclass, field
from typing import Any, Self

from pretrain.config.phases import Values, updated, without
from pretrain.config.request import Request
from pretrain.config.settings import LENGTHS, Settings


@dataclass
class OpenSettings:
    values: Values
    settled: frozenset[str]  # no choice changes these
    reasons: dict[str, str] = field(default_factory=dict)  # a line for each topic

    @classmethod
    def of(cls, values: Values, request: Request) -> Self:
        """A whole recipe leaves only the length open, so that it stays the same when the choices improve."""
        whole = Settings.model_fields.keys() - {*LENGTHS, "phases"} if request.file.is_whole else ()
        return cls(values, frozenset([*request.values(), *whole]))

    def are_open(self, *names: str) -> bool:
        return self.settled.isdisjoint(names)

    def choose(self, topic: str, what: str, why: str, **values: Any) -> None:
        self.fill(**values)
        self.reasons[topic] = f"{what}: {why}"

    def fill(self, **values: Any) -> None:
        """For what goes with a choice, and needs no line of its own."""
        said = (name for names in Settings.alternatives if not self.are_open(*names) for name in names)
        self.values = updated(self.values, without(values, *self.settled, *said))
