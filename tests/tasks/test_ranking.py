"""Search in blocks, reranking, prompts, and TREC's files."""

import json
import random
import shutil
import subprocess

import numpy as np
import pyarrow.parquet
import pytest
import pytrec_eval
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

import pretrain
from pretrain.commands.finetune import FinetuneSettings
from pretrain.data.read.find_files import find_files
from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.tasks import ranking
from pretrain.tasks.read.queries import read_queries
from tests.helpers import DEVICES, hub_model, launch, shared
from tests.tasks.models import published
from tests.tasks.test_search import WORDS, task
from tests.tasks.test_sentence_models import PROMPTS, assert_scores, cross_encoder, pairs, sentence_model


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("seed", range(10))
def test_blocks_give_the_order_of_one_stable_sort(seed, monkeypatch):
    monkeypatch.setattr(ranking, "_QUERIES_AT_ONCE", 3)
    rng = np.random.default_rng(seed)
    scores = torch.tensor(rng.choice([-1e30, -2.5, -1e-40, 0, 1e-40, 1, 1 + 2**-23, 7e9], (7, 50)), dtype=torch.float32)
    blocks = np.split(np.arange(50), np.unique(rng.integers(1, 50, 6)))
    scorers = [(int(each[0]), lambda rows, each=each: scores[rows][:, each]) for each in blocks[::-1]]
    found = ranking._best(scorers, 7, 20, torch.device("cpu"), Group())
    values, numbers = scores.sort(descending=True, stable=True)
    assert torch.equal(found, torch.stack([numbers[:, :20].float(), values[:, :20]], 1))


def test_small_blocks_and_three_ranks_give_the_stock_ranking(tmp_path, monkeypatch):
    model, (test, queries, passages) = sentence_model(tmp_path / "m"), pairs(tmp_path, "test", 90, queries=12)
    stock = SentenceTransformer(str(model), device="cpu")
    expected = stock.similarity(stock.encode(queries), stock.encode(passages)).numpy()
    monkeypatch.setattr(ranking, "_BLOCK", 7)
    result = pretrain.finetune(model, test=test, epochs=0, predictions=tmp_path / "one.jsonl", device="cpu")
    assert_scores(result, tmp_path / "one.jsonl", expected)
    flags = ["--test", test, "--epochs", 0, "--device", "cpu", "--predictions", tmp_path / "three.jsonl"]
    launch("-m", "pretrain", "finetune", model, *flags, ranks=3)
    assert_scores(result, tmp_path / "three.jsonl", expected)


def test_prompts_come_from_flags_and_from_the_name_of_e5(tmp_path):
    model, (test, queries, passages) = sentence_model(tmp_path / "m"), pairs(tmp_path, "test", 9)
    stock, e5 = SentenceTransformer(str(model), device="cpu"), shutil.copytree(model, tmp_path / "e5-base-v2")
    cases = [
        (model, {"query_prompt": "a ", "passage_prompt": "Name: "}, "a ", "Name: "),
        (e5, {}, "query: ", "passage: "),
    ]
    for number, (source, flags, query, passage) in enumerate([*cases, (e5, {"passage_prompt": ""}, "query: ", "")]):
        outputs = {"predictions": tmp_path / f"{number}.jsonl", "output_dir": tmp_path / str(number)}
        result = pretrain.finetune(source, test=test, epochs=0, **flags, **outputs)
        expected = stock.similarity(stock.encode(queries, prompt=query), stock.encode(passages, prompt=passage)).numpy()
        assert_scores(result, outputs["predictions"], expected)
        assert SentenceTransformer(str(outputs["output_dir"])).prompts == {"query": query, "document": passage}


@pytest.fixture
def collection(tmp_path):
    """As MS MARCO and TREC's tracks have it, with grades from -1 to 3."""
    rng = random.Random(0)
    (tmp_path / "collection.tsv").write_text("".join(f'{n}\t"{" ".join(rng.sample(WORDS, 6))}\n' for n in range(40)))
    (tmp_path / "queries.tsv").write_text("".join(f"q{n}\t{' '.join(rng.sample(WORDS, 3))}\n" for n in range(12)))
    judged = [(q, n, grade) for q in range(12) for n, grade in zip(rng.sample(range(40), 5), range(-1, 4), strict=True)]
    (tmp_path / "2019qrels-pass.txt").write_text("".join(f"q{q} Q0 {n} {grade}\n" for q, n, grade in judged))
    return tmp_path / "2019qrels-pass.txt"


