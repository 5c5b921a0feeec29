"""The program that talks to one tracker. It answers each line of JSON on its standard input with one line.

The clients patch the standard streams, hold the interpreter's lock, and wait at exit for a server that may be down.
In a process of their own none of that reaches training. This module imports only the standard library and them.
"""

import json
import os
import re
import signal
import sys
import time
import uuid
from pathlib import Path
from typing import Any

Rows = list[tuple[int, dict[str, float]]]  # a step, and its values by name
NO_STEP = -1  # step 0 is the evaluation of a model that came from elsewhere


class Wandb:
    """`step` is the last one that the tracker has. Offline, only the run's folder can tell."""

    def __init__(self, folder: Path, settings: dict[str, Any], run_id: str | None, step: int) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.pop("WANDB_SERVICE", None)  # that of a notebook or a sweep, whose own run must go on
        import wandb

        self.id = run_id or uuid.uuid4().hex[:12]
        self._run = run = wandb.init(
            id=self.id,
            resume="allow",
            project=os.environ.get("WANDB_PROJECT") or "pretrain",
            name=os.environ.get("WANDB_NAME") or folder.name,
            dir=os.environ.get("WANDB_DIR") or folder,
            settings=wandb.Settings(console="off", save_code=False),
        )
        run.config.update(settings, allow_val_change=True)
        is_online = not (run.offline or run.disabled)
        self.step = run.step - 1 if is_online else step
        self.address = run.url if is_online else f"offline, in {Path(run.dir).parent}"

    def send(self, rows: Rows) -> None:
        for step, values in rows:
            self._run.log(values, step=step, commit=True)

    def end(self, state: str) -> None:
        self._run.summary["state"] = state
        self._run.finish(exit_code=int(state == "failed"))


class Mlflow:
    _STEP = "pretrain.step"  # a tag, which is set by the request that logs that step

    def __init__(self, folder: Path, settings: dict[str, Any], run_id: str | None, step: int) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # mlflow-skinny has no other without a server
        import mlflow
        from mlflow.entities import Param, RunTag

        self._client = client = mlflow.MlflowClient(os.environ.get("MLFLOW_TRACKING_URI") or str(folder / "mlruns"))
        run = self._find(run_id) or client.create_run(self._experiment(), run_name=folder.name)
        self.id, self.step = str(run.info.run_id), int(run.data.tags.get(self._STEP, NO_STEP))
        self.address = f"run {self.id} in {re.sub('//[^/]*@', '//', client.tracking_uri)}"
        client.update_run(self.id, "RUNNING")
        # A parameter can never change, so one that a resume has changed gets a tag of its name.
        texts, known = {name: str(value)[:6000] for name, value in settings.items()}, run.data.params
        new = [Param(name, text) for name, text in texts.items() if name not in known]
        now = known | run.data.tags
        changed = [RunTag(name, text) for name, text in texts.items() if name in known and now[name] != text]
        client.log_batch(self.id, params=new, tags=changed)

    def send(self, rows: Rows) -> None:
        from mlflow.entities import Metric, RunTag

        now = int(1000 * time.time())
        metrics = [Metric(self._name(name), each, now, step) for step, values in rows for name, each in values.items()]
        self._client.log_batch(self.id, metrics, tags=[RunTag(self._STEP, str(rows[-1][0]))], synchronous=True)

    def end(self, state: str) -> None:
        self._client.set_terminated(self.id, {"finished": "FINISHED", "failed": "FAILED"}.get(state, "KILLED"))

    def _find(self, run_id: str | None) -> Any:
        """None if the run has been deleted, or is on another server."""
        from mlflow.exceptions import MlflowException

        try:
            run = self._client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def _experiment(self) -> str:
        if given := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return given
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "pretrain"
        found = self._client.get_experiment_by_name(name)
        return str(found.experiment_id if found else self._client.create_experiment(name))

    @staticmethod
    def _name(name: str) -> str:
        """In a folder each name is a file's path, so eval/loss and eval/loss/SET could not both be there."""
        section, _, rest = name.partition("/")
        return section + "/" + re.sub(r"[^\w.\- ]", "_", rest.replace("/", "."))[:200]


def serve(kind: str) -> None:
    """Without a last request to end, as when training is killed, it closes the run as failed."""
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):  # a scheduler sends them to the whole job
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever the client prints

    def answer(**values: Any) -> None:
        answers.write(json.dumps(values) + "\n")

    requests, client, state = (json.loads(line) for line in sys.stdin), None, "failed"
    try:
        first = next(requests)
        client = (Wandb if kind == "wandb" else Mlflow)(Path(first.pop("folder")), **first)
        answer(id=client.id, step=client.step, address=client.address)
        for request in requests:
            if "state" in request:
                state = request["state"]
                break
            client.send(request["rows"])
            answer()
    except Exception as error:
        answer(error=" ".join(f"{type(error).__name__}: {error}".split())[:300])
    finally:
        if hasattr(signal, "alarm"):
            signal.alarm(60)  # nobody may be left to end this process
        if client:
            client.end(state)
    answer()


if __name__ == "__main__":
    serve(sys.argv[1])
