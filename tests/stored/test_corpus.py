"""corpus-v2 is the corpus of v1 in format 2, which has checksums. It is never changed."""

import shutil
from pathlib import Path

import pytest

from pretrain.data.cache import Damaged
from tests.data.corpora import epoch, load, sequences

HERE = Path(__file__).parent


def test_both_formats_give_the_same_samples():
    first, second = (load(data=(str(HERE / name),), max_seq_length=16) for name in ("v1/corpus", "corpus-v2"))
    assert first.fingerprint == second.fingerprint and sequences([epoch(first)]) == sequences([epoch(second)])


def test_its_checksums_are_still_read(tmp_path):
    path = shutil.copytree(HERE / "corpus-v2", tmp_path / "corpus") / "tokens.bin"
    path.write_bytes((content := path.read_bytes())[2:] + content[:2])  # the count of each id stays
    with pytest.raises(Damaged, match="near byte 0"):
        load(data=(str(path.parent),))
