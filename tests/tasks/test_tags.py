"""`finetune --task tags`."""

import json
import random
import subprocess
from itertools import compress

import numpy as np
import pytest
import seqeval.metrics
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from seqeval.metrics.sequence_labeling import get_entities

from pretrain.data import load_tokenizer
from pretrain.tasks.entities import Scheme
from pretrain.tasks.windows import listed_words
from tests.helpers import DEVICES, hub_model, launch, shared
from tests.published import TINY_BERT, printed, publish
from tests.tasks.models import EVERY_FAMILY, published

ENTITIES = {"KIND": ["class", "type"], "NAME": ["zqx", "name"]}
FILLER = ["the", "is", "of", "in", "and", ",", "isn't"]


def sentences(count, seed, longest=4):
    """An entity is one of its words, which `value` may follow."""
    rng = random.Random(seed)
    for _ in range(count):
        words = []
        for _ in range(rng.randint(1, longest)):
            kind = rng.choice(list(ENTITIES))
            words += [(rng.choice(FILLER), "O"), (rng.choice(ENTITIES[kind]), f"B-{kind}")]
            words += [("value", f"I-{kind}")] * (kind == "KIND" and rng.random() < 0.5)
        yield words


def task(folder, longest=4):
    trained = list(sentences(96, "train", longest))
    for name, count in (("train", 96), ("test", 21)):
        own = (each for each in sentences(count, name, longest) if name == "train" or each not in trained)
        lines = ("".join(f"{word}\t{tag}\n" for word, tag in each) for each in own)
        (folder / f"{name}.tsv").write_text("\n".join(lines))
    return ["--train", folder / "train.tsv", "--test", folder / "test.tsv", "--learning-rate", 0.004]


def read(path):
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    return ([row[name] for row in rows] for name in ("tokens", "tags", "predictions"))


@torch.no_grad()
def stock_tags(folder, sentences):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model, report = transformers.AutoModelForTokenClassification.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    for words in sentences:
        inputs = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        best = model(**inputs).logits[0].argmax(1).tolist()
        yield [model.config.id2label[best[inputs.word_ids().index(number)]] for number in range(len(words))]


def assert_scores_are_seqevals(result, truth, guesses):
    report = seqeval.metrics.classification_report(truth, guesses, output_dict=True, zero_division=0)
    for ours, theirs in [(result, report["micro avg"]), *((row, report[k]) for k, row in result["by_type"].items())]:
        expected = [theirs[name] for name in ("f1-score", "precision", "recall")]
        assert [ours[name] for name in ("f1", "precision", "recall")] == pytest.approx(expected, abs=1e-6)
    assert result["macro_f1"] == pytest.approx(report["macro avg"]["f1-score"], abs=1e-6)
    assert result["accuracy"] == pytest.approx(seqeval.metrics.accuracy_score(truth, guesses), abs=1e-6)


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_stock_transformers_gives_the_same_tags_and_seqeval_the_same_scores(family, tmp_path, capsys):
    """After so few steps the answers are still mixed, so any difference in the model would show."""
    outputs = ["--output-dir", tmp_path / "saved", "--predictions", tmp_path / "answers.jsonl"]
    flags = [*task(tmp_path), "--epochs", 1, "--learning-rate", 0.0005]
    result = printed(capsys, "finetune", published(tmp_path / "model", family), *flags, *outputs)
    words, truth, guesses = read(tmp_path / "answers.jsonl")
    assert result["task"] == "tags" and len({tag for tags in guesses for tag in tags}) > 1
    assert list(stock_tags(tmp_path / "saved", words)) == guesses
    assert_scores_are_seqevals(result, truth, guesses)


@pytest.mark.parametrize("device", DEVICES)
def test_sentences_longer_than_the_model_are_learned_and_scored_whole(device, tmp_path, capsys):
    model, flags = publish(tmp_path / "model", initializer_range=0.05), task(tmp_path, longest=30)
    options = ["--max-seq-length", 24, "--predictions", tmp_path / "answers.jsonl", "--device", device]
    result = printed(capsys, "finetune", model, *flags, *options)
    words, _, guesses = read(tmp_path / "answers.jsonl")
    assert max(map(len, words)) > 60 and result["f1"] == 1 and result["test_truncated"] == 0
    assert guesses == [[tag for _, tag in each] for each in sentences(21, "test", 30)]


TAGS = ["O", *(f"{prefix}-{kind}" for prefix in "BIES" for kind in "AB")]


@given(st.lists(st.lists(st.integers(0, len(TAGS) - 1), min_size=1, max_size=12), min_size=1, max_size=6))
def test_entities_are_those_of_seqeval_in_any_order_of_tags(sentences):
    scheme, sentence_of = Scheme(TAGS, True), np.repeat(range(len(sentences)), list(map(len, sentences)))
    ours = scheme.entities(np.concatenate(sentences), sentence_of)
    theirs = get_entities([[TAGS[tag] for tag in tags] for tags in sentences])  # it puts an O between sentences
    assert {(scheme.types[kind], a + sentence_of[a], b + sentence_of[a]) for a, b, kind in ours} == set(theirs)


