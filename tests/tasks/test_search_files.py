"""Grades, negatives and BEIR folders."""

import json
import logging

import numpy as np
import pytest
import pytrec_eval

import pretrain
from pretrain.commands.finetune import FinetuneSettings
from pretrain.errors import UserError
from pretrain.tasks.read.queries import read_queries
from tests.helpers import shared
from tests.tasks.models import published
from tests.tasks.test_search import WORDS


@pytest.fixture
def read(tmp_path):
    def read(text, suffix=".csv", **flags):
        (path := tmp_path / f"pairs{suffix}").write_bytes(text.encode())
        examples = read_queries(FinetuneSettings(model="any", test=path, epochs=0, **flags))[0]["test"]
        return {
            query: {examples.passages[number]: grade for number, grade in own}
            for (query,), own in zip(examples.inputs, examples.targets, strict=True)
        }

    return read


GRADED, HEADLESS = "p,A,2\np,B,0\nq,B,1\n", {"no_header": True, "text_column": ["1", "2"]}


@pytest.mark.parametrize("name", ["score", "Grade", "rel", "relevance", None])
def test_grades_are_found(read, name):
    found = read(f"query,passage,{name}\n{GRADED}") if name else read(GRADED, **HEADLESS)
    assert found == {"p": {"A": 2, "B": 0}, "q": {"B": 1}}


def test_a_line_of_spaces_does_not_hide_the_header_of_a_short_file(read):
    assert read("query,passage\np,A\n   \nq,B\nr,C\n") == {"p": {"A": 1}, "q": {"B": 1}, "r": {"C": 1}}


def test_grades_may_have_a_decimal_comma(read):
    assert read("query;passage;score\np;A;2,00\np;B;0,00\n") == {"p": {"A": 2, "B": 0}}


def test_a_score_with_fractions_is_a_question(read):
    text = "query,passage,score\np,A,0.9\np,B,0.02\n"
    with pytest.raises(UserError, match="--label-column score"):
        read(text)
    assert read(text, label_column="score") == {"p": {"A": 0.9, "B": 0.02}}


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [("score", 340, 0), ("rel", "P31", "P17"), ("grade", "K", 0), ("is_negative", False, True), ("irrelevant", 0, 1)],
)
def test_a_column_that_may_be_no_grade_is_a_question_that_none_answers(read, name, first, second):
    text = f"query,passage,{name}\np,A,{first}\nq,B,{second}\n"
    with pytest.raises(UserError, match=f"'{name}'.* --label-column none"):
        read(text)
    assert read(text, label_column="none") == {"p": {"A": 1}, "q": {"B": 1}}


@pytest.mark.parametrize("name", ["negative_source", "negative_title", "neg_sim", "negative_url"])
def test_what_is_said_of_a_negative_is_no_passage(read, name):
    assert read(f"query,passage,negative,{name}\np,A,B,x\n") == {"p": {"A": 1, "B": 0}}


@pytest.mark.parametrize(
    "name", ["neg", "negative_2", "hard_negative", "Hard Negatives", "negative_passage", "neg_text", "irrelevant", None]
)
def test_negatives_are_found(read, name):
    text = "p,A,B\nq,B,C\n"
    found = read(f"query,positive,{name}\n{text}") if name else read(text, **HEADLESS)
    assert found == {"p": {"A": 1, "B": 0}, "q": {"B": 1, "C": 0}}


def test_passages_may_be_objects_with_a_title(read):
    row = {"question": "p", "positive_ctxs": [{"title": "T", "text": "A"}], "hard_negative_ctxs": [{"text": "B"}]}
    assert read(json.dumps(row), ".jsonl") == {"p": {"T A": 1, "B": 0}}


def test_ids_and_scores_of_negatives_are_no_passages_and_are_named(read, caplog):
    caplog.set_level(logging.INFO, "pretrain")
    found = read("query,passage,negative_id,neg_score,negative,topic\np,A,d1,0.5,7,x\nq,B,d2,0.1,0.8,y\n")
    assert found == {"p": {"A": 1}, "q": {"B": 1}}
    assert "'negative_id', 'neg_score', 'negative', 'topic'" in caplog.text


def test_rejected_pairs_are_left_out(read):
    assert read("query,passage,answer\np,A,accept\np,C,reject\nq,B,accept\n") == {"p": {"A": 1}, "q": {"B": 1}}


QRELS = "query-id\tcorpus-id\tscore\n1\t31\t1\n2\t47\t1\n3\t5\t1\n"


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (QRELS, {}),
        (QRELS, {"text_column": ["query-id", "corpus-id"]}),
        (QRELS, HEADLESS),
        ("q1\t0\tMED-10\t1\nq2\t0\tMED-14\t2\n", {"no_header": True, "text_column": ["1", "3"]}),
        ("query\tpassage\n1\t31\n2\t47\n", {}),
        ("query\tdoc_id\nwho is he\tAda_Byron\nwhat is it\tTea\n", {}),
    ],
)
def test_ids_are_never_read_as_text(read, text, flags):
    with pytest.raises(UserError, match=r"holds (the )?ids.*BEIR folder"):
        read(text, ".tsv", **flags)


