"""Rules about where the time goes. Each judges a stretch of steps, so that a passing hiccup says nothing."""

from abc import abstractmethod
from dataclasses import dataclass, fields

from pretrain.run.health.facts import Facts
from pretrain.run.health.rule import Problem, Rule, Trend
from pretrain.run.metric_rows import Row

_LEAST_LOST = 0.005  # seconds a step; less is the scheduler's noise


@dataclass
class _Stretch(Rule):
    steps: int = 0
    seconds: float = 0.0
    lost: float = 0.0  # seconds
    bad_steps: int = 0

    def look(self, row: Row, loss: float | None, trend: Trend, facts: Facts) -> Problem | None:
        if row["step"] == 1:  # it compiles, and nothing was fetched ahead for it
            return None
        self.steps += 1
        self.seconds += row["seconds"]
        self._add(row, facts)
        if (self.steps < 25 or self.seconds < 3) and (row["step"] < facts.max_steps or self.steps < 15):
            return None
        problem = self._judge(facts) if self.lost > _LEAST_LOST * self.steps else None
        self.active = self.active and self.bad_steps > self.steps / 5
        for field in fields(self):
            if field.name != "active":
                setattr(self, field.name, field.default)
        return problem

    @abstractmethod
    def _add(self, row: Row, facts: Facts) -> None: ...

    @abstractmethod
    def _judge(self, facts: Facts) -> Problem | None: ...


@dataclass
class SlowRank(_Stretch):
    """One and the same rank is well behind. Ranks that share too few cores take turns at being last."""

    title = "one rank is slow"
    suspect: int = 0
    lead: int = 0  # the steps in which the suspect was well behind, less the steps in which it was not
    overloaded_steps: int = 0

    def _add(self, row: Row, facts: Facts) -> None:
        slowest, mean = row.get("max_rank_compute_seconds", 0), row.get("compute_seconds", 0)
        behind = slowest > mean * (1.4 if facts.crowded else 1.2)
        if behind and not self.lead:
            self.suspect = row["slowest_rank"]
        if behind and row["slowest_rank"] == self.suspect:
            self.lead += 1
            self.bad_steps += 1
            self.lost += slowest - mean
            self.overloaded_steps += row["max_rank_tokens"] * len(facts.hosts) > 1.2 * row["tokens"]
        elif self.lead:
            self.lead -= 1

    def _judge(self, facts: Facts) -> Problem | None:
        if self.lead < 0.7 * self.steps:
            return None
        host = f" on {facts.hosts[self.suspect]}" if self.suspect < len(facts.hosts) else ""
        remedy = "Look for another process on its cores or GPU, or for throttling, or leave that node out."
        if self.overloaded_steps > self.bad_steps / 2:
            remedy = "It has more tokens than the others: make --global-batch-size a larger multiple of the ranks."
        return Problem(
            f"rank {self.suspect}{host} was last in {self.bad_steps} of {self.steps} steps, "
            f"which cost {self.lost / self.seconds:.0%} of their time",
            remedy,
        )


@dataclass
class StarvedLoader(_Stretch):
    title = "the data loader is starved"

    def _add(self, row: Row, facts: Facts) -> None:
        if row.get("data_seconds", 0) > 0.2 * row["seconds"]:
            self.bad_steps += 1
            self.lost += row["data_seconds"]

    def _judge(self, facts: Facts) -> Problem | None:
        if self.bad_steps < self.steps / 4 or self.lost < 0.25 * self.seconds:
            return None
        return Problem(
            f"{self.steps} steps spent {self.lost / self.seconds:.0%} of their time waiting for batches",
            "Put the corpus or --cache-dir on a faster disk, and give each rank two cores or more.",
        )
