"""Stage 3 of `make test-gpu`: `check`, `evaluate`, `finetune` and `compat`."""

import json
import re

import pytest
import torch

from pretrain.commands.check import memory, timing
from pretrain.compat import amp, optim
from tests.compat import programs
from tests.compat.programs import Regression, assert_same, legacy_regression, losses, regression
from tests.helpers import ROOT, SLOW_IF_SIMULATED, cli, launch, metrics, weights
from tests.published import publish
from tests.tasks.test_finetune import task

pytestmark = pytest.mark.gpu(stage=3)
SHARED = ["--device=cuda", "--share-gpus"]


@pytest.mark.real_gpu("NCCL's own log")
def test_check_names_nccls_network(tmp_path, figure):
    output = launch("-m", "pretrain", "check", *SHARED, "--output-dir", tmp_path / "run", ranks=2)
    figure(line := re.search(r"^Network +(.*)", output, re.MULTILINE)[1])
    assert re.match(r"collectives over nccl \(network: \w.*\) are correct", line)
    assert "\nReady " in output and not list(tmp_path.iterdir())


@pytest.mark.real_gpu("its times")
def test_check_foretells_a_run(tmp_path, figure):
    """Its figures are shown and not judged, since they are times."""
    flags = ["--model=base", "--bf16", "--global-batch-size=128", "--max-steps=60", "--output-dir", tmp_path / "run"]
    output = launch("-m", "pretrain", "check", "--device=cuda", *flags)
    assert "fused GPU kernels" in output and "\nReady " in output
    torch.cuda.reset_peak_memory_stats()
    cli("--device=cuda", *flags)
    step, memory = re.search(r"Speed +(.*?) a step", output)[1], re.search(r"Memory +(.*?) on each GPU", output)[1]
    taken = 1000 * sorted(metrics(tmp_path / "run", "seconds"))[30]
    figure(f"foretold {step} and {memory}; took {taken:.0f} ms and {torch.cuda.max_memory_reserved() / 2**30:.2f} GiB")


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=SLOW_IF_SIMULATED)])
def test_check_rehearses_on_the_gpu(ranks, gpu_run, tmp_path, capsys, monkeypatch):
    flags = ["check", *gpu_run, *SHARED, "--output-dir", tmp_path / "run"]
    monkeypatch.setattr(timing, "_ENOUGH", ((3, 0),))
    monkeypatch.setattr(memory, "_MOST_TOKENS", 1024)
    output = launch("-m", "pretrain", *flags, ranks=2) if ranks > 1 else f"{cli(*flags)} {capsys.readouterr().out}"
    assert "fused GPU kernels" in output and "on each GPU" in output and "\nReady " in output
    assert ("collectives over nccl" in output) == (ranks > 1) and not list(tmp_path.iterdir())


def test_a_gpus_run_is_reported_and_exported(gpu_run, tmp_path, capsys):
    cli(*gpu_run, "--max-steps=3", "--output-dir", run := tmp_path / "run")
    assert cli("report", run) == 0 and (run / "report.png").exists()
    assert cli("export", run, "--output-dir", tmp_path / "exported") == 0
    assert (tmp_path / "exported" / "model.safetensors").read_bytes() == weights(run)


@SLOW_IF_SIMULATED
def test_evaluate_and_finetune_on_two_ranks(gpu_run, tmp_path, capsys, figure):
    cli(*gpu_run, "--max-steps=20", "--output-dir", run := tmp_path / "run")
    scoring = ["evaluate", run, "--data", ROOT / "README.md"]
    capsys.readouterr()
    cli(*scoring, "--device=cpu")
    expected = json.loads(capsys.readouterr().out)["eval_mlm_loss"]

    def on_two_ranks(*words):
        return json.loads(re.search(r"^\{.*", launch("-m", "pretrain", *words, *SHARED, ranks=2), re.MULTILINE)[0])

    loss = on_two_ranks(*scoring)["eval_mlm_loss"]
    model = publish(tmp_path / "model", initializer_range=0.05)
    accuracy = on_two_ranks("finetune", model, *task(tmp_path), "--epochs=16")["accuracy"]
    figure(f"loss within {abs(loss - expected):.1e} of the CPU's; accuracy {accuracy:.0%}")
    assert loss == pytest.approx(expected, abs=1e-4) and accuracy > 0.9


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("config", [optim.AdamConfig, optim.LambConfig, optim.SGDConfig])
def test_an_orttrainer_follows_the_cpu_and_resumes(config, mixed, tmp_path):
    def trainer(device, seed=0):
        precision = {"enabled": mixed, "loss_scaler": amp.DynamicLossScaler(True, 64) if mixed else None}
        batch = {"gradient_accumulation_steps": 2}
        return regression(config(lr=0.02), seed=seed, device={"id": device}, mixed_precision=precision, batch=batch)

    on_gpu, resumed = trainer("cuda"), trainer("cuda", seed=1)
    assert losses(on_gpu, range(12)) == pytest.approx(losses(trainer("cpu"), range(12)), abs=5e-3 if mixed else 1e-4)
    assert on_gpu.eval_step(*Regression.batch(0))[0].is_cuda
    on_gpu.save_checkpoint(tmp_path / "state.ortcp")
    resumed.load_checkpoint(tmp_path / "state.ortcp")
    assert losses(resumed, range(4)) == losses(on_gpu, range(4))
    assert_same(resumed.state_dict(), on_gpu.state_dict())


def test_the_older_orttrainer_learns(monkeypatch):
    monkeypatch.setattr(programs, "DEVICE", "cuda")
    found = losses(trainer := legacy_regression(), [0] * 20, 0.02)
    assert found[-1] < found[0] / 2 and trainer.eval_step(*Regression.batch(0))[0].is_cuda


@pytest.mark.long
def test_all_of_compats_tests_pass_on_the_simulated_device(simulated):
    """They take a GPU where they see one as they are imported."""
    output = launch("-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/compat", cwd=ROOT)
    assert "needs a machine without a GPU" in output
