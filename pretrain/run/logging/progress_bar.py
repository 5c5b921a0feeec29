"""Progress for people: a bar on a terminal, and plain lines in a log."""

import logging
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import rich.progress
from rich.console import Console

from pretrain.run.metric_rows import describe_further_losses, eval_accuracy, eval_loss, loss_name

log = logging.getLogger(__name__)


class Progress:
    def __init__(self, first_step: int, max_steps: int) -> None:
        self._first_step = first_step
        self._started = self._shown = self._first_done = time.monotonic()
        self._tokens = self._seconds = 0.0
        console = Console(stderr=True)
        columns = rich.progress.BarColumn(20), rich.progress.TextColumn("{task.description}", markup=False)
        self._bar = (
            rich.progress.Progress(*columns, console=console, refresh_per_second=2) if console.is_terminal else None
        )
        if self._bar is not None:
            self._task = self._bar.add_task("", total=max_steps, completed=first_step)
            self._bar.start()

    def update(self, row: Mapping[str, Any], max_steps: int) -> None:
        now, step = time.monotonic(), row["step"]
        done = step - self._first_step
        self._tokens, self._seconds = self._tokens + row["tokens"], self._seconds + row["seconds"]
        if done == 1:
            self._first_done = now
        if eval_loss(row) is not None:
            log.info(
                "step %d  held-out %s %.3f (word frequencies alone: %.3f)  accuracy %.1f%%%s%s",
                *(step, loss_name(row), eval_loss(row), row["unigram_loss"], 100 * eval_accuracy(row)),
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
