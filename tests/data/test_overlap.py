"""No passage of the evaluation text is trained on. The references here compare tuples of ids, and hash nothing."""

import json
import random
import tracemalloc
from collections import Counter
from itertools import pairwise

import h5py
import numpy as np
import pytest
import yaml

import pretrain
from pretrain.config.request import Request
from pretrain.data.overlap import Passages, TextPassages
from pretrain.data.sampling import corpus_text
from pretrain.data.sampling.masking import mask
from pretrain.parallel import Group
from pretrain.plan import corpus_overlap
from pretrain.plan.corpus_overlap import share_of_texts
from pretrain.plan.resolve import resolve
from pretrain.store.locate import find_source
from tests.data.corpora import (
    CLS,
    FIRST_WORD,
    MASK,
    SEP,
    epoch,
    held_out,
    load,
    spell,
    unmasked,
    words_in,
    write_documents,
    write_vocabulary,
)
from tests.helpers import SMALL_MODEL

WORDS = 3000


@pytest.fixture
def vocabulary(tmp_path):
    return write_vocabulary(tmp_path / "vocab.txt", [".", *(f"w{FIRST_WORD + n}" for n in range(WORDS))])


def words(rng, count):
    return rng.choices(range(FIRST_WORD, FIRST_WORD + WORDS), k=count)


def passages(sequences, size=13):
    return Counter(tuple(ids[n : n + size]) for ids in sequences for n in range(len(ids) - size + 1))


def segments(sources, training):
    """The runs of text between the special tokens of every sample."""
    for source in filter(len, sources):
        numbers = np.arange(len(source))
        for ids in unmasked(source.batch(numbers, numbers.astype(np.uint64), training, mask)):
            ends = [n for n, each in enumerate(ids) if each in (CLS, SEP)]
            yield from (ids[start + 1 : stop] for start, stop in pairwise(ends))


@pytest.mark.parametrize("size", [8, 13, 50])
@pytest.mark.parametrize("seed", range(5))
def test_every_copy_of_a_passage_is_found(seed, size):
    rng = random.Random(seed)
    sought, corpus = words(rng, 300), []
    for _ in range(60):
        start = rng.randrange(300)
        corpus += words(rng, rng.randrange(9)) + sought[start : start + rng.randrange(2 * size)]
    ids, block = np.array(corpus), rng.randrange(20, 200)
    blocks = [(first, ids[first : first + block + size - 1]) for first in range(0, len(ids), block)]
    found = Passages([(np.array(sought), np.array([0]), np.array([300]))], size).find_in(blocks, most=2)
    copies = {each: count for each, count in passages([corpus], size).items() if each in passages([sought], size)}
    assert found.starts.tolist() == [n for n in range(len(ids)) if copies.get(tuple(corpus[n : n + size]), 3) <= 2]
    assert len(found.starts) and found.is_common.sum() == sum(count > 2 for count in copies.values())


def test_texts_are_compared_whatever_their_case_spacing_and_form():
    long = " ".join(map(str, range(40)))
    texts = [long, "CAFÉ  au lait", "au lait", f"{long[:49]} {' '.join('abcdefghijklmnopqrst')}"]
    own = TextPassages(texts)
    is_shared = np.isin(own.keys, TextPassages([f"x {long}", "cafe\u0301 au lait"], own.words).keys)
    assert np.bincount(own.owners, is_shared).tolist() == [28, 1, 0, 8]


