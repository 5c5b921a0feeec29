"""corpus-v2 is the corpus of v1 in format 2, which has checksums. It is never changed."""

import json
import logging
import shutil
from pathlib import Path

import pytest

from pretrain.data.cache import Damaged
from pretrain.data.corpus.storage import Corpus
from pretrain.data.read.find_files import find_files
from pretrain.data.summary import describe
from pretrain.errors import UserError
from pretrain.store.digests import digest
from tests.data.corpora import SAMPLES, epoch, load, prepared, sequences

HERE = Path(__file__).parent


def test_both_formats_give_the_same_samples():
    first, second = (load(data=(str(HERE / name),), max_seq_length=16) for name in ("v1/corpus", "corpus-v2"))
    assert first.fingerprint == second.fingerprint and sequences([epoch(first)]) == sequences([epoch(second)])


def test_its_checksums_are_still_read(tmp_path):
    path = shutil.copytree(HERE / "corpus-v2", tmp_path / "corpus") / "tokens.bin"
    path.write_bytes((content := path.read_bytes())[2:] + content[:2])  # the count of each id stays
    with pytest.raises(Damaged, match="near byte 0"):
        load(data=(str(path.parent),))


@pytest.mark.parametrize(("name", "unknown"), [("v1/corpus", "not counted"), ("corpus-v2", "0.000% of the characters")])
def test_a_stored_manifest_opens_with_every_key_of_a_new_one(name, unknown, tmp_path):
    assert Corpus(HERE / name).manifest.keys() == prepared(tmp_path / "out", SAMPLES / "prose.txt").manifest.keys()
    assert unknown in describe(HERE / name)


@pytest.mark.parametrize(("name", "readers"), [("v1/corpus", 1), ("corpus-v2", 2)])
def test_a_finished_prepare_command_stays_up_to_date(name, readers, tmp_path, caplog):
    """`inputs` depends on the paths and times of the files, so it is made here as each release made it."""
    folder, text = shutil.copytree(HERE / name, tmp_path / "corpus"), SAMPLES / "prose.txt"
    manifest = json.loads((folder / "manifest.json").read_text())
    reading = digest([readers, 1 << 22, find_files(str(text)), "text", "utf-8", "blank-line"])
    manifest["inputs"] = digest([reading, manifest["tokenizer"], [100, False], False])
    (folder / "manifest.json").write_text(json.dumps(manifest))
    caplog.set_level(logging.INFO, "pretrain")
    prepared(folder, text, vocab_size=100)
    assert "is up to date" in caplog.text
    with pytest.raises(UserError, match="other files or settings"):
        prepared(folder, text, vocab_size=100, deduplicate=True)


@pytest.mark.parametrize("name", ["v1/corpus", "corpus-v2"])
def test_a_corpus_in_the_cache_can_be_named_as_data(name, tmp_path):
    cached = shutil.copytree(HERE / name, tmp_path / "cache" / "corpora" / digest(name))
    data = load(data=(str(cached),), cache_dir=tmp_path / "cache", max_seq_length=16)
    assert data.fingerprint == load(data=(str(HERE / name),), max_seq_length=16).fingerprint


def test_a_corpus_that_names_no_first_file_is_left_out_beside_enough_text(tmp_path):
    shutil.copytree(HERE / "v1" / "corpus", tmp_path / "corpus")
    shutil.copy(SAMPLES / "prose.txt", tmp_path)
    assert [file.path for file in find_files(str(tmp_path))] == [str(tmp_path / "prose.txt")]
