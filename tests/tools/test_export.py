"""The `export` command."""

import os
import re
import shutil
import signal

import numpy as np
import pytest
import torch
import transformers
import yaml
from markdown_it import MarkdownIt
from safetensors.torch import load_file

from pretrain.commands.export import writing
from pretrain.errors import UserError
from pretrain.model.io.output_folder import new_folder
from tests.helpers import cli, hub_model, metrics, weights
from tests.published import BASES, FAMILIES, TEXT, publish

TEXTS = ["The name is bound to a value, in the class.", "It is.", "An object has a type."]
ODD_NAME = "``` <img src=x> | *notes*.txt"


@pytest.fixture(scope="module")
def run(tmp_path_factory, small):
    folder = tmp_path_factory.mktemp("private")
    (folder / ODD_NAME).write_text(TEXT)
    cli(*small, "--data", folder / ODD_NAME, "--max-steps", 4, "--keep-every", 1, "--output-dir", folder / "run")
    return folder / "run"


def run_the_cards_example(folder, monkeypatch):
    monkeypatch.chdir(folder)
    exec(re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1], names := {})
    return names


@torch.no_grad()
def assert_onnx_matches_stock(folder, source, kind, tolerance=1e-4):
    session = pytest.importorskip("onnxruntime").InferenceSession(folder / "model.onnx")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = getattr(transformers, kind).from_pretrained(source)
    for texts in ([TEXTS], [TEXTS[:1], TEXTS[1:2]]):
        inputs = tokenizer(*texts, padding=True, return_tensors="np")
        expected = model(**{name: torch.tensor(ids) for name, ids in inputs.items()})[0].numpy()
        ours, real = session.run(None, dict(inputs))[0], inputs["attention_mask"] == 1 if expected.ndim == 3 else ...
        np.testing.assert_allclose(ours[real], expected[real], atol=tolerance)
    tokenizer.padding_side = "left"
    left = session.run(None, dict(tokenizer(TEXTS, padding=True, return_tensors="np")))[0][1]
    alone = session.run(None, dict(tokenizer(TEXTS[1:2], return_tensors="np")))[0][0]
    np.testing.assert_allclose(left[-len(alone) :], alone, atol=tolerance)


def test_a_run_becomes_a_folder_with_its_weights_and_a_card(run, tmp_path, monkeypatch):
    cli("export", run, "--output-dir", tmp_path / "model")
    assert weights(tmp_path) == weights(run)
    assert not any("optimizer" in path.name for path in (tmp_path / "model").iterdir())
    card, last = (tmp_path / "model/README.md").read_text(), metrics(run)[-1]
    assert "4 of 4 planned steps" in card and str(run.parent) not in card
    assert all(f"`{name}` | {last[name]:.4f}" in card for name in ("eval_mlm_loss", "eval_mlm_accuracy"))
    assert run_the_cards_example(tmp_path / "model", monkeypatch)["run"].task == "fill-mask"


def test_users_text_stays_text_in_the_card(run, tmp_path):
    cli("export", run, "--step", 2, "--output-dir", tmp_path / ODD_NAME)
    card = (tmp_path / ODD_NAME / "README.md").read_text()
    assert "2 of 4 planned steps" in card and "was not evaluated" in card
    assert "<img" not in MarkdownIt().render(card)
    recipe = yaml.safe_load(next(block.content for block in MarkdownIt().parse(card) if block.info == "yaml"))
    assert (recipe["data"], recipe["max_seq_length"]) == ([ODD_NAME], 32)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *((family, "AutoModelForMaskedLM") for family in FAMILIES[:2]),
        *((family, "AutoModelForSequenceClassification") for family in FAMILIES[::2]),
        ("bert", "AutoModel"),
    ],
)
def test_onnx_takes_any_batch_and_answers_as_stock_transformers(family, kind, tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    source, folder = publish(tmp_path / "source", family, kind), tmp_path / "onnx"
    cli("export", source, "--format", "onnx", "--output-dir", folder, *["--no-head"] * (kind == "AutoModel"))
    assert_onnx_matches_stock(folder, source, kind)
    assert run_the_cards_example(folder, monkeypatch)["last_hidden_state"].shape[::2] == (2, 32)


@pytest.mark.long
@pytest.mark.parametrize("name", BASES)
def test_published_models_export_to_onnx(name, tmp_path):
    pytest.importorskip("onnxruntime")
    cli("export", hub_model(name), "--format", "onnx", "--output-dir", tmp_path)
    assert_onnx_matches_stock(tmp_path, name, "AutoModelForMaskedLM", tolerance=5e-3)
    (tmp_path / "model.onnx").unlink()


@pytest.mark.parametrize(("format", "writer"), [("hf", "save_stock"), ("onnx", "write_onnx")])
def test_an_export_that_answers_otherwise_leaves_nothing(format, writer, run, tmp_path, monkeypatch):
    if format == "onnx":
        pytest.importorskip("onnxruntime")
    write = getattr(writing, writer)

    def write_another(model, *arguments):
        bias = model.cls.predictions.bias.data
        bias[7] += 0.01
        write(model, *arguments)
        bias[7] -= 0.01

    monkeypatch.setattr(writing, writer, write_another)
    with pytest.raises(UserError, match=r"logits is off by 0\.01"):
        cli("export", run, "--format", format, "--output-dir", tmp_path / "new")
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten_and_an_empty_folder_is_filled(run, tmp_path):
    inode = tmp_path.stat().st_ino
    cli("export", run, "--output-dir", tmp_path)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert tmp_path.stat().st_ino == inode and len({path.stat().st_mode for path in files}) == 1
    for target, message in [
        ("", "already exists"),
        ("config.json", "already exists"),
        ("config.json/x", "cannot write"),
    ]:
        with pytest.raises(UserError, match=message):
            cli("export", run, "--step", 2, "--output-dir", tmp_path / target)
    assert files == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_a_model_without_its_head_is_not_given_a_random_one(tmp_path):
    with pytest.raises(UserError, match="--no-head"):
        cli("export", publish(tmp_path / "source", kind="AutoModel"), "--output-dir", tmp_path / "new")


def test_a_signal_clears_the_scratch_folder_before_its_handler_runs(tmp_path):
    seen = []

    def handler(*_):
        seen.append(list(tmp_path.iterdir()))
        raise SystemExit

    previous = signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.raises(SystemExit), new_folder(tmp_path / "new") as scratch:
            (scratch / "half").touch()
            os.kill(os.getpid(), signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert seen == [[]]


@pytest.mark.parametrize(("flags", "steps"), [([], (2, 3, 4)), (["--step", 3], (2, 3))])
def test_the_last_checkpoints_are_averaged(flags, steps, run, tmp_path, capsys):
    cli("export", run, *flags, "--average-last", len(steps), "--output-dir", tmp_path)
    stored = [load_file(run / f"checkpoints/step-{step:08d}/model.safetensors") for step in steps]
    expected = {name: torch.stack([each[name] for each in stored]).mean(0) for name in stored[0]}
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), expected, atol=1e-8, rtol=1e-6)
    card, listed = (tmp_path / "README.md").read_text(), f"the mean of steps {', '.join(map(str, steps))}"
    assert listed in card and listed in capsys.readouterr().out and "eval_mlm_loss" not in card


