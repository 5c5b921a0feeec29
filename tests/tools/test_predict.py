"""The `predict` command, held to the stock libraries."""

import csv
import json
import random
import signal
import time
import tracemalloc

import numpy as np
import pyarrow.parquet
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import pretrain
from benchmarks import predict as benchmark
from benchmarks.stock_answers import best_answers
from pretrain.commands.predict import job
from pretrain.errors import UserError
from tests.helpers import DEVICES, cli, finish, hub_model, launch, python_command, shared, start
from tests.published import publish
from tests.tasks.models import EVERY_FAMILY, published
from tests.tasks.test_finetune import FILLER, WORDS, task
from tests.tasks.test_sentence_models import PROMPTS, SETTINGS, sentence_model
from tests.tasks.test_tool_formats import saved, workbook

CLASSIFIER, TAGGER = "AutoModelForSequenceClassification", "AutoModelForTokenClassification"
TAGS = {"id2label": dict(enumerate(["B-PER", "I-PER", "O", "B-LOC", "I-LOC"]))}
TEXTS = ["The name is bound, in the class.", "It is.", "An object's type (a value) has 12 names."]


def texts(count, longest=12):
    rng = random.Random(0)
    return [" ".join(rng.choices(FILLER + WORDS, k=rng.randint(1, longest))) for _ in range(count)]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return publish(tmp_path_factory.mktemp("classifier"), kind=CLASSIFIER, id2label={0: "down", 1: "=up", 2: "flat"})


@pytest.fixture
def predict(tmp_path_factory):
    """The rows that a model gives for a file, or for a list of texts or rows."""

    def predict(model, data, **flags):
        folder = tmp_path_factory.mktemp("predict")
        if isinstance(data, list) and isinstance(data[0], str | dict):
            data = saved(folder, "in.jsonl", [{"text": row} if isinstance(row, str) else row for row in data])
        result = pretrain.predict(model, data=data, predictions=folder / "out.jsonl", **{"device": "cpu"} | flags)
        rows = benchmark.read(result.predictions)
        assert result.rows == len(rows)
        return rows

    return predict


def near(score, tolerance=1e-4):
    return pytest.approx(score, abs=tolerance)


@pytest.mark.parametrize("family", [*EVERY_FAMILY, "albert"])
def test_classes_are_those_of_the_pipeline(family, predict, tmp_path):
    run = transformers.pipeline("text-classification", str(published(tmp_path, family, kind=CLASSIFIER)), device="cpu")
    expected = [{"text": text, **run(text)[0]} for text in TEXTS]
    assert predict(tmp_path, TEXTS) == [row | {"score": near(row["score"])} for row in expected]
    (pair,) = predict(tmp_path, [{"premise": TEXTS[0], "hypothesis": TEXTS[1]}])
    assert pair["score"] == near(run({"text": TEXTS[0], "text_pair": TEXTS[1]})["score"])


def test_scores_and_several_labels_are_those_of_the_pipeline(predict, tmp_path):
    several = publish(tmp_path / "a", kind=CLASSIFIER, num_labels=9, problem_type="multi_label_classification")
    run, rows = (
        transformers.pipeline("text-classification", str(several), device="cpu", top_k=None),
        predict(several, TEXTS),
    )
    for row, own in zip(rows, run(TEXTS), strict=True):
        expected = {each["label"]: near(each["score"]) for each in own if each["score"] > 0.5}
        assert dict(zip(row["labels"], row["scores"], strict=True)) == expected and 0 < len(expected) < 9
    one = publish(tmp_path / "b", kind=CLASSIFIER, num_labels=1, problem_type="regression")
    run = transformers.pipeline("text-classification", str(one), device="cpu", function_to_apply="none")
    assert [row["score"] for row in predict(one, TEXTS)] == [near(each["score"]) for each in run(TEXTS)]


