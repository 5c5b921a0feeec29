"""What a step asks of a GPU and of its host, counted on the simulated device."""

import json
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from pretrain import Trainer, optim
from pretrain.engines.cuda_graphs import CudaGraphEngine
from pretrain.run.loop import Loop
from tests.helpers import cli, masked_lm_engine, random_batch, weigh
from tests.model.test_parity import WORDS, make_model

pytestmark = pytest.mark.gpu

NARROW_BASE = {"num_hidden_layers": 12, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 128}


@pytest.fixture
def costs_of(simulated, tmp_path, monkeypatch):
    """The costs of step `count` of a default run with two micro-batches a step. `casts` has one for each parameter."""
    steps, take = [], Loop._step

    def step(loop, upcoming):
        for counter in (simulated.waits, simulated.counts, simulated.casts):
            counter.clear()
        simulated.moved = 0
        take(loop, upcoming)
        casts = {name: simulated.casts[each.data_ptr()] for name, each in loop.job.model.named_parameters()}
        costs = {"waits": list(simulated.waits.elements()), "moved": simulated.moved, "casts": casts}
        weights = loop.job.trainer.buffers.values.nbytes
        steps.append(SimpleNamespace(**costs, counts=Counter(simulated.counts), weights=weights))

    def run(model, count, *flags):
        if isinstance(model, dict):
            (path := tmp_path / "config.json").write_text(json.dumps(model))
            model = path
        sizes = "--vocab-size=400 --max-seq-length=16 --global-batch-size=4 --micro-batch-size=2 --eval-samples=2"
        start = ["--device=cuda", "--weight-init=bert", "--loss-scale=256", "--max-steps", count + 1]
        cli("--model", model, *sizes.split(), *start, *flags, "--output-dir", tmp_path / "run")
        return steps[-2]  # the last one also evaluates

    monkeypatch.setattr(Loop, "_step", step)
    return run


@pytest.mark.parametrize("model", [NARROW_BASE, pytest.param("base", marks=pytest.mark.long)], ids=["narrow", "base"])
def test_a_step_casts_no_weight_twice(costs_of, model):
    step = costs_of(model, 2, "--no-cuda-graphs")
    assert set(step.casts.values()) == {0, 1}
    assert all(step.casts[name] for name in step.casts if name.endswith(("query.weight", "word_embeddings.weight")))
    assert step.counts["launches"] <= 1050 and step.moved <= 54 * step.weights


def test_the_host_launches_little_beside_the_graphs_and_waits_only_before_the_update(costs_of):
    """So while the GPU updates the weights, the host logs the step and queues the next one's passes."""
    step = costs_of(NARROW_BASE, 5)
    assert step.counts["replays"] == 2 and step.counts["launches"] <= 105 and step.moved <= 38 * step.weights
    assert [each.split(":")[0] for each in step.waits] == ["pretrain.trainer.trainer"]
    assert set(step.casts.values()) == {0, 1}


def test_a_weight_that_changes_between_steps_is_never_read_stale(simulated):
    """Even by a graph, and though nothing tells the trainer of the change."""
    model = make_model().cuda()
    engine = CudaGraphEngine(masked_lm_engine(model, "fp16").objective)
    trainer = Trainer(model, engine, optim.SGD(0.0), loss_scaler=optim.LossScaler(64), reduction="sum")
    batches = weigh([random_batch([20, 9], WORDS)] * 2, trainer.group)
    before = [trainer.step(batches).loss for _ in range(2)]
    with torch.no_grad():
        model.word_table.mul_(3)
        model.bert.encoder.layer[0].attention.self.value.weight.neg_()
    changed = trainer.step(batches).loss
    fresh = Trainer(model, CudaGraphEngine(masked_lm_engine(model, "fp16").objective), optim.SGD(0.0), reduction="sum")
    assert engine.replayed == 5 and before[0] == before[1] != changed
    assert changed == fresh.step(batches, loss_scale=64).loss
