import json
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from pretrain.errors import UserError
from pretrain.store import lock
from pretrain.store.lock import Lock
from tests.cluster.faults import is_gone, wait_for
from tests.helpers import finish, start

HOLD = """
import pathlib, sys, time
from pretrain.store import lock
lock.BEAT_SECONDS, lock.DEAD_SECONDS = 0.05, 0.5
if sys.argv[2] == "elsewhere":
    lock._pid_space = lambda: "another node"
lock.Lock(pathlib.Path(sys.argv[1])).acquire()
print(flush=True)
time.sleep(600)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run" / "lock"


@pytest.fixture
def hold(path):
    holders = []

    def hold(where):
        holders.append(start([sys.executable, "-c", HOLD, path, where]))
        assert holders[-1].stdout.readline() == "\n"
        return holders[-1]

    yield hold
    for holder in holders:
        holder.kill()
        holder.wait()


def freeze(holder):
    holder.send_signal(signal.SIGSTOP)
    wait_for(lambda: psutil.Process(holder.pid).status() == psutil.STATUS_STOPPED)


@pytest.mark.parametrize("where", ["here", "elsewhere"])
def test_a_live_job_is_not_disturbed(path, hold, where):
    holder, second = hold(where), Lock(path)
    with pytest.raises(UserError, match=f"another job is running in .*process {holder.pid} on"):
        second.acquire()
    second.release()
    assert holder.poll() is None and json.loads(path.read_text())["pid"] == holder.pid


def test_a_suspended_job_on_this_node_keeps_its_lock(path, hold, monkeypatch):
    monkeypatch.setattr(lock, "DEAD_SECONDS", 0.3)
    freeze(hold("here"))
    with pytest.raises(UserError, match="another job"):
        Lock(path).acquire()


@pytest.mark.parametrize(("where", "patience"), [("here", 10**6), ("elsewhere", 0.3)])
def test_a_dead_jobs_lock_is_taken_over(path, hold, monkeypatch, where, patience):
    monkeypatch.setattr(lock, "DEAD_SECONDS", patience)
    (holder := hold(where)).kill()
    wait_for(lambda: is_gone(holder.pid))
    (successor := Lock(path)).acquire()
    successor.release()
    assert not path.exists()


@pytest.mark.parametrize("text", ["", '{"token": "cut sho', "[1]"])
def test_a_torn_lock_is_taken_over_by_one_job_of_several(path, monkeypatch, text):
    monkeypatch.setattr(lock, "DEAD_SECONDS", 0.3)
    path.parent.mkdir()
    path.with_name("status.json").touch()  # in a folder with no run, it might be the user's own file
    path.write_text(text)
    rivals, together = [Lock(path) for _ in range(3)], threading.Barrier(3)

    def contend(rival):
        together.wait()
        rival.acquire()

    with ThreadPoolExecutor(3) as pool:
        outcomes = [future.exception() for future in [pool.submit(contend, rival) for rival in rivals]]
    for rival in rivals:
        rival.release()
    assert sorted(type(outcome).__name__ for outcome in outcomes) == ["NoneType", "UserError", "UserError"]


@pytest.mark.parametrize("successor_has_finished", [False, True])
def test_a_job_that_wakes_after_it_was_taken_for_dead_leaves(path, hold, monkeypatch, successor_has_finished):
    monkeypatch.setattr(lock, "DEAD_SECONDS", 0.6)
    freeze(holder := hold("elsewhere"))
    (successor := Lock(path)).acquire()
    if successor_has_finished:
        successor.release()
    holder.send_signal(signal.SIGCONT)
    assert "another job has taken over" in finish(holder, code=1)
    successor.release()


def test_only_a_folder_that_the_lock_made_goes_with_it(path, tmp_path):
    for each in (Lock(path), Lock(tmp_path / "lock")):
        each.acquire()
        each.release()
    assert list(tmp_path.iterdir()) == []


def test_a_file_in_place_of_the_folder_is_named(path):
    path.parent.touch()
    with pytest.raises(UserError, match="cannot write in --output-dir"):
        Lock(path).acquire()
