"""Replaced-token detection and distillation on a GPU."""

import numpy as np
import pytest
import torch

from pretrain import Trainer, optim
from pretrain.engines import cuda_graphs
from pretrain.model import choose_ops
from pretrain.parallel import Group, buffers
from tests.engines.test_cuda_graphs import Spy
from tests.helpers import SLOW_IF_SIMULATED, cli, launch, metrics, weights
from tests.objectives.parts import detection, distillation, largest_gap, losses_and_gradients, noisy_batch, tiny_model

pytestmark = pytest.mark.gpu

KINDS = ["rtd", "teacher"]


def make(kind, precision="fp16", dropout=0.0):
    device, dtype = ("cpu", torch.float32) if precision == "fp32" else ("cuda:0", torch.float16)
    model, teacher = (tiny_model("bert", seed, dropout, hidden_size=128).to(device) for seed in range(2))
    ops = choose_ops(model.config, torch.device(device), dtype)
    objective = detection(model, ops, precision) if kind == "rtd" else distillation(model, ops, teacher, ops, precision)
    assert objective.replayable == (device != "cpu")
    return objective


@pytest.mark.parametrize("kind", KINDS)
def test_a_filled_batch_has_the_cpus_losses_and_gradients(kind):
    batch = noisy_batch([20, 7], rate=0.2)  # few targets, so that rounding draws no other word
    expected_losses, expected = losses_and_gradients(make(kind, "fp32"), batch)
    losses, gradients = losses_and_gradients(make(kind), batch, pad=True, scale=16)
    assert losses == pytest.approx(expected_losses, abs=5e-3)
    assert largest_gap({name: each.cpu() for name, each in gradients.items()}, expected) < 0.02


@SLOW_IF_SIMULATED
@pytest.mark.parametrize("group", [Group, Spy])
@pytest.mark.parametrize("kind", KINDS)
def test_replays_give_the_same_bits(kind, group, monkeypatch):
    monkeypatch.setattr(buffers, "BUCKET_ELEMENTS", 30_000)

    def train():
        objective = make(kind, dropout=0.1)
        engine, scaler = cuda_graphs.CudaGraphEngine(objective), optim.DynamicLossScaler(2.0**20, window=2)
        trainer, results = Trainer(objective.model, engine, loss_scaler=scaler, reduction="sum", group=group()), []
        for step in range(30):
            rngs = [np.random.default_rng([step, number]) for number in range(2)]
            lengths = [rng.permutation([[60, 30, 9], [5, 6, 40, 3]][rng.integers(2)]) for rng in rngs]
            results.append(trainer.step(objective.weigh([noisy_batch(each, step % 3) for each in lengths], Group())[0]))
        tensors = [trainer.buffers.values, *getattr(trainer.group, "sent", [])]
        return engine, [(result.loss_parts, result.skipped) for result in results], tensors

    engine, results, tensors = train()
    monkeypatch.setattr(cuda_graphs, "_MOST_SHAPES", 0)
    plain, expected, expected_tensors = train()
    assert not plain.replayed and len(engine.recordings) > 1 and engine.replayed > 50
    assert results == expected and not all(skipped for _, skipped in results)
    torch.testing.assert_close(tensors, expected_tensors, rtol=0, atol=0, equal_nan=True)


@SLOW_IF_SIMULATED
@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_run_equals_an_unbroken_one(kind, gpu_run, tmp_path):
    flags = ["--objective=rtd"]
    if kind == "teacher":
        cli(*gpu_run, "--max-steps=20", "--output-dir", tmp_path / "teacher")
        flags = ["--teacher", tmp_path / "teacher"]
    run = ["-m", "pretrain", *gpu_run, "--deterministic", "--max-steps=40", "--eval-samples=64", *flags]
    launch(*run, "--output-dir", tmp_path / "whole")
    launch(*run, "--output-dir", tmp_path / "broken", "--stop-at-step=23")
    launch(*run, "--output-dir", tmp_path / "broken")
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")
    assert metrics(tmp_path / "whole", "skipped").count(True) < 15
