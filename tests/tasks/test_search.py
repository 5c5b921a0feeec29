"""`finetune --task search`, and its files."""

import json
import random
import subprocess

import numpy as np
import pytest
import pytrec_eval
import torch
import torch.nn.functional as F

from pretrain.commands.finetune import FinetuneSettings
from pretrain.errors import UserError
from pretrain.model import choose_ops
from pretrain.model.pooling import Pooling, write_pooling
from pretrain.parallel import Group
from pretrain.tasks.kinds.search import Search
from pretrain.tasks.kinds.table import open_task
from pretrain.tasks.read.queries import read_queries
from pretrain.tasks.runner import Runner
from pretrain.tasks.start import Start
from tests.helpers import DEVICES, cli, hub_model, launch, shared
from tests.published import TINY_BERT, printed, stock_tokenizer
from tests.tasks.models import EVERY_FAMILY, published

WORDS = sorted(word for word in stock_tokenizer("bert").vocab if word.isalpha() and len(word) > 3)[:48]


def rows(count, seed):
    """A query names its passages' first word by another word, so only training can join them."""
    rng = random.Random(seed)
    for _ in range(count):
        kind = rng.randrange(12)
        passage = " ".join([WORDS[kind], *rng.choices(WORDS[24:], k=rng.randint(1, 5))])
        query = f"{WORDS[12 + kind]} {rng.choice('def' if seed == 'test' else 'abc')}"
        yield {"query": query, "passage": passage, "relevance": rng.randint(1, 3)}


def task(folder, train=128):
    for name, count in (("train", train), ("test", 130)):
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows(count, name)))
    return ["--train", folder / "train.jsonl", "--test", folder / "test.jsonl"]


def assert_stock_libraries_agree(result, folder, answers):
    from sentence_transformers import SentenceTransformer

    passages = list(dict.fromkeys(row["passage"] for row in rows(130, "test")))
    answers = [json.loads(line) for line in answers.read_text().splitlines()]
    stock = SentenceTransformer(str(folder), device="cpu")
    queries = stock.encode_query([row["query"] for row in answers])
    cosines = stock.similarity(queries, stock.encode_document(passages)).numpy()
    ours = np.array([row["scores"] for row in answers])
    assert np.allclose(np.take_along_axis(cosines, np.array([row["ranking"] for row in answers]), 1), ours, atol=2e-5)
    assert np.allclose(-np.sort(-cosines)[:, :100], ours, atol=2e-5)

    judged = {}
    for row in rows(130, "test"):
        own, name = judged.setdefault(row["query"], {}), str(passages.index(row["passage"]))
        own[name] = max(row["relevance"], own.get(name, 0))
    for depth, names in [
        (100, {"ndcg_cut_10": "ndcg_at_10"} | {f"recall_{k}": f"recall_at_{k}" for k in (1, 10, 100)}),
        (10, {"recip_rank": "mrr_at_10"}),
    ]:
        run = {row["query"]: {str(n): -float(rank) for rank, n in enumerate(row["ranking"][:depth])} for row in answers}
        scores = pytrec_eval.RelevanceEvaluator(judged, set(names)).evaluate(run).values()
        for theirs, name in names.items():
            assert result[name] == pytest.approx(np.mean([each[theirs] for each in scores]), abs=1e-6)


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_sentence_transformers_gives_the_same_ranking_and_trec_eval_the_same_scores(family, tmp_path, capsys):
    outputs = ["--output-dir", tmp_path / "saved", "--predictions", tmp_path / "answers.jsonl"]
    model = published(tmp_path / "model", family)
    result = printed(capsys, "finetune", model, *task(tmp_path), "--epochs", 0.5, *outputs)
    assert (result["task"], result["metric"]) == ("search", "ndcg_at_10") and result["test_passages"] > 100
    assert_stock_libraries_agree(result, tmp_path / "saved", tmp_path / "answers.jsonl")


