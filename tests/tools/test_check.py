import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pretrain.commands.check import memory, ranks, rehearsal, storage, timing
from pretrain.commands.check.schedule import Schedule
from pretrain.config.settings import OutputSettings
from pretrain.engines.autograd import AutogradEngine
from pretrain.errors import UserError
from pretrain.kernels.cpu import build
from pretrain.parallel import Group
from pretrain.parallel import memory_limits as limits
from pretrain.parallel.transport import Transport
from pretrain.store.lock import Lock
from tests.helpers import ROOT, SMALL_MODEL, cli, finish, hub_model, job_of, launch, start

UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


@pytest.fixture
def check(small, tmp_path, capsys):
    def check(*flags):
        capsys.readouterr()
        assert cli("check", *small, "--output-dir", tmp_path / "deep" / "run", *flags) == 0
        return capsys.readouterr().out

    return check


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(timing, "_ENOUGH", ((3, 0),))
    monkeypatch.setattr(memory, "_MOST_TOKENS", 1024)


def amount(text, before):
    number, unit = re.search(rf"{before} +([\d.]+) (.iB)", text).groups()
    return float(number) * UNITS[unit]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_it_leaves_nothing_and_foretells_the_runs_files(check, small, tmp_path):
    flags = ["--max-steps", 12, "--eval-every", 5, "--checkpoint-every", 4, "--keep-last", 20]
    text = check(*flags)
    assert list(tmp_path.iterdir()) == []
    for label in ("Launch", "Model", "Data", "Text", "Memory", "Disk", "Speed", "Time", "Ready"):
        assert f"\n{label} " in f"\n{text}"
    assert "epochs" in text and "the largest that fits" in text and "3 evaluations" in text and "5 checkpoints" in text

    cli(*small, *flags, "--output-dir", tmp_path / "run")
    sizes = {path: len(content or "") for path, content in contents(tmp_path / "run").items()}
    last = sum(size for path, size in sizes.items() if path.parent.name == "step-00000012")
    assert amount(text, "a checkpoint is") == pytest.approx(last, rel=0.02)
    assert 0.95 < amount(text, "the run needs") / sum(sizes.values()) < 1.8


def test_it_judges_a_resume_and_changes_nothing(check, small, tmp_path):
    run = tmp_path / "deep" / "run"
    cli(*small, "--max-steps", 10, "--stop-at-step", 4, "--output-dir", run)
    before = contents(tmp_path)
    text = check("--max-steps", 10)
    assert "resumes from step 4" in text and ": 6 steps" in text
    with pytest.raises(UserError, match="--seed 0, not 1"):
        check("--max-steps", 10, "--seed", 1)
    assert "nothing to train" in check("--max-steps", 10, "--stop-at-step", 4)
    assert contents(tmp_path) == before


def test_a_folder_that_the_run_could_not_take_is_refused(check, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="file is not a folder"):
        check("--output-dir", tmp_path / "file" / "run")
    (tmp_path / "used" / "model").mkdir(parents=True)
    with pytest.raises(UserError, match="already holds a model"):
        check("--output-dir", tmp_path / "used")
    lock = Lock(tmp_path / "deep" / "run" / "lock")
    lock.acquire()
    try:
        with pytest.raises(UserError, match="another job is running"):
            check()
    finally:
        lock.release()


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_a_folder_without_permission_is_refused(check, tmp_path):
    (tmp_path / "deep").mkdir(mode=0o500)
    with pytest.raises(UserError, match="cannot write in"):
        check()


def test_more_checkpoints_than_any_disk_holds_are_refused(check, tmp_path):
    with pytest.raises(UserError, match=r"needs [\d.]+ TiB .* --keep-every"):
        check("--max-steps", 10**10, "--keep-every", 1)
    assert list(tmp_path.iterdir()) == []


def test_a_model_beyond_any_memory_is_refused_before_it_is_built(check, tmp_path):
    huge = SMALL_MODEL | {"hidden_size": 16_384, "intermediate_size": 65_536, "num_hidden_layers": 200}
    (tmp_path / "huge.json").write_text(json.dumps(huge))
    with pytest.raises(UserError, match="weights and the optimizer alone need"):
        check("--model", tmp_path / "huge.json")


