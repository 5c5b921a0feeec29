"""The `evaluate` command, and what it takes for a model."""

import json
import os
import shutil
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file

from pretrain.config.data import DataSettings
from pretrain.data import load_eval_set
from pretrain.errors import UserError
from pretrain.parallel import Group
from tests.helpers import DEVICES, cli, hub_model, launch, metrics, shared
from tests.published import BASES, FAMILIES, TEXT, TINY_BERT, printed, publish, stock_scores


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "held-out.txt"
    path.write_text(TEXT[:9000])
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory, small, text):
    folder = tmp_path_factory.mktemp("runs") / "run"
    cli(
        *small,
        "--config=classic",
        "--fp32",
        "--eval-data",
        text,
        "--max-steps",
        6,
        "--keep-every",
        2,
        "--output-dir",
        folder,
    )
    return folder


def agrees_with_stock(capsys, model, data, *flags):
    ours = printed(capsys, "evaluate", model, "--data", data, *flags)
    task = DataSettings(data=[str(data)], tokenizer=str(model), objective="mlm", max_seq_length=ours["max_seq_length"])
    loss, accuracy = stock_scores(model, load_eval_set(task, Group())[1].batches(0, 1, 1, ours["samples"]))
    print(f"{model}: {ours['eval_mlm_loss']}, stock {loss:.6f}, on {ours['masked_tokens']} masks")
    assert ours["eval_mlm_loss"] == pytest.approx(loss, abs=1e-4)
    assert ours["eval_mlm_accuracy"] == pytest.approx(accuracy, abs=1e-4)
    return ours


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_score_is_that_of_stock_transformers(family, device, text, tmp_path, capsys):
    ours = agrees_with_stock(capsys, publish(tmp_path, family), text, "--device", device, "--eval-samples", 20)
    assert (ours["samples"], ours["max_seq_length"]) == (20, 66 if family == "bert" else 64)


@pytest.mark.parametrize("name", [TINY_BERT, *(pytest.param(name, marks=pytest.mark.long) for name in BASES[:2])])
def test_published_models_score_as_in_stock_transformers(name, capsys):
    samples = 8 if name == TINY_BERT else 96
    ours = agrees_with_stock(capsys, hub_model(name), shared("data/wikitext-2"), "--eval-samples", samples)
    assert ours["eval_mlm_accuracy"] > 0.15


def test_the_figures_are_the_same_on_three_ranks(run, text, capsys):
    arguments = ["evaluate", run, "--data", text, "--device", "cpu"]
    alone = printed(capsys, *arguments)
    assert json.loads(launch("-m", "pretrain", *arguments, ranks=3, stderr=subprocess.DEVNULL)) == alone


def test_a_run_scores_what_it_logged(run, text, capsys):
    ours = printed(capsys, "evaluate", run, "--data", text, "--objective", "mlm+nsp", "--eval-samples", 32)
    for name in ("eval_mlm_loss", "eval_mlm_accuracy", "eval_nsp_accuracy"):
        assert ours[name] == pytest.approx(metrics(run)[-1][name], abs=1e-5)


def test_every_name_of_a_model_gives_its_score(run, text, capsys):
    def loss(*model):
        return printed(capsys, "evaluate", *model, "--data", text)["eval_mlm_loss"]

    assert loss(run) == loss(run / "model") == loss(run, "--step", 6)
    assert loss(run, "--step", 2) == loss(run / "checkpoints/step-00000002") != loss(run)


def test_an_unfinished_run_stands_for_its_newest_whole_checkpoint(run, text, tmp_path, capsys, caplog):
    live = shutil.copytree(run, tmp_path / "live", ignore=shutil.ignore_patterns("model"))
    (live / "status.json").write_text(json.dumps({"version": 1, "state": "running", "step": 7}))
    os.truncate(live / "checkpoints/step-00000006/model.safetensors", 100)
    assert printed(capsys, "evaluate", live, "--data", text)["step"] == 4
    assert "has not finished (running): using its checkpoint of step 4" in caplog.text
    shutil.rmtree(live / "checkpoints")
    with pytest.raises(UserError, match="has no checkpoint"):
        cli("evaluate", live, "--data", text)


