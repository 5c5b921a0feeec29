"""--report-to against servers on loopback: what they are sent, and runs that are deleted there or named by others."""

import json
import logging
import os
import socket
import sys

import pytest

from pretrain.errors import UserError
from pretrain.run.trackers import tracker
from tests.helpers import ROOT, cli, finish, start
from tests.published import TEXT
from tests.run.wandb_server import WandbServer

PASSWORD = "c0rrect-h0rse"


@pytest.fixture(autouse=True)
def _environment(monkeypatch, tmp_path, caplog):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    for name in ("WANDB_X_DISABLE_STATS", "MLFLOW_DISABLE_TELEMETRY", "MLFLOW_ALLOW_FILE_STORE"):
        monkeypatch.setenv(name, "true")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setattr(tracker, "_LAST_SECONDS", 200)  # the machine may be busy
    caplog.set_level(logging.INFO, "pretrain")


@pytest.fixture
def train(small, tmp_path):
    (text := tmp_path / "notes.txt").write_text(TEXT)
    flags = [*small, "--data", text, "--checkpoint-every", 2, "--lr-schedule", "constant"]
    return lambda name, steps, *more: cli(*flags, "--max-steps", steps, "--output-dir", tmp_path / name, *more)


@pytest.fixture
def wandb(monkeypatch):
    pytest.importorskip("wandb")
    with WandbServer() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "0123456789" * 4)
        yield server


@pytest.fixture
def mlflow(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", str(tmp_path / "store"))
    return pytest.importorskip("mlflow").MlflowClient(str(tmp_path / "store"))


def files_with(text, folder):
    return [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def mlflow_steps(client):
    """By experiment, those of each run, the oldest first."""
    runs = {each.name: client.search_runs([each.experiment_id]) for each in client.search_experiments()}
    history = client.get_metric_history
    return {
        name: [sorted(each.step for each in history(run.info.run_id, "train/loss")) for run in found[::-1]]
        for name, found in runs.items()
        if found
    }


def test_wandb_is_sent_no_path_or_secret_and_a_deleted_run_is_replaced(train, wandb, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_BASE_URL", wandb.url.replace("//", f"//me:{PASSWORD}@"))
    for name, value in {"SLURM_JOB_ID": "7", "SLURM_SUBMIT_DIR": str(tmp_path), "SLURM_JWT": PASSWORD}.items():
        monkeypatch.setenv(name, value)
    train("run", 2, "--report-to", "wandb")
    [first] = wandb.rows
    wandb.deleted.add(first)
    train("run", 3)
    assert list(wandb.steps().values()) == [[1, 2], [1, 2, 3]] and "cannot report" not in caplog.text
    sent = "\n".join(wandb.received)
    assert "notes.txt" in sent and [each for each in (tmp_path.parent, ROOT, PASSWORD) if str(each) in sent] == []
    assert '"displayName":"run"' in sent
    assert "Reporting to wandb" in caplog.text and PASSWORD not in caplog.text and not files_with(PASSWORD, tmp_path)


def test_a_sweeps_run_is_followed_until_another_history_would_write_to_it(train, wandb, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_RUN_ID", "trial")
    train("run", 3, "--report-to", "wandb")
    assert json.loads((tmp_path / "run/trackers.json").read_text())["wandb"]["id"] == "trial"
    train("run", 4)
    train("second", 1, "--report-to", "wandb")
    train("run", 4, "--resume-from", 2, "--learning-rate", 1e-4)
    assert list(wandb.steps().values()) == [[1, 2, 3, 4], [1], [1, 2, 3, 4]]
    assert list(wandb.sweeps.values()) == ["sweep", None, None] and wandb.rows["trial"] != [*wandb.rows.values()][2]


@pytest.mark.long
def test_wandb_run_id_names_the_run_unless_it_has_been_deleted(train, wandb, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "mine")
    train("run", 1, "--report-to", "wandb")
    assert wandb.steps() == {"mine": [1]}
    wandb.deleted.add("mine")
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "8")  # until then the client repeats a request that is refused
    train("second", 2, "--report-to", "wandb")
    assert list(wandb.steps().values()) == [[1], [1, 2]]


@pytest.mark.long
def test_the_jobs_of_an_offline_run_are_synced_as_one_run(train, wandb, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        train("run", 2, "--report-to", "wandb")
        train("run", 4)
    assert not wandb.received
    for piece in sorted(tmp_path.glob("run/wandb/offline-run-*")):
        finish(start([sys.executable, "-m", "wandb", "sync", piece], {"WANDB_ERROR_REPORTING": "false"}, cwd=tmp_path))
    assert list(wandb.steps().values()) == [[1, 2, 3, 4]] and str(tmp_path.parent) not in "".join(wandb.received)
    assert "RunResumeStatus" in "".join(wandb.received)  # the client has kept `resume`, which it ignored before 0.31


def test_mlflow_gets_no_path_and_a_deleted_experiment_is_replaced(train, mlflow, tmp_path, caplog):
    train("run", 1, "--report-to", "mlflow", "--cache-dir", tmp_path / "cache")
    [run] = mlflow.search_runs([experiment := mlflow.get_experiment_by_name("pretrain").experiment_id])
    assert run.data.params["data"] == "['notes.txt']" and str(tmp_path.parent) not in str(run.data)
    mlflow.delete_experiment(experiment)
    train("run", 2)
    assert mlflow_steps(mlflow) == {"pretrain-2": [[1, 2]]} and "of the experiment pretrain-2" in caplog.text


def test_mlflow_run_id_is_followed_by_one_folder(train, mlflow, monkeypatch):
    monkeypatch.setenv("MLFLOW_RUN_ID", mlflow.create_run(mlflow.create_experiment("project")).info.run_id)
    train("run", 1, "--report-to", "mlflow")
    train("second", 2, "--report-to", "mlflow")
    assert mlflow_steps(mlflow) == {"project": [[1]], "pretrain": [[1, 2]]}


def test_mlflows_password_is_in_no_message_or_file(train, tmp_path, monkeypatch, caplog):
    pytest.importorskip("mlflow")
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{refusing.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:{PASSWORD}@{address}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        assert train("run", 1, "--report-to", "mlflow") == 0
    assert "cannot report to mlflow" in caplog.text and address in caplog.text
    assert PASSWORD not in caplog.text and not files_with(PASSWORD, tmp_path)


def test_the_default_store_needs_its_database_packages(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "alembic", None)
    with pytest.raises(UserError, match=r"pip install 'pretrain\[mlflow\]'"):
        train("run", 1, "--report-to", "mlflow")
