"""16-bit gradients at the batch sizes and the counts of ranks that large jobs have."""

from types import SimpleNamespace

import pytest
import torch

from pretrain.parallel import Group
from pretrain.parallel.reducer import Reducer, sums_well_in
from tests.helpers import job_of


def gradient(job, batches, times=1):
    """Of a step in which this rank has `batches`, and all ranks together have so many `times` as much."""
    found, total = {}, Group().sum

    def keep(_state, update):
        found.update({name: each.grad / update.divisor for name, each in job.trainer.buffers.parameters.items()})
        job.trainer.buffers.gradients.zero_()

    job.trainer.optimizer = SimpleNamespace(step=keep)
    job.group.sum = lambda numbers: [each * times for each in numbers] if len(numbers) == 2 else total(numbers)
    assert not job.trainer.step(job.weigh(batches)).skipped
    return found


def large_job(*flags):
    return job_of("--device=cpu", "--dropout=0", "--vocab-size=2000", *flags)


@pytest.mark.parametrize("start", ["bert", "neighbours"])
def test_one_sequence_of_a_batch_of_32768_x_512_keeps_its_fp16_gradient(start):
    flags = ["--model=small", "--max-seq-length=512", "--global-batch-size=1", f"--weight-init={start}"]
    exact, narrow = (gradient(job, job.batches(0), 32768) for job in (large_job(*flags, "--fp32"), large_job(*flags)))
    gaps = {name: float((narrow[name] - exact[name]).norm() / exact[name].norm()) for name in exact}
    worst = max((gap, name) for name, gap in gaps.items() if not name.endswith("key.bias"))  # which has no gradient
    print(worst)
    assert worst[0] < 0.005, worst


def test_the_wire_holds_the_gradient_at_the_plain_loss_scale_whatever_the_batch():
    job, sent = large_job("--global-batch-size=2"), []
    job.trainer.buffers.transport.all_reduce = lambda tensor: (sent.append(tensor.clone()), lambda: None)[1]
    job.group.size = 2
    job.trainer._reducer = Reducer(job.trainer.buffers, torch.float16)  # one rank has no wire
    found = gradient(job, job.data.batches(0, 2, 0, 1, 1), 30_000)
    norm = torch.cat([each.flatten() for each in found.values()]).norm().item()
    assert sent[0].dtype == torch.float16 and torch.cat(sent).float().norm().item() == pytest.approx(65536 * norm, 1e-4)


@pytest.fixture(scope="module")
def gradients_of_ranks():
    """[1024, some elements]: each rank has a sample of its own, and the sum is the step's gradient."""
    job, rows = large_job("--config=classic", "--fp32", "--global-batch-size=1", "--max-seq-length=32"), []
    for rank in range(1024):
        rows.append(torch.cat([each.flatten()[::37] for each in gradient(job, job.batches(rank), 1024).values()]))
    return torch.stack(rows)


@pytest.mark.parametrize(
    ("dtype", "scale", "ranks"),
    [*((torch.float16, 65536, n) for n in (8, 256, 1024)), *((torch.bfloat16, 1, n) for n in (8, 32, 1024))],
)
def test_the_default_wire_keeps_a_ring_within_half_a_percent(gradients_of_ranks, dtype, scale, ranks):
    def error(wire):
        parts, running = gradients_of_ranks.unflatten(0, (ranks, -1)).sum(1) * scale, 0
        for part in parts:
            running = (running + part.to(wire).float()).to(wire).float()
        return float((running - parts.double().sum(0)).norm() / parts.double().sum(0).norm())

    print(f"{dtype} over {ranks} ranks: {error(dtype):.2%}")
    assert sums_well_in(dtype, ranks) == (error(dtype) < 0.005) and error(torch.float32) < 1e-5
