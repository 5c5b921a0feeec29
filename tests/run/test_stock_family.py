"""Every command on models that train through their stock module, and on published models of other families."""

import json
import logging
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from pretrain.config.data import DataSettings
from pretrain.data.load import load_eval_set
from pretrain.errors import UserError
from pretrain.parallel import Group
from tests.helpers import cli, hub_model, launch, metrics, weights
from tests.model.tiny_configs import CHANGES
from tests.published import TEXT, printed, publish, stock_scores

SHORT = ["--max-seq-length", 32, "--global-batch-size", 4, "--eval-samples", 8, "--max-steps", 4, "--device", "cpu"]
CASES = ["mpnet", "albert", "deberta-v2 v3", "esm"]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(TEXT[:20_000])
    return path


def source_of(case, folder, kind="AutoModelForMaskedLM"):
    return publish(folder, case.split()[0], kind, **CHANGES.get(case, {}))


@pytest.fixture(scope="module", params=CASES)
def run(request, text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    source = source_of(request.param, folder / "source")
    cli("--init-from", source, "--data", text, *SHORT, "--keep-every", 2, "--output-dir", folder / "run")
    return folder / "run"


def loads_whole(folder, kind="AutoModelForMaskedLM"):
    model, report = getattr(transformers, kind).from_pretrained(folder, output_loading_info=True)
    is_tagger = "Token" in kind  # which is saved without ESM's contact head
    assert not [name for names in report.values() for name in names if not (is_tagger and "contact_head" in name)]
    return model


def test_a_run_trains_resumes_to_the_same_bits_and_loads_in_stock(run, text, tmp_path, caplog):
    caplog.set_level(logging.INFO, "pretrain")
    source = shutil.copytree(run.parent / "source", tmp_path / "source")
    flags = ["--init-from", source, "--data", text, *SHORT, "--output-dir", tmp_path / "run"]
    cli(*flags, "--stop-at-step", 1)
    before = loads_whole(source).get_input_embeddings().weight.clone()
    shutil.rmtree(source)
    cli(*flags)
    assert weights(tmp_path / "run") == weights(run) and "the stock transformers module" in caplog.text
    assert not torch.equal(loads_whole(run / "model").get_input_embeddings().weight, before)


def test_evaluate_gives_stocks_loss(run, text, capsys):
    found = printed(capsys, "evaluate", run, "--data", text, "--max-seq-length", 32, "--eval-samples", 16)
    settings = DataSettings(data=[str(text)], tokenizer=str(run / "model"), objective="mlm", max_seq_length=32)
    expected = stock_scores(run / "model", load_eval_set(settings, Group())[1].batches(0, 1, 16, 16))
    assert (found["eval_mlm_loss"], found["eval_mlm_accuracy"]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("task", ["classes", "tags"])
def test_a_fine_tuned_model_has_learned_and_answers_alike_in_stock(run, task, tmp_path, capsys):
    rows = "sentence\tlabel\n" + "the object is a type\tyes\nname of class\tno\n" * 8
    (file := tmp_path / "rows.tsv").write_text(rows if task == "classes" else "the O\nclass B-X\nis O\n\n" * 16)
    flags = ["--train", file, "--test", file, "--task", task, "--global-batch-size", 4, "--learning-rate", 1e-2]
    scores = printed(capsys, "finetune", run, *flags, "--epochs", 5, "--output-dir", tmp_path / "tuned")
    assert scores["accuracy" if task == "classes" else "f1"] == 1
    model = loads_whole(tmp_path / "tuned", f"AutoModelFor{'Sequence' if task == 'classes' else 'Token'}Classification")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned")
    inputs = tokenizer("name of class" if task == "classes" else "the class is", return_tensors="pt")
    best = model(**inputs).logits[0].argmax(-1)
    best = best if task == "classes" else best[inputs.word_to_tokens(1).start]
    assert model.config.id2label[int(best)] == ("no" if task == "classes" else "B-X")


@pytest.mark.parametrize("format", ["hf", "onnx"])
@torch.no_grad()
def test_an_export_answers_as_the_run_does(run, format, tmp_path):
    runtime = pytest.importorskip("onnxruntime") if format == "onnx" else None
    cli("export", run, "--format", format, "--output-dir", tmp_path)
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path)(["It is a name.", "No"], padding=True)
    tensors = {name: torch.tensor(ids) for name, ids in inputs.items()}
    if runtime:
        found = runtime.InferenceSession(tmp_path / "model.onnx").run(["logits"], dict(inputs))[0]
    else:
        found = loads_whole(tmp_path)(**tensors).logits.numpy()
    real = np.array(inputs["attention_mask"]) == 1
    np.testing.assert_allclose(found[real], loads_whole(run / "model")(**tensors).logits.numpy()[real], atol=1e-4)


def test_check_rehearses_a_stock_module(text, tmp_path, capsys):
    flags = ["--init-from", source_of("mpnet", tmp_path / "source"), "--data", text, *SHORT]
    assert cli("check", *flags, "--output-dir", tmp_path / "run") == 0
    output = capsys.readouterr().out
    assert "the stock transformers module" in output and "Nothing was found" in output


@pytest.mark.parametrize("flags", [["--config=fast"], ["--precision=bf16", "--activation-checkpointing"]])
def test_a_new_model_of_a_stock_family_learns(flags, text, tmp_path):
    config = source_of("albert", tmp_path / "source") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"initializer_range": 0.02}))
    cli(
        "--model",
        config,
        "--data",
        text,
        *SHORT,
        *flags,
        "--weight-init=bert",
        "--max-steps=30",
        "--learning-rate=0.02",
        "--output-dir",
        tmp_path / "run",
    )
    losses = metrics(tmp_path / "run", "loss")
    assert np.mean(losses[-5:]) < losses[0] - 0.2
    loads_whole(tmp_path / "run/model")


