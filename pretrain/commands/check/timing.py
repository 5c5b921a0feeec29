"""How long a step and an evaluation take, from a few real ones."""

import itertools
import math
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import NamedTuple

import torch

from pretrain.data import prefetch
from pretrain.errors import UserError
from pretrain.run.evaluator import Evaluator
from pretrain.run.job import Job

_MICRO_BATCHES = 3  # the most that a rehearsed step has
_ENOUGH = ((40, 0), (5, 15), (2, 30))  # steps and seconds: any one pair ends the timing


class Pace(NamedTuple):
    step: float  # seconds
    micro_batch: float
    timed_steps: int


def time_steps(job: Job, beat: Callable[[], None]) -> Pace:
    """Collective. Of a step with many micro-batches only a few run, with the exchange and the update."""
    group, whole, device = job.group, job.micro_batches, job.objective.device
    count = min(whole, _MICRO_BATCHES)
    short = partial(job.batches, samples=math.ceil(job.largest_batch * count / whole), micro_batches=count)
    stamps: list[float] = []

    def stamp() -> None:
        if device.type == "cuda" and count < whole:
            torch.cuda.synchronize()
        stamps.append(time.perf_counter())
        beat()

    job.trainer.after_micro_batch = stamp
    timed: list[Pace] = []
    spent = 0.0
    with closing(prefetch(lambda n: short(job.phase.first_step + n % job.phase.steps), range(10**6))) as upcoming:
        for number in itertools.count():
            started = time.perf_counter()
            batches = next(upcoming)
            stamps[:] = [time.perf_counter()]
            result = job.trainer.step(job.weigh(batches))
            # The last micro-batch ends with the exchange, which a step has once.
            each = (stamps[-2] - stamps[0]) / (count - 1) if count > 1 else stamps[1] - stamps[0]
            mine = [time.perf_counter() - started, each, stamps[0] - started]
            seconds, each, waited = group.table(mine).max(axis=0).tolist()
            if not math.isfinite(result.loss):
                raise UserError(
                    f"the loss is not finite after {number + 1} rehearsed steps: lower --learning-rate, lengthen "
                    "the warmup, or use --precision bf16"
                )
            if number and not result.skipped:  # the first has nothing fetched ahead, and a skipped one no update
                timed.append(Pace(seconds + (whole - count) * (each + waited / count), each, len(timed) + 1))
                spent += seconds
            if any(len(timed) >= steps and spent >= least for steps, least in _ENOUGH):
                break
    steps, each_times, _ = zip(*timed, strict=True)
    return Pace(_typical(steps), _typical(each_times), len(timed))


def _typical(seconds: tuple[float, ...]) -> float:
    """The mean, without what can only have been compiling or a hiccup."""
    usual = statistics.median_low(seconds)
    return statistics.fmean(each for each in seconds if each <= 3 * usual)


def time_evaluation(job: Job) -> float:
    """Collective. Scores a little of every set, and all the minimal pairs."""
    settings, seconds = job.plan.output, 0.0
    for eval_set in job.data.eval_sets.values():
        whole = min(settings.eval_samples, eval_set.samples)
        part, timings = min(whole, job.eval_batch_size * job.group.size), []
        for _ in range(2):  # the first may compile
            started = time.perf_counter()
            job.objective.evaluate(eval_set, job.group, part, lambda: False, batch_size=job.eval_batch_size)
            timings.append(time.perf_counter() - started)
        seconds += min(timings) * whole / max(1, part)
    started = time.perf_counter()
    Evaluator(job).score_minimal_pairs()
    return float(max(job.group.gather(seconds + time.perf_counter() - started)))
