"""Trainer checks that every rank runs. `python -m tests.trainer.scenarios` runs them under a launcher."""

import itertools

import pytest
import torch

from pretrain import Trainer, optim
from pretrain.commands.check.ranks import wrong_collectives
from pretrain.model import Ops
from pretrain.model.families.bert.config import BertConfig
from pretrain.model.families.bert.model import Bert
from pretrain.model.init.weight_init import init_as_published
from pretrain.parallel import Group, buffers, connect
from pretrain.parallel.backends import mpi_transport
from tests.helpers import SMALL_MODEL, masked_lm_engine, random_batch, weigh

WORDS = 90
SCHEDULE = optim.WarmupSchedule("linear", 1e-2, 10, 2)


def bert_trainer(group, precision="fp16", dropout=0.1, ops=None, device="cpu", **options):
    model = Bert(BertConfig(vocab_size=WORDS, **SMALL_MODEL).with_dropout(dropout))
    init_as_published(model, seed=group.rank)  # the trainer must give every rank the first one's weights
    engine = masked_lm_engine(model.to(device), precision, ops)
    return Trainer(model, engine, precision=precision, reduction="sum", group=group, **options)


def step(trainer, accumulation, **given):
    seeds = ((trainer.steps, trainer.rank, number) for number in range(accumulation))
    return trainer.step(weigh([random_batch([11, 6], WORDS, seed) for seed in seeds], trainer.group), **given)


def internal_equals_external(group, post_accumulation, accumulation, own_schedule, own_scaler, device="cpu"):
    """The caller's own learning rate and loss scale give what the trainer's do, through real overflows."""
    options = {"allreduce_post_accumulation": post_accumulation, "device": device}
    scalers = [optim.DynamicLossScaler(2.0**21, window=2) for _ in range(3)]
    inside = bert_trainer(group, schedule=SCHEDULE, loss_scaler=scalers[0], **options)
    outside = bert_trainer(
        group, schedule=None if own_schedule else SCHEDULE, loss_scaler=None if own_scaler else scalers[1], **options
    )
    skipped, scale, quiet = [], 2.0**21, 0
    for _ in range(10):
        given = {"learning_rate": SCHEDULE(skipped.count(False))} if own_schedule else {}
        result = step(outside, accumulation, **given, **({"loss_scale": scale} if own_scaler else {}))
        expected = step(inside, accumulation)
        assert (result.loss, result.loss_scale, result.learning_rate) == (expected.loss, scale, expected.learning_rate)
        skipped.append(result.skipped)
        scale, quiet = (scale / 2, 0) if result.skipped else (scale * 2, 0) if quiet else (scale, 1)
    assert 0 < sum(skipped) < 8
    assert torch.equal(inside.buffers.values, outside.buffers.values)


def an_overflow_on_one_rank_skips_the_update_on_all(group, device="cpu", **options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 50), torch.nn.Linear(50, 1)).to(device)
    scaler = optim.DynamicLossScaler(1024)
    trainer = Trainer(model, lambda m, x: m(x).mean(), schedule=SCHEDULE, loss_scaler=scaler, group=group, **options)
    usual = torch.ones(3, 4, device=device)
    assert not any(trainer.step([usual]).skipped for _ in range(3))
    before = trainer.state_dict()
    # The forward pass fits in fp16, but this rank's scaled weight gradient does not.
    result = trainer.step([usual * (5000 if group.rank == group.size - 1 else 1)])
    after = trainer.state_dict()
    assert result.skipped and abs(result.loss) < 1e4 and scaler.loss_scale == 512
    assert (after["steps"], after["updates"]) == (4, 3)
    torch.testing.assert_close([after["model"], after["moments"]], [before["model"], before["moments"]], atol=0, rtol=0)
    following = trainer.step([usual])
    assert not following.skipped and following.learning_rate == result.learning_rate == SCHEDULE(3)


def ranks_only_split_the_work(group, optimizer, tolerance=1e-4, precision="fp32", ops=None, steps=4, **options):
    """Against one process that takes every rank's micro-batches. The last rank has fewer than the others.

    `tolerance` is a share of the moments, and of how far the weights have moved.
    """
    common = {"precision": precision, "dropout": 0, "ops": ops or Ops(), "optimizer": optimizer}
    together, alone = bert_trainer(group, **common, **options), bert_trainer(Group(), **common)
    first = together.state_dict()["model"]
    for number in range(steps):
        batches = [random_batch([9, 14], WORDS, (number, each)) for each in range(2 * group.size - 2 + number % 2)]
        weighted = weigh(batches, Group())
        result = together.step([*weighted, None, None][2 * group.rank : 2 * group.rank + 2])
        expected = alone.step(weighted)
        assert (result.loss, result.grad_norm) == pytest.approx((expected.loss, expected.grad_norm), rel=tolerance)
    ours, theirs = together.state_dict(), alone.state_dict()
    moved = ({name: state["model"][name] - first[name] for name in first} for state in (ours, theirs))
    for one, other in [*zip(ours["moments"], theirs["moments"], strict=True), tuple(moved)]:
        one, other = (torch.cat([each.flatten() for each in tensors.values()]) for tensors in (one, other))
        assert (one - other).norm() < tolerance * other.norm(), f"{(one - other).norm() / other.norm():.2g}"
    assert len({tuple(each) for each in group.gather(together.buffers.checksum())}) == 1
    share = len(together.optimizer_state.moments[0]) / len(together.buffers.values)
    assert share == (1 / group.size if options.get("zero") else 1)


def buckets_leave_during_the_backward_pass(trainer):
    events, group = [], trainer.group
    transport, all_reduce = trainer.buffers.transport, trainer.buffers.transport.all_reduce
    transport.all_reduce = lambda tensor: (events.append("bucket"), all_reduce(tensor))[1]
    trainer.model.bert.embeddings.LayerNorm.weight.register_hook(lambda _: events.append("embeddings"))
    trainer.step(weigh([random_batch([11, 6], WORDS, rate=0.9)] * 2, group))
    assert events[0] == "embeddings" and events.count("bucket") == len(trainer.buffers.buckets)
    assert (events[1] == "bucket") == transport.overlaps


if __name__ == "__main__":
    group = connect()
    for post_accumulation, accumulation in itertools.product([True, False], [1, 8]):
        internal_equals_external(group, post_accumulation, accumulation, own_schedule=True, own_scaler=True)
    buffers.BUCKET_ELEMENTS = 5000  # several buckets, which cut through tensors
    mpi_transport._PIECE = 2100  # and several messages for each
    for zero, post_accumulation in itertools.product([False, True], repeat=2):
        options = {"zero": zero, "allreduce_post_accumulation": post_accumulation}
        an_overflow_on_one_rank_skips_the_update_on_all(group, **options)
        for optimizer in (kind(1e-2, epsilon=1e-4) for kind in (optim.Adam, optim.Lamb, optim.StableAdamW)):
            ranks_only_split_the_work(group, optimizer, **options)
    ranks_only_split_the_work(group, optim.Adam(1e-3, epsilon=1e-3), 2e-3, "fp16", allreduce_16_bit=True, zero=True)
    ranks_only_split_the_work(group, optim.Adam(1e-3, epsilon=1e-3), 2e-2, "bf16", allreduce_16_bit=True)
    buckets_leave_during_the_backward_pass(bert_trainer(group, "fp32"))
    group.crowded, mpi_transport._PIECE = False, 100  # pairwise trades, also where the ranks outnumber the cores
    cpu = torch.device("cpu")
    assert not wrong_collectives(group.transport(cpu), group, cpu)
    group.on_root(lambda: print("all scenarios passed"))
    group.close()
