"""Odd, huge and broken input to the commands that take a saved model or a run."""

import json
import os
import resource
import shutil
import sys

import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file

from pretrain.errors import UserError
from tests.helpers import ROOT, cli, finish, start
from tests.published import TEXT, printed, publish, stock_tokenizer
from tests.tasks.test_finetune import task

OLD_RUN = ROOT / "tests" / "stored" / "v1" / "run"
LINES = [line for line in TEXT.splitlines() if len(line) > 60 and not set(line) & set('",\t')][:30]


@pytest.fixture
def model(tmp_path):
    return publish(tmp_path / "model")


@pytest.fixture
def text(tmp_path):
    (tmp_path / "plain.txt").write_text("\n\n".join(LINES))
    return tmp_path / "plain.txt"


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_tie_between_words_is_not_a_right_answer(model, text, precision, capsys):
    zeros = {name: torch.zeros_like(each) for name, each in load_file(model / "model.safetensors").items()}
    save_file(zeros, model / "model.safetensors", {"format": "pt"})
    assert printed(capsys, "evaluate", model, "--data", text, "--precision", precision)["eval_mlm_accuracy"] == 0


@pytest.mark.parametrize(
    ("name", "header", "row", "flags"),
    [
        ("wiki_00", "", lambda line: json.dumps({"id": 1, "text": line}), []),
        ("table.txt", "id\ttext\n", "1\t{}".format, ["--data-format", "tsv"]),
        ("bare.csv", "", "2,{}".format, ["--no-header", "--text-column", 2]),
    ],
)
def test_evaluate_reads_a_table_as_training_does(model, text, name, header, row, flags, tmp_path, capsys):
    (tmp_path / name).write_text(header + "\n".join(map(row, LINES)))
    expected = printed(capsys, "evaluate", model, "--data", text)
    assert printed(capsys, "evaluate", model, "--data", tmp_path / name, *flags) == expected


def test_evaluate_keeps_whitespace_if_the_run_did(small, text, tmp_path, capsys):
    flags = ["--keep-whitespace", "--fp32", "--objective", "mlm", "--eval-data", text, "--eval-samples", 1000]
    cli(*small, *flags, "--max-steps", 1, "--output-dir", tmp_path / "run")
    logged = json.loads((tmp_path / "run" / "metrics.jsonl").read_text())["eval_mlm_loss"]
    kept, dropped = (
        printed(capsys, "evaluate", tmp_path / "run", "--data", text, *more)["eval_mlm_loss"]
        for more in ([], ["--no-keep-whitespace"])
    )
    assert kept == pytest.approx(logged, abs=1e-5) and kept != dropped


def test_finetune_names_a_missing_header(model, tmp_path, capsys):
    (table := tmp_path / "news.csv").write_text(
        "".join(f'"{n % 3}","News {n}","{line}"\n' for n, line in enumerate(LINES))
    )
    flags = ["finetune", model, "--train", table, "--test", table, "--epochs", 1]
    with pytest.raises(UserError, match=r"has no header.*--no-header"):
        cli(*flags)
    result = printed(capsys, *flags, "--no-header")
    assert (result["test_examples"], result["classes"], result["text_columns"]) == (30, ["0", "1", "2"], ["2", "3"])


def test_a_roberta_with_only_its_vocabulary_and_merges_scores_the_same(text, tmp_path, capsys):
    folder = publish(tmp_path / "roberta", "roberta")
    commands = [["evaluate", folder, "--data", text], ["finetune", folder, *task(tmp_path), "--epochs", 0.4]]
    expected = [printed(capsys, *command) for command in commands]
    for path in folder.glob("tokenizer*"):
        path.unlink()
    tokenizers.Tokenizer.from_str(stock_tokenizer("roberta").backend_tokenizer.to_str()).model.save(str(folder))
    assert [printed(capsys, *command) for command in commands] == expected


@pytest.mark.parametrize("command", ["evaluate", "finetune"])
def test_a_weight_that_is_not_a_number_is_the_named_cause(command, model, text, tmp_path):
    weights = load_file(model / "model.safetensors")
    weights["bert.encoder.layer.0.output.dense.bias"][0] = torch.nan
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match=r"model.*weight.*not finite|not finite.*weight"):
        cli(command, model, *(["--data", text] if command == "evaluate" else task(tmp_path)))


@pytest.mark.timeout(60)
@pytest.mark.parametrize("command", ["evaluate", "finetune", "export"])
@pytest.mark.parametrize(
    "shape",
    [
        {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "intermediate_size": 16384},
        {"vocab_size": 10**9},
        {"num_hidden_layers": 10**6},
    ],
)
def test_a_model_past_any_limit_is_refused_before_it_is_built(command, shape, model, text, tmp_path, monkeypatch):
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | shape))
    monkeypatch.setattr(resource, "getrlimit", lambda _: (6 << 30, 6 << 30))
    flags = {"evaluate": ["--data", text], "finetune": task(tmp_path), "export": ["--output-dir", tmp_path / "out"]}
    with pytest.raises(UserError, match=r"choose a smaller model|vocab_size|num_hidden_layers"):
        cli(command, model, *flags[command])


@pytest.mark.parametrize(("size", "message"), [(10**7, "less than or equal"), (10**6, "over ten times the 160")])
def test_a_batch_past_any_limit_is_refused(size, message, model, tmp_path):
    with pytest.raises(UserError, match=f"--global-batch-size.*{message}"):
        cli("finetune", model, *task(tmp_path), "--global-batch-size", size)


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("c.yaml", "finetune model --config c.yaml"),
        ("deep.json", "finetune model --train deep.json --test deep.json"),
        ("deep.jsonl", "compare model model --task search --epochs 0 --test deep.jsonl"),
        ("deep.jsonl", "evaluate model --pairs deep.jsonl"),
        ("model/config.json", "evaluate model --data plain.txt"),
        ("run/metrics.jsonl", "report run"),
        ("run/status.json", "report run"),
        ("run/health.json", "report run"),
    ],
)
def test_a_file_nested_past_any_limit_is_named(name, command, model, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(OLD_RUN, "run")
    (tmp_path / name).write_text('{"text": ' + "[" * 100_000 + "]" * 100_000 + "}\n")
    with pytest.raises(UserError, match=name.rpartition("/")[2]):
        cli(*command.split())


@pytest.mark.parametrize("arguments", [["--help"], ["report", OLD_RUN, "--plot", "plot.png"]])
def test_a_reader_that_has_gone_is_no_error(arguments, tmp_path):
    """As after `| head`."""
    reader, writer = os.pipe()
    os.close(reader)
    with (tmp_path / "errors").open("w") as errors:
        command = [sys.executable, "-m", "pretrain", *arguments]
        finish(start(command, {"PYTHONPATH": str(ROOT)}, stdout=writer, stderr=errors, cwd=tmp_path))
    os.close(writer)
    assert not (tmp_path / "errors").read_text() and (tmp_path / "plot.png").exists() == ("report" in arguments)
