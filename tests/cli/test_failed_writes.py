"""What every command does when a write fails, or its folder is taken."""

import json
import resource
import signal
from contextlib import contextmanager

import pytest

import pretrain
from pretrain.cli.call import call
from pretrain.cli.saving import save_all
from pretrain.commands import finetune
from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.store import files, lock
from tests.helpers import cli


@contextmanager
def small_files_only():
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def write_a_file(path):
    files.write_text(path, "x" * 1000)


def write_a_folder(path):
    with files.new_folder(path) as temporary:
        (temporary / "part").write_text("x" * 1000)


@pytest.mark.parametrize("write", [write_a_file, write_a_folder])
@pytest.mark.parametrize("is_on_root", [False, True])
def test_a_failed_write_is_bad_input_that_names_its_path(tmp_path, write, is_on_root):
    with pytest.raises(pretrain.UserError) as caught, call() as group, small_files_only():
        group.on_root(lambda: write(tmp_path / "out")) if is_on_root else write(tmp_path / "out")
    assert str(caught.value) == f"{tmp_path / 'out'}: File too large" and not list(tmp_path.iterdir())


def test_a_failed_write_loses_neither_the_next_one_nor_the_result(tmp_path, monkeypatch, capsys):
    def run(_, group):
        save_all({"f1": 0.5}, group, lambda: write_a_file(tmp_path / "no" / "a"), lambda: write_a_file(tmp_path / "b"))

    monkeypatch.setattr(finetune, "_run", run)
    with pytest.raises(UserError, match="no/a: No such file") as caught:
        cli("finetune", "m", "--train", "a", "--test", "b")
    assert json.loads(capsys.readouterr().out) == caught.value.result == {"f1": 0.5} and (tmp_path / "b").exists()


def test_a_locked_folder_is_refused_and_then_free_again(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.05)
    for _ in range(2):
        with lock.locked(tmp_path / "out", Group()), pytest.raises(UserError, match="another job is running in"):
            lock.locked(tmp_path / "out", Group()).__enter__()
    assert not list(tmp_path.iterdir())