JUDGED = {
    "train": {f"q{n}": {f"d{n}": 1} for n in range(8)},
    "dev": {f"q{n}": {f"d{n}": 1} for n in range(8, 11)},
    "test": {f"q{n}": {f"d{n}": 2, f"d{n + 1}": 1, "d0": 0} for n in range(11, 24)},
}


@pytest.fixture
def beir(tmp_path):
    (tmp_path / "beir/qrels").mkdir(parents=True)
    files = {
        "corpus": [{"_id": f"d{n}", "title": WORDS[n] * (n % 2), "text": f"{WORDS[n]} {WORDS[-n]}"} for n in range(40)],
        "queries": [{"_id": f"q{n}", "text": f"a {WORDS[n]}", "metadata": {}} for n in range(30)],
    }
    for name, rows in files.items():
        (tmp_path / f"beir/{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    for name, judged in JUDGED.items():
        lines = (f"{query}\t{passage}\t{grade}\n" for query, own in judged.items() for passage, grade in own.items())
        (tmp_path / f"beir/qrels/{name}.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(lines))
    return tmp_path / "beir"


def test_each_flag_reads_its_own_qrels_and_the_whole_collection_is_ranked(beir, tmp_path):
    from sentence_transformers import SentenceTransformer

    model, saved = published(tmp_path / "model", "bert"), tmp_path / "saved"
    result = pretrain.finetune(model, train=beir, dev=beir, test=beir, global_batch_size=4, epochs=1, output_dir=saved)
    assert (result.train_examples, result.dev_examples, result.test_examples, result.test_passages) == (8, 3, 13, 40)

    stock, corpus = SentenceTransformer(str(saved), device="cpu"), (beir / "corpus.jsonl").read_text().splitlines()
    passages = stock.encode_document([f"{row['title']} {row['text']}".strip() for row in map(json.loads, corpus)])
    scores = stock.similarity(stock.encode_query([f"a {word}" for word in WORDS[:24]]), passages).tolist()
    run = {f"q{row}": {f"d{n}": score for n, score in enumerate(own)} for row, own in enumerate(scores)}
    expected = pytrec_eval.RelevanceEvaluator(JUDGED["test"], {"ndcg_cut_10"}).evaluate(run)
    assert result.ndcg_at_10 == pytest.approx(np.mean([each["ndcg_cut_10"] for each in expected.values()]), abs=1e-6)


def test_a_trained_query_is_seen_and_a_shared_collection_is_not(beir, tmp_path):
    with (beir / "qrels/train.tsv").open("a") as file:
        file.write("q11\td30\t1\nq29\td13\t1\n")  # a test query with another passage, and the reverse
    result = pretrain.finetune(published(tmp_path / "model", "bert"), train=beir, test=beir, epochs=0.1)
    assert (result.test_seen, result.test_passages) == (1, 40)


def splits(**files):
    return read_queries(FinetuneSettings(model="any", epochs=0, **files))[0]


def test_a_qrels_file_stands_for_its_collection(beir):
    qrels = beir / "qrels/dev.tsv"
    expected = splits(dev=beir, test=beir)["dev"]
    qrels.write_bytes(b"\xef\xbb\xbf" + qrels.read_bytes().replace(b"\n", b"\r\n"))
    assert splits(test=qrels)["test"] == splits(test=qrels, text_column=["query-id", "corpus-id"])["test"] == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("qrels/test.tsv", None, "no qrels/test.tsv: to use one of qrels/dev.tsv, qrels/train.tsv"),
        ("queries.jsonl", None, "which has corpus.jsonl, queries.jsonl"),
        ("qrels/test.tsv", "q1\td1\t1\nq2\td2\t1\n", "must begin with the header"),
        ("qrels/test.tsv", "qid\tpid\tscore\nq1\td1\t1\nq2\td77\t1\n", r"row 2 has the id 'd77', which .*corpus.jsonl"),
        ("qrels/test.tsv", "qid\tpid\tscore\nq1\td1\tgood\n", "row 1: score holds 'good'"),
        ("corpus.jsonl", '{"_id": 1, "text": "a"}\n{"_id": "1", "text": "b"}\n', "two texts with the _id '1'"),
    ],
)
def test_a_broken_folder_is_explained(beir, name, text, message):
    (beir / name).write_text(text) if text else (beir / name).unlink()
    with pytest.raises(UserError, match=message):
        splits(test=beir)


def test_scifact_has_its_published_size():
    found = splits(train=(folder := shared("data/scifact")), test=folder)
    assert (len(found["train"]), len(found["test"]), len(found["test"].passages)) == (809, 300, 5183)
