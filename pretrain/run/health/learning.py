"""Rules about what the model learns. Losses are in nats."""

import math
from dataclasses import dataclass

from pretrain.run.health.facts import Facts
from pretrain.run.health.rule import Problem, Rule, Trend
from pretrain.run.metric_rows import Row, eval_loss, further_losses, is_evaluated

_SETTLED = 20  # steps before the trend is trusted
_FAR = 20  # a learning rate this many times off the usual one is the prime suspect
_MOSTLY = 0.7  # of the words. Chance gives 0.5 at most: to pairs of letters, from an alphabet of two


@dataclass
class GivenAway(Rule):
    """Overlapping k-mers spell each other, so a model scores well on them by copying, even on random sequences."""

    title = "the scores are suspect"

    def look(self, row: Row, loss: float | None, trend: Trend, facts: Facts) -> Problem | None:
        if self.active or facts.overlap < _MOSTLY:
            return None
        return Problem(
            f"{facts.overlap:.0%} of the words overlap the one before, as sliding k-mers do, so a masked one can be "
            "copied from its neighbours",
            "Give the sequences themselves, as FASTA or with --tokenizer-type characters or bpe, or k-mers that do "
            "not overlap.",
        )


@dataclass
class Divergence(Rule):
    """The loss is not finite, or far above where it began, or it has gone up and stayed there."""

    title = "the loss has diverged"
    first: float | None = None
    best: float | None = None
    wild_steps: int = 0
    raised_steps: int = 0

    def look(self, row: Row, loss: float | None, trend: Trend, facts: Facts) -> Problem | None:
        if self.first is None:
            self.first = loss
        start = max(self.first or 0, facts.unigram_loss)
        wild = loss is None or (trend.steps > 0 and loss > start + 1 + trend.noise)
        self.wild_steps = self.wild_steps + 1 if wild else 0
        if loss is not None and trend.steps >= _SETTLED:
            if self.best is None or trend.level < self.best:
                self.best = trend.level
                if not wild and trend.level < min(self.first or 0, (facts.unigram_loss or math.inf) - 0.7):
                    self.active = False
            raised = trend.level > self.best + 0.5 + trend.noise
            self.raised_steps = self.raised_steps + 1 if raised else 0
        if self.wild_steps == 5:
            now = "is not finite" if loss is None else f"is {loss:.1f}, and began at {self.first:.1f}"
            return Problem(f"it {now}", _lower_the_rate(facts))
        if self.raised_steps == 50:
            return Problem(
                f"it rose from {self.best:.2f} to {trend.level:.2f} and has stayed up", _lower_the_rate(facts)
            )
        return None


@dataclass
class Spike(Rule):
    """A cumulative sum of the loss above its trend, which finds one high step as well as a few less high ones."""

    title = "the loss spiked"
    excess: float = 0.0
    before: float = 0.0
    noise: float = 0.0  # as it was before, since the spike itself widens the trend's

    def look(self, row: Row, loss: float | None, trend: Trend, facts: Facts) -> Problem | None:
        if loss is None or trend.steps < _SETTLED:
            return None
        if self.active:
            self.active, self.excess = max(loss, trend.level) > self.before + 0.1 + trend.noise, 0.0
            return None
        if not self.excess:
            self.before, self.noise = trend.level, trend.noise
        self.excess = max(0.0, self.excess + loss - self.before - 0.15 - 2 * self.noise)
        if self.excess < 0.5 + 4 * self.noise:
            return None
        return Problem(
            f"it jumped from {self.before:.2f} to {loss:.2f}",
            "One spike that passes does no harm. If it stays or returns, roll back with --resume-from "
            "and halve --learning-rate.",
        )


@dataclass
class ScaleCollapse(Rule):
    """fp16 halves its scale at each overflow and settles in the thousands. Near 1, small gradients round to zero."""

    title = "the loss scale is collapsing"
    highest: float = 0.0
    last: float = 0.0

    def look(self, row: Row, loss: float | None, trend: Trend, facts: Facts) -> Problem | None:
        scale, before, self.last = row["loss_scale"], self.last or self.highest, row["loss_scale"]
        if scale == 1 and before > 2:  # no halving does this: the run was resumed in a precision without a scale
            self.highest, self.active = scale, False
        if scale >= 1024:
            self.active = False
        if scale > self.highest:
            self.highest = scale
        elif scale <= 64 and 4 * scale <= self.highest and not self.active:
            return Problem(
                f"overflows have driven it from {self.highest:g} down to {scale:g}, and each one skips an update",
                "Lower --learning-rate or lengthen the warmup, or use --precision bf16, which needs no scale.",
            )
        return None


