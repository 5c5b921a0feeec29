"""Runs the rules over a run's rows, and decides which of their findings are worth telling."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from pretrain.run.health.facts import Facts
from pretrain.run.health.learning import AtBaseline, Divergence, GivenAway, Overfitting, ScaleCollapse, Spike, Stuck
from pretrain.run.health.pace import SlowRank, StarvedLoader
from pretrain.run.health.rule import Rule, Trend
from pretrain.run.metric_rows import Row, training_loss

# Causes come before their symptoms. The names are in checkpoints and in TensorBoard's tags.
_RULES: dict[str, type[Rule]] = {
    "diverged": Divergence,
    "loss_scale": ScaleCollapse,
    "given_away": GivenAway,
    "overfitting": Overfitting,
    "spike": Spike,
    "stuck": Stuck,
    "at_baseline": AtBaseline,
    "slow_rank": SlowRank,
    "starved_loader": StarvedLoader,
}
_EXPLAINED_BY = {
    "spike": ("diverged",),
    "stuck": ("diverged", "overfitting", "spike"),
    "overfitting": ("diverged",),
    "at_baseline": ("diverged",),
}


class Finding(NamedTuple):
    name: str
    step: int
    title: str
    evidence: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.title} at step {self.step}: {self.evidence}. {self.remedy}"


class Monitor:
    """Its memory is a few dozen numbers, however long the run. `state` is what `state()` returned."""

    def __init__(self, facts: Facts, state: Mapping[str, Any] | None = None) -> None:
        state = state or {}
        self.facts = facts
        self.trend = Trend(**state.get("trend", {}))
        self.latest: dict[str, Finding] = {}  # of each rule, since this monitor was made
        self._rules = {name: kind(**state.get(name, {})) for name, kind in _RULES.items()}
        self._told: dict[str, int] = state.get("told", {})
        self._phase: int = state.get("phase", 1)
        self._mask_rate: float = state.get("mask_rate", 1.0)
        self.is_sound = True  # whether the last row's loss shows that the weights which gave it were healthy

    def observe(self, row: Row) -> list[Finding]:
        """What to tell at this step. A rule that has spoken is silent until the run is over twice as long."""
        # Other data, masks or lengths have another loss. A run that is made longer redraws a falling mask rate.
        phase, mask_rate = row.get("phase", self._phase), row.get("mask_rate", 1.0)
        if phase != self._phase or mask_rate > self._mask_rate + 0.02:
            self.trend = Trend()
            self._rules |= {name: _RULES[name]() for name in ("spike", "overfitting")}
            self._rules["diverged"] = Divergence(active=self._rules["diverged"].active)
        self._phase, self._mask_rate = phase, mask_rate
        loss, step, trend, facts, news = training_loss(row), row["step"], self.trend, self.facts, []
        if loss is not None and not math.isfinite(loss):
            loss = None
        if loss == 0:  # a step with no masked word says nothing about the model
            loss = trend.level if trend.steps else None
        for name, rule in self._rules.items():
            problem = rule.look(row, loss, trend, facts)
            if problem is None or self._is_explained(name):
                continue
            rule.active = True
            self.latest[name] = Finding(name, step, rule.title, *problem)
            if name not in self._told or step >= 2 * self._told[name] + 1000:
                self._told = self._told | {name: step}
                news.append(self.latest[name])
        diverging = self._rules["diverged"]
        assert isinstance(diverging, Divergence)
        self.is_sound = not (
            diverging.wild_steps or diverging.raised_steps or {"diverged", "loss_scale", "spike"} & {*self.standing()}
        )
        if loss is not None:
            trend.add(loss, row["tokens"] * row.get("mask_rate", facts.mask_rate))
        return news

    def standing(self) -> list[str]:
        """The names of the problems that have not passed, the gravest first."""
        return [name for name, rule in self._rules.items() if rule.active and not self._is_explained(name)]

    def state(self) -> dict[str, Any]:
        """A copy, in JSON values."""
        rules = {name: vars(rule).copy() for name, rule in self._rules.items()}
        last = {"phase": self._phase, "mask_rate": self._mask_rate}
        return {"trend": vars(self.trend).copy(), "told": self._told, **last, **rules}

    def _is_explained(self, name: str) -> bool:
        return any(self._rules[cause].active for cause in _EXPLAINED_BY.get(name, ()))
