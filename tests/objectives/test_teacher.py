"""Distillation, against a plain program on stock modules."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from pretrain.errors import UserError
from pretrain.model import Ops, choose_ops
from tests.helpers import SMALL_MODEL, cli, launch, metrics, padded, weights
from tests.kernels.interpreter import gpu_ops
from tests.objectives.parts import (
    WORDS,
    distillation,
    largest_gap,
    losses_and_gradients,
    noisy_batch,
    stock_twin,
    tiny_model,
)
from tests.published import publish


def fastest(model):
    ops = choose_ops(model.config, torch.device("cpu"), torch.float32)
    ops.logit_rows = 11
    return ops


@pytest.mark.parametrize(
    ("student", "teacher", "ops_of", "weight", "hidden_weight"),
    [
        ("bert", "bert", fastest, 0.7, 3),
        ("bert", "distilbert", lambda _: Ops(), 0.7, 0),
        ("modernbert", "albert", fastest, 0.7, 3),
        ("albert", "electra", fastest, 0.7, 3),
        ("roberta", "modernbert", fastest, 0, 3),
    ],
)
def test_losses_and_gradients_are_those_of_stock_modules(student, teacher, ops_of, weight, hidden_weight):
    """Both have spare rows beyond the tokenizer's words, and with BERT as the student there are sentence pairs."""
    pairs = student == "bert"
    model, larger = tiny_model(student, vocab_size=WORDS + 3), tiny_model(teacher, 1, 0.5, vocab_size=WORDS + 9)
    model.requires_grad_(True) if pairs else None
    batch, stock, stock_teacher = noisy_batch(pairs=pairs), stock_twin(model), stock_twin(larger)
    objective = distillation(model, ops_of(model), larger, ops_of(larger), "fp32", weight, hidden_weight, pairs)
    losses, gradients = losses_and_gradients(objective, batch, scale=4)

    inputs = padded(batch, pad_id=1)
    labels, masked, real = inputs["labels"], inputs["labels"] != -100, inputs["attention_mask"].bool()
    seen = [{name: inputs[name] for name in ("input_ids", "attention_mask")} for _ in range(2)]
    for each, reader in zip(seen, (model, larger), strict=True):
        each |= {"token_type_ids": inputs["token_type_ids"]} if reader.config.segments > 1 else {}
    if not weight:
        seen[1]["input_ids"] = labels.where(masked, inputs["input_ids"])
    outputs, target = stock(**seen[0]), stock_teacher(**seen[1])[0][masked][:, :WORDS].softmax(1).detach()
    words, divergence, distance = F.cross_entropy(outputs[0][masked], labels[masked]), *torch.zeros(2)
    sentences = F.cross_entropy(outputs[1], inputs["next_sentence_label"]) if pairs else torch.zeros(())
    named = dict(stock.named_parameters())
    if weight:
        divergence = F.kl_div(outputs[0][masked].log_softmax(1)[:, :WORDS], target, reduction="batchmean")
    if hidden_weight:
        own = {name: each.detach().clone().requires_grad_() for name, each in objective.projection.named_parameters()}
        theirs = stock_teacher.base_model(**seen[1])[0][real].detach()
        projected = F.linear(stock.base_model(**seen[0])[0][real], **own)
        distance = F.mse_loss(projected, F.layer_norm(theirs, theirs.shape[1:]))
        named |= {f"objective.projection.{name}": each for name, each in own.items()}
    ((1 - weight) * words + weight * divergence + hidden_weight * distance + sentences).backward()
    assert losses == pytest.approx([each.item() for each in (words, sentences, divergence, distance)], abs=1e-5)
    assert largest_gap(gradients, {name: each.grad for name, each in named.items()}) < 1e-5


def test_a_micro_batch_without_masks_still_learns_hidden_states():
    objective = distillation(tiny_model("bert"), Ops(), tiny_model("bert", 1), Ops())
    losses, gradients = losses_and_gradients(objective, noisy_batch(rate=0))
    assert losses[:3] == [0, 0, 0] and losses[3] > 0 and gradients["bert.embeddings.word_embeddings.weight"].any()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels run for real in test_on_gpus.py")
def test_the_gpu_kernels_agree_with_filler_in_the_batch():
    model, teacher = (tiny_model("bert", seed, num_hidden_layers=1) for seed in range(2))
    batch = noisy_batch([9, 6], rate=0.4)
    expected_losses, expected = losses_and_gradients(distillation(model, Ops(), teacher, Ops()), batch)
    with gpu_ops() as ops:
        losses, gradients = losses_and_gradients(distillation(model, ops, teacher, ops), batch, pad=True, scale=16)
    assert losses == pytest.approx(expected_losses, abs=5e-3) and largest_gap(gradients, expected) < 0.01


