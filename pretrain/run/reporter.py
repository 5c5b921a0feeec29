"""All that rank 0 tells of a run while it goes."""

import logging
import time
from collections.abc import Mapping
from typing import Any

from pretrain.run.folder import RunFolder
from pretrain.run.job import Job
from pretrain.run.progress import Progress
from pretrain.run.records import Records

log = logging.getLogger(__name__)

_STATUS_SECONDS = 10


class Reporter:
    def __init__(self, job: Job, folder: RunFolder, mark: Mapping[str, Any] | None) -> None:
        self._job, self._folder = job, folder
        self.records = Records(folder, job.trainer.steps, mark)
        self._progress = Progress(job.trainer.steps, job.max_steps)
        self._status_at = time.monotonic()

    def before_training(self, scores: Mapping[str, Any]) -> None:
        """The evaluation of a model that has come from elsewhere."""
        self.records.add_scalars(0, scores)
        log.info("Before training: held-out loss %.3f", scores["eval_mlm_loss"])

    def step(self, row: Mapping[str, Any]) -> None:
        self.records.add_row(row)
        self._progress.update(row)
        if time.monotonic() - self._status_at > _STATUS_SECONDS:
            self._folder.write_status("running", row["step"], self._job.max_steps)
            self._status_at = time.monotonic()

    def close(self) -> None:
        self._progress.close()
        self.records.close()
