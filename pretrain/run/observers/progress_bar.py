"""Progress for people: a bar on a terminal, and plain lines in a log."""

import logging
import time
from collections.abc import Callable
from datetime import timedelta

import rich.progress
from rich.console import Console

from pretrain.run.health.change import eval_losses
from pretrain.run.job import Job
from pretrain.run.metric_rows import Row, baseline, describe_further_losses, eval_accuracy, eval_loss, loss_name
from pretrain.run.observers import Observer

log = logging.getLogger(__name__)


class Progress(Observer):
    """It is silent after a signal, since the reader may have gone, and a launcher that writes to it dies."""

    name = "the progress bar"

    def __init__(self, job: Job, is_leaving: Callable[[], bool]) -> None:
        self._job, self._is_leaving, self._first_step = job, is_leaving, job.trainer.steps
        self._started = self._shown = self._first_done = time.monotonic()
        self._tokens = self._seconds = 0.0
        console = Console(stderr=True)
        columns = rich.progress.BarColumn(20), rich.progress.TextColumn("{task.description}", markup=False)
        self._bar = (
            rich.progress.Progress(*columns, console=console, refresh_per_second=2) if console.is_terminal else None
        )
        if self._bar is not None:
            self._task = self._bar.add_task("", total=job.plan.max_steps, completed=self._first_step)
            self._bar.start()

    def before_training(self, scores: Row) -> None:
        losses = eval_losses(scores, self._job.data.eval_sets)
        is_named = bool(self._job.plan.first.data.eval_data) or len(losses) > 1
        each = [f"{loss:.3f}" + f" on {name}" * is_named for name, loss in losses.items()]
        log.info(
            "Before training: held-out %s %s", loss_name(scores), ", ".join(each + describe_further_losses(scores))
        )

    def observe(self, row: Row) -> None:
        if self._is_leaving():
            return
        now, step, max_steps = time.monotonic(), row["step"], self._job.plan.max_steps
        if (phase := self._job.plan.phase(step - 1)).index and step == phase.first_step + 1:
            log.info("Phase %d begins at step %d", phase.index + 1, step)
        done = step - self._first_step
        self._tokens, self._seconds = self._tokens + row["tokens"], self._seconds + row["seconds"]
        if done == 1:
            self._first_done = now
        if eval_loss(row) is not None:
            log.info(
                "step %d  held-out %s %.3f (%s: %.3f)  accuracy %.1f%%%s%s",
                *(step, loss_name(row), eval_loss(row), *baseline(row)[::-1], 100 * eval_accuracy(row)),
                "".join(f"  {each}" for each in describe_further_losses(row)),
                f"  minimal pairs {row['eval_pair_accuracy']:.1%}" if "eval_pair_accuracy" in row else "",
            )
        # Lines come every ten seconds at first and thin out to one in five minutes, so a week's log stays readable.
        pause = 0.25 if self._bar is not None else min(300, max(10, (now - self._started) / 20))
        if done > 1 and step < max_steps and now - self._shown < pause:
            return
        pace = (now - self._first_done) / (done - 1) if done > 1 else row["seconds"]  # the first step warms up
        left = timedelta(seconds=round(pace * (max_steps - step)))
        text = (
            f"step {step}/{max_steps}  loss {row['loss']:.3f}  scale {row['loss_scale']:g}  "
            f"{self._tokens / self._seconds:,.0f} tokens/s  ETA {left}"
        )
        self._shown, self._tokens, self._seconds = now, 0, 0
        if self._bar is not None:
            self._bar.update(self._task, completed=step, total=max_steps, description=text)
        else:
            log.info("%s", text)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