def test_a_loss_that_is_not_finite_is_refused(check):
    with pytest.raises(UserError, match="not finite"):
        check("--learning-rate", 1e9, "--warmup-steps", 0)


def test_kernels_that_it_compiles_into_the_cache_are_not_counted_as_the_runs_time(check, tmp_path, monkeypatch):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    (tmp_path / "one.c").write_text("int one(void) { return 1; }")
    build_job, skipped = rehearsal.build_job, []
    clock = SimpleNamespace(time=time.time, perf_counter=lambda: time.perf_counter() + sum(skipped))

    def compiling_for_a_day(*arguments):
        job = build_job(*arguments)
        with monkeypatch.context() as patch:
            patch.setattr(build, "SOURCES", tmp_path)
            patch.setattr(build, "FILES", ["one"])
            patch.setattr(shutil, "copy", lambda *files, copy=shutil.copy: (skipped.append(86400), copy(*files)))
            assert build.compiled().one() == 1
        return job

    monkeypatch.setattr(rehearsal, "build_job", compiling_for_a_day)
    for module in (build, rehearsal):
        monkeypatch.setattr(module, "time", clock)
    assert re.search(r"start-up [\d.]+ (ms|s|min)$", check(), re.MULTILINE) and skipped


def test_a_step_of_thousands_of_micro_batches_is_not_run_whole(check, monkeypatch):
    calls, backward = [], AutogradEngine.backward
    monkeypatch.setattr(AutogradEngine, "backward", lambda *each: calls.append(1) or backward(*each))
    assert "accumulation 5000" in check("--global-batch-size", 20_000, "--micro-batch-size", 4)
    assert len(calls) < 60


def test_a_shortened_step_is_scaled_by_its_micro_batches_alone(small, monkeypatch):
    """On a clock that moves 1 for a micro-batch and 100 for an update."""

    flags = [*small, "--global-batch-size", "100", "--micro-batch-size", "2"]
    job, clock = job_of(*flags), []
    for name, cost in (("accumulate", 1), ("update", 100)):
        real = getattr(job.trainer, name)
        monkeypatch.setattr(
            job.trainer, name, lambda *a, real=real, cost=cost, **k: clock.append(cost) or real(*a, **k)
        )
    monkeypatch.setattr(timing.time, "perf_counter", lambda: sum(clock))
    assert timing.time_steps(job, lambda: None).step == 150


@pytest.mark.long
def test_on_two_ranks_under_slurms_memory_limit(small, tmp_path):
    """A micro-batch far too large is refused untried, on every rank, and the size that is advised then passes."""
    flags = ["-m", "pretrain", "check", *small, "--output-dir", tmp_path / "run", "--global-batch-size", 100_000]
    env = {"SLURM_MEM_PER_NODE": "1000"}
    text = launch(*flags, "--micro-batch-size", 50_000, ranks=2, env=env, code=2)
    assert "2 ranks on 1 node" in text and "collectives over MPI are correct" in text
    assert text.count("but Slurm's --mem is 1000 MiB") == 1
    advised = re.search(r"pass --micro-batch-size (\d+)", text)[1]
    text = launch(*flags, "--micro-batch-size", advised, ranks=2, env=env)
    assert "on each other rank" in text and amount(text, "\n") > 700 * 2**20
    assert list(tmp_path.iterdir()) == []


def test_a_transport_that_does_nothing_is_caught():
    group = Group()
    assert ranks.wrong_collectives(Transport(), group, torch.device("cpu")) == []
    group.rank, group.size = 1, 2
    assert len(ranks.wrong_collectives(Transport(), group, torch.device("cpu"))) == 4


def test_a_forgotten_srun_is_pointed_out(check, monkeypatch, caplog):
    monkeypatch.setenv("SLURM_NTASKS", "8")
    check()
    assert "Slurm has granted 8 tasks, but this command has 1" in caplog.text


def test_a_folder_that_a_node_cannot_see_is_refused(check, monkeypatch):
    real = storage.try_saving
    monkeypatch.setattr(storage, "try_saving", lambda *each: real(*each)._replace(unseen_by=["node-2"]))
    with pytest.raises(UserError, match=r"node-2 cannot see .*all nodes share"):
        check()


