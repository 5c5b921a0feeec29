"""W&B and MLflow. Rows wait in metrics.jsonl, so a tracker that is slow or down loses none and costs no memory."""

import contextlib
import importlib.util
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Iterator
from typing import Any

from pretrain.config.request import Request
from pretrain.errors import UserError
from pretrain.privacy import public_settings, without_secrets
from pretrain.run.evaluator import Evaluator
from pretrain.run.job import Job
from pretrain.run.metric_rows import Row, chart_values
from pretrain.run.observers import Observer
from pretrain.run.observers.metrics_file import end_of_rows
from pretrain.run.trackers import clients, identity
from pretrain.store.files import finite
from pretrain.store.run_folder import RunFolder

log = logging.getLogger(__name__)

_SEND_SECONDS = 5.0
_RETRY_SECONDS = 30.0  # doubled each time, up to 32 times that
_LAST_SECONDS, _HURRIED_SECONDS = 45.0, 5.0  # for the last rows; other ranks wait 60 s, or 10 s after an error
_VALUES = 800  # in a request; MLflow takes 1,000


def require_clients(request: Request) -> None:
    """For a new run. One that is resumed goes on without them, with a warning."""
    for name in _trackers(request.setting("report_to")):
        is_local = name == "mlflow" and not os.environ.get("MLFLOW_TRACKING_URI")
        if not all(map(importlib.util.find_spec, [name, *["sqlalchemy", "alembic"] * is_local])):
            raise UserError(f"--report-to {name} needs its client: pip install 'pretrain[{name}]'")


def _trackers(report_to: Collection[str]) -> list[str]:
    return [name for name in ("wandb", "mlflow") if name in report_to]


@contextlib.contextmanager
def tracking(job: Job, folder: RunFolder, evaluator: Evaluator) -> Iterator[list["Tracker"]]:
    """Enter it once metrics.jsonl is cut back, and leave it once status.json says how the job has ended."""
    trackers = [
        Tracker(name, job, folder, evaluator) for name in _trackers(job.plan.output.report_to) if job.group.rank == 0
    ]
    try:
        yield trackers
    finally:
        state = "failed"
        with contextlib.suppress(OSError, UserError):
            if trackers and (status := folder.read_status()) and status["state"] != "running":
                state = status["state"]
        seconds = _LAST_SECONDS if state in ("finished", "stopped") else _HURRIED_SECONDS
        deadline = time.monotonic() + min(seconds, job.plan.output.stall_timeout / 2)
        for each in trackers:
            each.end(state)
        for each in trackers:
            each.wait(deadline)


class Tracker(Observer):
    """Training only notes how far the rows are complete. A thread hands them to the client's process."""

    def __init__(self, name: str, job: Job, folder: RunFolder, evaluator: Evaluator) -> None:
        self.name, self._job, self._folder, self._scores = name, job, folder, evaluator.state
        self._first_step, self._rollback = job.trainer.steps, job.plan.history.rollback
        self._complete = job.trainer.steps - (self._scores.unfinished_row is not None) or clients.NO_STEP
        self._state, self._ending = "", threading.Event()
        self._client: subprocess.Popen[str] | None = None
        self._run: identity.TrackedRun | None = None
        self._has_warned = False
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def observe(self, row: Row) -> None:
        if self._scores.unfinished_row is None:  # or the next job logs it again, with its evaluation
            self._complete = row["step"]

    def end(self, state: str) -> None:
        """It outlives the other observers, so that it can tell how the job has ended."""
        self._state = state
        self._ending.set()

    def wait(self, deadline: float) -> None:
        self._thread.join(max(0.0, deadline - time.monotonic()))
        if self._thread.is_alive():
            self._warn("it is too slow to wait for")
            self._kill()
            self._thread.join(1)

    def _work(self) -> None:
        pause = _RETRY_SECONDS
        while True:
            try:
                self._report()
                return
            except (OSError, ValueError, UserError) as error:
                self._warn(str(error))
            finally:
                self._kill()
                self._reap()
            if self._ending.wait(pause):
                return
            pause = min(2 * pause, 32 * _RETRY_SECONDS)

    def _report(self) -> None:
        self._run = run = self._run or identity.run_to_continue(
            self._folder, self.name, self._first_step, self._rollback
        )
        identity.write(self._folder, self.name, run)  # a rollback counts even if the tracker is down
        self._client = subprocess.Popen(
            [sys.executable, "-P", clients.__file__, self.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # a launcher waits for every process that holds its pipe
            text=True,
            start_new_session=True,
        )
        settings = public_settings(self._job.plan.settings | {"max_steps": self._job.plan.max_steps})
        given = os.environ.get(f"{self.name.upper()}_RUN_ID")
        ids = {"given_id": None if given in (run.id, run.given_id) else given, "run_id": run.id}
        opened = self._ask(folder=str(self._folder.path), settings=settings, step=run.step, **ids)
        run.id, run.step, run.given_id = opened["id"], opened["step"], given or run.given_id
        identity.write(self._folder, self.name, run)
        if not self._ending.is_set() or self._state == "finished":  # after a signal, the log's reader may have gone
            log.info("Reporting to %s: %s", self.name, without_secrets(opened["address"]))
        is_last, pause = False, 0.0
        while not is_last:
            is_last, pause = self._ending.wait(pause), _SEND_SECONDS
            for rows in self._unsent(run.step, self._complete):
                self._ask(rows=rows)
                run.step = rows[-1][0]
                identity.write(self._folder, self.name, run)
        self._ask(state=self._state)

    def _unsent(self, sent: int, complete: int) -> Iterator[clients.Rows]:
        if sent < 0 <= complete and (before := self._scores.before):
            yield [(0, chart_values(finite(before)))]
        if complete <= max(sent, 0) or not self._folder.metrics.exists():
            return
        rows: clients.Rows = []
        with self._folder.metrics.open("rb") as file:
            file.seek(end_of_rows(self._folder, sent) if sent > 0 else 0)
            for line in file:
                try:
                    step, values = (row := json.loads(line))["step"], chart_values(row)
                except (ValueError, TypeError, KeyError):  # it is being written, or was damaged
                    continue
                if step > complete:
                    break
                if rows and (len(rows) + 1) * len(values) > _VALUES:
                    yield rows
                    rows = []
                rows.append((step, values))
        yield from [rows] * bool(rows)

    def _ask(self, **request: Any) -> dict[str, Any]:
        assert self._client and self._client.stdin and self._client.stdout
        print(json.dumps(request), file=self._client.stdin, flush=True)
        answer = dict(json.loads(self._client.stdout.readline() or '{"error": "its client has ended"}'))
        if "error" in answer:
            raise OSError(answer["error"])
        return answer

    def _kill(self) -> None:
        """With whatever the client has started."""
        if (client := self._client) and client.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(client.pid, signal.SIGKILL) if hasattr(os, "killpg") else client.kill()

    def _reap(self) -> None:
        if client := self._client:
            with contextlib.suppress(OSError), client:  # which closes its pipes
                client.wait()

    def _warn(self, why: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "cannot report to %s (%s). Training is not affected, and what it misses is sent once it answers, "
                "or when this command is run again",
                *(self.name, " ".join(without_secrets(why).split())[:300]),
            )
