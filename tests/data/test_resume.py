"""A checkpoint and the data are all that a resume needs."""

import os
import shutil

import pytest

from tests.data.corpora import SAMPLES, prose
from tests.helpers import cli, metrics, weights


@pytest.fixture
def flags(small, tmp_path):
    (tmp_path / "text").mkdir()
    (tmp_path / "text" / "a.txt").write_text("\n\n".join(prose(30)))
    return [*small, "--data", tmp_path / "text", "--max-steps", 4, "--cache-dir", tmp_path / "cache"]


def assert_resumes(flags, run, meanwhile=lambda: None):
    cli(*flags, "--output-dir", run, "--stop-at-step", 2)
    before = metrics(run)
    meanwhile()
    assert cli(*flags, "--output-dir", run) == 0 and metrics(run)[:2] == before
    return weights(run)


def unbroken(flags, run):
    cli(*flags, "--output-dir", run)
    return weights(run)


def test_with_its_tokenizer_and_its_cache_gone(flags, tmp_path):
    (folder := tmp_path / "tokenizer").mkdir()
    flags += ["--tokenizer", shutil.copy(SAMPLES / "hdf5" / "vocab.txt", folder)]
    expected = unbroken(flags, tmp_path / "unbroken")
    gone = [folder, tmp_path / "cache"]
    assert assert_resumes(flags, tmp_path / "run", lambda: list(map(shutil.rmtree, gone))) == expected


@pytest.mark.parametrize(("pattern", "harm"), [("*", os.remove), ("pieces.bin", lambda path: os.truncate(path, 8))])
def test_with_its_cache_purged_or_cut_short(pattern, harm, flags, tmp_path):
    def spoil():
        assert list(map(harm, filter(os.path.isfile, list((tmp_path / "cache").rglob(pattern)))))

    assert assert_resumes(flags, tmp_path / "run", spoil) == unbroken(flags, tmp_path / "unbroken")


@pytest.mark.parametrize("pattern", ["", "**/*.txt"])
def test_with_its_output_inside_its_data(pattern, flags, tmp_path):
    flags[flags.index("--data") + 1] /= pattern
    expected = unbroken(flags, tmp_path / "unbroken")
    assert assert_resumes(flags, tmp_path / "text" / "runs" / "one") == expected
