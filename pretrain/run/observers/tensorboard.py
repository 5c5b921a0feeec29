"""TensorBoard's event files. A resumed run cuts them back to its checkpoint, so each step appears once."""

import io
import os
import time
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from pretrain.privacy import public_settings
from pretrain.run.job import Job
from pretrain.run.metric_rows import Row, chart_values, is_evaluated
from pretrain.run.observers import Observer, dashboard
from pretrain.run.observers.filled_masks import filled_masks
from pretrain.run.observers.health import Health
from pretrain.store.files import sync
from pretrain.store.run_folder import RunFolder

_EVENTS = "events.out.tfevents."


class TensorBoard(Observer):
    name = "tensorboard"

    def __init__(self, job: Job, folder: RunFolder, health: Health) -> None:
        self._job, self._health, step = job, health, job.trainer.steps
        stored = job.stored_states.get(self.name, {})
        last = stored.get("events_file", "")
        folder.tensorboard.mkdir(exist_ok=True)
        for path in folder.tensorboard.glob(f"{_EVENTS}*.pretrain"):
            if path.name > last:
                path.unlink()
            elif path.name == last and path.stat().st_size > stored["events"]:
                os.truncate(path, stored["events"])
        # A new file, since a TensorBoard that is already open only reads on. Names sort in the order of writing.
        number = int(last.split(".")[3]) + 1 if last else 0
        self._path = folder.tensorboard / f"{_EVENTS}{number:08d}.{time.time_ns()}.pretrain"
        self._file = self._path.open("wb", buffering=0)
        self._write(Event(wall_time=time.time(), step=step, file_version="brain.Event:2"))

        settings = public_settings(job.plan.settings | {"max_steps": job.plan.max_steps})  # people upload event files
        if not last:
            loss, charts = job.objective.watched(), job.objective.charts()
            charts |= {"pair_accuracy": "Minimal pairs right"} if job.inputs.minimal_pairs else {}
            self._add(step, dashboard.layout(loss, charts, list(job.data.eval_sets), settings["precision"] == "fp16"))
            self._add(step, dashboard.hyperparameters(settings, [loss, *charts][:2]))
        self._add(step, dashboard.table("settings", settings | {"ranks": job.group.size}))

    def before_training(self, scores: Row) -> None:
        self._add_scalars({"step": 0, **scores})
        self._add_filled_masks(0)

    def observe(self, row: Row) -> None:
        exchange = max(0.0, row["seconds"] - row["compute_seconds"] - row["data_seconds"])
        problems = len(self._health.monitor.standing())
        self._add_scalars({**row, "exchange_seconds": exchange, "health/problems": problems})
        for finding in self._health.findings:
            self._add(row["step"], dashboard.paragraphs(f"health/{finding.name}", [f"Warning: {finding}"]))
        if is_evaluated(row):
            self._add_filled_masks(row["step"])

    def state(self) -> dict[str, Any]:
        return {"events_file": self._path.name, "events": self._file.tell()}

    def sync(self) -> None:
        sync(self._path)

    def close(self) -> None:
        self._file.close()

    def _add_scalars(self, row: Row) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in chart_values(row).items()]
        self._add(row["step"], Summary(value=values))

    def _add_filled_masks(self, step: int) -> None:
        if lines := filled_masks(self._job.objective, self._job.data):
            self._add(step, dashboard.paragraphs("eval/filled_masks", [f"{self._job.objective.legend}:", *lines]))

    def _add(self, step: int, summary: Summary) -> None:
        self._write(Event(wall_time=time.time(), step=step, summary=summary))

    def _write(self, event: Event) -> None:
        RecordWriter(record := io.BytesIO()).write(event.SerializeToString())
        if (written := self._file.write(record.getvalue())) < record.tell():  # half a record would hide all after it
            self._file.seek(self._file.truncate(self._file.tell() - written))
            raise OSError(f"{self._path} cannot grow")
