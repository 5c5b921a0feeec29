"""The mean of a run's last checkpoints, which takes much of the noise of a high learning rate out of its weights."""

from pathlib import Path

import torch

from pretrain.errors import UserError
from pretrain.model import Encoder
from pretrain.model.io.huggingface import read_stock_config, read_weights
from pretrain.store.checkpoints import Checkpoint, at, path_of, steps_in
from pretrain.store.locate import SavedModel
from pretrain.store.run_folder import RunFolder
from pretrain.units import counted


def last_checkpoints(source: SavedModel, count: int) -> list[Checkpoint]:
    """In order, ending with the one that `source` means. Each is verified."""
    run, last = RunFolder(Path(source.run or "")), source.record["step"] if source.record else 0
    own = [run.model, path_of(run, last)]
    if not source.record or Path(source.location).resolve() not in [path.resolve() for path in own]:
        raise UserError(f"--average-last needs a run with its checkpoints, and {source.location} has none beside it")
    steps = [step for step in steps_in(run) if step <= last]
    if len(steps) < count:
        raise UserError(
            f"--average-last {count}: up to step {last}, {run.path} has only "
            f"{counted(len(steps), 'checkpoint')} ({', '.join(map(str, steps))}). "
            "A run keeps more with --checkpoint-every and --keep-last"
        )
    checkpoints = [at(run, step) for step in steps[-count:]]
    configs = [read_stock_config(str(each.path)).with_dropout(0.0).stock_values() for each in checkpoints]
    for checkpoint, config in reversed(list(zip(checkpoints, configs, strict=True))):
        if differing := [name for name, value in configs[-1].items() if config.get(name) != value]:
            raise UserError(
                f"--average-last {count}: the model of step {checkpoint.step} has another {differing[0]} "
                f"than that of step {steps[-1]}, so average only the checkpoints after it"
            )
    return checkpoints


def load_average(model: Encoder, checkpoints: list[Checkpoint]) -> None:
    stored = [read_weights(each.path, model.config) for each in checkpoints]  # mapped, so one tensor is read at a time
    for name, tensor in model.state_dict().items():
        if name not in stored[-1]:  # a discriminator's checkpoints have no masked-word head
            continue
        total = torch.zeros_like(tensor, dtype=torch.float64)
        for weights in stored:
            total += weights[name]
        tensor.copy_(total / len(stored))