@pytest.mark.parametrize("family", ["bert", "distilbert", "electra", "albert", "roberta", "modernbert"])
def test_entities_are_those_of_the_pipeline(family, predict, tmp_path):
    """Without WordPiece the pipeline cuts words at spaces alone, so those texts have no punctuation."""
    own = texts(20) + TEXTS * (family not in ("roberta", "modernbert"))
    model = published(tmp_path, family, kind=TAGGER, **TAGS)
    run = transformers.pipeline("token-classification", str(model), device="cpu", aggregation_strategy="first")
    rows = predict(model, own)
    for text, row, expected in zip(own, rows, run(own), strict=True):
        spans = [
            (each["end"], text[each["start"] : each["end"]].strip(), each["entity_group"], near(each["score"]))
            for each in expected
        ]
        assert [(each["end"], each["text"], each["label"], each["score"]) for each in row["entities"]] == spans
        assert all(text[each["start"] : each["end"]] == each["text"] for each in row["entities"])
    assert sum(len(row["entities"]) for row in rows) > 10


@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert", "albert"])
def test_answers_are_those_of_a_stock_loop(family, predict, tmp_path):
    model = published(tmp_path, family, kind="AutoModelForQuestionAnswering")
    asked = [{"question": "the name?", "context": text} for text in texts(12, 25)]
    stock = (
        kind.from_pretrained(model) for kind in (transformers.AutoModelForQuestionAnswering, transformers.AutoTokenizer)
    )
    rows = predict(model, asked)
    for row, expected in zip(rows, best_answers(*stock, asked, 30), strict=True):
        assert expected.strip() in row["answer"] and len(row["answer"].split()) == len(expected.split())
        assert row["context"][row["start"] : row["end"]] == row["answer"]


@pytest.mark.parametrize("name", SETTINGS)
def test_vectors_are_those_of_sentence_transformers(name, predict, tmp_path):
    stock = SentenceTransformer(str(sentence_model(tmp_path, **SETTINGS[name])), device="cpu")
    own = [*TEXTS, " ".join(texts(20))]
    for prompt, encode in {None: stock.encode, "query": stock.encode_query, "document": stock.encode_document}.items():
        ours = [row["vector"] for row in predict(tmp_path, own, prompt_name=prompt)]
        np.testing.assert_allclose(ours, encode(own), atol=1e-4)


def with_dense_layer(folder, mode="max"):
    body = modules.Transformer(str(publish(folder / "body", kind="AutoModel")))
    parts = [body, modules.Pooling(32, mode), modules.Dense(32, 8), modules.Normalize()]
    SentenceTransformer(modules=parts, device="cpu").save(str(folder), create_model_card=False)
    return folder


@pytest.mark.parametrize("make", [with_dense_layer, lambda folder: with_dense_layer(folder, "cls"), publish])
def test_other_poolings_and_a_plain_encoder_embed_as_in_sentence_transformers(make, predict, tmp_path):
    expected = SentenceTransformer(str(make(tmp_path)), device="cpu").encode(TEXTS)
    np.testing.assert_allclose([row["vector"] for row in predict(tmp_path, TEXTS)], expected, atol=1e-4)


def test_a_long_text_is_the_mean_of_its_windows(classifier, predict, tmp_path, caplog):
    parts = ["name " * 6, "the a of in is value", "class " * 6]
    run = transformers.pipeline("text-classification", str(classifier), device="cpu", top_k=None)
    scores = [{each["label"]: each["score"] for each in own} for own in run(parts)]
    (row,) = predict(classifier, [" ".join(parts)], max_seq_length=8)
    assert row["score"] == near(max(np.mean([own[label] for own in scores]) for label in scores[0]))
    (row,) = predict(classifier, [" ".join(parts)], max_seq_length=8, windows=False)
    assert row["score"] == near(max(scores[0].values())) and "1 of 1 row were cut" in caplog.text
    embedder = sentence_model(tmp_path, normalizes=True)
    mean = SentenceTransformer(str(embedder), device="cpu").encode(parts).mean(0)
    (row,) = predict(embedder, [" ".join(parts)], max_seq_length=8, windows=True)
    np.testing.assert_allclose(row["vector"], mean / np.linalg.norm(mean), atol=1e-4)


