"""Stored bytes are checked before they are trusted, the cache mends itself, and what we did not write is left alone."""

import json
import os
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain.data import checksums
from pretrain.data.cache import Damaged
from pretrain.data.corpus import build, prepare
from pretrain.errors import UserError
from tests.data.corpora import SAMPLES, epoch, held_out, load, prepared, prose, sequences, write_documents
from tests.helpers import ROOT, launch

VOCABULARY = str(SAMPLES / "hdf5" / "vocab.txt")


def zero(path, start=None, size=4096):
    with path.open("r+b") as file:
        file.seek(start := path.stat().st_size // 2 if start is None else start)
        file.write(bytes(min(size, path.stat().st_size - start)))


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def everything(**settings):
    data = load(**settings)
    sets = [held_out(data, name) for name in data.eval_sets]
    return (
        data.fingerprint,
        data.tokenizer.fingerprint,
        data.token_counts.tolist(),
        *map(sequences, [[epoch(data)], *sets]),
    )


@pytest.fixture
def text(tmp_path):
    return write_documents(tmp_path / "a.jsonl", prose(300))


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """A large corpus is not checked as it is opened."""
    if request.param == "large":
        monkeypatch.setattr(checksums, "SMALL", 0)
    return request.param


@pytest.mark.parametrize("name", ["tokens.bin", "documents.bin", "hashes.bin", "counts.bin", "checksums.bin"])
def test_one_wrong_bit_in_a_corpus_is_never_trained_on(name, size, text, tmp_path):
    flip(prepared(tmp_path / "out", text, tokenizer=VOCABULARY).folder / name)
    with pytest.raises(Damaged, match=r"\.bin is damaged near byte .*prepare the data again"):
        everything(data=(str(tmp_path / "out"),), cache_dir=tmp_path / "cache")


def test_a_large_corpus_is_checked_only_where_it_is_read(text, tmp_path, monkeypatch):
    corpus = prepared(tmp_path / "out", text, tokenizer=VOCABULARY)
    settings = {"data": (str(corpus.folder),), "objective": "mlm"}
    sound = sequences(load(**settings).batches(0, 1, 0, 1, 1))
    monkeypatch.setattr(checksums, "SMALL", 0)
    hashed, real = [], checksums.xxh3_64_intdigest
    monkeypatch.setattr(checksums, "xxh3_64_intdigest", lambda block: hashed.append(1) or real(block))
    data = load(**settings)
    assert len(hashed) <= 3  # the counts of the ids
    assert sequences(data.batches(0, 1, 0, 1, 1)) == sound and len(hashed) < 10 < len(corpus.tokens) / 2048


@given(st.integers(0, 2999), st.lists(st.integers(0, 2999), min_size=1, max_size=9), st.booleans())
def test_a_read_fails_just_when_it_touches_a_damaged_block(tmp_path_factory, wrong, places, as_slice):
    folder, values = tmp_path_factory.mktemp("arrays"), np.arange(1, 3001)
    values.tofile(folder / "a.bin")
    record = checksums.write_checksums(folder)
    zero(folder / "a.bin", 8 * wrong, 8)
    array = checksums.StoredArrays(folder, record).open("a.bin", "<i8")
    key = slice(min(places), max(places) + 1) if as_slice else np.array(places)
    for _ in range(2):
        if wrong // 512 in np.arange(3000)[key] // 512:
            with pytest.raises(Damaged, match=f"byte {wrong // 512 * 4096:,}:"):
                array[key]
        else:
            assert np.array_equal(array[key], values[key])


def test_damage_that_one_rank_meets_in_training_ends_the_job(small, text, tmp_path):
    corpus = prepared(tmp_path / "out", text, vocab_size=400)
    load(data=(str(corpus.folder),), max_seq_length=32)
    zero(corpus.folder / "tokens.bin", size=8)
    program = "from pretrain.data import checksums; checksums.SMALL = 0; from pretrain.__main__ import run; run()"
    flags = [*small, "--data", corpus.folder, "--max-steps", 500, "--output-dir", tmp_path / "run"]
    output = launch("-c", program, *flags, ranks=2, code=None)
    assert "tokens.bin is damaged near byte" in output and "Traceback" not in output


@pytest.mark.parametrize("filler", [b"\0", b"\xff"])
def test_a_corpus_of_version_1_is_held_to_its_counts(filler, size, tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "stored" / "v1" / "corpus", tmp_path / "corpus")
    assert load(data=(str(folder),), max_seq_length=16).documents
    with (folder / "tokens.bin").open("r+b") as file:
        file.seek(200)
        file.write(filler * 200)
    with pytest.raises(Damaged, match=r"tokens\.bin is damaged"):
        everything(data=(str(folder),), max_seq_length=16)


def test_a_corpus_whose_tokenizer_has_changed_is_refused(tmp_path):
    text = write_documents(tmp_path / "a.jsonl", filter(str.isascii, prose(50)))  # for which the file decides the case
    folder = prepared(tmp_path / "out", text, cased=True).folder
    config = json.loads((path := folder / "tokenizer" / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(config | {"do_lower_case": True}))
    with pytest.raises(Damaged, match=r"changed its tokenizer_config\.json"):
        load(data=(str(folder),))


HARMS = {
    "purged": os.remove,
    "emptied": lambda path: os.truncate(path, 0),
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "flipped": flip,
}


@pytest.mark.parametrize("kind", ["trained", "given", "shards"])
def test_the_cache_mends_any_one_file(kind, tmp_path):
    cache, text = tmp_path / "cache", write_documents(tmp_path / "a.jsonl", prose(20))
    settings = {
        "trained": {"data": (text,)},
        "given": {"data": (text,), "tokenizer": VOCABULARY, "eval_data": (str(SAMPLES / "prose.txt"),)},
        "shards": {"data": (str(SAMPLES / "hdf5"),), "tokenizer": VOCABULARY},
    }[kind] | {"cache_dir": cache}
    before = everything(**settings)
    files = sorted(path for path in cache.glob("*/**/*") if path.is_file())
    assert len(files) > 8
    for number, path in enumerate(files):
        list(HARMS.values())[number % len(HARMS)](path)
        assert everything(**settings) == before, path


@pytest.mark.parametrize("harm", HARMS)
def test_the_cache_mends_all_its_files(harm, text, tmp_path):
    before = everything(data=(text,), cache_dir=tmp_path / "cache")
    for path in filter(os.path.isfile, list((tmp_path / "cache").rglob("*"))):
        HARMS[harm](path)
    assert everything(data=(text,), cache_dir=tmp_path / "cache") == before


@pytest.mark.parametrize("name", ["corpora/*/tokens.bin", "indices/*/training-0/pieces.bin"])
def test_damage_deep_in_a_large_cache_is_mended_at_the_next_start(name, text, tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "SMALL", 0)
    settings = {"data": (text,), "cache_dir": tmp_path / "cache"}
    before = everything(**settings)
    flip(next((tmp_path / "cache").glob(name)))
    with pytest.raises(Damaged, match="run the command again"):
        everything(**settings)
    assert everything(**settings) == before


def test_a_damaged_chunk_of_a_stopped_prepare_is_tokenized_again(text, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "CHUNK", 20_000)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(build, "_join", lambda *arguments: 1 / 0)
        prepared(tmp_path / "out", text)
    flip(next((tmp_path / "out").glob(".partial/.*/0-1")))
    assert prepared(tmp_path / "out", text).fingerprint == prepared(tmp_path / "unbroken", text).fingerprint


def test_a_prepare_that_is_stopped_while_it_moves_its_files_in_finishes(text, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(prepare, "sync", lambda folder: (folder / "tokenizer").exists() and 1 / 0)
        prepared(tmp_path / "out", text)
    assert prepared(tmp_path / "out", text).fingerprint == prepared(tmp_path / "unbroken", text).fingerprint
    assert not list((tmp_path / "out").glob(".*"))


@pytest.mark.parametrize("name", ["tokenizer/mine.txt", "tokens.bin", "manifest.json", ".partial/download"])
def test_prepare_destroys_nothing_that_it_did_not_write(name, text, tmp_path):
    if not name.startswith("."):  # a failed attempt has left its working folder
        (tmp_path / "blank.txt").write_text(" ")
        with pytest.raises(UserError, match="no text"):
            prepared(tmp_path / "out", tmp_path / "blank.txt")
    (mine := tmp_path / "out" / name).parent.mkdir(parents=True, exist_ok=True)
    mine.write_text("mine")
    with pytest.raises(UserError, match="already holds"):
        prepared(tmp_path / "out", text)
    assert mine.read_text() == "mine"


def test_a_cache_among_the_users_own_folders_neither_harms_nor_feeds_them(tmp_path):
    (tmp_path / "corpora").mkdir()
    write_documents(tmp_path / "corpora" / "a.jsonl", prose(20))
    settings = {"data": (str(tmp_path),), "cache_dir": tmp_path}
    before = everything(**settings)
    for path in tmp_path.glob("*/*/*.bin"):
        path.unlink()
    assert everything(**settings) == before
