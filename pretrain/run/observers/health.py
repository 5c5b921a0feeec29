"""The health rules as a run goes: their warnings, the last healthy step, and whether the model is of any use."""

import logging
import math
from dataclasses import replace
from typing import Any

from pretrain.plan.choices.learning import usual_learning_rate
from pretrain.run.evaluator import Evaluator
from pretrain.run.health import Facts, Finding, Monitor
from pretrain.run.health.text import overlap_of, phase_facts
from pretrain.run.job import Job
from pretrain.run.metric_rows import Row, baseline, eval_loss, further_losses, predicts_words, training_loss
from pretrain.run.observers import Observer

log = logging.getLogger(__name__)


class Health(Observer):
    """It comes first, so that the other observers can show what it has found in a row."""

    name = "health"

    def __init__(self, job: Job, evaluator: Evaluator) -> None:
        stored, self._job, self._plan = job.stored_states.get(self.name, {}), job, job.plan
        self.monitor = Monitor(_facts(job, evaluator), stored.get("monitor"))
        self.healthy_step: int = stored.get("healthy_step", 0)  # the last one whose loss was sound
        self.unusable: str | None = stored.get("unusable")  # why the last step's model is of no use
        self.findings: list[Finding] = []  # in the last row

    def before_training(self, scores: Row) -> None:
        self.monitor.facts = replace(self.monitor.facts, eval_before=dict(scores))

    def observe(self, row: Row) -> None:
        if (plan := self._job.plan) is not self._plan:  # a time budget has changed its lengths
            self._plan, phases = plan, phase_facts(plan.phases, self._job.inputs.blends)
            self.monitor.facts = replace(self.monitor.facts, max_steps=plan.max_steps, phases=phases)
        self.unusable = self._why_unusable(row)
        self.findings = self.monitor.observe(row)
        if self.monitor.is_sound:
            self.healthy_step = row["step"]
        for finding in self.findings:
            log.warning("%s", finding)

    def state(self) -> dict[str, Any]:
        return {"monitor": self.monitor.state(), "healthy_step": self.healthy_step, "unusable": self.unusable}

    def _why_unusable(self, row: Row) -> str | None:
        """A model must do no worse than a guess among all words, or than it did before this run.

        One that is somewhat worse on held-out text alone has overfitted, or that text is foreign to it. It is kept.
        """
        loss, unigram = eval_loss(row), baseline(row)[0]
        if loss is None or unigram is None:  # not evaluated, or the held-out text has nothing to predict
            return None
        if not predicts_words(row):
            return self._why_no_embedder(loss, unigram, training_loss(row) or 0)
        if not all(map(math.isfinite, [loss, *(each for each, blind in further_losses(row).values() if blind)])):
            return "its held-out loss is not finite"
        guess = math.log(self._job.model.config.vocab_size)
        level = max(guess, unigram, eval_loss(self.monitor.facts.eval_before) or 0) + 1
        if loss > level * (3 if (training_loss(row) or 0) <= level else 1):
            return f"its held-out loss is {loss:.3g}, where a blind guess scores {guess:.3g}"
        return None

    def _why_no_embedder(self, loss: float, guess: float, distance: float) -> str | None:
        """Two unrelated vectors of unit length have a squared distance of 2. One held-out passage gives no `guess`."""
        lead = guess - (eval_loss(self.monitor.facts.eval_before) or guess)
        if distance > 2:
            return f"its vectors are at a squared distance of {distance:.3g} from their targets"
        if math.isfinite(guess) and (not math.isfinite(loss) or (lead > 1 and guess - loss < lead / 4)):
            return f"its held-out loss is {loss:.3g}, where a blind guess scores {guess:.3g}"
        return None


def _facts(job: Job, evaluator: Evaluator) -> Facts:
    plan, first, counts = job.plan, job.plan.first, job.data.token_counts
    return Facts(
        max_steps=plan.max_steps,
        warmup_steps=plan.first_schedule.warmup_steps,
        learning_rate=plan.first_schedule.learning_rate,
        usual_learning_rate=usual_learning_rate(plan.settings, job.model.config.hidden_size),
        start="trained" if plan.model.init_from else plan.model.weight_init,
        mask_rate=first.data.mask_rate,
        phases=phase_facts(plan.phases, job.inputs.blends),
        overlap=overlap_of(job.inputs.blends, job.data.tokenizer),
        unigram_loss=0.0
        if first.data.embeds
        else float(-(counts @ evaluator.unigram[: len(counts)]) / max(1, counts.sum())),
        eval_sets=tuple(job.data.eval_sets),
        has_eval_data=bool(first.data.eval_data),
        eval_before=evaluator.state.before or {},
        hosts=tuple(job.group.hosts),
        crowded=job.group.crowded,
    )