@pytest.mark.parametrize("device", DEVICES)
def test_training_helps_by_compare(device, tmp_path, capsys):
    model, files = published(tmp_path / "model", "bert", initializer_range=0.05), [*task(tmp_path), "--device", device]
    flags = ["--epochs", 12, "--learning-rate", 0.004, "--micro-batch-size", 40, "--output-dir", tmp_path / "saved"]
    trained = printed(capsys, "finetune", model, *files, *flags)
    first, second = printed(capsys, "compare", model, tmp_path / "saved", *files[2:], "--epochs", 0)["models"]
    assert second["verdict"] == "better" and second["mean"] == pytest.approx(trained["ndcg_at_10"], abs=1e-3)
    assert second["mean"] > first["mean"] + 0.3


def test_a_sentence_transformers_model_keeps_its_pooling_prompts_and_length(tmp_path, capsys):
    model = published(tmp_path / "model", "bert")
    write_pooling(model, Pooling("cls", "name: ", "value: "), 32, 8)
    outputs = ["--output-dir", tmp_path / "saved", "--predictions", tmp_path / "answers.jsonl"]
    result = printed(capsys, "finetune", model, *task(tmp_path)[2:], "--epochs", 0, *outputs)
    assert result["steps"] == 0 and result["test_truncated"] > 0
    for folder in (model, tmp_path / "saved"):
        assert_stock_libraries_agree(result, folder, tmp_path / "answers.jsonl")
    (model / "1_Pooling" / "config.json").write_text('{"pooling_mode": "max"}')
    with pytest.raises(UserError, match="has max pooling"):
        cli("finetune", model, *task(tmp_path))


@pytest.fixture
def step(tmp_path):
    """The loss and gradient of one step on these rows of a file, in micro-batches of a given size."""
    location = str(published(tmp_path / "model", "bert"))

    def step(text, size, dropout=0.0, change=0.0):
        (path := tmp_path / "pairs.csv").write_text(text)
        settings = FinetuneSettings(model=location, train=path, test=path, dropout=dropout)
        search, start, device = Search(settings), Start(location, settings, Group()), torch.device("cpu")
        model, data = search.head.new_model(start, 0), search.tokenize(search.splits["train"], start)
        table = model.encoder.decoder[0]
        table.data += change
        run = Runner(
            model.train(), choose_ops(start.config, device, torch.float32), "fp32", device, Group(), 4096, size
        )
        total = 0.0
        for micro_batch in search.micro_batches(run, data, np.arange(data.rows), key=5):
            (loss := micro_batch()).backward()
            total += loss.item()
        with torch.no_grad():
            return total, table.grad, run(data.texts, np.arange(len(data.texts)))

    return step


TRIPLETS = "query,positive,negative\nname,the name,the list\nname,a name,\nvalue,the value,\nclass,the value,a name\n"


def test_a_query_is_never_set_against_its_own_passages(step):
    loss, gradient, vectors = step(TRIPLETS, None)
    logits = 20 * vectors[:3] @ vectors[3:].T  # the name, the list, a name, the value
    choices = [(0, [0, 1, 3]), (0, [2, 1, 3]), (1, [3, 0, 1, 2]), (2, [3, 0, 1, 2])]
    assert loss == pytest.approx(-np.mean([F.log_softmax(logits[q, own], 0)[0] for q, own in choices]), rel=1e-4)
    in_parts = step(TRIPLETS, 3)
    assert in_parts[0] == pytest.approx(loss, rel=1e-4) and torch.allclose(in_parts[1], gradient, atol=1e-4)


def test_the_gradient_is_exact_with_dropout_in_micro_batches(step):
    _, gradient, _ = step(TRIPLETS, 3, 0.3)
    up, down = (step(TRIPLETS, 3, 0.3, sign * 1e-3 * gradient / gradient.norm())[0] for sign in (1, -1))
    assert (up - down) / 2e-3 == pytest.approx(gradient.norm().item(), rel=0.01)


