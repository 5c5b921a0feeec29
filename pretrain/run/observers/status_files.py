"""Keeping status.json, health.json and config.yaml current while a run goes."""

import time

from pretrain.config.yaml_files import write_config
from pretrain.run.health import Facts
from pretrain.run.job import Job
from pretrain.run.metric_rows import Row
from pretrain.run.observers import Observer
from pretrain.run.observers.health import Health
from pretrain.store.run_folder import RunFolder

_STATUS_SECONDS = 10


class StatusFiles(Observer):
    name = "the run's status"

    def __init__(self, job: Job, folder: RunFolder, health: Health) -> None:
        self._job, self._folder, self._health = job, folder, health
        self._plan, self._status_at = job.plan, time.monotonic()
        self._facts: Facts = health.monitor.facts
        self._facts.write(folder)

    def before_training(self, scores: Row) -> None:
        self._write_changes()

    def observe(self, row: Row) -> None:
        self._write_changes()
        if time.monotonic() - self._status_at > _STATUS_SECONDS:
            self._status_at = time.monotonic()
            self._folder.write_status("running", row["step"], self._plan.max_steps)

    def _write_changes(self) -> None:
        if self._plan is not self._job.plan:
            self._plan = self._job.plan
            write_config(self._folder.config, self._plan.settings)
        if self._facts is not self._health.monitor.facts:
            self._facts = self._health.monitor.facts
            self._facts.write(self._folder)
