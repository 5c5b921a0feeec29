"""What saving `base` costs training, and what --zero saves: `[mpirun -np N] python -m benchmarks.checkpoint`."""

import statistics
import tempfile
import time
from pathlib import Path

import psutil
import torch

from pretrain import Trainer
from pretrain.config.request import Request
from pretrain.model import build_model, named_config
from pretrain.parallel import Group, connect
from pretrain.run.checkpoints.writer import CheckpointWriter
from pretrain.run.setup import build_job
from pretrain.store.run_folder import RunFolder


def optimizer_memory(group: Group) -> None:
    """The growth of resident memory as a trainer is made, less its gradients, which are as large as the weights."""
    for zero in (False, True):
        model = build_model(named_config("base"))
        weights = sum(parameter.detach().zero_().nbytes for parameter in model.parameters())
        before = psutil.Process().memory_info().rss
        trainer = Trainer(model, lambda *_: torch.zeros(()), zero=zero, group=group)
        state = sum(moment.nbytes for moment in trainer.optimizer_state.moments)
        grown = max(group.gather(psutil.Process().memory_info().rss - before - weights))
        if group.rank == 0:
            print(f"{group.size} ranks, zero={zero}: moments {state >> 20} MB a rank, resident {grown >> 20} MB")
        del trainer, model


def time_of_saving(group: Group, folder: Path) -> None:
    shape = folder / "config.json"
    shape.write_text(named_config("base").model_dump_json())
    job = build_job(
        Request.of({"model": str(shape), "global_batch_size": 2, "vocab_size": 2000, "precision": "fp32"}, "classic"),
        group,
    )
    saver = CheckpointWriter(job, RunFolder(folder))
    state = [job.trainer.buffers.values, *job.trainer.optimizer_state.moments]
    copies = [torch.zeros_like(tensor, device="cpu") for tensor in state]
    times: dict[str, list[float]] = {}

    def timed(name: str, work: object) -> None:
        started = time.perf_counter()
        work()
        times.setdefault(name, []).append(time.perf_counter() - started)

    def steps() -> None:
        for _ in range(3):
            job.trainer.step(job.weigh(job.batches(0)))

    steps()
    for _ in range(3):
        timed("3 steps", steps)
        timed("copying the state in memory", lambda: torch._foreach_copy_(copies, state))
        timed("the call that saves", lambda: saver.save(job.record()))
        timed("3 steps while it is written", steps)
        timed("the rest of the write", saver.wait)
    print(f"state: {sum(tensor.nbytes for tensor in state) / 2**20:.0f} MB, {torch.get_num_threads()} threads")
    for name, each in times.items():
        print(f"{name:30}{statistics.median(each):7.3f} s")


if __name__ == "__main__":
    ranks = connect()
    optimizer_memory(ranks)
    if ranks.size == 1:
        with tempfile.TemporaryDirectory() as scratch:
            time_of_saving(ranks, Path(scratch))
    ranks.close()
