"""The training loop: step, evaluate, tell the observers, save, and agree on when to stop."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from pretrain.data import Batch, prefetch
from pretrain.run.checkpoints.checkpointer import Checkpointer
from pretrain.run.evaluator import Evaluator
from pretrain.run.job import Job
from pretrain.run.observers import Observers
from pretrain.run.step_timer import StepTimer
from pretrain.run.supervision.signals import Signals


@dataclass(frozen=True)
class Ending:
    reason: str
    by_signal: bool = False


@dataclass
class Loop:
    job: Job
    evaluator: Evaluator
    observers: Observers  # only rank 0 has any
    checkpointer: Checkpointer
    signals: Signals
    beat: Callable[[], None]  # tells the watchdog of progress
    deadline: float  # of --max-minutes, on the monotonic clock

    def __post_init__(self) -> None:
        self._timer = StepTimer(self.job.objective, self.job.group, self.beat)
        self.job.trainer.after_micro_batch = self._timer.computed

    def run(self) -> Ending | None:
        """None when the last step is done. The state is on the disk whenever this returns."""
        job, ending = self.job, None
        job.begin(max(0, job.trainer.steps - 1))  # the weights are evaluated and saved as their own phase left them
        if (row := self.evaluator.state.unfinished_row) is not None:
            self._evaluate_and_observe(row)
            ending = self._save_or_stop()
        elif job.trainer.steps == 0 and job.plan.model.init_from:
            if before := self.evaluator.before_training():
                self.observers.before_training(before)
        elif job.stored and job.stored.is_parent:  # so that a branch needs its parent no longer
            self.checkpointer.save()
        ending = ending or self._decide()[0]
        while ending is None and job.trainer.steps < job.plan.max_steps:
            plan, steps = job.plan, job.begin(job.trainer.steps)
            with closing(prefetch(self._prepare, steps)) as upcoming:
                while ending is None and job.trainer.steps in steps and job.plan is plan:
                    self._step(upcoming)
                    ending = self._save_or_stop()
        self.checkpointer.writer.wait()
        return ending

    def _step(self, upcoming: Iterator[tuple[list[Batch], float]]) -> None:
        """One step, from this rank's micro-batches to the observed row."""
        job, timer = self.job, self._timer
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
            "mask_rate": job.plan.mask_rate(job.trainer.steps - 1),
            "grad_norm": result.grad_norm,
            "skipped": result.skipped,
            **timer.columns(sum(batch.tokens for batch in batches), flops),
        }
        job.total_tokens = row["total_tokens"] = job.total_tokens + row["tokens"]
        self._evaluate_and_observe(row)

    def _prepare(self, step: int) -> tuple[list[Batch], float]:
        batches = self.job.batches(step)
        return batches, sum(map(self.job.objective.flops, batches))

    def _evaluate_and_observe(self, row: dict[str, Any]) -> None:
        scores = self.evaluator.after_step(row)
        self.observers.observe(row | (scores or {}), is_complete=scores is not None)

    def _save_or_stop(self) -> Ending | None:
        ending, is_overdue = self._decide()
        self.checkpointer.after_step(is_asked_for=bool(ending) or is_overdue)
        is_done = self.job.trainer.steps == self.job.plan.max_steps and self.evaluator.state.unfinished_row is None
        return None if is_done else ending

    def _decide(self) -> tuple[Ending | None, bool]:
        """Collective. Whether to stop, and whether the clock asks for a checkpoint. Any one rank can say so."""
        job, saver = self.job, self.checkpointer
        is_late = time.monotonic() >= self.deadline
        mine = [self.signals.received, is_late, saver.is_overdue, saver.writer.failed, job.pacer.is_due()]
        number, out_of_time, is_overdue, failed, is_due = job.group.table(mine).max(axis=0)
        if failed:
            saver.writer.wait()
        if is_due:
            job.pacer.look()
        ending = None
        if number:
            ending = Ending(signal.Signals(int(number)).name, by_signal=True)
        elif out_of_time:
            ending = Ending("--max-minutes")
        elif job.limits.stop_at_step and job.trainer.steps >= job.limits.stop_at_step:
            ending = Ending("--stop-at-step")
        return ending, bool(is_overdue)
