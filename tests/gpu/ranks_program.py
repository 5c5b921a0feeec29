"""Several training commands in one launch, since starting eight ranks on GPUs takes longer than a short run does.

python -m tests.gpu.ranks_program JOBS.json takes {name: {"flags": [...], "overflow_at": step, "profile_at": step,
"most_tokens": that fit on the last rank}}, and writes what every rank saw in each job to JOBS.seen.
With `-- FLAG...` it is `python -m pretrain`, with the same buckets.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch

from pretrain import Trainer
from pretrain.cli import dispatch, main
from pretrain.parallel import buffers, connect
from tests.helpers import HAS_GPU

buffers.BUCKET_ELEMENTS = 1 << (19 if HAS_GPU else 12)  # as many buckets as a large model has
group, job, seen = connect(), {}, {}
take_step, update, replay = Trainer.step, Trainer.update, torch.cuda.CUDAGraph.replay


def step_with_faults(trainer, batches, **options):
    step, engine = trainer.steps + 1, trainer.engine

    def backward(batch, scale):
        """Far too many tokens fail once the buckets have left, and a few too many before any has."""
        excess = batch.batch.tokens / job["most_tokens"] if "most_tokens" in job else 0
        if not 1 < excess <= 2:
            losses = type(engine).backward(engine, batch, scale * (1e60 if step == job.get("overflow_at") else 1))
        if excess > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return losses

    if group.rank == group.size - 1:
        engine.backward = backward
    if step == job.get("profile_at") and group.rank == 0:
        job["profile"] = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]).__enter__()
    seen["micro_batches"] = len(batches)
    try:
        return take_step(trainer, batches, **options)
    finally:
        vars(engine).pop("backward", None)


def update_and_note(trainer, **options):
    result = update(trainer, **options)
    seen["skipped"] += [trainer.steps] * result.skipped
    seen["transport"], seen["buckets"] = trainer.buffers.transport.name, len(trainer.buffers.buckets)
    if profile := job.pop("profile", None):
        profile.__exit__(None, None, None)
        with tempfile.TemporaryDirectory() as folder:
            profile.export_chrome_trace(f"{folder}/trace.json")
            events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
        kernels = [event for event in events if event.get("cat") == "kernel"]
        backward_ends = max(each["ts"] for each in kernels if "norm_backward" in each["name"])
        seen["early_buckets"] = sum(each["ts"] < backward_ends for each in kernels if "nccl" in each["name"].lower())
    return result


def replay_and_count(graph):
    seen["replays"] += 1
    replay(graph)


Trainer.step, Trainer.update, torch.cuda.CUDAGraph.replay = step_with_faults, update_and_note, replay_and_count
if sys.argv[1] == "--":
    seen = {"skipped": [], "replays": 0}
    sys.exit(main(sys.argv[2:]))
path, results = Path(sys.argv[1]), {}
for name, job in json.loads(path.read_text()).items():
    seen, started = {"skipped": [], "replays": 0}, time.monotonic()
    assert dispatch(job["flags"], group) == 0
    results[name] = group.gather(seen)
    group.on_root(lambda: print(f"{name} took {time.monotonic() - started:.0f} s", flush=True))  # noqa: B023
group.on_root(lambda: path.with_suffix(".seen").write_text(json.dumps(results)))
group.close()
