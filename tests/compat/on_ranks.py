"""A program for several ranks: trains in every arrangement, checks resuming, and leaves its checkpoints."""

import sys
from pathlib import Path

import pytest
import torch

from pretrain.compat import amp, checkpoint, optim, ort_trainer
from pretrain.errors import UserError
from pretrain.parallel import buffers, connect
from tests.compat.programs import Regression, assert_same, legacy_regression, losses, regression

CASES = {  # optimizer, ZeRO stage, mixed precision
    "plain": (optim.AdamConfig, 0, False),
    "adam": (optim.AdamConfig, 1, False),
    "lamb": (optim.LambConfig, 1, True),
}


def make(case, accumulation, seed=0, **ranks):
    config, stage, mixed = CASES[case]
    return regression(
        config(lr=0.05, lambda_coef=0.1),
        seed=seed,
        device={"id": "cpu"},
        batch={"gradient_accumulation_steps": accumulation},
        mixed_precision={"enabled": mixed, "loss_scaler": amp.DynamicLossScaler(True, 64) if mixed else None},
        distributed={"deepspeed_zero_optimization": {"stage": stage if ranks else 0}, **ranks},
    )


def main(folder):
    buffers.BUCKET_ELEMENTS = 128  # several buckets, as a large model has
    group = connect()
    ranks = {"world_rank": group.rank, "world_size": group.size}
    mine, later = range(group.rank, 6 * group.size, group.size), range(100 + group.rank, 104 + group.rank)
    with pytest.raises(UserError, match="is rank 1 of"):
        losses(make("plain", 2, world_rank=0, world_size=group.size), mine)

    for case in CASES:
        trainer = make(case, 2, **ranks)
        losses(trainer, mine)
        trainer.save_checkpoint(folder / f"{case}.{group.rank}.ortcp", {"epoch": 1})
        if group.rank == 0 or case != "plain":
            checkpoint.experimental_save_checkpoint(trainer, folder, case)
        group.barrier()
        resumed = [make(case, 2, seed=1, **ranks) for _ in range(3)]
        resumed[0].load_state_dict(trainer.state_dict())
        resumed[1].load_checkpoint(*folder.glob(f"{case}.{0 if case == 'plain' else '*'}.ortcp"))
        checkpoint.experimental_load_checkpoint(resumed[2], folder, case)
        expected = losses(trainer, later)
        for other in resumed:
            assert losses(other, later) == expected
            assert_same(other.state_dict(), trainer.state_dict())

    # One rank's overflow is every rank's.
    old = legacy_regression(use_mixed_precision=True, deepspeed_zero_stage=1, **ranks)
    x, y = Regression.batch(0)
    assert not old.train_step(x, y * 1e9 if group.rank == 1 else y, 0.1, torch.tensor([8.0]))[2]
    assert old.train_step(x, y, 0.1, torch.tensor([8.0]))[2]
    ort_trainer.save_checkpoint(old, folder, "old")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
