"""The training loop: step, evaluate, log, save, and agree on when to stop."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from pretrain.data import Batch, prefetch
from pretrain.model.init.weight_init import unigram_log_probabilities
from pretrain.objectives.evaluation import score
from pretrain.run.checkpoints.async_save import CheckpointWriter
from pretrain.run.health.usable import why_unusable
from pretrain.run.job import Job
from pretrain.run.logging.run_logger import RunLogger
from pretrain.run.logging.step_timer import StepTimer
from pretrain.run.metric_rows import eval_loss
from pretrain.run.pair_scores import score_pairs
from pretrain.run.supervision.signals import Signals


@dataclass(frozen=True)
class Ending:
    reason: str
    by_signal: bool = False


class Loop:
    """Rank 0 alone has a `logger`. `beat` tells the watchdog of progress."""

    def __init__(
        self,
        job: Job,
        writer: CheckpointWriter,
        logger: RunLogger | None,
        signals: Signals,
        beat: Callable[[], None],
        deadline: float,
    ) -> None:
        self._job, self._writer, self._logger, self._signals, self._deadline = job, writer, logger, signals, deadline
        self._unigram = unigram_log_probabilities(job.data.token_counts, job.model.config.vocab_size)
        self._saved_step, self._saved_at = job.trainer.steps, time.monotonic()
        self._timer = StepTimer(job.objective, job.group, beat)
        job.trainer.after_micro_batch = self._timer.computed

    def run(self) -> Ending | None:
        """None when the last step is done. The state is on the disk whenever this returns."""
        job, ending = self._job, None
        job.begin(max(0, job.trainer.steps - 1))  # the weights are evaluated and saved as their own phase left them
        if (row := job.state.unfinished_row) is not None:
            self._evaluate_and_log(row)
            ending = self._save_or_stop()
        elif job.trainer.steps == 0 and job.plan.init_from:
            job.state.eval_before = before = self._evaluate()
            if before and self._logger:
                self._logger.before_training(before)
        elif job.state.branch and job.state.records is None:  # so that it needs its parent no longer
            self._save()
        ending = ending or self._decide()[0]
        while ending is None and job.trainer.steps < job.plan.max_steps:
            timeline, steps = job.timeline, job.begin(job.trainer.steps)
            with closing(prefetch(self._prepare, steps)) as upcoming:
                while ending is None and job.trainer.steps in steps and job.timeline is timeline:
                    self._step(upcoming)
                    ending = self._save_or_stop()
        self._writer.wait()
        return ending

    def _step(self, upcoming: Iterator[tuple[list[Batch], float]]) -> None:
        """One step, from this rank's micro-batches to the logged row."""
        job, timer = self._job, self._timer
        timer.start()
        batches, flops = next(upcoming)  # drawn, packed and corrupted ahead, in a thread
        timer.fetched()
        # Weighing by the counts of all ranks, forward and backward passes, allreduce, unscaling, clipping and update.
        result = job.within_memory(lambda: job.trainer.step(job.weigh(job.recut(batches))))
        row: dict[str, Any] = {
            "step": job.trainer.steps,
            "phase": job.phase.index + 1,
            "loss": result.loss,
            **dict(zip(job.objective.loss_names, result.loss_parts, strict=True)),
            "loss_scale": result.loss_scale,
            "learning_rate": result.learning_rate,
            "grad_norm": result.grad_norm,
            "skipped": result.skipped,
            **timer.columns(sum(batch.tokens for batch in batches), flops),
        }
        job.state.total_tokens = row["total_tokens"] = (job.state.total_tokens or 0) + row["tokens"]
        self._evaluate_and_log(row)

    def _prepare(self, step: int) -> tuple[list[Batch], float]:
        batches = self._job.batches(step)
        return batches, sum(map(self._job.objective.flops, batches))

    def _evaluate_and_log(self, row: dict[str, Any]) -> None:
        plan, state = self._job.plan, self._job.state
        scores = self._evaluate() if row["step"] == plan.max_steps or _falls_on(row["step"], plan.eval_every) else {}
        # If a signal cut the evaluation short, the checkpoint keeps the row, and the resumed run completes it.
        state.unfinished_row = row if scores is None else None
        if self._logger:
            before = self._logger.mark()
            self._logger.step(row | (scores or {}), quiet=bool(self._signals.received))
            state.records = before if scores is None else self._logger.mark()
        loss = eval_loss(scores or {})
        state.eval_loss = loss if loss is not None and math.isfinite(loss) else None
        state.unusable = why_unusable(row | scores, state) if scores else None

    def _save_or_stop(self) -> Ending | None:
        (ending, overdue), job = self._decide(), self._job
        plan, state, step = job.plan, job.state, job.trainer.steps
        is_best = state.eval_loss is not None and state.eval_loss < (state.best_eval_loss or math.inf)
        if is_best:
            state.best_eval_loss = state.eval_loss
        is_last = step == plan.max_steps
        if is_last and state.unfinished_row is None:
            ending = None
        # The end of a phase is where people branch off.
        state.permanent = _falls_on(step, plan.keep_every) or any(step == each.end for each in job.timeline.phases[:-1])
        state.regular = bool(ending or is_last or overdue or state.permanent or _falls_on(step, plan.checkpoint_every))
        if (state.regular or is_best) and step != self._saved_step:
            self._save()
        elif is_best and state.eval_loss is not None:  # it was saved before its evaluation was complete
            self._writer.note_eval_loss(state.eval_loss)
        return ending

    def _save(self) -> None:
        state, logger = self._job.state, self._logger
        state.records = state.records or (logger.mark() if logger else {})
        self._writer.save(state, logger.sync if logger else lambda: None)
        self._saved_step, self._saved_at = self._job.trainer.steps, time.monotonic()

    def _decide(self) -> tuple[Ending | None, bool]:
        """Collective. Whether to stop, and whether the clock asks for a checkpoint. Any one rank can say so."""
        plan, now = self._job.plan, time.monotonic()
        overdue = now - self._saved_at >= 60 * plan.checkpoint_minutes
        mine = [self._signals.received, now >= self._deadline, overdue, self._writer.failed, self._job.pacer.is_due()]
        number, out_of_time, any_overdue, failed, is_due = self._job.group.table(mine).max(axis=0)
        if failed:
            self._writer.wait()
        if is_due:
            self._job.pacer.look()
        ending = None
        if number:
            ending = Ending(signal.Signals(int(number)).name, by_signal=True)
        elif out_of_time:
            ending = Ending("--max-minutes")
        elif self._job.trainer.steps >= (plan.stop_at_step or math.inf):
            ending = Ending("--stop-at-step")
        return ending, bool(any_overdue)

    def _evaluate(self) -> dict[str, float | None] | None:
        """Collective. The first set's figures have plain names, and the others' end in the set's. None on a signal."""
        job, stop = self._job, lambda: bool(self._signals.received)
        scores = partial(score, limit=job.plan.eval_samples, unigram=self._unigram, stop=stop)
        columns: dict[str, float | None] = {}
        for number, (name, eval_set) in enumerate(job.data.eval_sets.items()):
            if (found := scores(job.objective, eval_set, job.group, job.eval_batch_size)) is None:
                return None
            columns |= {column + f"/{name}" * bool(number): value for column, value in found[0].items()}
        pairs = score_pairs(job, stop)
        return None if pairs is None else columns | pairs


def _falls_on(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
