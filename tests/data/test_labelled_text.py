"""A task's --train file as --data."""

import json

import pytest

from pretrain.errors import UserError
from tests.data.corpora import read
from tests.helpers import shared

A, B, C, D = "The river rises.", 'He said "no" twice.', "A lighthouse stands.", "It opened in spring."
PAIRS, SINGLES = [f"{A} {B}", f"{C} {D}"], [A, B, C, D]


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def squad(*contexts):
    return [{"paragraphs": [{"context": each, "qas": [{"question": "Why?"}]} for each in contexts]}]


FILES = {
    "sst.tsv": ("sentence\tlabel\n" + "".join(f"{each}\t1\n" for each in SINGLES), SINGLES),
    "cola.tsv": ("".join(f"gj04\t0\t*\t{each}\n" for each in SINGLES), SINGLES),
    "mrpc.tsv": (f"Quality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t5\t6\t{A}\t{B}\n0\t7\t8\t{C}\t{D}\n", PAIRS),
    "half-a-pair.csv": (f"Premise;Hypothesis;Label\n{A};;yes\n{C};{D};no\n", [A, PAIRS[1]]),
    "qnli.jsonl": (lines({"question": A, "sentence": B, "label": 0}, {"question": C, "sentence": D}), PAIRS),
    "search.jsonl": (lines({"query": A, "positive": B}, {"query": C, "positive": [D]}), PAIRS),
    "tags.jsonl": (lines(*({"tokens": each.split(), "ner_tags": [0] * 3} for each in SINGLES)), SINGLES),
    "squad.json": (json.dumps({"version": "1.1", "data": squad(*SINGLES)}), SINGLES),
    "articles.json": (json.dumps(squad(A, B) + squad(C, D)), SINGLES),
    "chinese.tsv": ("sentence\tlabel\n河水上涨了\t1\n", ["河水上涨了"]),
    "text-first.jsonl": (lines({"text": A, "sentence": B}), [A]),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("as_saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n") + "\r\n"])
def test_the_texts_are_read_without_their_labels(name, as_saved, tmp_path):
    content, texts = FILES[name]
    (tmp_path / name).write_bytes(as_saved(content).encode())
    assert read(tmp_path / name) == texts


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (lines({"sentence": A}), {"text_column": "body"}, "no column 'body'"),
        (lines({"tokens": 512, "body": A}), {}, "no column 'text'"),
        (lines({"sentence": 0, "word": "The", "tag": "O"}), {}, "no column 'text'"),
        (lines({"question": A, "document": "doc-0", "content": B}), {}, "no column 'text'"),
        (lines({"question": A, "answer": B, "positive": "1"}), {}, "no column 'text'"),
        (lines({"tokens": [101, 7]}), {}, "column 'tokens' holds"),
        (json.dumps({"data": [*squad(A), {"title": "No paragraphs"}]}), {}, "not every article"),
    ],
)
def test_nothing_else_is_taken_for_the_text(content, settings, message, tmp_path):
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path / "a.jsonl", **settings)


@pytest.mark.parametrize(
    ("name", "documents"),
    [
        ("glue/CoLA/train.tsv", 8551),
        ("glue/MRPC/train.tsv", 3668),
        ("glue/STS-B/train.tsv", 5749),
        ("xquad/xquad.en.json", 240),
    ],
)
def test_published_files_give_a_document_for_each_example(name, documents):
    assert len(read(shared(f"data/{name}"))) == documents
