"""`export` of models with a task's head, in int8 too, and the cards of all saved folders."""

import json
import logging

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

import pretrain
from pretrain.commands.export import writing
from pretrain.errors import UserError
from tests.helpers import cli, weights
from tests.published import TEXT, publish
from tests.tasks.models import published
from tests.tasks.test_answers import questions, squad
from tests.tasks.test_finetune import examples
from tests.tasks.test_sentence_models import SETTINGS, cross_encoder, edit, pairs, sentence_model
from tests.tasks.test_tool_formats import saved
from tests.tools.test_export import ODD_NAME, TEXTS, assert_onnx_matches_stock, run_the_cards_example
from tests.tools.test_predict import CLASSIFIER, TAGGER, TAGS, predict, texts, with_dense_layer  # noqa: F401

onnxruntime = pytest.importorskip("onnxruntime")


def train_file(task, folder):
    if task == "answers":
        return squad(folder / "train.json", questions(100, 0, longest=10))
    if task == "search":
        return pairs(folder, "train", 60)[0]
    if task == "tags":
        marked = ((text, text.find("name")) for text in texts(200))
        rows = [{"text": text, "spans": [[place, place + 4, "X"]] * (place >= 0)} for text, place in marked]
        return saved(folder, "train.jsonl", rows)
    label = {"classes": str, "score": lambda kind: kind + 0.5, "labels": lambda kind: [str(kind), "abc"[kind // 2]]}[
        task
    ]
    return saved(folder, "train.jsonl", list(examples(200, 0, label)))


def numbers_near(value, tolerance):
    if isinstance(value, dict):
        return {name: numbers_near(each, tolerance) for name, each in value.items()}
    if isinstance(value, list):
        return [numbers_near(each, tolerance) for each in value]
    return pytest.approx(value, abs=tolerance) if isinstance(value, float) else value


@pytest.mark.parametrize("task", ["classes", "score", "labels", "tags", "answers", "search"])
def test_from_labels_to_predictions_in_every_format(task, predict, tmp_path, monkeypatch):  # noqa: F811
    train, tuned = train_file(task, tmp_path), tmp_path / "tuned"
    source = publish(tmp_path / "source", initializer_range=0.05)
    result = pretrain.finetune(
        source, task=task, train=train, epochs=12, learning_rate=0.004, output_dir=tuned, device="cpu"
    )
    reading = {"text_column": "passage"} if task == "search" else {}
    expected = predict(tuned, train, **reading)
    for name, flags in {"hf": {}, "onnx": {"format": "onnx"}, "int8": {"format": "onnx", "int8": True}}.items():
        export = pretrain.export(tuned, output_dir=tmp_path / name, test=train, **flags)
        before, after = (each["scores"][result.metric] for each in (export.before, export.after))
        assert before > 0.5 and after == pytest.approx(before, abs=0.01 if name == "int8" else 1e-5)
        assert f"{before:.4f} before and {after:.4f} after" in export.summary
        rows = predict(tmp_path / name, train, **reading)
        assert rows == numbers_near(expected, 1e-4) if name != "int8" else rows != numbers_near(expected, 1e-6)
    for folder in (tmp_path / name for name in ("tuned", "hf", "onnx", "int8")):
        card = (folder / "README.md").read_text()
        assert f"`{result.metric}` | {result.score:.4f}" in card and "derives from `source`" in card
        assert not any(str(tmp_path).encode() in path.read_bytes() for path in folder.rglob("*.*"))
        run_the_cards_example(folder, monkeypatch)


@pytest.mark.parametrize("family", ["bert", "modernbert", "albert"])
@pytest.mark.parametrize("kind", [TAGGER, "AutoModelForQuestionAnswering"])
def test_a_tokens_logits_are_those_of_stock(kind, family, tmp_path):
    source = published(tmp_path / "source", family, kind=kind)
    pretrain.export(source, format="onnx", output_dir=tmp_path / "onnx")
    session, tokenizer = (
        onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx"),
        transformers.AutoTokenizer.from_pretrained(tmp_path / "onnx"),
    )
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    with torch.no_grad():
        expected, real = getattr(transformers, kind).from_pretrained(source)(**inputs), inputs.attention_mask == 1
    for name, ours in zip(
        expected, session.run(list(expected), {k: v.numpy() for k, v in inputs.items()}), strict=True
    ):
        np.testing.assert_allclose(ours[real], expected[name][real], atol=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        with_dense_layer,
        lambda folder: with_dense_layer(folder, "cls"),
        lambda folder: sentence_model(folder, **SETTINGS["cut cosine"]),
        lambda folder: sentence_model(folder, "roberta", {"do_lower_case": True}, normalizes=True),
    ],
)
def test_an_embedders_graph_pools(make, tmp_path):
    expected = SentenceTransformer(str(source := make(tmp_path / "source")), device="cpu").encode(TEXTS)
    for name in ("onnx", "hf"):
        pretrain.export(source, format=name, output_dir=tmp_path / name)
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "onnx")(TEXTS, padding=True, return_tensors="np")
    (vectors,) = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx").run(["sentence_embedding"], dict(inputs))
    np.testing.assert_allclose(vectors, expected, atol=1e-4)
    np.testing.assert_allclose(
        SentenceTransformer(str(tmp_path / "hf"), device="cpu").encode(TEXTS), expected, atol=1e-5
    )