def test_weights_may_be_a_pytorch_file_with_old_names(text, tmp_path, capsys):
    expected = printed(capsys, "evaluate", publish(tmp_path), "--data", text)
    weights = load_file(tmp_path / "model.safetensors")
    old = {k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v for k, v in weights.items()}
    torch.save(old, tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert printed(capsys, "evaluate", tmp_path, "--data", text) == expected


def test_a_tokenizer_can_be_supplied_but_not_replaced(text, tmp_path, capsys):
    whole, bare, other = publish(tmp_path / "whole"), publish(tmp_path / "bare"), publish(tmp_path / "other", "roberta")
    (bare / "tokenizer.json").unlink()
    with pytest.raises(UserError, match="name the model's tokenizer with --tokenizer"):
        cli("evaluate", bare, "--data", text)
    with pytest.raises(UserError, match="is not the tokenizer of"):
        cli("evaluate", whole, "--data", text, "--tokenizer", other)
    losses = (printed(capsys, "evaluate", model, "--data", text, "--tokenizer", whole) for model in (bare, whole))
    assert len({each["eval_mlm_loss"] for each in losses}) == 1


def configured(**changes):
    def change(folder):
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))

    return change


def with_weight(name, make):
    def change(folder):
        weights = load_file(folder / "model.safetensors")
        save_file(weights | {name: make(weights["bert.embeddings.word_embeddings.weight"])}, folder / "other")
        (folder / "other").replace(folder / "model.safetensors")

    return change


def with_an_object(folder):
    (folder / "model.safetensors").unlink()
    torch.save({"path": folder}, folder / "pytorch_model.bin")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: publish(folder, kind="AutoModel"), "has no masked-word head"),
        (lambda folder: publish(folder, kind="AutoModelForSequenceClassification"), "has no masked-word head"),
        (configured(model_type="distilbert"), "has no place for, such as bert"),
        (configured(position_embedding_type="relative_key"), "position_embedding_type"),
        (configured(num_hidden_layers=3), "lacks 16 of the encoder's weights"),
        (configured(num_hidden_layers=1), "has no place for"),
        (configured(intermediate_size=64), r"has shape \[48\], but config.json makes it \[64\]"),
        (lambda folder: publish(folder, vocab_size=300), "the model's vocab_size is 300"),
        (with_weight("cls.predictions.decoder.weight", torch.ones_like), "not its word table"),
        (with_weight("bert.embeddings.word_embeddings.weight", lambda table: table * 1e38), "not finite"),
        (lambda folder: os.truncate(folder / "model.safetensors", 5000), "cannot load the model"),
        (lambda folder: (folder / "model.safetensors").unlink(), "cannot load the model"),
        (lambda folder: (folder / "config.json").unlink(), "holds no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "cannot load the model"),
        (with_an_object, "holds more than tensors"),
        (shutil.rmtree, "no such folder"),
    ],
)
def test_a_model_that_cannot_be_scored_is_refused(spoil, message, text, tmp_path):
    spoil(publish(tmp_path / "model"))
    with pytest.raises(UserError, match=message):
        cli("evaluate", tmp_path / "model", "--data", text)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--step", 3], "no checkpoint of step 3: it has steps 2, 4, 6"),
        (["--max-seq-length", 513], "beyond the model's 512 positions"),
        (["--encoding", "klingon"], "is not a text encoding"),
        (["--mask-rate", 1], "--mask-rate"),
    ],
)
def test_bad_flags_are_refused(flags, message, run, text):
    with pytest.raises(UserError, match=message):
        cli("evaluate", run, "--data", text, *flags)
