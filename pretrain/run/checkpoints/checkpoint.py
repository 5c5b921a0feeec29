"""One checkpoint: a `transformers` folder, with the optimizer's moments and a record of the run beside it."""

import hashlib
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from safetensors.torch import load_file, save_file
from torch import Tensor

from pretrain.data import Tokenizer
from pretrain.errors import UserError
from pretrain.model import ModelConfig
from pretrain.model.io.huggingface import read_weights, save_tokenizer, write_stock
from pretrain.run.state import VERSION, RunState
from pretrain.store.files import finite, publish_folder, write_json

RECORD = "checkpoint.json"
_MOMENTS = "optimizer.safetensors"


class Damaged(UserError):
    """A checkpoint is not as it was written."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: RunState
    files: frozenset[str]  # that the run wrote

    @classmethod
    def open(cls, path: Path, *, verify: bool) -> "Checkpoint":
        """`verify` reads every file. The record itself is always checked."""
        record = _read_record(path)
        for name, expected in record["files"].items() if verify else ():
            if not (path / name).is_file() or _file_digest(path / name) != expected:
                raise Damaged(f"{path / name} does not match its checksum")
        return cls(path, RunState.model_validate(record), frozenset([RECORD, *record["files"]]))

    @property
    def step(self) -> int:
        return self.state.step

    def note_eval_loss(self, loss: float) -> None:
        record = _read_record(self.path) | {"eval_loss": loss}
        write_json(self.path / RECORD, {**record, "checksum": _digest(record)})

    def trainer_state(self, config: ModelConfig) -> dict[str, Any]:
        """For `Trainer.load_state_dict`. The tensors are mapped, so a rank reads only the moments that it owns."""
        moments: dict[str, dict[str, Tensor]] = {}
        for key, tensor in load_file(self.path / _MOMENTS).items():
            moment, name = key.split("/", 1)
            moments.setdefault(moment, {})[name] = tensor
        weights = read_weights(self.path, config)
        return {**self.state.trainer, "model": weights, "moments": [moments[key] for key in sorted(moments)]}


def write_checkpoint(
    path: Path,
    state: RunState,
    config: ModelConfig,
    tokenizer: Tokenizer,
    weights: Mapping[str, Tensor],
    moments: list[dict[str, Tensor]],
) -> None:
    """The folder gets its name only when it is whole and on the disk."""
    temporary = path.with_name(f".{path.name}.tmp")
    shutil.rmtree(temporary, ignore_errors=True)
    try:
        temporary.mkdir(parents=True)
        write_stock(temporary, config, weights)
        save_tokenizer(tokenizer, config, temporary)
        named = {f"moment{i}/{name}": tensor for i, each in enumerate(moments, 1) for name, tensor in each.items()}
        save_file(named, temporary / _MOMENTS)
        files = {file.name: _file_digest(file) for file in sorted(temporary.iterdir())}
        whole = finite(state.stored()) | {"files": files}
        (temporary / RECORD).write_text(json.dumps({**whole, "checksum": _digest(whole)}, indent=2) + "\n")
        publish_folder(temporary, path)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _read_record(path: Path) -> dict[str, Any]:
    try:
        record = dict(json.loads((path / RECORD).read_bytes()))
        checksum = record.pop("checksum")
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, KeyError, RecursionError):
        raise Damaged(f"{path / RECORD} is missing or unreadable") from None
    if checksum != _digest(record):
        raise Damaged(f"{path / RECORD} does not match its checksum")
    if record["version"] > VERSION:
        raise UserError(f"{path} has format version {record['version']}: it needs a newer release of pretrain")
    return record


def _digest(record: Mapping[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(record, sort_keys=True).encode())


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