@pytest.mark.parametrize("family", ["bert", "roberta"])
@pytest.mark.parametrize("layout", ["spans", "BIO", "BILOU"])
def test_a_tagger_of_ours_finds_its_entities_in_a_long_raw_text(layout, family, predict, tmp_path, monkeypatch):
    """Lists of words keep name-value whole, and in raw text it is three words."""
    monkeypatch.setattr("pretrain.tasks.kinds.tags._LEARNS_PARTS", 0)
    rng, rows = random.Random(0), []
    tags = {"name-value": ["U-X" if layout == "BILOU" else "B-X"], "class object": ["B-X", "I-X"]}
    for _ in range(200):
        parts = rng.choices([*FILLER, "a/the", *tags], k=rng.randint(3, 12))
        ends = [len(" ".join(parts[: place + 1])) for place in range(len(parts))]
        spans = [[end - len(part), end, "X"] for part, end in zip(parts, ends, strict=True) if part in tags]
        words = {"tokens": " ".join(parts).split(), "tags": [tag for part in parts for tag in tags.get(part, "O")]}
        rows.append({"text": " ".join(parts), "spans": spans} if layout == "spans" else words)
    train, source = saved(tmp_path, "train.jsonl", rows), published(tmp_path / "model", family, initializer_range=0.05)
    flags = {
        "epochs": 10,
        "learning_rate": 0.005,
        "max_seq_length": 24,
        "device": "cpu",
        "output_dir": tmp_path / "saved",
    }
    assert pretrain.finetune(source, train=train, **flags).f1 > 0.9
    text = "  the a/the name-value of in " * 40
    (row,) = predict(tmp_path / "saved", [text])
    assert [(each["start"], each["end"]) for each in row["entities"]] == [(12 + 29 * n, 22 + 29 * n) for n in range(40)]
    (row,) = predict(tmp_path / "saved", [{"tokens": ["the", "a", "of", "\u200b"]}])
    assert len(row["tags"]) == 4 and row["tags"][:3] == ["O"] * 3
    assert (
        predict(tmp_path / "saved", saved(tmp_path, "a.tsv", "id\ttokens\n1\t['the', 'a']\n"))[0]["tags"] == ["O"] * 2
    )


def test_rows_keep_their_order_and_columns(classifier, predict, monkeypatch):
    monkeypatch.setitem(job._BLOCK, "cpu", 100)
    rows = [{"ID": n, "Text": text, "label": "gold", "more": {"a": [n]}} for n, text in enumerate(texts(30))]
    rows[3:3] = [{"ID": "none"}, {"Text": " ", "input_label": 1}, {"Text": "half \ud83d"}, {"Text": 1984}]
    found = predict(classifier, rows)
    alone = {row["text"]: row["score"] for row in predict(classifier, [*texts(30), "half \ufffd", "1984"])}
    for row, own in zip(rows, found, strict=True):
        score, label = own.pop("score"), own.pop("label")
        assert list(own.items()) == [
            ("input_input_label" if name == "label" else name, value) for name, value in row.items()
        ]
        text = str(row.get("Text", "")).strip().replace("\ud83d", "\ufffd")
        assert score == near(alone[text]) if text else score is label is None