@dataclass
class Stuck(Rule):
    """The model predicts no better than word frequencies do, or than it did before this run."""

    title = "the loss is stuck"
    evaluated: bool = False
    first: float | None = None  # held-out loss. A start from corpus statistics beats word frequencies untrained

    def look(self, row: Row, loss: float | None, trend: Trend, facts: Facts) -> Problem | None:
        step = row["step"]
        if not is_evaluated(row):
            # A long run's first evaluation is hours away. In training, copying the input is worth about 0.5.
            due = step % 2000 == 0 and not self.evaluated and step >= min(facts.warmup_steps, 10_000)
            if due and facts.unigram_loss and trend.level > facts.unigram_loss - 0.6:
                return _at_unigram("training", trend.level, facts.unigram_loss, facts)
            return None
        self.evaluated, held_out, unigram = True, eval_loss(row), row.get("unigram_loss")
        if held_out is None or unigram is None or not math.isfinite(held_out):
            return None
        too_low = facts.learning_rate * _FAR <= facts.usual_learning_rate
        suspect = too_low or facts.learning_rate >= _FAR * facts.usual_learning_rate
        due = step >= (_SETTLED if suspect else 300) and step >= min(facts.warmup_steps, 10_000)
        before = eval_loss(facts.eval_before)
        start, when = (self.first, "at its first evaluation") if before is None else (before, "before training")
        self.first = self.first or held_out
        if due and too_low and start is not None and abs(held_out - start) < 0.02:
            return Problem(f"held-out loss is {held_out:.3f}, and was {start:.3f} {when}", _raise_the_rate(facts))
        gain, enough = unigram - held_out, 0.2 if suspect or self.active or facts.start == "bert" else 0.05
        if gain > enough:
            self.active = False
        elif due and (before is None or held_out > before - 0.1):
            return _at_unigram("held-out", held_out, unigram, facts)
        return None


@dataclass
class AtBaseline(Rule):
    """Where the watched loss is a helper's, as a generator's is, the model's own can fail while that one falls."""

    title = "the model does no better than a blind guess"

    def look(self, row: Row, loss: float | None, trend: Trend, facts: Facts) -> Problem | None:
        if not is_evaluated(row):
            return None
        for name, (held_out, baseline) in further_losses(row).items():
            if not baseline:
                continue
            if held_out < 0.98 * baseline:
                self.active = False
            elif row["step"] >= max(300, min(facts.warmup_steps, 10_000)):
                return Problem(
                    f"held-out {name} is {held_out:.3f}, and a blind guess gives {baseline:.3f}",
                    "If it had been lower, the model has collapsed: roll back with --resume-from and a third of the "
                    "--learning-rate. Otherwise try a lower rate or a longer warmup.",
                )
        return None


@dataclass
class Overfitting(Rule):
    """On repeated text, the training loss falls while the held-out loss rises or is left far behind."""

    title = "the model is overfitting"
    best: float | None = None
    best_step: int = 0
    training_at_best: float = 0.0
    least_gap: float | None = None

    def look(self, row: Row, loss: float | None, trend: Trend, facts: Facts) -> Problem | None:
        held_out = eval_loss(row)
        if held_out is None or not math.isfinite(held_out) or trend.steps < _SETTLED:
            return None
        if self.best is None or held_out < self.best:
            self.best, self.best_step, self.training_at_best = held_out, row["step"], trend.level
        gap, epochs = held_out - trend.level, facts.epochs(row["step"]) or 0
        self.least_gap = gap if self.least_gap is None else min(gap, self.least_gap)
        rose = held_out > self.best + 0.1 and trend.level < self.training_at_best - 0.1 and epochs >= 2
        # Text of another kind falls behind in any run, so there the gap counts only once that loss has stopped falling.
        counts = epochs >= 5 and (held_out > self.best or not facts.has_eval_data)
        if not (rose or (counts and gap > max(self.least_gap, 0) + 1)):
            return None
        return Problem(
            f"after {epochs:.0f} epochs the training loss is {trend.level:.2f}, but the held-out loss is "
            f"{held_out:.2f} (best: {self.best:.2f} at step {self.best_step})",
            "Add text, train for fewer epochs, or raise --dropout. The best step's checkpoint is kept: export, "
            "evaluate and finetune take it with --step.",
        )


def _at_unigram(which: str, loss: float, unigram: float, facts: Facts) -> Problem:
    if facts.learning_rate * _FAR <= facts.usual_learning_rate:
        remedy = _raise_the_rate(facts)
    elif facts.learning_rate >= _FAR * facts.usual_learning_rate:
        remedy = _lower_the_rate(facts)
    elif facts.start == "bert":
        remedy = (
            "That is normal for --weight-init bert, which spends some thousands of steps finding which tokens are "
            "neighbours. Let it run, or start with --weight-init corpus, which skips the wait."
        )
    else:
        remedy = (
            "Try a third of the --learning-rate with a longer warmup, a larger --global-batch-size or, for a large new "
            "model, the default --weight-init and --optimizer. See that the data is running text and that the "
            "tokenizer suits it."
        )
    return Problem(
        f"{which} loss is {loss:.2f}, and word frequencies alone (the unigram level) give {unigram:.2f}", remedy
    )


def _raise_the_rate(facts: Facts) -> str:
    return (
        f"The learning rate is too low: raise --learning-rate from {facts.learning_rate:g} "
        f"to about {facts.usual_learning_rate:g}."
    )


def _lower_the_rate(facts: Facts) -> str:
    if facts.learning_rate >= _FAR * facts.usual_learning_rate:
        return (
            f"The learning rate is too high: lower --learning-rate from {facts.learning_rate:g} "
            f"to about {facts.usual_learning_rate:g}, in a new --output-dir."
        )
    return (
        f"The learning rate is probably too high: roll back with --resume-from and --learning-rate "
        f"{facts.learning_rate / 3:.2g}, or start again with a longer warmup."
    )
