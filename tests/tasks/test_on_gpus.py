"""What fine-tuning does differently on a GPU. Each task's own tests run on both devices."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from pretrain import Trainer
from pretrain.tasks.runner import Runner
from tests.helpers import cli
from tests.published import printed, publish
from tests.tasks.test_finetune import examples, stock_answers, task
from tests.tasks.test_search import task as search_task

pytestmark = pytest.mark.gpu


def test_fine_tuning_fills_the_gpu_waits_once_a_step_and_answers_through_the_kernels(simulated, tmp_path, monkeypatch):
    passes, marks, call, step = [], [], Runner.__call__, Trainer.step

    def watched(run, texts, rows):
        before, outputs = simulated.counts["kernels"], call(run, texts, rows)
        passes.append((run.model.training, texts.batch(rows).tokens, simulated.counts["kernels"] > before))
        return outputs

    monkeypatch.setattr(Runner, "__call__", watched)
    monkeypatch.setattr(Trainer, "step", lambda *given: (marks.append(simulated.waits.total()), step(*given))[1])
    flags = ["--global-batch-size=640", "--epochs=12", "--device=cuda"]
    cli("finetune", publish(tmp_path / "model"), *task(tmp_path), *flags)
    found = {
        "each step is one micro-batch": [tokens > 4096 for training, tokens, _ in passes if training] == [True] * 3,
        "a step waits once": marks[2] - marks[1] == 1,
        "the answers come from the kernels": {kernels for training, _, kernels in passes if not training} == {True},
    }
    assert found == dict.fromkeys(found, True)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_scores_that_16_bits_cannot_hold_are_those_of_the_saved_model(precision, tmp_path, capsys):
    def price(kind):
        return 100_000.5 + 30 * kind

    flags = [*task(tmp_path, label=price), "--task=score", "--epochs=1", "--output-dir", saved := tmp_path / "saved"]
    result = printed(capsys, "finetune", publish(tmp_path / "model"), *flags, "--device=cuda", "--precision", precision)
    logits, _ = stock_answers(saved, rows := list(examples(41, "test", price)))
    errors = logits[:, 0].numpy() - [row["label"] for row in rows]
    assert result["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=0.02)


def test_a_model_that_overflows_fp16_answers_in_fp32(tmp_path, capsys):
    weights = load_file(file := publish(tmp_path / "model") / "model.safetensors")
    weights["bert.encoder.layer.0.output.dense.weight"] *= 10 * torch.finfo(torch.float16).max
    save_file(weights, file, {"format": "pt"})
    flags = ["finetune", file.parent, *search_task(tmp_path)[2:], "--epochs=0"]
    ours, expected = (printed(capsys, *flags, "--device", device)["ndcg_at_10"] for device in ("cuda", "cpu"))
    assert ours == pytest.approx(expected, abs=1e-4)
