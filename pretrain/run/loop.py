"""The training loop: step, evaluate, log, save, and agree on when to stop."""

import math
import signal
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from pretrain.data import Batch, prefetch
from pretrain.evaluate.held_out import score
from pretrain.model.cost import necessary_flops
from pretrain.model.rate import matmul_rate
from pretrain.model.start import unigram_log_probabilities
from pretrain.run.job import Job
from pretrain.run.reporter import Reporter
from pretrain.run.saver import Saver
from pretrain.run.signals import Signals
from pretrain.run.stopwatch import Stopwatch


@dataclass(frozen=True)
class Ending:
    reason: str
    by_signal: bool = False


class Loop:
    """Rank 0 alone has a `reporter`. `record` holds what every checkpoint says about the run."""

    def __init__(
        self,
        job: Job,
        saver: Saver,
        reporter: Reporter | None,
        signals: Signals,
        beat: Callable[[], None],
        record: dict[str, Any],
        deadline: float,
    ) -> None:
        self._job, self._saver, self._reporter, self._signals, self._beat = job, saver, reporter, signals, beat
        self._record, self._deadline = record, deadline
        self._unigram = unigram_log_probabilities(job.data.token_counts, job.model.config.vocab_size)
        self._peak_flops = job.group.sum([matmul_rate(job.engine.device, job.engine.ops.dtype)])[0]
        self._saved_step, self._saved_at = job.trainer.steps, time.monotonic()

    def run(self) -> Ending | None:
        """None when the last step is done. The state is on the disk whenever this returns."""
        job, ending = self._job, None
        if (row := self._record["unfinished_row"]) is not None:
            ending = self._finish_step(row)
        elif job.trainer.steps == 0 and job.settings.init_from:
            self._record["eval_before"] = before = self._evaluate()
            if before and self._reporter:
                self._reporter.before_training(before)
        ending = ending or self._decide()[0]
        with closing(prefetch(self._prepare, range(job.trainer.steps, job.max_steps))) as upcoming:
            while ending is None and job.trainer.steps < job.max_steps:
                started = time.perf_counter()
                ending = self._finish_step(self._step(*next(upcoming), started))
        self._saver.wait()
        return ending

    def _prepare(self, step: int) -> tuple[list[Batch], float]:
        batches = self._job.batches(step)
        return batches, sum(necessary_flops(self._job.model.config, batch) for batch in batches)

    def _step(self, batches: list[Batch], flops: float, started: float) -> dict[str, Any]:
        """One update. Returns its row of metrics."""
        job, group = self._job, self._job.group
        data_seconds, stopwatch = time.perf_counter() - started, Stopwatch(job.engine.device, group)

        def after_micro_batch() -> None:
            self._beat()
            stopwatch.mark()

        result = job.step(batches, after_micro_batch)
        ranks = group.table([sum(batch.tokens for batch in batches), flops, data_seconds, stopwatch.seconds()])
        tokens, seconds = int(ranks[:, 0].sum()), time.perf_counter() - started
        return {
            "step": job.trainer.steps,
            "loss": result.loss,
            "mlm_loss": result.loss_parts[0],
            "nsp_loss": result.loss_parts[1],
            "loss_scale": result.loss_scale,
            "learning_rate": result.learning_rate,
            "grad_norm": result.grad_norm,
            "skipped": result.skipped,
            "tokens": tokens,
            "max_rank_tokens": int(ranks[:, 0].max()),
            "seconds": seconds,
            "tokens_per_second": tokens / seconds,
            "utilisation": float(ranks[:, 1].sum()) / seconds / self._peak_flops,
            "data_seconds": float(ranks[:, 2].max()),
            "compute_seconds": float(ranks[:, 3].mean()),
            "max_rank_compute_seconds": float(ranks[:, 3].max()),
            "slowest_rank": int(ranks[:, 3].argmax()),
        }

    def _finish_step(self, row: dict[str, Any]) -> Ending | None:
        job, record, step = self._job, self._record, row["step"]
        settings, is_last = job.settings, step == job.max_steps
        scores = self._evaluate() if is_last or _falls_on(step, settings.eval_every) else {}
        # A signal cut the evaluation short: the checkpoint keeps the row, and the resumed run completes it.
        record["unfinished_row"] = row if scores is None else None
        if self._reporter:
            before = self._reporter.records.mark()
            self._reporter.step(row | (scores or {}))
            record["records"] = before if scores is None else self._reporter.records.mark()

        loss = (scores or {}).get("eval_mlm_loss")
        record["eval_loss"] = loss if loss is not None and math.isfinite(loss) else None
        is_best = record["eval_loss"] is not None and record["eval_loss"] < (record["best_eval_loss"] or math.inf)
        if is_best:
            record["best_eval_loss"] = loss
        ending, overdue = self._decide()
        if is_last and scores is not None:
            ending = None
        record["permanent"] = _falls_on(step, settings.keep_every)
        record["regular"] = bool(
            ending or is_last or overdue or record["permanent"] or _falls_on(step, settings.checkpoint_every)
        )
        if (record["regular"] or is_best) and step != self._saved_step:
            self._saver.save(record, self._reporter.records.sync if self._reporter else lambda: None)
            self._saved_step, self._saved_at = step, time.monotonic()
        elif is_best:  # it was saved before its evaluation was complete
            self._saver.note_eval_loss(record["eval_loss"])
        return ending

    def _decide(self) -> tuple[Ending | None, bool]:
        """Collective. Whether to stop, and whether the clock asks for a checkpoint. Any one rank can say so."""
        settings, now = self._job.settings, time.monotonic()
        overdue = now - self._saved_at >= 60 * settings.checkpoint_minutes
        mine = [self._signals.received, now >= self._deadline, overdue, self._saver.failed]
        number, out_of_time, any_overdue, failed = self._job.group.table(mine).max(axis=0)
        if failed:
            self._saver.wait()
        ending = None
        if number:
            ending = Ending(signal.Signals(int(number)).name, by_signal=True)
        elif out_of_time:
            ending = Ending("--max-minutes")
        elif self._job.trainer.steps >= (settings.stop_at_step or math.inf):
            ending = Ending("--stop-at-step")
        return ending, bool(any_overdue)

    def _evaluate(self) -> dict[str, float | None] | None:
        """Collective. The first set's figures have plain names, and the others' end in the set's. None on a signal."""
        job = self._job
        columns: dict[str, float | None] = {}
        for number, (name, eval_set) in enumerate(job.data.eval_sets.items()):
            scores = score(
                job.engine,
                eval_set,
                job.group,
                max(job.micro_batch_size, 1024 // job.settings.max_seq_length),
                limit=job.settings.eval_samples,
                unigram=self._unigram,
                stop=lambda: bool(self._signals.received),
            )
            if scores is None:
                return None
            suffix = f"/{name}" if number else ""
            columns |= {
                f"eval_mlm_loss{suffix}": scores.mlm_loss,
                f"eval_mlm_accuracy{suffix}": scores.mlm_accuracy,
                f"unigram_loss{suffix}": scores.unigram_loss,
            }
            if scores.nsp_accuracy is not None:
                columns[f"eval_nsp_accuracy{suffix}"] = scores.nsp_accuracy
        return columns


def _falls_on(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
