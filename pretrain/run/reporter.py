"""All that rank 0 tells of a run while it goes."""

import dataclasses
import logging
import time
from collections.abc import Mapping
from typing import Any

from pretrain.model.start import unigram_log_probabilities
from pretrain.run import dashboard, defaults
from pretrain.run.examples import LEGEND, Examples
from pretrain.run.folder import RunFolder
from pretrain.run.health import Facts, Monitor
from pretrain.run.health.change import eval_losses
from pretrain.run.job import Job
from pretrain.run.progress import Progress
from pretrain.run.records import Records

log = logging.getLogger(__name__)

_STATUS_SECONDS = 10


class Reporter:
    def __init__(self, job: Job, folder: RunFolder, mark: Mapping[str, Any] | None) -> None:
        self._job, self._folder = job, folder
        step, settings = job.trainer.steps, job.settings.model_dump(mode="json")
        earlier = Facts.read(folder) if step else None
        facts = dataclasses.replace(facts_of(job), eval_before=earlier.eval_before if earlier else {})
        facts.write(folder)
        self.records = Records(folder, step, mark)
        self._monitor = Monitor(facts, self.records.health)
        self._examples = Examples(next(iter(job.data.eval_sets.values())), job.data.tokenizer)
        if step == 0:
            pairs, scaled = settings["objective"] != "mlm", settings["precision"] == "fp16"
            self.records.add_summary(0, dashboard.layout(facts.eval_sets, pairs=pairs, scaled=scaled))
            self.records.add_summary(0, dashboard.hyperparameters(settings))
        given = {name: value for name, value in settings.items() if value not in (None, [])}
        self.records.add_summary(step, dashboard.table("settings", given | {"ranks": job.group.size}))
        self._progress = Progress(step, job.max_steps)
        self._status_at = time.monotonic()

    def before_training(self, scores: Mapping[str, Any]) -> None:
        """The evaluation of a model that has come from elsewhere."""
        self._monitor.facts = facts = dataclasses.replace(self._monitor.facts, eval_before=dict(scores))
        facts.write(self._folder)
        self.records.add_scalars(0, scores)
        self._show_examples(0)
        losses = eval_losses(scores, facts)
        each = (f"{loss:.3f}{f' on {name}' * facts.has_eval_data}" for name, loss in losses.items())
        log.info("Before training: held-out loss %s", ", ".join(each))

    def step(self, row: Mapping[str, Any]) -> None:
        step, findings = row["step"], self._monitor.observe(row)
        self.records.health = self._monitor.state()
        exchange = max(0.0, row["seconds"] - row["compute_seconds"] - row["data_seconds"])
        self.records.add_row(row, {"exchange_seconds": exchange, "health/problems": len(self._monitor.standing())})
        self._progress.update(row)
        for finding in findings:
            log.warning("%s", finding)
            self.records.add_summary(step, dashboard.paragraphs(f"health/{finding.name}", [f"Warning: {finding}"]))
        if "eval_mlm_loss" in row:
            self._show_examples(step)
        if time.monotonic() - self._status_at > _STATUS_SECONDS:
            self._folder.write_status("running", step, self._job.max_steps)
            self._status_at = time.monotonic()

    def close(self) -> None:
        self._progress.close()
        self.records.close()

    def _show_examples(self, step: int) -> None:
        lines = [f"{LEGEND}:", *self._examples.filled(self._job.engine)]
        self.records.add_summary(step, dashboard.paragraphs("eval/filled_masks", lines))


def facts_of(job: Job) -> Facts:
    settings, data, config = job.settings, job.data, job.model.config
    usual = defaults.resolve(settings.model_copy(update={"learning_rate": None}), config, data.samples_per_epoch, None)
    assert settings.learning_rate is not None and usual.learning_rate and settings.warmup_steps is not None
    counts = data.token_counts
    log_probabilities = unigram_log_probabilities(counts, config.vocab_size)[: len(counts)]
    return Facts(
        max_steps=job.max_steps,
        warmup_steps=settings.warmup_steps,
        learning_rate=settings.learning_rate,
        usual_learning_rate=usual.learning_rate,
        start="trained" if settings.init_from else settings.weight_init,
        mask_rate=settings.mask_rate,
        epochs_per_step=settings.global_batch_size / data.samples_per_epoch,
        unigram_loss=float(-(counts @ log_probabilities) / max(1, counts.sum())),
        eval_sets=tuple(data.eval_sets),
        has_eval_data=bool(settings.eval_data),
        hosts=tuple(job.group.hosts),
        crowded=job.group.crowded,
    )