def test_every_kind_of_file_gives_the_same_answers(classifier, predict, tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS, "vector": [[float("nan")]] * 3}), tmp_path / "a.parquet")
    quoted = [f'"{text}"' for text in TEXTS]
    files = {
        "a.txt": "\ufeff" + "\r\n\r\n".join(TEXTS),
        "a.csv": "Reviews\n\nid;Body\n;\n" + "".join(f"{n};{text}\n" for n, text in enumerate(quoted)),
        "b.csv": "Our reviews\n\nReview\n" + "\n".join(quoted),
        "c.csv": "id, text\n" + "".join(f"{n}, {text}\n" for n, text in enumerate(quoted)),
        "d.csv": "text\n" + "\n".join(TEXTS),
        "a.json": json.dumps([{"sentence": text} for text in TEXTS], indent=1),
        "a.train": "".join(f"__label__a {text}\n" for text in TEXTS),
        "folder": {f"{n}/a.txt": text for n, text in enumerate(TEXTS)},
    }
    paths = [saved(tmp_path, name, content) for name, content in files.items()]
    paths += [tmp_path / "a.parquet", workbook(tmp_path / "a.xlsx", a=[["Text"], *([text] for text in TEXTS)])]
    expected = [near(row["score"]) for row in predict(classifier, TEXTS)]
    assert [row["score"] for row in predict(classifier, paths)] == expected * len(paths)


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
def test_text_stays_text_in_a_spreadsheet(suffix, classifier, tmp_path):
    cells = ["=1+1", "+a", "-a", "@a", " =1", "\t1", "a\r=1", '"a",\tb\n', "-1.5", "a=1"]
    data = saved(tmp_path, "in.jsonl", [{"text": cell, "=head": None} for cell in cells])
    cli("predict", classifier, "--data", data, "--predictions", out := tmp_path / f"out{suffix}", "--device=cpu")
    with out.open(newline="") as file:
        header, *rows = csv.reader(file, delimiter={".csv": ",", ".tsv": "\t"}[suffix])
    assert header == ["text", "'=head", "label", "score"] and {row[2] for row in rows} <= {"down", "'=up", "flat"}
    assert [row[0] for row in rows] == [f"'{cell}" for cell in cells[:6]] + cells[6:]


def test_a_model_of_pairs_remembers_its_columns(predict, tmp_path):
    cli("finetune", publish(tmp_path / "model"), *task(tmp_path), "--epochs=0.2", "--output-dir", tmp_path / "saved")
    with pytest.raises(UserError, match="the model reads a pair of texts, so name both"):
        predict(tmp_path / "saved", TEXTS)
    assert len(predict(tmp_path / "saved", tmp_path / "test.jsonl")) == 41


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n' * 5000 + "{\n", {}, "line 5001 is not valid JSON"),
        ("a.jsonl", [{"text": "a"}, {"text": ["a"]}], {}, "row 2 has .* in place of a text"),
        ("a.jsonl", [{"text": ""}], {}, "no row of .* has a text"),
        ("a.jsonl", "", {}, "has no rows"),
        ("a.csv", "title,body\na b,c d\n", {}, "name it with --text-column"),
        ("a.csv", "Loved\nthe second\n", {}, "--no-header"),
        ("a.csv", "id,stars\n1,5\n", {}, "name it with --text-column"),
        ("a.csv", "text\na\n", {"text_column": "body"}, "none is 'body'"),
        ("a.txt", "a " * 5001, {}, "row 1 has over 10,000 characters"),
        ("a.txt", "東京の学生", {}, "unknown"),
        ("a.txt", "a", {"prompt_name": "query"}, "is for an embedder"),
        ("a.txt", "a", {"allow_no_answer": True}, "is for a model that answers"),
        ("a.txt", "a", {"predictions": "out.parquet"}, "end its name in .jsonl"),
        ("a.txt", "a", {"predictions": "a.txt"}, "already exists"),
        ("a.txt", "a", {"data": "b.txt"}, "no such file"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_refused_before_the_work(name, content, flags, message, classifier, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(job, "Answering", None)
    monkeypatch.setattr("pretrain.tasks.read.unlabelled.LONGEST", 10_000)
    with pytest.raises(UserError, match=message):
        pretrain.predict(classifier, **{"data": saved(tmp_path, name, content), "predictions": "out.jsonl"} | flags)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_three_ranks_write_the_file_of_one(tmp_path):
    model, data = sentence_model(tmp_path / "model", model=PROMPTS), saved(tmp_path, "in.txt", "\n".join(texts(2500)))
    flags = ["predict", model, "--data", data, "--prompt-name=query", "--device=cpu", "--predictions"]
    launch("-m", "pretrain", *flags, tmp_path / "three.jsonl", ranks=3)
    cli(*flags, tmp_path / "one.jsonl")
    assert (tmp_path / "three.jsonl").read_bytes() == (tmp_path / "one.jsonl").read_bytes()


@pytest.mark.parametrize("ending", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=pytest.mark.long)])
def test_an_interrupted_job_leaves_no_file_that_looks_whole(ending, classifier, tmp_path):
    data, out = saved(tmp_path, "in.txt", "\n".join(texts(1000) * 200)), tmp_path / "out"
    process = start(
        [*python_command(1), "-m", "pretrain", "predict", classifier, "--data", data, "--predictions", out / "a.csv"]
    )
    while process.poll() is None and not any(path.stat().st_size for path in out.glob("*")):
        time.sleep(0.05)
    process.send_signal(ending)
    finish(process, code=None)
    assert [path.suffix for path in out.iterdir()] == [".tmp"] * (ending == signal.SIGKILL)


