"""A model's folder, when its writer is killed or has company."""

import itertools
import os
import signal
import sys

import pytest

from pretrain.errors import UserError
from pretrain.model.io.output_folder import check_free, new_folder
from pretrain.store import lock

FILES = {"config.json", "model.safetensors", "pooling", "pooling/config.json"}


@pytest.fixture(autouse=True)
def _quick_locks(monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(lock, "DEAD_SECONDS", 0.5)


def save(folder, text="new"):
    with new_folder(folder) as scratch:
        (scratch / "pooling").mkdir()
        for name in FILES - {"pooling"}:
            (scratch / name).write_text(text)


def listing(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*")}


def save_until_killed(folder, is_time):
    """Whether a forked writer was killed, which it is before the first change to the disk for which `is_time`."""
    if not (child := os.fork()):

        def audit(event, arguments):
            if event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir") and is_time(arguments):
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(audit)
            save(folder, "old")
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] != 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("exists", [False, True])
def test_after_a_kill_at_any_moment_the_model_is_whole_or_the_retry_works(tmp_path, exists):
    for moment in itertools.count(1):
        folder, count = tmp_path / str(moment) / "out", itertools.count(1)
        (folder if exists else folder.parent).mkdir(parents=True)
        was_killed = save_until_killed(folder, lambda _: next(count) == moment)  # noqa: B023
        if (folder / "config.json").exists():
            with pytest.raises(UserError, match="not an empty folder"):
                save(folder)
        else:
            save(folder)
        assert listing(folder) == FILES and os.listdir(folder.parent) == ["out"]
        assert len({(folder / name).read_text() for name in FILES - {"pooling"}}) == 1
        if not was_killed:
            break
    assert moment > 5


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("name", ["notes.txt", ".notes", "model.safetensors", "pooling/notes.txt"])
def test_what_a_user_has_added_or_changed_since_the_kill_stays(tmp_path, name):
    assert save_until_killed(tmp_path, lambda arguments: str(tmp_path / "config.json") in map(str, arguments))
    (tmp_path / name).write_text("the user's")
    with pytest.raises(UserError, match=rf"not an empty folder \({name.partition('/')[0]}\)"):
        save(tmp_path)
    assert (tmp_path / name).read_text() == "the user's"


@pytest.mark.parametrize("name", [".", "new"])
def test_a_live_writer_is_left_alone(tmp_path, name):
    with new_folder(tmp_path / name) as scratch:
        (scratch / "config.json").touch()
        with pytest.raises(UserError, match="another job is running"):
            check_free(tmp_path / name)
    assert listing(tmp_path / name) == {"config.json"}