def test_trec_qrels_get_the_scores_of_trec_eval(collection, tmp_path):
    answers = tmp_path / "answers.jsonl"
    result = pretrain.finetune(sentence_model(tmp_path / "m"), test=collection, epochs=0, predictions=answers)
    run = {
        f"q{q}": dict(zip(map(str, row["ranking"]), row["scores"], strict=True))
        for q, row in enumerate(rows_of(answers))
    }
    with collection.open() as file:
        scores = pytrec_eval.RelevanceEvaluator(pytrec_eval.parse_qrel(file), {"ndcg_cut_10"}).evaluate(run)
    assert result.ndcg_at_10 == pytest.approx(np.mean([each["ndcg_cut_10"] for each in scores.values()]), abs=1e-6)
    assert (result.test_examples, result.test_passages) == (12, 40)


def test_qrels_as_users_save_them(collection):
    def read():
        return read_queries(FinetuneSettings(model="any", test=collection, epochs=0))[0]["test"]

    clean, text, passages = read(), collection.read_text(), collection.with_name("collection.tsv")
    passages.write_text(f"PID\tpassage\n{passages.read_text()}")
    collection.write_bytes(("\ufeff\n" + text.replace(" Q0 ", "\t4.5  ").replace("\n", " \r\n\r\n")).encode())
    assert read() == clean
    assert [file.path for file in find_files(str(collection.parent), without="held-out")] == [
        str(collection.with_name("collection.tsv"))
    ]
    rows = [
        dict(zip(("query-id", "q0", "corpus-id", "score"), line.split(), strict=True)) for line in text.splitlines()
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), table := collection.with_name("qrels.parquet"))
    assert read_queries(FinetuneSettings(model="any", test=table, epochs=0))[0]["test"] == clean
    collection.write_text(text + "q1 Q0 3 1 0.5 my-run\n")
    with pytest.raises(UserError, match=r"line 61: .* is not a query, 0, a passage and a grade"):
        read()
    collection.with_name("queries.tsv").unlink()
    with pytest.raises(UserError, match=r"put collection\.tsv and queries\.tsv beside it"):
        read()


@pytest.mark.parametrize("make", [sentence_model, cross_encoder])
def test_a_query_that_is_a_passage_does_not_find_itself(make, tmp_path):
    texts = [" ".join(WORDS[n : n + 4]) for n in range(6)]
    (tmp_path / "collection.tsv").write_text("".join(f"{n}\t{text}\n" for n, text in enumerate(texts)))
    (tmp_path / "queries.tsv").write_text(f"0\t{texts[0]}\n1\t{texts[1]} other\n")
    (qrels := tmp_path / "qrels.txt").write_text("0 0 2 1\n1 0 2 1\n")
    pretrain.finetune(make(tmp_path / "m"), test=qrels, epochs=0, predictions=tmp_path / "answers.jsonl")
    first, second = (row["ranking"] for row in rows_of(tmp_path / "answers.jsonl"))
    assert sorted(first) == [1, 2, 3, 4, 5] and 1 in second
    if make is cross_encoder:
        (dev := tmp_path / "qrels.dev.txt").write_text("1 0 3 1\n")
        flags = {"retriever": sentence_model(tmp_path / "retriever"), "predictions": tmp_path / "retrieved.jsonl"}
        pretrain.finetune(tmp_path / "m", dev=dev, test=qrels, epochs=0, **flags)
        assert 0 not in rows_of(flags["predictions"])[0]["ranking"]