@pytest.mark.parametrize(
    ("tags", "has_prefixes", "spans"),
    [
        ("B-X I-X L-X U-X O", True, [(0, 2), (3, 3)]),
        ("B M E S B E", True, [(0, 2), (3, 3), (4, 5)]),
        ("PER PER LOC O PER", False, [(0, 1), (2, 2), (4, 4)]),
        ("NOUN NOUN VERB", False, [(0, 0), (1, 1), (2, 2)]),
    ],
)
def test_the_entities_of_other_schemes(tags, has_prefixes, spans):
    names = sorted(set(tags.split()))
    numbers = np.array([names.index(tag) for tag in tags.split()])
    assert sorted(each[:2] for each in Scheme(names, has_prefixes).entities(numbers, 0 * numbers)) == spans


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_tokenizer(publish(tmp_path_factory.mktemp("model")))


@given(
    st.lists(st.lists(st.sampled_from(["the", "zqx", "q" * 30, "\u200b"]), max_size=40), max_size=4), st.integers(6, 30)
)
def test_every_word_is_marked_once_at_its_first_piece_with_context_on_both_sides(tokenizer, sentences, room):
    sentences = [["the", *sentence] for sentence in [*sentences, []]]
    texts, words = listed_words(tokenizer, sentences, room), [word for sentence in sentences for word in sentence]
    pieces, marked = tokenizer.encode(words), np.flatnonzero(texts.marks >= 0)
    assert texts.marks[marked].tolist() == [number for number, ids in enumerate(pieces) if len(ids)]
    assert texts.ids[marked].tolist() == [ids[0] for ids in pieces if len(ids)]
    assert np.diff(texts.offsets).max() <= room + 2
    sizes = [[len(ids) for ids in tokenizer.encode(sentence)] for sentence in sentences]
    around = [(sum(each[:n]), sum(each[n:]) - 1) for each in sizes for n in range(len(each)) if each[n]]
    for place, (before, after) in zip(marked, around, strict=True):
        window = np.searchsorted(texts.offsets, place, "right")
        assert place - texts.offsets[window - 1] - 1 >= min(before, room // 4)
        assert texts.offsets[window] - place - 2 >= min(after, room // 4)


def test_a_type_that_training_lacks_counts_as_missed(tmp_path, capsys, caplog):
    flags = [*task(tmp_path), "--epochs", 8]
    (tmp_path / "test.tsv").write_text("the\tO\nname\tB-NAME\n\nthe\tO\nthe\tB-NEW\n")
    result = printed(capsys, "finetune", publish(tmp_path / "model", initializer_range=0.05), *flags)
    assert (result["precision"], result["recall"], result["by_type"]["NEW"]["support"]) == (1, 0.5, 1)
    assert "1 types: NEW" in caplog.text and "B-NEW" not in result["tags"]


@pytest.mark.long
def test_ranks_and_micro_batches_only_split_the_work(tmp_path, capsys):
    flags = ["finetune", publish(tmp_path / "model"), *task(tmp_path), "--dropout", 0, "--device", "cpu"]
    flags += ["--epochs", 0.3, "--global-batch-size", 7, "--max-seq-length", 9]
    alone = printed(capsys, *flags, "--output-dir", tmp_path / "one")
    flags += ["--micro-batch-size", 3, "--output-dir", tmp_path / "two"]
    assert json.loads(launch("-m", "pretrain", *flags, ranks=2, stderr=subprocess.DEVNULL)) == alone
    one, two = (load_file(tmp_path / name / "model.safetensors") for name in ("one", "two"))
    torch.testing.assert_close(one, two, atol=1e-3, rtol=0)


@pytest.mark.long
def test_the_published_tiny_model_reaches_67_f1_on_ncbi_disease(tmp_path, capsys):
    data = shared("data/ncbi-disease")
    outputs = ["--output-dir", tmp_path / "saved", "--predictions", tmp_path / "answers.jsonl"]
    files = ["--train", data / "train.tsv", "--test", data / "test.tsv"]
    result = printed(capsys, "finetune", hub_model(TINY_BERT), *files, *outputs)
    words, truth, guesses = read(tmp_path / "answers.jsonl")
    assert result["f1"] >= 0.67 and list(stock_tags(tmp_path / "saved", words)) == guesses
    unseen = [not json.loads(line)["seen"] for line in (tmp_path / "answers.jsonl").read_text().splitlines()]
    assert result["test_seen"] == unseen.count(False) == 1
    assert_scores_are_seqevals(result, list(compress(truth, unseen)), list(compress(guesses, unseen)))