@pytest.mark.long
def test_negatives_come_from_all_ranks(tmp_path, capsys):
    """With five ranks, a step of two pairs leaves one of them without a text."""
    model = published(tmp_path / "model", "bert")
    flags = ["finetune", model, *task(tmp_path, 16), "--dropout", 0, "--device", "cpu", "--learning-rate", 0.004]
    for ranks, batch in ((2, 8), (5, 2)):
        own = [*flags, "--global-batch-size", batch, "--epochs", 1]
        together = json.loads(launch("-m", "pretrain", *own, ranks=ranks, stderr=subprocess.DEVNULL))
        assert together["ndcg_at_10"] == pytest.approx(printed(capsys, *own)["ndcg_at_10"], abs=2e-3)


@pytest.mark.long
def test_half_of_xquad_improves_the_published_tiny_model_on_the_other_half(tmp_path, capsys):
    articles, name = json.loads(shared("data/xquad/xquad.en.json").read_bytes())["data"], hub_model(TINY_BERT)
    for half, path in enumerate(paths := (tmp_path / "train.json", tmp_path / "test.json")):
        path.write_text(json.dumps({"data": articles[half::2]}))
    printed(capsys, "finetune", name, "--train", paths[0], "--test", paths[1], "--output-dir", tmp_path / "saved")
    result = printed(capsys, "compare", name, tmp_path / "saved", "--test", paths[1], "--epochs", 0)
    assert result["models"][1]["verdict"] == "better"


@pytest.fixture
def settings(tmp_path):
    def settings(text, suffix=".csv", **flags):
        (tmp_path / f"test{suffix}").write_bytes(text.encode())
        return FinetuneSettings(model="any", test=tmp_path / f"test{suffix}", epochs=0, **flags)

    return settings


PARAGRAPHS = [
    {"context": "A", "qas": [{"question": "p"}, {"question": "x", "is_impossible": True}]},
    {"context": "B", "qas": [{"question": "q"}]},
    {"context": "C", "qas": []},
]


@pytest.mark.parametrize(
    ("text", "suffix", "flags"),
    [
        ("query,passage\np,A\nq,B\n,C\nx,\n", ".csv", {}),
        ("\ufeffTitle;Context;Question\r\nt;A;p\r\n\r\nt;B;q\r\nt;A;p\r\nt;C;\r\n", ".csv", {}),
        ("query,passage,relevance\np,A,1E+00\nq,B,1.0\nx,C,0e0\n", ".csv", {}),
        ("text\tquery\nA\tp\nB\tq\nC\t\n", ".tsv", {"task": "search"}),
        ("p\tA\nq\tB\n\tC\n", ".tsv", {"task": "search", "no_header": True}),
        ("a,b,c\nA,p,1\nB,q,yes\nC,x,0\n", ".csv", {"task": "search", "text_column": ["b", "a"], "label_column": "c"}),
        ('{"query":"p","pos":["A"],"neg":[]}\n{"query":"q","pos":["B"]}\n{"query":"x","neg":["C"]}', ".jsonl", {}),
        (json.dumps({"version": "2", "data": [{"paragraphs": PARAGRAPHS}]}), ".json", {}),
        (json.dumps([{"paragraphs": PARAGRAPHS}], indent=1), ".json", {}),
    ],
)
def test_the_usual_layouts_read_alike(settings, text, suffix, flags):
    examples = open_task(settings(text, suffix, **flags), Group()).splits["test"]
    assert (examples.inputs, examples.targets) == ([["p"], ["q"]], [[(0, 1)], [(1, 1)]])
    assert examples.passages == ["A", "B", "C"]


@pytest.mark.parametrize(
    ("text", "suffix", "message"),
    [
        ("a,b,c\n1,2,3\n", ".csv", "--text-column QUERY PASSAGE"),
        ("who is the king of France,A\nq,B\n", ".csv", "has no header"),
        ("query,passage\np,A\nq,A\n", ".csv", "only one passage"),
        ("query,passage,label\np,A,0\nq,B,0\n", ".csv", "no query with a relevant passage"),
        ("query,passage,label\np,A,good\n", ".csv", "label holds 'good'"),
        ('{"data": [{"paragraphs": [{"qas": []}]}]}', ".json", "each with a context"),
    ],
)
def test_bad_files_are_named(settings, text, suffix, message):
    with pytest.raises(UserError, match=message):
        read_queries(settings(text, suffix))
