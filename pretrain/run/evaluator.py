"""A run's evaluations: the held-out sets, and the minimal pairs of --eval-pairs."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, field_validator

from pretrain.model.init.weight_init import unigram_log_probabilities
from pretrain.run.job import Job, falls_on
from pretrain.run.metric_rows import eval_loss
from pretrain.tasks.minimal_pairs import pair_accuracy

Scores = dict[str, float | None]

_PAIRS_AT_ONCE = 64  # for each rank, between two looks for a signal


class EvaluatorState(BaseModel):
    before: Scores | None = None  # of a model from --init-from, before training
    loss: float | None = None  # at the last step, if that was evaluated
    unfinished_row: dict[str, Any] | None = None  # of a step whose evaluation a signal has cut short

    @field_validator("unfinished_row")
    @classmethod
    def _with_nan(cls, row: dict[str, Any] | None) -> dict[str, Any] | None:
        """JSON has only null for it."""
        return row and {name: math.nan if value is None else value for name, value in row.items()}


class Evaluator:
    """Its methods are collective. An evaluation gives None if `stop` says so on any rank."""

    def __init__(self, job: Job, stop: Callable[[], bool] = lambda: False) -> None:
        self._job, self._stop = job, stop
        self.state = EvaluatorState(**job.stored_states.get("evaluation", {}))
        self.unigram = unigram_log_probabilities(job.data.token_counts, job.model.config.vocab_size)

    def before_training(self) -> Scores | None:
        self.state.before = self.evaluate()
        return self.state.before

    def after_step(self, row: dict[str, Any]) -> Scores | None:
        """Empty where no evaluation is due. If one is cut short, the resumed run completes its row."""
        plan = self._job.plan
        is_due = row["step"] == plan.max_steps or falls_on(row["step"], plan.output.eval_every)
        scores = self.evaluate() if is_due else {}
        loss = eval_loss(scores or {})
        self.state.loss = loss if loss is not None and math.isfinite(loss) else None
        self.state.unfinished_row = row if scores is None else None
        return scores

    def evaluate(self) -> Scores | None:
        """The first set's figures have plain names, and the others' end in the set's."""
        job, limit = self._job, self._job.plan.output.eval_samples
        columns: Scores = {}
        for number, (name, eval_set) in enumerate(job.data.eval_sets.items()):
            found = job.objective.evaluate(
                eval_set, job.group, limit, self._stop, batch_size=job.eval_batch_size, unigram=self.unigram
            )
            if found is None:
                return None
            columns |= {column + f"/{name}" * bool(number): value for column, value in found.items()}
        of_pairs = self.score_minimal_pairs()
        return None if of_pairs is None else columns | of_pairs

    def score_minimal_pairs(self) -> Scores | None:
        job = self._job
        if (pairs := job.inputs.minimal_pairs) is None:
            return {}
        right, size = 0.0, _PAIRS_AT_ONCE * job.group.size
        for first in range(0, len(pairs), size):
            if job.group.sum([self._stop()])[0]:
                return None
            part = slice(first, first + size)
            some = replace(pairs, good=pairs.good[part], bad=pairs.bad[part], file_of=pairs.file_of[part])
            scores = pair_accuracy(some, job.model, job.objective.ops, job.data.tokenizer, job.group)
            right += len(some) * scores.accuracy
        return {"eval_pair_accuracy": round(right / len(pairs), 12)}