def test_onnx_runtime_does_not_train_a_stock_module(text, tmp_path):
    flags = ["--init-from", source_of("mpnet", tmp_path / "source"), "--data", text, *SHORT]
    with pytest.raises(UserError, match="cannot train a mpnet model"):
        cli(*flags, "--engine", "onnxruntime", "--output-dir", tmp_path / "run")


def test_two_ranks_with_zero_fit_a_head_and_train_as_one_does(text, tmp_path):
    source = source_of("mpnet", tmp_path / "source", "AutoModel")
    flags = ["--init-from", source, "--data", text, *SHORT, "--head-steps", 6, "--dropout", 0, "--precision", "fp32"]
    cli(*flags, "--output-dir", tmp_path / "one")
    launch("-m", "pretrain", *flags, "--zero", "--stop-at-step", 2, "--output-dir", tmp_path / "two", ranks=2)
    cli(*flags, "--output-dir", tmp_path / "two")
    assert metrics(tmp_path / "two", "loss") == pytest.approx(metrics(tmp_path / "one", "loss"), abs=1e-4)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("distilbert/distilbert-base-uncased", "fused"),
        ("sentence-transformers/all-mpnet-base-v2", "stock transformers module"),
        ("facebook/esm2_t6_8M_UR50D", "stock transformers module"),
    ],
)
def test_a_published_model_adapts_on_two_ranks_and_resumes_to_the_same_bits(name, path, text, tmp_path):
    if "esm" in name:
        letters = np.random.default_rng(0).choice(list("ACDEFGHIKLMNPQRSTVWY"), (40, 150))
        (text := tmp_path / "proteins.fasta").write_text(
            "".join(f">p{n}\n{''.join(x)}\n" for n, x in enumerate(letters))
        )
    flags = ["-m", "pretrain", "--init-from", hub_model(name), "--data", text, *SHORT, "--zero", "--precision=fp32"]
    flags += ["--head-steps", 3] * ("mpnet" in name)
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert path in launch(*flags, "--keep-every", 2, "--output-dir", whole, ranks=2)
    launch(*flags, "--stop-at-step", 2, "--output-dir", broken, ranks=2)
    assert "Resuming from step 2" in launch(*flags, "--output-dir", broken, ranks=2)
    assert weights(broken) == weights(whole)
    earlier, after = (load_file(whole / each / "model.safetensors") for each in ("checkpoints/step-00000002", "model"))
    assert sum(not torch.equal(earlier[name], after[name]) for name in after) > 0.9 * len(after)
    loads_whole(broken / "model")
    for folder in (whole, broken):
        shutil.rmtree(folder)
