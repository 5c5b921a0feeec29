"""ModernBERT through every command, against stock `transformers`."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from pretrain.errors import UserError
from pretrain.model import Inputs, build_model, choose_ops, parse_config
from pretrain.model.io.huggingface import load_stock, read_stock_config
from tests.helpers import SMALL_MODEL, cli, hub_model, metrics, padded, random_batch, weights

BASE = "answerdotai/ModernBERT-base"
TEXTS = ["The name is bound to a value, and the value to a type, in the body of the class.", "It is."]


@pytest.fixture(scope="module")
def flags(small, tmp_path_factory):
    config = tmp_path_factory.mktemp("modern") / "config.json"
    config.write_text(json.dumps(SMALL_MODEL | {"model_type": "modernbert", "local_attention": 8}))
    return [
        *small,
        "--model",
        config,
        "--max-steps",
        200,
        "--global-batch-size",
        32,
        "--learning-rate",
        0.01,
        "--dropout",
        0.1,
    ]


@pytest.fixture(scope="module")
def run(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("modern-run")
    assert cli(*flags, "--output-dir", folder) == 0
    return folder


def test_a_run_learns_and_fills_masks_in_stock_transformers(run):
    last = metrics(run)[-1]
    assert last["eval_mlm_loss"] < last["unigram_loss"] - 0.05 and last["nsp_loss"] == 0
    model, report = transformers.AutoModelForMaskedLM.from_pretrained(run / "model", output_loading_info=True)
    assert type(model) is transformers.ModernBertForMaskedLM and not any(report.values())
    fill = transformers.pipeline("fill-mask", model=str(run / "model"))
    assert set(fill.tokenizer("a")) == {"input_ids", "attention_mask"} and len(fill("It is a [MASK].")) == 5
    assert model.config.sep_token_id == fill.tokenizer.sep_token_id


def test_a_resumed_run_equals_an_unbroken_one(flags, small, run, tmp_path):
    cli(*flags, "--output-dir", tmp_path, "--stop-at-step", 7)
    with pytest.raises(UserError, match=r"another --model \(model_type modernbert, not bert"):
        cli(*flags, "--model", small[1], "--objective", "mlm", "--output-dir", tmp_path)
    cli(*flags, "--output-dir", tmp_path)
    assert weights(tmp_path) == weights(run)


def test_a_second_phase_starts_where_the_first_ended(small, run, tmp_path):
    cli(*small[2:4], *small[6:], "--init-from", run, "--max-steps", 1, "--output-dir", tmp_path)
    before = json.loads((tmp_path / "status.json").read_text())["eval_before"]
    assert before["eval_mlm_loss"] == pytest.approx(metrics(run)[-1]["eval_mlm_loss"], abs=1e-6)


@pytest.mark.parametrize("pooling", ["mean", "cls", None])
def test_models_and_classifiers_export(run, pooling, tmp_path, capsys):
    source = shutil.copytree(run / "model", tmp_path / "source")
    if pooling:
        config = source / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"classifier_pooling": pooling}))
        rows = [f"{'it is ' * (n % 3)}{word}\t{word}\n" for n in range(30) for word in ("name", "value")]
        (task := tmp_path / "task.tsv").write_text("sentence\tlabel\n" + "".join(rows))
        options = ["--epochs", 15, "--learning-rate", 0.01, "--output-dir", tmp_path / "classifier"]
        capsys.readouterr()
        cli("finetune", source, "--train", task, "--test", task, *options)
        assert json.loads(capsys.readouterr().out)["accuracy"] == 1
        source = tmp_path / "classifier"
        assert transformers.pipeline("text-classification", model=str(source))("it is name")[0]["label"] == "name"
    assert cli("export", source, "--output-dir", tmp_path / "hf") == 0

    runtime = pytest.importorskip("onnxruntime")
    cli("export", source, "--format", "onnx", "--output-dir", tmp_path / "onnx")
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "onnx")(TEXTS, padding=True, return_tensors="pt")
    task = transformers.AutoModelForSequenceClassification if pooling else transformers.AutoModelForMaskedLM
    expected = task.from_pretrained(source)(**inputs).logits.detach().numpy()
    session = runtime.InferenceSession(tmp_path / "onnx" / "model.onnx")
    ours = session.run(["logits"], {name: tensor.numpy() for name, tensor in inputs.items()})[0]
    real = ... if pooling else inputs["attention_mask"].numpy() == 1
    np.testing.assert_allclose(ours[real], expected[real], atol=1e-4)


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--objective=mlm+nsp", "cannot take sentence pairs"), ("--engine=onnxruntime", "cannot train a modernbert")],
)
def test_what_it_cannot_do_is_refused(flags, flag, message, tmp_path):
    with pytest.raises(UserError, match=message):
        cli(*flags, flag, "--output-dir", tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}, "Missing required keys"),
        ({"layer_types": ["full_attention"]}, "layer_types"),
    ],
)
def test_an_unsound_config_is_refused_by_name(change, message):
    with pytest.raises(UserError, match=message):
        parse_config(SMALL_MODEL | {"model_type": "modernbert"} | change)


def largest_gap(source, lengths):
    model = build_model(read_stock_config(source)).eval()
    assert load_stock(model, source) == []
    batch, cpu = random_batch(lengths, min(30_000, model.config.vocab_size), pairs=False), torch.device("cpu")
    inputs, ops, theirs = Inputs.of(batch, cpu), choose_ops(model.config, cpu, torch.float32), padded(batch)
    with torch.no_grad():
        ours = ops.word_logits(model.word_features(model(inputs, ops), inputs, ops), *model.decoder)
        stock = transformers.AutoModelForMaskedLM.from_pretrained(source)
        expected = stock(theirs["input_ids"], theirs["attention_mask"]).logits[theirs["labels"] != -100]
    return (ours - expected).abs().max().item()


def test_a_config_in_the_words_of_transformers_5_is_followed(tmp_path):
    thetas = {"full_attention": {"rope_theta": 50.0}, "sliding_attention": {"rope_theta": 7.0}}
    shape = SMALL_MODEL | {"local_attention": 6, "initializer_range": 0.5, "rope_parameters": thetas}
    config = transformers.ModernBertConfig(**shape, layer_types=["sliding_attention", "full_attention"])
    transformers.ModernBertForMaskedLM(config).save_pretrained(tmp_path)
    assert largest_gap(str(tmp_path), [40, 9]) < 1e-3


@pytest.mark.long
def test_the_published_model_gives_stock_logits():
    assert largest_gap(hub_model(BASE), [300, 17, 140]) < 1e-3