def test_what_cannot_be_averaged_is_refused(run, tmp_path):
    def average(model, count, message):
        with pytest.raises(UserError, match=message):
            cli("export", model, "--average-last", count, "--output-dir", tmp_path / "new")

    average(run, 5, r"has only 4 checkpoints \(1, 2, 3, 4\)")
    average(shutil.copytree(run / "model", tmp_path / "model"), 2, "needs a run with its checkpoints")
    copy = shutil.copytree(run, tmp_path / "copy")
    average(shutil.copytree(run / "checkpoints/step-00000004", copy / "mine/kept"), 2, "needs a run with its")
    (copy / "checkpoints/step-00000003/model.safetensors").write_bytes(b"")
    average(copy, 2, "does not match its checksum")
    assert not (tmp_path / "new").exists()


def test_a_classifier_with_several_labels_for_a_text_stays_one(tmp_path):
    kind = "multi_label_classification"
    source = publish(tmp_path / "source", kind="AutoModelForSequenceClassification", problem_type=kind)
    cli("export", source, "--output-dir", tmp_path / "new")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "new").problem_type == kind


def test_a_discriminators_checkpoints_are_averaged(small, tmp_path):
    onnx, run = pytest.importorskip("onnx"), tmp_path / "run"
    cli(*small, "--objective", "rtd", "--max-steps", 3, "--keep-every", 1, "--output-dir", run)
    cli("export", run, "--format", "onnx", "--no-head", "--average-last", 3, "--output-dir", tmp_path / "new")
    name = "bert.embeddings.word_embeddings.weight"
    tables = torch.stack([load_file(path)[name] for path in run.glob("checkpoints/step-*/model.safetensors")])
    weights = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "new/model.onnx").graph.initializer)
    (table,) = (each for each in weights if each.shape == tables.shape[1:])
    np.testing.assert_allclose(table, tables.mean(0), atol=1e-7)


def test_the_card_of_a_run_with_phases_has_its_tokens_and_no_private_path(run, small, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    (tmp_path / "pairs.jsonl").write_text('{"sentence_good": "It is.", "sentence_bad": "It are."}\n')
    phases = [{"max_steps": 1}, {"max_steps": 1, "global_batch_size": 20, "data": str(tmp_path / "text.txt")}]
    (tmp_path / "phases.yaml").write_text(yaml.safe_dump({"phases": phases}))
    more = ["--config", tmp_path / "phases.yaml", "--eval-pairs", tmp_path / "pairs.jsonl", "--teacher", run]
    cli(*small, *more, "--tokenizer", run, "--data", run.with_name(ODD_NAME), "--output-dir", tmp_path / "run")
    cli("export", tmp_path / "run", "--output-dir", tmp_path / "new")
    card = (tmp_path / "new/README.md").read_text()
    assert str(tmp_path.parent) not in card and "pairs.jsonl" in card
    assert f"took {sum(metrics(tmp_path / 'run', 'tokens')):,} tokens in all" in card
