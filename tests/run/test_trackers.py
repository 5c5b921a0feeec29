"""--report-to with the trackers' own clients, on local folders; --eval-pairs; and an adaptation's closing lines."""

import json
import os
import shlex
import shutil
import signal
import struct
import sys
import threading

import psutil
import pytest

from pretrain.errors import UserError
from pretrain.run import evaluator
from pretrain.run.trackers import tracker
from tests.cluster.faults import Rig, is_gone, status, wait_for
from tests.helpers import cli, launch, metrics, weights


@pytest.fixture(autouse=True)
def _on_local_folders_only(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("WANDB_X_DISABLE_STATS", "WANDB_X_DISABLE_MACHINE_INFO", "WANDB_X_DISABLE_META"):
        monkeypatch.setenv(name, "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")


@pytest.fixture(scope="module")
def flags(small):
    return [*small, "--max-steps", 12, "--eval-every", 4, "--checkpoint-every", 4, "--fp32"]


@pytest.fixture(scope="module")
def untracked(flags, tmp_path_factory):
    cli(*flags, "--output-dir", run := tmp_path_factory.mktemp("untracked") / "run")
    return run


def in_mlflow(store, name="train/loss"):
    """Each run of a store, the oldest first, with its steps and values of one metric."""
    client = pytest.importorskip("mlflow").MlflowClient(f"sqlite:///{store}" if store.suffix else str(store))
    runs = client.search_runs([client.get_experiment_by_name("pretrain").experiment_id], order_by=["start_time ASC"])
    return [(run, sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, name))) for run in runs]


