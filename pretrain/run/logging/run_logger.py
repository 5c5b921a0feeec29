"""All that rank 0 tells of a run while it goes."""

import dataclasses
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tensorboard.compat.proto.summary_pb2 import Summary

from pretrain.config.yaml_files import write_config
from pretrain.model.init.weight_init import unigram_log_probabilities
from pretrain.plan.resolve import usual_learning_rate
from pretrain.run.health import Facts, Monitor
from pretrain.run.health.change import eval_losses
from pretrain.run.job import Job
from pretrain.run.logging import dashboard
from pretrain.run.logging.filled_masks import filled_masks
from pretrain.run.logging.progress_bar import Progress
from pretrain.run.logging.sinks import JsonLines, Sink, TensorBoard
from pretrain.run.metric_rows import Row, describe_further_losses, is_evaluated, loss_name
from pretrain.store.run_folder import RunFolder

log = logging.getLogger(__name__)

_STATUS_SECONDS = 10


class RunLogger:
    """Any part of it may fail, with one warning, and training goes on."""

    def __init__(self, job: Job, folder: RunFolder, trackers: Mapping[str, Sink]) -> None:
        self._job, self._folder, self._plan = job, folder, job.plan
        step, settings, marks = job.trainer.steps, job.plan.model_dump(mode="json"), job.state.records or {}
        self._failed: set[str] = set()
        self._monitor = Monitor(facts := facts_of(job), marks.get("health"))
        self._sinks: dict[str, Sink] = {folder.metrics.name: JsonLines(folder), **trackers}
        self._board: TensorBoard | None = None
        with self._guard(folder.health.name):
            facts.write(folder)
        with self._guard("TensorBoard"):
            self._sinks["TensorBoard"] = self._board = TensorBoard(folder, step, marks)
        if not marks:
            loss, charts = job.objective.loss_names[0], job.objective.charts()
            charts = {**charts, "pair_accuracy": "Minimal pairs right"} if job.pairs else charts
            self._show(step, dashboard.layout(loss, charts, facts.eval_sets, job.plan.precision == "fp16"))
            self._show(step, dashboard.hyperparameters(settings, [loss, *charts][:2]))
        given = {name: value for name, value in settings.items() if value not in (None, [])}
        self._show(step, dashboard.table("settings", given | {"ranks": job.group.size}))
        self._progress = Progress(step, job.plan.max_steps)
        self._status_at = time.monotonic()

    def before_training(self, scores: Mapping[str, Any]) -> None:
        """The evaluation of a model that has come from elsewhere."""
        self._monitor.facts = facts = dataclasses.replace(self._monitor.facts, eval_before=dict(scores))
        with self._guard(self._folder.health.name):
            facts.write(self._folder)
        for name, sink in self._sinks.items():
            if not isinstance(sink, JsonLines):  # which has a row for each step, and no other
                with self._guard(name):
                    sink.add_row({"step": 0, **scores}, {})
        self._show_examples(0)
        losses = eval_losses(scores, facts)
        each = (
            f"{loss:.3f}{f' on {name}' * (facts.has_eval_data or len(losses) > 1)}" for name, loss in losses.items()
        )
        log.info(
            "Before training: held-out %s %s", loss_name(scores), ", ".join([*each, *describe_further_losses(scores)])
        )

    def step(self, row: Row, quiet: bool = False) -> None:
        """`quiet` prints nothing. After a signal the reader may have gone, and a launcher that writes to it dies."""
        if self._plan is not self._job.plan:
            self._note_new_lengths()
        step, findings = row["step"], self._monitor.observe(row)
        if (phase := self._job.timeline.phase(step - 1)).index and step == phase.first_step + 1 and not quiet:
            log.info("Phase %d begins at step %d", phase.index + 1, step)
        if self._monitor.is_sound:
            self._job.state.healthy_step = step
        exchange = max(0.0, row["seconds"] - row["compute_seconds"] - row["data_seconds"])
        for name, sink in self._sinks.items():
            with self._guard(name):
                sink.add_row(row, {"exchange_seconds": exchange, "health/problems": len(self._monitor.standing())})
        if not quiet:
            with self._guard("the progress bar"):
                self._progress.update(row, self._job.plan.max_steps)
        for finding in findings:
            log.warning("%s", finding)
            self._show(step, dashboard.paragraphs(f"health/{finding.name}", [f"Warning: {finding}"]))
        if is_evaluated(row):
            self._show_examples(step)
        if time.monotonic() - self._status_at > _STATUS_SECONDS:
            self._status_at = time.monotonic()
            with self._guard(self._folder.status.name):
                self._folder.write_status("running", step, self._job.plan.max_steps)

    def mark(self) -> dict[str, Any]:
        """What a checkpoint needs to cut the logs back to this moment."""
        marks = {key: value for sink in self._sinks.values() for key, value in sink.mark().items()}
        return (self._job.state.records or {}) | marks | {"health": self._monitor.state()}

    def sync(self) -> None:
        for name, sink in self._sinks.items():
            with self._guard(name):
                sink.sync()

    def close(self) -> None:
        with self._guard("the progress bar"):
            self._progress.close()
        for name, sink in self._sinks.items():
            with self._guard(name):
                sink.close()

    def _note_new_lengths(self) -> None:
        self._plan = plan = self._job.plan
        self._monitor.facts = dataclasses.replace(self._monitor.facts, max_steps=plan.max_steps)
        with self._guard(self._folder.config.name):
            write_config(self._folder.config, plan.stored())
            self._monitor.facts.write(self._folder)

    def _show(self, step: int, summary: Summary) -> None:
        if self._board:
            with self._guard("TensorBoard"):
                self._board.add_summary(step, summary)

    def _show_examples(self, step: int) -> None:
        with self._guard("the filled masks"):
            lines = [f"{self._job.objective.legend}:", *filled_masks(self._job.objective, self._job.data)]
            self._show(step, dashboard.paragraphs("eval/filled_masks", lines))

    @contextmanager
    def _guard(self, name: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:  # rich exits on a broken pipe
            if name not in self._failed:
                self._failed.add(name)
                log.warning("cannot write %s (%s), but training goes on", name, error)


def facts_of(job: Job) -> Facts:
    settings, data, config = job.plan.first_phase(), job.data, job.model.config
    counts = data.token_counts
    log_probabilities = unigram_log_probabilities(counts, config.vocab_size)[: len(counts)]
    return Facts(
        max_steps=job.plan.max_steps,
        warmup_steps=settings.warmup_steps,
        learning_rate=settings.learning_rate,
        usual_learning_rate=usual_learning_rate(settings, config),
        start="trained" if settings.init_from else settings.weight_init,
        mask_rate=settings.mask_rate,
        epochs_per_step=settings.global_batch_size / data.samples_per_epoch,
        unigram_loss=float(-(counts @ log_probabilities) / max(1, counts.sum())),
        eval_sets=tuple(data.eval_sets),
        has_eval_data=bool(settings.eval_data),
        eval_before=job.state.eval_before or {},
        hosts=tuple(job.group.hosts),
        crowded=job.group.crowded,
    )