@pytest.mark.parametrize("device", DEVICES)
def test_an_encoder_learns_to_rerank_and_is_saved_as_a_cross_encoder(device, tmp_path):
    model, (_, train, _, test) = published(tmp_path / "model", "bert", initializer_range=0.1), task(tmp_path, 300)
    outputs = {"output_dir": tmp_path / "saved", "predictions": tmp_path / "answers.jsonl", "device": device}
    flags = {"task": "rerank", "epochs": 25, "learning_rate": 3e-3, "dropout": 0, "candidates": 200}
    flags |= {"epochs": 0.2, "candidates": 4} if device == "cuda" else {}  # the simulated device is slow
    result = pretrain.finetune(model, train=train, test=test, **flags, **outputs)
    assert device == "cuda" or result.ndcg_at_10 > result.retriever_scores["ndcg_at_10"] + 0.3
    stock, passages = (
        CrossEncoder(str(tmp_path / "saved"), device="cpu"),
        list(dict.fromkeys(row["passage"] for row in rows_of(test))),
    )
    for row in rows_of(outputs["predictions"])[:3]:
        expected = stock.predict([(row["query"], passages[number]) for number in row["ranking"]])
        np.testing.assert_allclose(row["scores"], expected, atol=1e-4 if device == "cpu" else 0.05)


def test_the_candidates_are_the_retrievers_best(tmp_path):
    retriever, answers = sentence_model(tmp_path / "retriever", model=PROMPTS), tmp_path / "answers.jsonl"
    (test, queries, passages), model = pairs(tmp_path, "test", 60, queries=12), cross_encoder(tmp_path / "model")
    result = pretrain.finetune(model, test=test, epochs=0, retriever=retriever, candidates=10, predictions=answers)
    stock = SentenceTransformer(str(retriever), device="cpu")
    best = stock.similarity(stock.encode_query(queries), stock.encode_document(passages)).topk(10).indices
    assert [sorted(row["ranking"]) for row in rows_of(answers)] == best.sort().values.tolist()
    assert result.retriever_scores["ndcg_at_10"] == pretrain.finetune(retriever, test=test, epochs=0).ndcg_at_10
    assert (result.task, result.ranked_by) == ("rerank", f"cross-encoder on the best 10 by {retriever}")


def test_two_ranks_train_a_cross_encoder_as_one_does(tmp_path):
    model, retriever = cross_encoder(tmp_path / "model"), sentence_model(tmp_path / "retriever")
    flags = {"train": pairs(tmp_path, "train", 20)[0], "test": pairs(tmp_path, "test", 9)[0], "retriever": retriever}
    flags |= {"candidates": 5, "epochs": 1, "global_batch_size": 7, "dropout": 0, "device": "cpu"}
    pretrain.finetune(model, **flags, predictions=tmp_path / "one.jsonl")
    pretrain.finetune(
        model,
        **{name: flags[name] for name in ("test", "retriever", "candidates")},
        epochs=0,
        predictions=tmp_path / "none.jsonl",
    )
    words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    more = ["--micro-batch-size", 4, "--predictions", tmp_path / "two.jsonl"]
    launch("-m", "pretrain", "finetune", model, *words, *more, ranks=2, stderr=subprocess.DEVNULL)
    none, one, two = (
        np.array([row["scores"] for row in rows_of(tmp_path / f"{n}.jsonl")]) for n in ("none", "one", "two")
    )
    np.testing.assert_allclose(np.diff(two), np.diff(one), atol=1e-4)
    assert np.abs(np.diff(none) - np.diff(one)).max() > 1e-2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"task": "rerank"}, "is not a cross-encoder yet"),
        ({"task": "search", "candidates": 5}, "--candidates is for --task rerank"),
        ({"task": "rerank", "query_prompt": "a"}, "they need a --retriever"),
    ],
)
def test_what_does_not_fit_is_refused(flags, message, tmp_path):
    with pytest.raises(UserError, match=message):
        pretrain.finetune(sentence_model(tmp_path / "m"), test=pairs(tmp_path, "test", 4)[0], epochs=0, **flags)


@pytest.mark.long
def test_minilm_has_its_published_score_on_scifact():
    model = hub_model("sentence-transformers/all-MiniLM-L6-v2")
    assert pretrain.finetune(model, test=shared("data/scifact"), epochs=0).ndcg_at_10 == pytest.approx(0.645, abs=0.003)