@pytest.fixture(scope="module")
def teacher(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    (folder / "config.json").write_text(json.dumps(SMALL_MODEL | {"hidden_size": 64, "num_hidden_layers": 3}))
    cli(*small, "--config=fast", "--model", folder / "config.json", "--max-steps=150", "--output-dir", folder / "run")
    return folder / "run"


@pytest.fixture
def flags(small):
    """Without --vocab-size, so that the student takes the teacher's tokenizer."""
    return [*small[:4], *small[6:], "--max-steps=60", "--learning-rate=1e-2"]


def nears(losses):
    return sum(losses[-10:]) < 0.9 * sum(losses[:10])


def test_a_student_nears_its_teacher_and_resumes_to_the_same_bits(flags, teacher, tmp_path):
    flags = [*flags, "--teacher-hidden-weight=10"]
    cli(*flags, "--teacher", teacher, "--config=fast", "--output-dir", whole := tmp_path / "whole")
    moved = shutil.copytree(teacher / "model", tmp_path / "moved")
    for more in (["--teacher", teacher, "--stop-at-step=7"], ["--teacher", moved]):
        cli(*flags, "--config=fast", *more, "--output-dir", tmp_path / "broken")
    assert weights(tmp_path / "broken") == weights(whole)
    assert nears(metrics(whole, "teacher_loss")) and nears(metrics(whole, "hidden_loss"))
    assert metrics(whole)[-1]["eval_teacher_mlm_loss"] == pytest.approx(metrics(teacher)[-1]["eval_mlm_loss"], abs=1e-3)
    ours, theirs = (load_file(run / "model/model.safetensors") for run in (whole, teacher))
    assert ours.keys() == {name for name in theirs if "layer.2" not in name}


def test_a_teacher_without_a_head_teaches_its_hidden_states(flags, tmp_path):
    body = publish(tmp_path / "body", kind="AutoModel")
    for more in (["--stop-at-step=7"], []):
        cli(*flags, "--teacher", body, "--output-dir", run := tmp_path / "run", *more)
    assert nears(metrics(run, "hidden_loss")) and not any(metrics(run, "teacher_loss"))
    assert "eval_teacher_mlm_loss" not in metrics(run)[-1]


def test_a_resume_refuses_a_changed_or_missing_teacher(flags, teacher, tmp_path):
    copy, run = shutil.copytree(teacher / "model", tmp_path / "copy"), [*flags, "--output-dir", tmp_path / "run"]
    cli(*run, "--teacher", copy, "--stop-at-step=1")
    (without := tmp_path / "without.yaml").write_text("teacher: null")
    with pytest.raises(UserError, match=r"--teacher \S+copy, not unset"):
        cli(*run, "--config", without)
    with pytest.raises(UserError, match="--teacher-weight"):
        cli(*run, "--teacher", copy, "--teacher-weight=0.5")
    tensors = {name: each.clone() for name, each in load_file(copy / "model.safetensors").items()}
    tensors["cls.predictions.bias"][9] += 1e-3
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match=r"other weights than --teacher \S+ now holds"):
        cli(*run, "--teacher", copy)


def test_a_resized_student_learns_from_the_model_that_it_was_cut_from(flags, teacher, tmp_path):
    cli(*flags, "--init-from", teacher, "--resize", "--teacher", teacher, "--output-dir", tmp_path)
    assert json.loads((tmp_path / "model/config.json").read_text())["hidden_size"] == SMALL_MODEL["hidden_size"]
    assert nears(metrics(tmp_path, "teacher_loss")) and not any(metrics(tmp_path, "hidden_loss"))


@pytest.mark.long
def test_ranks_only_split_the_work(flags, teacher, tmp_path):
    run = [*flags, "--teacher", teacher, "--max-steps=6", "--dropout=0", "--precision=fp32", "--epsilon=1e-3"]
    run += ["--teacher-hidden-weight=10"]
    cli(*run, "--output-dir", tmp_path / "one")
    launch("-m", "pretrain", *run, "--micro-batch-size=2", "--output-dir", tmp_path / "two", ranks=2)
    for name in ("mlm_loss", "nsp_loss", "teacher_loss", "hidden_loss", "grad_norm"):
        assert metrics(tmp_path / "two", name) == pytest.approx(metrics(tmp_path / "one", name), rel=1e-4)


def test_what_cannot_teach_is_refused(flags, teacher, tmp_path):
    swapped = shutil.copytree(teacher / "model", tmp_path / "swapped")
    spec = json.loads((swapped / "tokenizer.json").read_text())
    vocabulary = spec["model"]["vocab"]
    vocabulary["the"], vocabulary["of"] = vocabulary["of"], vocabulary["the"]
    (swapped / "tokenizer.json").write_text(json.dumps(spec))
    (swapped / "vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)) + "\n")
    body = publish(tmp_path / "body", kind="AutoModel")
    cases = {
        r"another vocabulary \(it has 400 tokens, and this run 300\)": ["--teacher", teacher, "--vocab-size=300"],
        r"another vocabulary \(token \d+ is '(the|of)' there": ["--teacher", swapped, "--tokenizer", teacher / "model"],
        "has no masked-word head": ["--teacher", body, "--teacher-weight=0.5"],
        "can teach only its hidden states": ["--teacher", body, "--teacher-hidden-weight=0"],
        "--teacher: --max-seq-length 128 is beyond the model's 66": ["--teacher", body, "--max-seq-length=128"],
        "--teacher: .*no such folder": ["--teacher", tmp_path / "absent"],
        "--teacher-weight has no effect without --teacher": ["--teacher-weight=0.5"],
        "cannot run a --teacher": ["--teacher", teacher, "--engine=onnxruntime"],
    }
    for message, more in cases.items():
        with pytest.raises(UserError, match=message):
            cli(*flags, *more, "--output-dir", tmp_path / "run")