def in_wandb(run):
    """The ids and the rows in a run's offline logs. Those are LevelDB's: records in pieces, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    ids, rows = set(), []
    for path in sorted(run.glob("wandb/offline-run-*/*.wandb")):
        data, at, whole = path.read_bytes(), 7, b""
        while (at := at + -at % 32768 * (-at % 32768 < 7)) < len(data):
            _, size, kind = struct.unpack_from("<IHB", data, at)
            whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):  # the only piece, or the last
                record, whole = Record.FromString(whole), b""
                ids |= {record.run.run_id} - {""}
                if items := record.history.item:
                    rows.append({each.key or each.nested_key[0]: json.loads(each.value_json) for each in items})
    return ids, rows


def curve(run, name="loss"):
    return [(row["step"], row[name]) for row in metrics(run) if name in row]


def test_a_requeued_and_moved_run_is_one_run_in_each_tracker(flags, untracked, tmp_path, monkeypatch, caplog):
    pytest.importorskip("wandb"), pytest.importorskip("mlflow")
    both = [*flags, "--report-to", "wandb", "mlflow"]
    with monkeypatch.context() as patch:  # the signal cuts the evaluation of step 4 short
        patch.setattr("pretrain.objectives.objective.score", lambda *_, **__: signal.raise_signal(signal.SIGUSR1))
        patch.setattr(tracker, "_HURRIED_SECONDS", 200)  # the machine may be busy
        assert cli(*both, "--output-dir", tmp_path / "first") == 75
    assert in_mlflow(tmp_path / "first" / "mlflow.db")[0][0].info.status == "KILLED"
    run = (tmp_path / "first").rename(tmp_path / "moved")
    cli("--config", run / "config.yaml")

    assert weights(run) == weights(untracked) and "cannot report" not in caplog.text
    [(found, losses)] = in_mlflow(run / "mlflow.db")
    assert (found.info.status, found.data.params["max_steps"], losses) == ("FINISHED", "12", curve(run))
    assert in_mlflow(run / "mlflow.db", "eval/mlm_loss")[0][1] == curve(run, "eval_mlm_loss")
    ids, rows = in_wandb(run)
    assert len(ids) == 1 and [(row["_step"], row["train/loss"]) for row in rows] == curve(run)
    assert [(row["_step"], row["eval/mlm_loss"]) for row in rows[3::4]] == curve(run, "eval_mlm_loss")


def test_a_tracker_that_was_down_catches_up_and_a_rollback_or_a_copy_is_a_new_run(flags, tmp_path, monkeypatch, caplog):
    pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", str(store := tmp_path / "store"))
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")  # for this process, which reads the store
    command = [*flags, "--report-to", "mlflow", "--output-dir", run := tmp_path / "run"]
    cli(*command)
    first = curve(run)
    kept = store.rename(tmp_path / "kept")
    store.write_text("a file, where the store's folder should be")
    assert cli(*command, "--resume-from", 4, "--learning-rate", 1e-4) == 0
    assert caplog.text.count("cannot report to mlflow") == 1 and status(run) == ("finished", 12)
    store.unlink()
    kept.rename(store)
    cli("--config", run / "config.yaml")
    cli("--config", shutil.copytree(run, tmp_path / "copy") / "config.yaml", "--max-steps", 14)
    assert [losses for _, losses in in_mlflow(store)] == [first, curve(run), curve(tmp_path / "copy")]
    assert first != curve(run)


@pytest.mark.parametrize("client", ["raise ValueError('no key')", "import os; os._exit(9)", "input(); input()"])
def test_a_client_that_fails_dies_or_hangs_costs_one_warning(flags, untracked, tmp_path, monkeypatch, caplog, client):
    (tmp_path / "wandb.py").write_text(client)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(tracker, "_LAST_SECONDS", 1)
    threads, children = set(threading.enumerate()), psutil.Process().children()
    assert cli(*flags, "--report-to", "wandb", "--output-dir", run := tmp_path / "run") == 0
    assert weights(run) == weights(untracked) and caplog.text.count("cannot report to wandb") == 1
    assert set(threading.enumerate()) <= threads and psutil.Process().children() == children


def test_a_client_that_is_not_installed_is_refused_at_the_start(flags, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match=r"pip install 'pretrain\[wandb\]'"):
        cli(*flags, "--report-to", "wandb", "--output-dir", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.long
def test_two_ranks_that_are_killed_leave_no_client_and_go_on_in_the_same_run(flags, tmp_path):
    pytest.importorskip("mlflow")
    command = [*flags, "--report-to", "mlflow", "--output-dir", run := tmp_path / "run"]
    job = (rig := Rig(tmp_path, ("step 7", 0, "wait"))).start(*command)
    first_rank = psutil.Process(rig.reached("step 7", job))
    wait_for(lambda: (run / "trackers.json").exists() and '"step": 6' in (run / "trackers.json").read_text(), job)
    clients = first_rank.children()
    first_rank.kill()
    job.communicate()
    wait_for(lambda: all(is_gone(each.pid) for each in clients))
    assert clients and in_mlflow(run / "mlflow.db")[0][0].info.status == "FAILED"
    launch("-m", "pretrain", *command, ranks=2)
    [(found, losses)] = in_mlflow(run / "mlflow.db")
    assert (found.info.status, losses) == ("FINISHED", curve(run))


@pytest.fixture
def pairs(tmp_path):
    words = ["the old man", "she was there", "it is not", "of the house", "he said that", "in a moment", "and so on"]
    rows = (
        {"sentence_good": each, "sentence_bad": each.replace(" ", " a ", n % 2) + " a" * (n % 3)}
        for n, each in enumerate(words)
    )
    (path := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path


def test_minimal_pairs_are_scored_at_each_evaluation_as_evaluate_does(
    flags, untracked, pairs, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(evaluator, "_PAIRS_AT_ONCE", 3)
    command, scores = (
        [*flags, "--eval-pairs", pairs, "--output-dir", run := tmp_path / "run"],
        evaluator.pair_accuracy,
    )
    with monkeypatch.context() as patch:
        patch.setattr(evaluator, "pair_accuracy", lambda *given: signal.raise_signal(signal.SIGUSR1) or scores(*given))
        assert cli(*command) == 75
    cli(*command)
    assert weights(run) == weights(untracked) and [step for step, _ in curve(run, "eval_pair_accuracy")] == [4, 8, 12]
    capsys.readouterr()
    cli("evaluate", run, "--pairs", pairs, "--device", "cpu")
    assert 0 < metrics(run)[-1]["eval_pair_accuracy"] < 1
    assert metrics(run)[-1]["eval_pair_accuracy"] == pytest.approx(json.loads(capsys.readouterr().out)["pair_accuracy"])


def test_bad_pairs_are_refused_before_the_first_step(flags, pairs, tmp_path):
    with pytest.raises(UserError, match="--eval-pairs needs a model that predicts words"):
        cli(*flags, "--eval-pairs", pairs, "--objective", "rtd", "--output-dir", tmp_path / "run")
    pairs.write_text('{"text": "no pair"}')
    with pytest.raises(UserError, match="sentence_good and sentence_bad"):
        cli(*flags, "--eval-pairs", pairs, "--output-dir", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_adaptation_ends_with_a_compare_command_that_runs(flags, untracked, pairs, tmp_path, monkeypatch, capsys):
    cli(*flags, "--max-steps", 1, "--output-dir", tmp_path / "from nothing")
    assert "compare" not in capsys.readouterr().out.replace(str(tmp_path), "")
    cli(*flags, "--init-from", untracked, "--eval-pairs", pairs, "--output-dir", tmp_path / "it's $new")
    *lines, caution, command = capsys.readouterr().out.splitlines()
    assert "not proof" in caution and any(line.startswith("Minimal pairs right: ") for line in lines)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.tsv").write_text(
        "sentence\tlabel\n" + "".join(f"film {n} is {n % 2}\t{n % 2}\n" for n in range(40))
    )
    words = [word if "_FILE" not in word else "mine.tsv" for word in shlex.split(command)]
    assert words[:4] == ["python", "-m", "pretrain", "compare"]
    assert cli(*words[3:], "--seeds", 2, "--epochs", 1, "--device", "cpu") == 0
    assert len(json.loads(capsys.readouterr().out)["models"]) == 2