def test_a_slurm_that_does_not_schedule_memory_sets_no_limit(check, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1")
    assert "\nReady " in check()


def test_limits_come_from_slurm_and_from_every_cgroup_above(tmp_path):
    env = {"SLURM_MEM_PER_NODE": "0", "SLURM_MEM_PER_CPU": "512", "SLURM_CPUS_ON_NODE": "6", "SLURM_MEM_PER_GPU": "9"}
    assert list(limits.slurm_limits(env)) == [(3 << 30, "Slurm's --mem-per-cpu")]
    files = {"job/step/memory.max": "max", "job/memory.max": "5", "memory/memory.limit_in_bytes": "7"}
    files |= {"other/memory.max": "1", "own": "4:cpu:/other\n3:memory:/outside/the/container\n0::/job/step"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert [limit for limit, _ in limits.cgroup_limits(tmp_path / "own", tmp_path)] == [7, 5]


def test_the_largest_micro_batch_is_set_by_the_tightest_pool():
    pools = [memory.Pool("node", 500, 1, 10_000, "free memory"), memory.Pool("GPU", 1400, 10, 1000, "its memory")]
    too_large = memory.Memory(80, [500], [1400], pools)
    assert too_large.largest == 30
    with pytest.raises(UserError, match=r"on GPU.*--micro-batch-size 30"):
        too_large.require_fit()
    with pytest.raises(UserError, match="more memory"):
        dataclasses.replace(too_large, samples=8).require_fit()


INTERVAL = st.none() | st.integers(1, 30)


@given(st.integers(0, 50), st.integers(1, 100), st.integers(1, 30), INTERVAL, INTERVAL)
def test_evaluations_and_saves_are_counted_as_the_loop_would(first, steps, eval_every, checkpoint_every, keep_every):
    last = first + steps
    settings = OutputSettings(eval_every=eval_every, checkpoint_every=checkpoint_every, keep_every=keep_every)
    schedule = Schedule(settings, first, last, finishes=True, evaluates_first=False)

    def count(*intervals):
        falls = (any(each and step % each == 0 for each in intervals) for step in range(first + 1, last))
        return sum(falls) + 1

    assert schedule.evaluations == count(eval_every)
    assert schedule.saves(0.01) == count(eval_every, checkpoint_every, keep_every)
    assert schedule.saves(3600) >= steps


def test_the_ends_of_phases_are_counted_as_the_run_keeps_them(small, tmp_path):
    (config := tmp_path / "phases.yaml").write_text("phases: [" + "{max_steps: 2}, " * 6 + "]")
    flags = [*small, "--config", config, "--keep-every", 4, "--keep-last", 1, "--output-dir", tmp_path / "run"]
    schedule = Schedule.of(job_of(*flags))
    cli(*flags)
    kept = len(list(tmp_path.glob("run/checkpoints/*")))
    assert schedule.saves(0.01) == kept == 6
    assert schedule.disk_bytes(0.01, 1e9, replaceable=0) / 1e9 == pytest.approx(kept + 1 / 3, abs=0.01)  # and the model


@pytest.mark.long
def test_after_it_a_hub_model_trains_with_no_network(tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rn", "true"], check=False).returncode:
        pytest.skip("needs network namespaces")
    flags = ["--init-from", hub_model("google/bert_uncased_L-2_H-128_A-2"), "--max-steps", 2, "--eval-samples", 4]
    flags += ["--global-batch-size", 2, "--device", "cpu", "--output-dir", tmp_path / "run"]
    env = {"HF_HOME": str(tmp_path / "hub"), "PRETRAIN_CACHE_DIR": str(tmp_path / "cache")}
    offline = ["unshare", "-rn", sys.executable, "-m", "pretrain", *flags]
    assert "bert_uncased" in finish(start(offline, env | {"HF_HUB_OFFLINE": "1"}), code=2)
    launch("-m", "pretrain", "check", *flags, env=env)
    finish(start(offline, env | {"HF_HUB_OFFLINE": "1"}))
    assert Path(tmp_path, "run", "model", "model.safetensors").exists()


@pytest.mark.long
@pytest.mark.parametrize("model", ["mini", "base"])
def test_the_memory_that_it_predicts_is_within_a_fifth(model):
    row = finish(start([sys.executable, ROOT / "benchmarks" / "check.py", model]), timeout=850).splitlines()[-1]
    assert abs(int(re.findall(r"([+-]\d+)%", row)[1])) < 20
