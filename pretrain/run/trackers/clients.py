"""The program that talks to one tracker. It answers each line of JSON on its standard input with one line.

The clients patch the standard streams, hold the interpreter's lock, and wait at exit for a server that may be down.
In a process of their own none of that reaches training. This module imports only the standard library and them.
"""

import itertools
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
MLFLOW_STORE = "mlflow.db"  # in the run's folder


class Wandb:
    """`step` is the last one that the tracker has. Offline, only the run's folder can tell.

    `given_id` is the environment's, as in a sweep. A run that has another's rows is left to that one.
    """

    def __init__(
        self, folder: Path, settings: dict[str, Any], given_id: str | None, run_id: str | None, step: int
    ) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.pop("WANDB_SERVICE", None)  # that of a notebook or a sweep, whose own run must go on
        self._folder, self._environment = folder, dict(os.environ)
        run = self._open(given_id, "allow") if given_id else None
        if run and self._last_step(run) != NO_STEP:
            run = run.finish()
        self._run = run = run or (run_id and self._open(run_id, "must")) or self._open(uuid.uuid4().hex[:12], "allow")
        if not run.resumed:
            run.name = os.environ.get("WANDB_NAME") or folder.name
        run.config.update(settings, allow_val_change=True)
        is_online, self.id = not (run.offline or run.disabled), run.id
        self.step = step if run.id == run_id and not is_online else self._last_step(run)
        self.address = run.url if is_online else f"offline, in {Path(run.dir).parent}"

    def _open(self, run_id: str, resume: str) -> Any:
        """None if the run has been deleted, or must be there and is not. The server never takes a deleted id again."""
        import wandb

        wandb.teardown()  # so that it reads the environment anew
        os.environ.update(self._environment, WANDB_RUN_ID=run_id)  # in a sweep, no other way to give one is heeded
        if self._environment.get("WANDB_RUN_ID", run_id) != run_id:
            for name in ("WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH"):
                os.environ.pop(name, None)
        os.environ["WANDB_PROJECT"] = os.environ.get("WANDB_PROJECT") or "pretrain"
        try:
            return wandb.init(
                resume="must" if resume == "must" and wandb.setup().settings.mode == "online" else "allow",
                dir=os.environ.get("WANDB_DIR") or self._folder,
                # Its metadata would be local paths, the git remote and every SLURM_ variable.
                settings=wandb.Settings(
                    console="off",
                    program="pretrain",
                    save_code=False,
                    disable_git=True,
                    x_disable_meta=True,
                    x_save_requirements=False,
                ),
            )
        except wandb.Error as error:
            if (resume == "must" and isinstance(error, wandb.errors.UsageError)) or "and deleted" in str(error):
                return None
            raise

    @staticmethod
    def _last_step(run: Any) -> int:
        if run.resumed:
            run.log({}, step=0, commit=False)  # it is dropped, but until a first row the client reports step 0
        return int(run.step) - 1

    def send(self, rows: Rows) -> None:
        for step, values in rows:
            self._run.log(values, step=step, commit=True)

    def end(self, state: str) -> None:
        self._run.summary["state"] = state
        self._run.finish(exit_code=int(state == "failed"))


class Mlflow:
    _STEP = "pretrain.step"  # a tag, which is set by the request that logs that step

    def __init__(
        self, folder: Path, settings: dict[str, Any], given_id: str | None, run_id: str | None, step: int
    ) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # for a folder that the user has named
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # its 7 take minutes, and we retry anyway
        if not (uri := os.environ.get("MLFLOW_TRACKING_URI")):
            os.chdir(folder)  # a URI cannot hold every name of a folder
        import mlflow
        from mlflow.entities import Param, RunTag

        self._client = client = mlflow.MlflowClient(uri or f"sqlite:///{MLFLOW_STORE}")
        given = self._find(given_id)
        run = given if given and self._STEP not in given.data.tags else self._find(run_id)
        run = run or client.create_run(self._experiment(), run_name=folder.name)
        self.id, self.step = str(run.info.run_id), int(run.data.tags.get(self._STEP, NO_STEP))
        experiment = client.get_experiment(run.info.experiment_id).name
        self.address = f"run {self.id} of the experiment {experiment} in {uri or f'sqlite:///{folder / MLFLOW_STORE}'}"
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
        name = first = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "pretrain"
        numbers = itertools.count(2)
        # A deleted one keeps its name, and takes no runs. Restoring it would bring its runs back.
        while (found := self._client.get_experiment_by_name(name)) and found.lifecycle_stage != "active":
            name = f"{first}-{next(numbers)}"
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
        answer(error=f"{type(error).__name__}: {error}")
    finally:
        if hasattr(signal, "alarm"):
            signal.alarm(60)  # nobody may be left to end this process
        if client:
            client.end(state)
    answer()


if __name__ == "__main__":
    serve(sys.argv[1])