def random_run(rng, folder):
    """Files that quote and repeat each other, and settings that read them in phases. Also every file's words."""
    lines = [words(rng, rng.choice([3, 8, 20, 60])) for _ in range(rng.randrange(300, 600))]
    boilerplate, files = words(rng, 20), {}
    for number in range(4):
        first = rng.randrange(len(lines) // 2)
        own = lines[first : first + rng.randrange(len(lines) // 3, len(lines))]
        own += [words(rng, 5) + rng.choice(lines)[rng.randrange(4) :] + words(rng, 9) for _ in range(30)]
        own += [boilerplate + words(rng, 10) for _ in range(rng.choice([0, 4, 40]))]
        if rng.random() < 0.3:
            rng.shuffle(own)
        if rng.random() < 0.3:
            path = write_documents(folder / f"{number}.jsonl", map(spell, own))
        else:
            breaks = rng.choice([["\n"], ["\n\n"], ["\r\n"], [" ", "\n", "\n\n"], ["\n"] * 9 + ["\n\n"]])
            (path := folder / f"{number}.txt").write_text("".join(spell(each) + rng.choice(breaks) for each in own))
        files[str(path)] = [word for line in own for word in line]

    def phase():
        data = rng.sample(sorted(files), rng.randint(1, 3))
        mixing = rng.choice([{}, {"data_weights": [rng.randint(1, 3) for _ in data]}, {"data_temperature": 2}])
        reading = {"document_break": rng.choice(["blank-line", "line", "file"])}
        return {"data": data, "max_steps": 1, "max_seq_length": rng.choice([32, 128]), **reading, **mixing}

    settings = {"phases": [phase() for _ in range(rng.randint(1, 3))], "objective": rng.choice(["mlm", "mlm+nsp"])}
    if rng.random() < 0.4:
        (held := folder / "held.txt").write_text("\n".join(map(spell, lines[len(lines) // 2 :][:40])))
        settings["eval_data"] = [str(held)]
    return settings, files


def both_sides(settings, folder, vocabulary):
    (folder / "run.yaml").write_text(yaml.safe_dump(settings | {"tokenizer": vocabulary}))
    request = Request.of({"output_dir": str(folder / "run")}, str(folder / "run.yaml"))
    inputs = resolve(request, None, Group()).inputs
    evaluated = passages(ids for each in inputs.data.eval_sets.values() for ids in segments(each.sources, False))
    trained = passages(ids for blend in inputs.blends for ids in segments(blend.sources, True))
    assert evaluated and trained
    return evaluated.keys() & trained.keys()


@pytest.mark.parametrize("seed", [*range(25), *(pytest.param(n, marks=pytest.mark.long) for n in range(25, 300))])
def test_no_passage_is_on_both_sides_unless_it_is_common(seed, tmp_path, vocabulary, monkeypatch):
    monkeypatch.setattr(corpus_text, "_BLOCK", 1000)
    settings, files = random_run(random.Random(seed), tmp_path)
    copies = passages(files.values())
    assert not [each for each in both_sides(settings, tmp_path, vocabulary) if copies[each] <= 10]


def test_a_stored_run_keeps_the_split_that_it_began_with(tmp_path, vocabulary):
    settings, files = random_run(random.Random(0), tmp_path)
    copies = passages(files.values())
    shared = both_sides(settings | {"leave_out_passages": False}, tmp_path, vocabulary)
    assert any(copies[each] <= 10 for each in shared)


def test_the_last_lines_of_a_file_as_eval_data_leave_training(tmp_path, vocabulary, caplog):
    rng = random.Random(0)
    lines = [words(rng, rng.randint(3, 30)) for _ in range(1000)]
    for name, part in (("all.txt", lines), ("held.txt", lines[-300:])):
        (tmp_path / name).write_text("\n".join(map(spell, part)))
    with caplog.at_level("INFO", "pretrain"):
        paths = {"data": (str(tmp_path / "all.txt"),), "eval_data": (str(tmp_path / "held.txt"),)}
        data = load(**paths, tokenizer=vocabulary, objective="mlm")
    trained = sorted(word for line in lines[:-300] for word in line)
    assert words_in([epoch(data)]) == trained and data.tokens == len(trained)
    cut = sum(map(len, lines[-300:]))
    assert f"{cut:,} tokens ({cut / sum(map(len, lines)):.1%}) in passages" in caplog.text


def test_short_held_out_lines_leave_a_phase_that_reads_them_as_one_text(tmp_path):
    lines = np.arange(FIRST_WORD, FIRST_WORD + 3000).reshape(-1, 5)
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text("\n".join(map(spell, lines)))
    phases = [{"data": [str(tmp_path / "a.txt")], "document_break": "line"}, {"data": [str(tmp_path / "b.txt")]}]
    tokenizer = write_vocabulary(tmp_path / "vocab.txt", [".", *(f"w{each}" for each in lines.ravel())])
    flags = {"phases": [each | {"max_steps": 1} for each in phases], "tokenizer": tokenizer, "objective": "mlm"}
    inputs = resolve(Request.of(flags | {"output_dir": str(tmp_path / "run")}), None, Group()).inputs
    held, trained = (
        words_in(held_out(inputs.data)),
        {w for ids in segments(inputs.blends[1].sources, True) for w in ids},
    )
    assert len(held) == 150 and not trained & set(held) and len(trained) > 2700


def test_boilerplate_stays_in_training(tmp_path, vocabulary):
    rng = random.Random(0)
    header = words(rng, 20)
    path = write_documents(tmp_path / "a.jsonl", [spell(header + words(rng, 40)) for _ in range(200)])
    data = load(data=(path,), tokenizer=vocabulary, objective="mlm")
    # Two documents that go on from the header with the same word do share a rare passage.
    assert 185 <= sum(ids[1:21] == header for ids in unmasked(epoch(data))) <= 190


def test_a_text_that_repeats_itself_does_not_lose_most_of_its_training(tmp_path, vocabulary):
    text = words(random.Random(0), 20_011)
    (tmp_path / "a.txt").write_text(spell(text * 8))
    data = load(data=(str(tmp_path / "a.txt"),), tokenizer=vocabulary, objective="mlm")
    assert data.tokens >= 0.9 * 8 * len(text)
    assert not passages(unmasked(epoch(data))).keys() & passages(segments(data.eval_sets["held-out"].sources, False))


def test_a_text_that_is_all_repeats_is_not_called_boilerplate(tmp_path, vocabulary, caplog):
    (tmp_path / "a.txt").write_text(spell(words(random.Random(0), 1009) * 30))
    load(data=(str(tmp_path / "a.txt"),), tokenizer=vocabulary, objective="mlm")
    assert "100% of the evaluation text is also trained on" in caplog.text and "boilerplate" not in caplog.text


def test_tokenizers_that_give_the_same_ids_do_not_share_their_counts(tmp_path):
    rng = random.Random(0)
    path = write_documents(tmp_path / "a.jsonl", [spell(words(rng, 30)) for _ in range(100)])
    for size in (WORDS + 20, WORDS):
        tokenizer = write_vocabulary(tmp_path / f"{size}.txt", [".", *(f"w{FIRST_WORD + n}" for n in range(size))])
        data = load(data=(path,), tokenizer=tokenizer, objective="mlm")
        assert len(data.token_counts) == FIRST_WORD + size


def test_a_long_evaluation_text_is_read_in_blocks(tmp_path, vocabulary, monkeypatch):
    monkeypatch.setattr(corpus_text, "_BLOCK", 1000)
    rng = random.Random(0)
    text, other = words(rng, 120_000), write_documents(tmp_path / "a.jsonl", [spell(words(rng, 50))])
    data = load(data=(other,), eval_data=(write_documents(tmp_path / "b.jsonl", [spell(text)]),), tokenizer=vocabulary)
    tracemalloc.start()
    found = Passages(data.eval_sets["b"].text(13), 13)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(found) == len(passages([text])) and peak < 50 * len(text)


def test_letters_that_match_by_chance_are_not_cut(tmp_path):
    rng = random.Random(0)
    sequences = ["".join(rng.choices("ACGT", k=500)) for _ in range(1000)]
    for name, part in (("a", [*sequences[:900], sequences[-1][100:]]), ("held", sequences[900:])):
        (tmp_path / f"{name}.fasta").write_text("".join(f">{n}\n{each}\n" for n, each in enumerate(part)))
    data = load(data=(str(tmp_path / "a.fasta"),), eval_data=(str(tmp_path / "held.fasta"),), objective="mlm")
    assert data.tokens == pytest.approx(900 * 500, abs=50)


def test_shards_that_have_each_text_five_times_hold_all_its_copies_out(tmp_path, vocabulary):
    rng, rows = random.Random(0), []
    texts = [words(rng, 40) for _ in range(400)]
    for text in texts * 5:
        start = rng.randrange(8)
        ids = [CLS, *text[start : start + 20], SEP, *words(rng, 9), SEP]
        places = sorted(rng.sample(range(1, 21), 4))
        rows.append(([MASK if n in places else each for n, each in enumerate(ids)], places, [ids[n] for n in places]))
    with h5py.File(tmp_path / "a.hdf5", "w") as shard:
        shard["input_ids"], shard["masked_lm_positions"], shard["masked_lm_ids"] = zip(*rows, strict=True)
        shard["input_mask"], shard["segment_ids"] = np.ones((2000, 32), int), [[0] * 22 + [1] * 10] * 2000
        shard["next_sentence_labels"] = np.ones(2000, int)
    data = load(data=(str(tmp_path / "a.hdf5"),), tokenizer=vocabulary)
    held, trained = data.eval_sets["held-out"], unmasked(epoch(data))
    assert not passages(segments(held.sources, False)).keys() & passages(trained).keys()
    assert len(set(map(tuple, trained))) == len(trained) == 2000 - 5 * held.samples >= 1800
    assert data.tokens == 29 * len(trained) and held.samples >= 20


def test_the_share_of_a_test_that_a_run_has_trained_on(tmp_path, vocabulary):
    rng = random.Random(0)
    texts = [spell(words(rng, 20)) for _ in range(300)]
    corpus, held = write_documents(tmp_path / "a.jsonl", texts[:200]), write_documents(tmp_path / "b.jsonl", texts[:50])
    test, run = write_documents(tmp_path / "scored.jsonl", texts[100:]), tmp_path / "run"
    (model := tmp_path / "model.json").write_text(json.dumps(SMALL_MODEL))
    settings = {"model": model, "tokenizer": vocabulary, "max_seq_length": 32, "global_batch_size": 4}
    pretrain.train(data=[corpus], eval_data=[held], output_dir=run, max_steps=1, **settings)

    def share(texts):
        return share_of_texts(find_source(str(run)), texts, Group())

    assert (share(texts[100:]), share(texts[200:]), share(texts[:50]), share(["w7 w8"])) == (0.5, 0, 0, None)
    assert pretrain.evaluate(run, data=[test]).in_corpus == pytest.approx(0.5, abs=0.01)
    write_documents(tmp_path / "a.jsonl", texts)
    assert share(texts[100:]) is None


def test_scoring_tokenizes_no_large_corpus_and_repeats_none_of_the_runs_warnings(
    tmp_path, vocabulary, monkeypatch, caplog
):
    monkeypatch.setattr(corpus_overlap, "_MOST_TO_TOKENIZE", 100)
    rng = random.Random(0)
    texts, run = [spell(words(rng, 20)) for _ in range(200)], tmp_path / "run"
    (data := tmp_path / "data").mkdir()
    write_documents(data / "train.jsonl", texts[:100])
    write_documents(data / "test.jsonl", texts[100:])
    (model := tmp_path / "model.json").write_text(json.dumps(SMALL_MODEL))
    settings = {"model": model, "tokenizer": vocabulary, "max_seq_length": 32, "global_batch_size": 4}
    pretrain.train(data=[data], output_dir=run, max_steps=1, **settings)
    assert "Leaving out" in caplog.text
    caplog.clear()
    assert share_of_texts(find_source(str(run)), texts[100:], Group()) == 0 and "Leaving out" not in caplog.text
    (data / "LICENSE").write_text("Free.")
    assert pretrain.evaluate(run, data=[data]).in_corpus == 0 and caplog.text.count("LICENSE") == 1
    write_documents(data / "train.jsonl", texts[:100])  # the cache has this text, but not under the file's new stamp
    assert share_of_texts(find_source(str(run)), texts[100:], Group()) is None
