"""Stage 1 of `make test-gpu`: 2 and 8 ranks on NCCL. Where there are fewer GPUs, the ranks share them."""

import functools
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.cluster.faults import errors
from tests.gpu.simulated import VARIABLE
from tests.helpers import HAS_GPU, ROOT, SLOW_IF_SIMULATED, SMALL_MODEL, any_gpu, cli, launch, metrics, weights
from tests.run.test_resume import board

pytestmark = pytest.mark.gpu(stage=1)
GPUS = torch.cuda.device_count() if HAS_GPU else 2
LAUNCH = {"cwd": ROOT, "env": {} if HAS_GPU else {VARIABLE: str(GPUS)}}
STEPS, STOP = 16, 7
BATCH, LENGTH = (256, 128) if HAS_GPU else (32, 16)
RUN = f"--device=cuda --share-gpus --deterministic --global-batch-size={BATCH} --max-seq-length={LENGTH}".split()
RUN += [f"--max-steps={STEPS}", "--eval-samples=64", "--loss-scale=4096", "--stall-timeout=120"]
SETUPS = {f"{kind}{zero}": [f"--{kind}", *zero.split()] for kind in ("fp16", "bf16") for zero in ("", " --zero")}
RESUMED = {name: [*SETUPS[name], "--dropout=0.1"] for name in ("fp16 --zero", "bf16")}
# Of the loss, and of the gradient's norm as a share. Ranks cut the batch elsewhere, so their products round otherwise.
NOISE = {"fp16": (1e-3, 5e-3), "bf16": (5e-3, 2e-2)}


@functools.cache
def scratch():
    return tempfile.TemporaryDirectory()


def folder(ranks, name):
    return Path(scratch().name, str(ranks), name)


@functools.cache
def model():
    if HAS_GPU:
        return ["--model=mini"]
    (config := Path(scratch().name, "config.json")).write_text(json.dumps(SMALL_MODEL))
    return [f"--model={config}", "--vocab-size=400", "--weight-init=bert", "--learning-rate=0.01"]


def flags(ranks, name, *more):
    return [*RUN, *model(), *more, f"--output-dir={folder(ranks, name)}"]


@functools.cache
def alone(precision):
    cli(*flags(1, precision, f"--{precision}", "--dropout=0"))
    return folder(1, precision)


@pytest.fixture(scope="module", params=[pytest.param(8, marks=SLOW_IF_SIMULATED), 2], ids="{} ranks".format)
def launched(request):
    """The number of ranks, and what each saw in each job."""
    ranks, jobs = request.param, {}
    for name, setup in SETUPS.items():
        jobs[name] = {"flags": flags(ranks, name, *setup, "--dropout=0")}
    jobs["bf16"]["profile_at"] = STEPS if HAS_GPU else None
    most = BATCH * LENGTH // ranks // 4
    jobs["short"] = {"flags": flags(ranks, "short", "--fp16", "--dropout=0"), "most_tokens": most}
    for name, setup in RESUMED.items():
        jobs[f"whole {name}"] = {"flags": flags(ranks, f"whole {name}", *setup), "overflow_at": 5}
        jobs[f"broken {name}"] = {
            "flags": flags(ranks, f"broken {name}", *setup, f"--stop-at-step={STOP}"),
            "overflow_at": 5,
        }
    (path := Path(scratch().name, f"{ranks}.json")).write_text(json.dumps(jobs))
    with any_gpu():
        alone("fp16"), alone("bf16")  # they compile the kernels for all
        print(launch("-m", "tests.gpu.ranks_program", path, ranks=ranks, **LAUNCH))
    return ranks, json.loads(path.with_suffix(".seen").read_text())


@pytest.mark.parametrize("setup", SETUPS)
def test_ranks_follow_one_rank(launched, setup, figure):
    ranks, seen = launched
    assert all(each["transport"] == "nccl" and each["replays"] and not each["skipped"] for each in seen[setup])
    ours, theirs = (
        {n: np.array(metrics(run, n)) for n in ("loss", "grad_norm")}
        for run in (folder(ranks, setup), alone(setup[:4]))
    )
    gaps = np.abs(ours["loss"] - theirs["loss"]).max(), np.abs(ours["grad_norm"] / theirs["grad_norm"] - 1).max()
    figure(f"loss within {gaps[0]:.1e}, gradient norm within {gaps[1]:.2%}, on {min(GPUS, ranks)} GPUs")
    assert theirs["loss"][0] - theirs["loss"][-1] > 10 * NOISE[setup[:4]][0], "the run must move further than the noise"
    assert np.less(gaps, NOISE[setup[:4]]).all()


def test_loss_and_loss_scale_reach_tensorboard(launched):
    run = folder(launched[0], "whole fp16 --zero")
    assert metrics(run, "loss_scale") == [4096] * 5 + [2048] * (STEPS - 5)
    for name in ("loss", "loss_scale"):
        assert board(run, f"train/{name}")["values"] == pytest.approx(metrics(run, name))


def test_when_one_rank_runs_out_of_memory_all_take_smaller_micro_batches(launched):
    ranks, seen = launched
    assert [(each["micro_batches"], each["skipped"]) for each in seen["short"]] == [(4, [])] * ranks
    assert metrics(folder(ranks, "short"), "loss") == pytest.approx(metrics(alone("fp16"), "loss"), abs=1e-3)


@pytest.mark.parametrize("setup", RESUMED)
def test_an_overflow_on_one_rank_skips_on_all(launched, setup):
    ranks, seen = launched
    assert [each["skipped"] for each in seen[f"whole {setup}"]] == [[5]] * ranks


@pytest.mark.parametrize("setup", ["fp16 --zero", pytest.param("bf16", marks=SLOW_IF_SIMULATED)])
def test_a_stopped_run_resumes_to_the_same_bits(launched, setup):
    ranks, _ = launched
    output = launch(
        "-m", "tests.gpu.ranks_program", "--", *flags(ranks, f"broken {setup}", *RESUMED[setup]), ranks=ranks, **LAUNCH
    )
    assert f"Resuming from step {STOP}" in output and "over nccl" in output and "fused GPU kernels" in output
    assert ("for checking correctness, not for speed" in output) == (ranks > GPUS)
    assert weights(folder(ranks, f"broken {setup}")) == weights(folder(ranks, f"whole {setup}"))


@pytest.mark.real_gpu("torch's profile of its streams")
def test_buckets_leave_during_the_backward_pass(launched, figure):
    first = launched[1]["bf16"][0]
    figure(f"{first['early_buckets']} of {first['buckets']} buckets start before the pass ends, by torch's profiler")
    assert first["early_buckets"] > 0


@SLOW_IF_SIMULATED
def test_without_the_flag_sharing_is_refused_but_the_demo_runs_on_the_cpu(tmp_path):
    one_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    options = {"ranks": 2, "env": one_gpu, "cwd": tmp_path}
    [line] = errors(launch("-m", "pretrain", "--data", ROOT / "README.md", code=2, **options))
    assert "would share one GPU" in line and "--share-gpus" in line
    output = launch("-m", "pretrain", "--max-steps=2", **options)
    assert "so the demo runs on the CPU" in output and "2 x CPU" in output
