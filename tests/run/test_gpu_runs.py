"""Whole runs on a GPU."""

import json
import logging

import pytest
import torch

from pretrain import Trainer
from pretrain.engines.cuda_graphs import CudaGraphEngine
from pretrain.run.loop import Loop
from tests.helpers import HAS_GPU, QUICK_LEARNER, SLOW_IF_SIMULATED, SMALL_MODEL, cli, launch, metrics, weights
from tests.model.tiny_configs import tiny_config
from tests.published import publish

pytestmark = pytest.mark.gpu


@pytest.fixture
def model(tmp_path):
    """The flag for a family's preset or, on the simulated device, for a small model of that family."""

    def flag(case):
        if HAS_GPU and case in ("bert", "modernbert"):
            return f"--model={'tiny' if case == 'bert' else 'modern-tiny'}"
        config = {name: value for name, value in tiny_config(case).items() if "token" not in name} | SMALL_MODEL
        del config["vocab_size"]
        (path := tmp_path / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 128}))
        return f"--model={path}"

    return flag


@SLOW_IF_SIMULATED
@pytest.mark.parametrize(("family", "flags"), [("bert", "--no-compile"), ("modernbert", "--bf16 --optimizer=lamb")])
def test_a_resumed_run_equals_an_unbroken_one(family, flags, gpu_run, model, tmp_path):
    run = ["-m", "pretrain", *gpu_run, model(family), "--deterministic", "--max-steps=30", "--dropout=0.1"]
    launch(*run, *flags.split(), "--output-dir", tmp_path / "whole")
    launch(*run, *flags.split(), "--output-dir", tmp_path / "broken", "--stop-at-step=13")
    launch(*run, *flags.split(), "--output-dir", tmp_path / "broken")
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")


@pytest.mark.parametrize("family", ["bert", pytest.param("modernbert", marks=SLOW_IF_SIMULATED)])
def test_a_run_follows_the_cpus_and_learns(family, gpu_run, model, tmp_path):
    run = [*gpu_run, *QUICK_LEARNER, model(family), "--dropout=0"]
    cli(*run, "--output-dir", tmp_path / "gpu")
    cli(*run, "--device=cpu", "--precision=fp32", "--stop-at-step=20", "--output-dir", tmp_path / "cpu")
    near = 5e-3 if HAS_GPU else 0.05  # the quick learner's Muon works in bf16 on a GPU
    assert metrics(tmp_path / "gpu", "loss")[:20] == pytest.approx(metrics(tmp_path / "cpu", "loss"), abs=near)
    last = metrics(tmp_path / "gpu")[-1]
    assert last["eval_mlm_loss"] < last["unigram_loss"] - (0.6 if HAS_GPU else 0.1)


@pytest.mark.parametrize(
    ("family", "flags", "capability"),
    [
        ("bert", "--optimizer=adam --gradient-accumulation-steps=2", 9),
        ("bert", "--optimizer=stable-adamw", 9),
        ("bert", "--optimizer=lamb --no-cuda-graphs", 9),
        ("modernbert", "--config=fast-2", 9),
        ("bert", "--objective=rtd", 9),
        ("bert", "--teacher-hidden-weight=1", 9),
        ("bert", "--no-compile", 9),
        ("modernbert", "--activation-checkpointing", 7),
        pytest.param("bert", "--precision=fp8", 9, marks=SLOW_IF_SIMULATED),
    ],
)
def test_a_steady_step_waits_for_the_gpu_once(
    family, flags, capability, simulated, gpu_run, model, tmp_path, monkeypatch
):
    simulated.capability, steps, take, run = (capability, 0), [], Loop._step, [*gpu_run, model(family)]
    if "teacher" in flags:
        cli(*run, "--device=cpu", "--max-steps=1", "--output-dir", teacher := tmp_path / "teacher")
        run += ["--teacher", teacher]

    def step(*arguments):
        before = simulated.waits.copy(), simulated.counts.copy()
        take(*arguments)
        steps.append((simulated.waits - before[0], simulated.counts - before[1]))

    monkeypatch.setattr(Loop, "_step", step)
    cli(*run, *flags.split(), "--loss-scale=256", "--stop-at-step=6", "--output-dir", tmp_path / "run")
    steady = [(waits, counts) for waits, counts in steps[1:] if not counts["captures"]]
    assert steady and all(waits.total() == 1 for waits, _ in steady), steady
    assert not any(metrics(tmp_path / "run", "skipped"))
    has_kernels = capability > 7 and "--no-compile" not in flags
    assert bool(steps[0][1]["kernels"]) == has_kernels
    assert any(counts["replays"] for _, counts in steady) == (has_kernels and "--no-cuda-graphs" not in flags)


@pytest.mark.parametrize("case", ["deberta-v2 v3", "albert", pytest.param("esm", marks=SLOW_IF_SIMULATED)])
def test_a_stock_module_follows_the_cpu(case, gpu_run, model, tmp_path):
    run = [*gpu_run, model(case), "--dropout=0", "--max-steps=4", "--loss-scale=256"]
    cli(*run, "--output-dir", tmp_path / "gpu")
    cli(*run, "--device=cpu", "--precision=fp32", "--output-dir", tmp_path / "cpu")
    for name in ("loss", "grad_norm"):
        assert metrics(tmp_path / "gpu", name) == pytest.approx(metrics(tmp_path / "cpu", name), abs=5e-3)


def test_graphs_follow_phases_that_change_the_rotary_base_and_the_length(model, tmp_path, monkeypatch):
    phases = [{"max_steps": 5}, {"max_steps": 5, "global_rope_theta": 10}, {"max_steps": 5, "max_seq_length": 48}]
    (recipe := tmp_path / "phases.yaml").write_text(json.dumps({"phases": phases, "max_seq_length": 32}))
    run = ["--device=cuda", model("modernbert"), "--vocab-size=400", "--global-batch-size=8"]
    run += ["--config", recipe, "--eval-samples=8", "--dropout=0.1", "--deterministic", "--loss-scale=256"]
    replays, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, each: (step(self, each), replays.append(self.engine.replayed))[0])
    cli(*run, "--output-dir", tmp_path / "replayed")
    assert 0 < replays[4] == replays[5] < replays[9] < replays[14]
    monkeypatch.setattr(CudaGraphEngine, "_make_room", lambda *_: False)
    cli(*run, "--output-dir", tmp_path / "launched")
    assert replays[-1] == 0 and weights(tmp_path / "replayed") == weights(tmp_path / "launched")


def test_adapting_fits_new_heads_and_a_generator_on_the_gpu(tmp_path, caplog):
    caplog.set_level(logging.INFO, "pretrain")
    run = ["--device=cuda", "--init-from", publish(tmp_path / "body", kind="AutoModel"), "--max-seq-length=32"]
    run += ["--global-batch-size=4", "--eval-samples=8", "--head-steps=3", "--max-steps=2"]
    for objective in ("mlm", "rtd"):
        assert cli(*run, "--objective", objective, "--output-dir", tmp_path / objective) == 0
        assert all(map(torch.isfinite, torch.tensor(metrics(tmp_path / objective, "loss"))))
    assert caplog.text.count("Fitting") == 2 and caplog.text.count("fused GPU kernels") == 2
