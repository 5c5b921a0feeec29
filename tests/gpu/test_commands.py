"""Stage 3 of `make test-gpu`: `check`, `evaluate`, `finetune` and `compat`."""

import json
import re

import pytest
import torch

from pretrain.compat import amp, optim
from tests.compat.programs import Regression, assert_same, legacy_regression, losses, regression
from tests.helpers import ROOT, cli, launch, metrics
from tests.tasks.test_finetune import task

pytestmark = pytest.mark.gpu(stage=3)
SHARED = ["--device=cuda", "--share-gpus"]


def test_check_names_nccls_network(tmp_path, figure):
    output = launch("-m", "pretrain", "check", *SHARED, "--output-dir", tmp_path / "run", ranks=2)
    figure(line := re.search(r"^Network +(.*)", output, re.MULTILINE)[1])
    assert re.match(r"collectives over nccl \(network: \w.*\) are correct", line)
    assert "\nReady " in output and not list(tmp_path.iterdir())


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


def test_evaluate_and_finetune_on_two_ranks(tmp_path, capsys, figure):
    cli("--device=cuda", "--max-steps=100", "--output-dir", run := tmp_path / "run")
    scoring = ["evaluate", run, "--data", ROOT / "README.md"]
    capsys.readouterr()
    cli(*scoring, "--device=cpu")
    expected = json.loads(capsys.readouterr().out)["eval_mlm_loss"]

    def on_two_ranks(*words):
        return json.loads(re.search(r"^\{.*", launch("-m", "pretrain", *words, *SHARED, ranks=2), re.MULTILINE)[0])

    loss = on_two_ranks(*scoring)["eval_mlm_loss"]
    accuracy = on_two_ranks("finetune", run, *task(tmp_path), "--learning-rate=1e-3", "--epochs=10")["accuracy"]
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


def test_the_older_orttrainer_learns():
    found = losses(legacy_regression(), [0] * 20, 0.02)
    assert found[-1] < found[0] / 2
