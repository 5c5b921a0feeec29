"""What ends a command's process must only raise in a Python call."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import pretrain
from pretrain.run.job import Job
from pretrain.run.observers.metrics_file import MetricsFile
from pretrain.run.supervision import watchdog
from pretrain.store import lock
from tests.api.test_functions import keywords
from tests.helpers import metrics


@pytest.fixture
def train(small, tmp_path):
    return lambda **more: pretrain.train(**keywords(small), max_steps=4, output_dir=tmp_path / "run", **more)


@pytest.fixture
def hang(monkeypatch):
    """Makes a method wait at the third step, until the returned event is set."""
    monkeypatch.setattr(watchdog, "_ROLL_CALL_SECONDS", 0.3)
    release = threading.Event()

    def hang(kind, name, pause=60):
        real = getattr(kind, name)

        def stuck(self, argument):
            step = argument + 1 if isinstance(argument, int) else argument["step"]
            for _ in range(round(60 / pause) * (step == 3)):
                release.wait(pause)
            return real(self, argument)

        monkeypatch.setattr(kind, name, stuck)
        return release

    yield hang
    release.set()


@pytest.mark.parametrize("place", ["an observer", "the thread that builds batches", "a caller's own thread"])
def test_a_stall_raises_and_the_same_process_resumes_the_run(train, hang, tmp_path, place):
    train(stop_at_step=1)
    handler, is_main = signal.getsignal(signal.SIGURG), "own" not in place
    release = hang(Job, "batches") if "batches" in place else hang(MetricsFile, "observe", 60 if is_main else 0.01)
    with (
        pytest.raises(pretrain.UserError, match="no progress for 1 s"),
        ThreadPoolExecutor() as pool,
    ):
        train(stall_timeout=1) if is_main else pool.submit(train, stall_timeout=1).result()
    assert json.loads((tmp_path / "run" / "status.json").read_text())["state"] == "failed"
    assert signal.getsignal(signal.SIGURG) == handler
    release.set()
    assert metrics(train().output_dir, "step") == [1, 2, 3, 4]


def test_a_call_whose_folder_is_taken_over_raises(train, monkeypatch, tmp_path):
    def take_over(*_):
        while True:  # the holder's next beat may overwrite it
            (tmp_path / "run" / "lock").write_text('{"token": "another"}')
            threading.Event().wait(0.5)

    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(MetricsFile, "observe", take_over)
    with pytest.raises(pretrain.UserError, match=r"^another job has taken over"):
        train()
    assert json.loads((tmp_path / "run" / "status.json").read_text())["state"] == "running"
