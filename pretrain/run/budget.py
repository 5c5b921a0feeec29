"""--budget-minutes: a run's length is chosen from a rehearsal, and corrected as its real pace becomes known."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from pretrain.errors import UserError
from pretrain.plan.phase import Phase
from pretrain.plan.resolve import Resolved
from pretrain.run.job import Job, Pacer
from pretrain.trainer.out_of_memory import Shortage

_CLOSE_ENOUGH = 0.004  # of the budget
_REHEARSED = 4  # micro-batches; on a GPU the first compiles and the second records a graph


class Budget(Pacer):
    """Its methods but `is_due` and `state` are collective, and go by rank 0's clock. Work is counted in FLOPs."""

    def __init__(self, job: Job, resolved: Resolved, minutes: float, started: float) -> None:
        """`started` is on the monotonic clock."""
        self._job, self._resolved, self._minutes, self._seconds = job, resolved, minutes, 60 * minutes
        earlier = job.stored_states.get("budget", {})
        self._zero: float = started - earlier.get("seconds_spent", 0)
        self._costs = [self._cost_of_a_sample(each) for each in job.plan.phases]
        self._pace = job.within_memory(self._rehearse)  # seconds a FLOP
        evaluated = sum(min(job.plan.output.eval_samples, each.samples) for each in job.data.eval_sets.values())
        if pairs := job.inputs.minimal_pairs:  # a copy of each sentence passes through the model for each of its tokens
            tokens = sum(len(ids) * (len(ids) + 2) for ids in job.data.tokenizer.encode(pairs.good + pairs.bad))
            evaluated += tokens // job.plan.first.data.max_seq_length
        # The last evaluation, which has no backward pass, and the last checkpoint and the model.
        self._closing = (
            0.4 * self._pace * self._costs[0] * evaluated + 4 * job.trainer.buffers.values.nbytes / 5e8 + 0.5
        )
        self._looked: tuple[float, float] | None = None  # the time spent and the work done at the last look
        self._next_look = 0.0
        self._is_spent = earlier.get("minutes") == minutes and job.trainer.steps == job.plan.max_steps

    def start(self) -> None:
        job = self._job
        if job.stored:
            self._revise(force=not self._is_spent and job.trainer.steps == job.plan.max_steps)
            return
        if (work := self._affordable(self._spent())) <= 0:
            raise UserError(
                f"starting has taken all of --budget-minutes {self._seconds / 60:g}: raise it, "
                "or run the command again now that the data is tokenized"
            )
        for _ in range(3):  # the cost of a ramp depends a little on the length
            steps = job.plan.max_steps * work / self._work([each.steps for each in job.plan.phases])
            job.adopt(self._resolved.plan(min(10**10, max(len(self._costs), round(steps)))))
        job.begin(0)

    def is_due(self) -> bool:
        return time.monotonic() - self._zero >= self._next_look

    def state(self) -> dict[str, Any]:
        return {"minutes": self._minutes, "seconds_spent": time.monotonic() - self._zero}

    def look(self) -> None:
        """Measures the pace since the last look, and changes the lengths that are left if the end would be missed."""
        spent, done = self._spent(), self._work(self._done())
        since = spent - self._looked[0] if self._looked else 0.0
        if self._looked and done > self._looked[1]:
            # A machine's speed wanders, so the last stretch counts for less the more there is still to foretell.
            trust = since / (since + max(0.0, min(spent - since, self._seconds - spent)) / 4)
            self._pace += trust * (since / (done - self._looked[1]) - self._pace)
            self._revise()
        self._looked = spent, done
        self._next_look = spent + max(self._seconds / 200, min(2 * since, (self._seconds - self._closing - spent) / 4))

    def _revise(self, force: bool = False) -> None:
        job, done = self._job, self._done()
        planned, affordable = [each.steps for each in job.plan.phases], self._affordable(self._spent())
        current = job.plan.phase(job.trainer.steps).index
        surplus = (self._work(done) + affordable - self._work(planned)) * self._pace
        if (job.trainer.steps == job.plan.max_steps and not force) or abs(surplus) < _CLOSE_ENOUGH * self._seconds:
            return

        def scaled(factor: float) -> list[int]:
            least = job.trainer.steps < job.plan.max_steps  # at least one more step, which is then evaluated and saved
            return [
                *planned[:current],
                *(max(done[i] + least, round(factor * planned[i])) for i in range(current, len(planned))),
            ]

        low, high = 0.0, 1e6
        for _ in range(60):
            middle = (low + high) / 2
            low, high = (middle, high) if self._work(scaled(middle)) < self._work(done) + affordable else (low, middle)
        if (lengths := scaled(low)) != planned:
            job.adopt(self._resolved.with_lengths(job.plan, lengths, job.trainer.steps))

    def _spent(self) -> float:
        return self._job.group.on_root(lambda: time.monotonic() - self._zero)

    def _affordable(self, spent: float) -> float:
        return (self._seconds - self._closing - spent) / self._pace

    def _done(self) -> list[int]:
        return [min(each.steps, max(0, self._job.trainer.steps - each.first_step)) for each in self._job.plan.phases]

    def _work(self, lengths: Sequence[int]) -> float:
        phases = zip(self._job.plan.phases, lengths, self._costs, strict=True)
        return sum(phase.ramp.samples(steps) * cost for phase, steps, cost in phases)

    def _cost_of_a_sample(self, phase: Phase) -> float:
        job = self._job
        (batch,) = job.batches(phase.first_step, 8 * job.group.size, 1)
        return job.group.sum([job.objective.flops(batch)])[0] / (8 * job.group.size)

    def _rehearse(self) -> float:
        """It leaves the trainer as it was."""
        job = self._job
        times: list[float] = []
        batch = job.batches(job.trainer.steps)[0]
        while len(times) < _REHEARSED and job.group.on_root(lambda: len(times) < 2 or sum(times) < self._seconds / 100):
            (weighted,), started = job.weigh([batch]), time.monotonic()
            (shortage := Shortage()).attempt(partial(job.trainer.accumulate, weighted))
            job.trainer.buffers.gradients[:1].tolist()  # waits for a GPU
            times.append(time.monotonic() - started)
            job.trainer.discard()
            shortage.raise_on_all(job.group)
        flops, seconds = job.group.table([job.objective.flops(batch) if batch.tokens else 0, min(times)]).T
        return float(1.15 * seconds.max() / flops.sum())  # the update and the exchange take the rest
