"""When a run saves, and what its checkpoints say about why they were saved."""

import math
import time

from pydantic import BaseModel

from pretrain.run.checkpoints import retention
from pretrain.run.checkpoints.writer import CheckpointWriter
from pretrain.run.evaluator import Evaluator
from pretrain.run.job import Job, falls_on
from pretrain.run.observers import Observers
from pretrain.store import checkpoints
from pretrain.store.checkpoints import Checkpoint
from pretrain.store.run_folder import RunFolder


class CheckpointerState(BaseModel):
    best_eval_loss: float | None = None
    regular: bool = True  # saved for another reason than being the best
    permanent: bool = False  # by --keep-every, or as the end of a phase


class Checkpointer:
    """Its methods are collective. It gathers the state of the job, the evaluator and every observer."""

    def __init__(self, job: Job, folder: RunFolder, evaluator: Evaluator, observers: Observers) -> None:
        self._job, self._folder, self._evaluator, self._observers = job, folder, evaluator, observers
        self._state = CheckpointerState(**job.stored_states.get("checkpoints", {}))
        self._saved_step, self._saved_at = job.trainer.steps, time.monotonic()
        self.writer = CheckpointWriter(job, folder)

    @property
    def is_overdue(self) -> bool:
        """By this rank's clock."""
        return time.monotonic() - self._saved_at >= 60 * self._job.plan.output.checkpoint_minutes

    def after_step(self, is_asked_for: bool) -> None:
        plan, step, loss = self._job.plan, self._job.trainer.steps, self._evaluator.state.loss
        state = self._state
        if is_best := loss is not None and loss < (state.best_eval_loss or math.inf):
            state.best_eval_loss = loss
        # The end of a phase is where people branch off.
        state.permanent = falls_on(step, plan.output.keep_every) or any(step == each.end for each in plan.phases[:-1])
        is_due = step == plan.max_steps or falls_on(step, plan.output.checkpoint_every)
        state.regular = is_asked_for or is_due or state.permanent
        if (state.regular or is_best) and step != self._saved_step:
            self.save()
        elif is_best:  # it was saved before its evaluation was complete, and can now be kept as the best
            self._job.group.on_root(lambda: self._add_loss(step, loss))

    def save(self) -> None:
        job, keep_last = self._job, self._job.plan.output.keep_last
        own = {"evaluation": self._evaluator.state.model_dump(), "checkpoints": self._state.model_dump()}
        own |= {"budget": spent} if (spent := job.pacer.state()) else {}
        record = job.record() | {"observers": self._observers.state() | own}
        self.writer.save(record, before=self._observers.sync, after=lambda: retention.prune(self._folder, keep_last))
        self._saved_step, self._saved_at = job.trainer.steps, time.monotonic()

    def _add_loss(self, step: int, loss: float | None) -> None:
        checkpoint = Checkpoint.open(checkpoints.path_of(self._folder, step), verify=False)
        states = checkpoint.record["observers"]
        checkpoint.amend({"observers": states | {"evaluation": states["evaluation"] | {"loss": loss}}})