def test_an_encoders_export_embeds_and_a_classifier_without_its_head_does_not(predict, tmp_path):  # noqa: F811
    pretrain.export(source := publish(tmp_path / "source"), format="onnx", output_dir=tmp_path / "onnx")
    assert predict(tmp_path / "onnx", TEXTS) == numbers_near(predict(source, TEXTS), 1e-4)
    classifier = publish(tmp_path / "classifier", kind=CLASSIFIER)
    pretrain.export(classifier, format="onnx", head=False, output_dir=tmp_path / "bare")
    assert_onnx_matches_stock(tmp_path / "bare", classifier, "AutoModel")
    with pytest.raises(UserError, match="has no output logits"):
        predict(tmp_path / "bare", TEXTS)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A classifier, and texts with its own answers as their labels, by number."""
    folder, names = tmp_path_factory.mktemp("wide"), {0: "down", 1: "up"}
    model = publish(
        folder / "model",
        kind=CLASSIFIER,
        hidden_size=128,
        intermediate_size=512,
        id2label=names,
        initializer_range=0.05,
    )
    labels = [
        int(each["label"] == "up")
        for each in transformers.pipeline("text-classification", str(model), device="cpu")(texts(50))
    ]
    return model, saved(folder, "test.jsonl", [{"text": a, "label": b} for a, b in zip(texts(50), labels, strict=True)])


def test_int8_takes_under_a_third_and_leaves_logging_alone(wide, tmp_path, monkeypatch, caplog):
    pretrain.export(wide[0], format="onnx", int8=True, output_dir=tmp_path / "a")
    assert (tmp_path / "a/model.onnx").stat().st_size < (wide[0] / "model.safetensors").stat().st_size / 3
    assert "is not measured" in caplog.text and not any(path.is_dir() for path in (tmp_path / "a").iterdir())
    monkeypatch.setattr(logging.root, "handlers", [])
    assert (
        pretrain.export(wide[0], format="onnx", int8=True, test=wide[1], output_dir=tmp_path / "b").before["scores"][
            "accuracy"
        ]
        == 1
    )
    assert not logging.root.handlers


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (".out.", r"int8 costs \d+\.\d\d points.* 1\.0000 before and 0\.\d+ after"),
        ("LayerNorm.weight", "int8 breaks"),
    ],
)
def test_int8_that_costs_too_much_leaves_nothing(weight, message, wide, tmp_path, monkeypatch):
    onnx, write = pytest.importorskip("onnx"), writing.write_int8

    def write_worse(source, path):
        write(source, path)
        for each in (graph := onnx.load(path)).graph.initializer:
            if weight in each.name and "quantized" not in each.name:
                each.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(each), each.name))
        onnx.save(graph, path)

    monkeypatch.setattr(writing, "write_int8", write_worse)
    with pytest.raises(UserError, match=message):
        pretrain.export(wide[0], format="onnx", int8=True, test=wide[1], output_dir=tmp_path / "a")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("kind", "test", "flags", "message"),
    [
        (CLASSIFIER, None, ["--int8"], "--int8 is for --format onnx"),
        (CLASSIFIER, None, ["--label-column=a"], "--test, which is not given"),
        (CLASSIFIER, "text,label\na,good\n", [], "not among those of the model"),
        (TAGGER, "Ida,B-person\nleft,O\n", [], "has 1 types: person, but the model has"),
        ("AutoModelForMaskedLM", "text,label\na,good\n", [], "has none"),
    ],
)
def test_a_check_that_could_not_fail_is_refused(kind, test, flags, message, tmp_path):
    flags = [*flags, *(["--test", saved(tmp_path, "test.csv", test)] if test else [])]
    with pytest.raises(UserError, match=message):
        cli("export", publish(tmp_path / "model", kind=kind, **TAGS), *flags, "--output-dir", tmp_path / "new")


@pytest.mark.parametrize("kind", ["mlm", "rtd", "embedder", "contrastive"])
def test_a_runs_model_has_its_card(kind, small, tmp_path, monkeypatch):
    flags = [*small, "--objective", kind]
    if embeds := kind in ("embedder", "contrastive"):
        flags = [
            *["--objective=mlm"] * (kind == "embedder"),
            "--init-from",
            sentence_model(tmp_path / "source"),
            "--no-new-tokenizer",
            "--head-steps=1",
            *small[2:4],
            *small[6:],
        ]
    cli(*flags, "--data", saved(tmp_path, ODD_NAME, TEXT), "--max-steps=2", "--output-dir", run := tmp_path / "run")
    card, last = (run / "model/README.md").read_text(), json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    loss = f"eval_{'mlm' if kind == 'embedder' else kind}_loss"
    assert "2 of 2 planned steps" in card and f"{last[loss]:.4f}" in card and str(tmp_path) not in card
    assert ("derives from `source`" in card) == ("SentenceTransformer" in card) == embeds
    run_the_cards_example(run / "model", monkeypatch)
    if embeds:
        export = pretrain.export(run, test=pairs(tmp_path, "test", 9)[0], output_dir=tmp_path / "export/model")
        assert export.before["scores"] == export.after["scores"] and weights(tmp_path / "export") == weights(run)


@pytest.mark.parametrize("names", [["input_ids", "attention_mask"], ["input_ids", "attention_mask", "token_type_ids"]])
def test_a_pair_gets_token_types_only_if_its_tokenizer_gives_them(names, predict, tmp_path, monkeypatch):  # noqa: F811
    source, pair = publish(tmp_path / "source", kind=CLASSIFIER), {"text": TEXTS[0], "text_pair": TEXTS[1]}
    edit(source / "tokenizer_config.json", {"model_input_names": names})
    expected = transformers.pipeline("text-classification", str(source), device="cpu")(pair)
    for name in ("hf", "onnx"):
        pretrain.export(source, format=name, output_dir=tmp_path / name)
        run_the_cards_example(tmp_path / name, monkeypatch)
    for name in ("source", "hf", "onnx"):
        assert predict(tmp_path / name, [pair]) == [numbers_near(pair | expected, 1e-4)]


def test_a_model_of_several_scores_is_exported_but_does_not_predict(predict, tmp_path):  # noqa: F811
    source = publish(tmp_path / "source", kind=CLASSIFIER, num_labels=3, problem_type="regression")
    pretrain.export(source, format="onnx", output_dir=tmp_path / "onnx")
    assert_onnx_matches_stock(tmp_path / "onnx", source, CLASSIFIER)
    with pytest.raises(UserError, match="gives 3 scores"):
        predict(source, TEXTS)


def test_a_cross_encoders_export_is_scored_by_its_ranking(tmp_path):
    source, test = cross_encoder(tmp_path / "source"), pairs(tmp_path, "test", 12)[0]
    export = pretrain.export(source, format="onnx", test=test, output_dir=tmp_path / "onnx")
    expected = pretrain.finetune(source, test=test, epochs=0).ndcg_at_10
    assert [each["scores"]["ndcg_at_10"] for each in (export.before, export.after)] == pytest.approx(
        [expected] * 2, abs=1e-5
    )
