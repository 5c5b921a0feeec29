"""A new run's values, as choices fill them in."""

from collections.abc import Iterable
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
    def of(cls, values: Values, request: Request, in_model: Iterable[str]) -> Self:
        """`in_model` has the names in the file of --model.

        A whole recipe leaves only the length open, so that it stays the same when the choices improve.
        """
        whole = Settings.model_fields.keys() - {*LENGTHS, "phases"} if request.file.is_whole else ()
        phases = values["phases"] or [{}]
        in_every_phase = set(phases[0]).intersection(*phases)
        dropout = ["dropout"] * any("dropout" in name for name in in_model)
        return cls(values, frozenset([*request.values(), *whole, *in_every_phase, *dropout]))

    def are_open(self, *names: str) -> bool:
        return self.settled.isdisjoint(names)

    def choose(self, topic: str, what: str, why: str, **values: Any) -> None:
        self.fill(**values)
        self.reasons[topic] = f"{what}: {why}"

    def fill(self, **values: Any) -> None:
        """For what goes with a choice, and needs no line of its own."""
        said = (name for names in Settings.alternatives if not self.are_open(*names) for name in names)
        self.values = updated(self.values, without(values, *self.settled, *said))
