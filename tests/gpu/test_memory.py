"""Micro-batches that fit the GPU, a way on when they do not, and nothing left behind."""

import gc
import json

import pytest
import torch

from pretrain import Trainer
from pretrain.cli import dispatch
from pretrain.errors import UserError
from pretrain.tasks.runner import Runner
from tests.engines.test_cuda_graphs import Spy
from tests.helpers import SLOW_IF_SIMULATED, cli, job_of, metrics
from tests.model.tiny_configs import tiny_config
from tests.published import printed, publish
from tests.tasks import test_finetune, test_search

pytestmark = pytest.mark.gpu
RUNTIME = 1 << 30  # bytes that CUDA and its libraries are allowed for


@pytest.mark.parametrize(
    ("case", "flags"),
    [
        ("deberta-v2 v3", ""),
        ("bert", "--precision=fp32"),
        pytest.param("bert", "--no-compile --objective=rtd", marks=SLOW_IF_SIMULATED),
        pytest.param("modernbert", "--no-cuda-graphs", marks=SLOW_IF_SIMULATED),
        pytest.param("albert", "--activation-checkpointing", marks=SLOW_IF_SIMULATED),
    ],
)
def test_the_default_micro_batch_fits_and_is_not_timid(case, flags, simulated, small, tmp_path):
    config = {name: value for name, value in tiny_config(case).items() if "token" not in name and "vocab" not in name}
    config |= {"num_hidden_layers": 4, "max_position_embeddings": 256}
    (tmp_path / "config.json").write_text(json.dumps(config))
    simulated.memory = int((RUNTIME + (room := 250 << 20)) / 0.75)
    run = ["--model", tmp_path / "config.json", "--device=cuda", "--max-seq-length=256", "--global-batch-size=4096"]
    (held_out := tmp_path / "other.txt").write_text("With nothing cut out of the text, no sequence is padded.")
    job = job_of(*small, *map(str, run), "--document-break=file", f"--eval-data={held_out}", *flags.split())
    simulated.memory, lasting = 80 << 30, simulated.allocated
    torch.cuda.reset_peak_memory_stats()
    job.trainer.accumulate(job.weigh(job.batches(0, job.micro_batch_size, 1))[0])
    least = 0 if "checkpointing" in flags else room / 2
    assert least < simulated.peak - lasting < room, f"{job.micro_batch_size} samples"


def squeeze(gpu, monkeypatch, spare, method=(Trainer, "accumulate")):
    """From the first call of `method` on, only so many more bytes are free."""
    original = getattr(*method)

    def squeezed(*arguments, **options):
        gpu.memory = min(gpu.memory, gpu.allocated + spare)
        return original(*arguments, **options)

    monkeypatch.setattr(*method, squeezed)


@pytest.mark.parametrize("flags", ["--max-steps=5", "--max-steps=5 --micro-batch-size=64", "--budget-minutes=30"])
def test_a_run_that_does_not_fit_takes_smaller_micro_batches(flags, simulated, small, tmp_path, monkeypatch, caplog):
    run = [*small, "--global-batch-size=64", "--dropout=0", "--no-compile", "--lr-schedule=constant", *flags.split()]
    run += ["--warmup-steps=0", "--stop-at-step=4", "--loss-scale=256"]
    cli(*run, "--device=cpu", "--precision=fp32", "--output-dir", tmp_path / "cpu")
    squeeze(simulated, monkeypatch, 2 << 20)
    cli(*run, "--device=cuda", "--output-dir", tmp_path / "gpu")
    assert (
        "step 1 ran out of GPU memory with micro-batches of 64 samples, so all ranks go on with at most 32"
        in caplog.text
    )
    for name in ("tokens", "loss", "grad_norm"):
        assert metrics(tmp_path / "gpu", name) == pytest.approx(metrics(tmp_path / "cpu", name), abs=5e-3)


def test_when_one_sample_does_not_fit_the_message_says_what_helps(simulated, small, tmp_path, monkeypatch):
    squeeze(simulated, monkeypatch, 20_000)
    with pytest.raises(UserError, match=r"one sample does not fit the GPU \(CUDA out of memory.*--max-seq-length"):
        cli(*small, "--device=cuda", "--no-compile", "--output-dir", tmp_path)


@pytest.mark.parametrize("task", [test_finetune.task, test_search.task], ids=["classes", "search"])
def test_a_fine_tune_that_does_not_fit_takes_smaller_micro_batches(
    task, simulated, tmp_path, monkeypatch, capsys, caplog
):
    flags = ["finetune", publish(tmp_path / "model"), *task(tmp_path), "--epochs=1", "--dropout=0", "--precision=fp32"]
    expected = printed(capsys, *flags, "--device=cpu")
    squeeze(simulated, monkeypatch, 150_000)
    ours = printed(capsys, *flags, "--device=cuda")
    assert "ran out of GPU memory" in caplog.text and ours[ours["metric"]] == pytest.approx(expected[ours["metric"]])


def test_answers_that_do_not_fit_come_in_smaller_micro_batches(simulated, tmp_path, monkeypatch, capsys, caplog):
    flags = ["finetune", publish(tmp_path / "model"), *test_finetune.task(tmp_path), "--epochs=2", "--precision=fp32"]
    expected = printed(capsys, *flags, "--device=cuda")
    squeeze(simulated, monkeypatch, 150_000, (Runner, "outputs"))
    assert printed(capsys, *flags, "--device=cuda") == expected
    assert "answering ran out of GPU memory" in caplog.text


def test_a_comparison_on_several_ranks_leaves_nothing_on_the_gpu(simulated, tmp_path):
    models = [publish(tmp_path / f"{spread}", initializer_range=spread) for spread in (0.1, 0.2)]
    flags = ["compare", *models, *test_finetune.task(tmp_path), "--epochs=0.2", "--seeds=2", "--precision=fp32"]
    group = Spy()  # its transport overlaps, so each trainer hooks the parameters
    assert dispatch([*map(str, flags), "--device=cuda"], group) == 0 and group.sent
    group.sent.clear()
    gc.collect()
    assert simulated.allocated == 0