def test_memory_does_not_grow_with_the_rows(classifier, tmp_path):
    peaks = []
    for count in (1, 4000, 16_000):
        data = saved(tmp_path, f"{count}.txt", "\n".join(texts(count)))
        tracemalloc.start()
        pretrain.predict(classifier, data=data, predictions=tmp_path / f"{count}.jsonl", device="cpu")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


def test_a_wide_model_answers_in_int16_as_in_fp32(predict, tmp_path):
    model = publish(tmp_path, kind=CLASSIFIER, hidden_size=256, intermediate_size=300, initializer_range=0.05)
    exact, rounded = ([row["score"] for row in predict(model, TEXTS, precision=each)] for each in ("fp32", "int16"))
    assert rounded == near(exact, 3e-4) and rounded != exact


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", [CLASSIFIER, TAGGER, "AutoModelForQuestionAnswering", "AutoModel"])
def test_fp16_gives_the_answers_of_fp32(kind, device, predict, tmp_path):
    model = publish(tmp_path, kind=kind, **TAGS if kind == TAGGER else {})
    flags = {"precision": "fp16"} if device == "cpu" else {}
    rows = [{"question": "the name?", "text": text} for text in TEXTS]
    case = {"AutoModel": "vectors", "AutoModelForQuestionAnswering": "answers"}.get(kind, "tags")
    both = zip(predict(model, rows, device=device, **flags), predict(model, rows), strict=True)
    assert 0 < max(benchmark.difference(case, *pair) for pair in both) < 0.02


@pytest.mark.gpu
def test_a_model_that_overflows_fp16_goes_on_in_fp32(predict, tmp_path, caplog):
    weights = load_file(file := publish(tmp_path, kind=CLASSIFIER) / "model.safetensors")
    weights["bert.encoder.layer.0.output.dense.weight"] *= 10 * torch.finfo(torch.float16).max
    save_file(weights, file, {"format": "pt"})
    ours, expected = ([row["score"] for row in predict(tmp_path, TEXTS, device=each)] for each in ("cuda", "cpu"))
    assert ours == near(expected) and "goes on in fp32" in caplog.text


@pytest.mark.long
@pytest.mark.parametrize("case", ["tags", "classes", "vectors"])
def test_published_models_answer_as_in_their_libraries(case, predict):
    rows, name = benchmark.rows_for(case, shared("data/xquad/xquad.en.json"))[::20], hub_model(benchmark.MODELS[case])
    both = zip(predict(name, rows), benchmark.stock_rows(case, rows, 16), strict=True)
    assert max(benchmark.difference(case, *pair) for pair in both) < 2e-3
