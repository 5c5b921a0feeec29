"""Merging ZeRO shards, and the legacy flat state for an experimental trainer."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from pretrain.compat._errors import warn
from pretrain.compat._files import PathOrStream
from pretrain.compat._states import flat, nested
from pretrain.compat._states.flat import Folder
from pretrain.compat.orttrainer import ORTTrainer


def aggregate_checkpoints(paths: Sequence[PathOrStream], pytorch_format: bool = True) -> dict[str, Any]:
    """Merge every rank's HDF5 file into the weights as tensors or, without `pytorch_format`, one nested state."""
    state = nested.read(paths)
    if pytorch_format:
        return nested.weights_of(state)
    return state


def experimental_state_dict(ort_trainer: ORTTrainer, include_optimizer_state: bool = True) -> dict[str, Tensor]:
    _deprecated("state_dict")
    return flat.capture(ort_trainer._session, include_optimizer_state)


def experimental_load_state_dict(
    ort_trainer: ORTTrainer, state_dict: Mapping[str, Tensor], strict: bool = False
) -> None:
    _deprecated("load_state_dict")
    flat.load(ort_trainer._session, state_dict, strict)


def experimental_save_checkpoint(
    ort_trainer: ORTTrainer,
    checkpoint_dir: Folder,
    checkpoint_prefix: str = "ORT_checkpoint",
    checkpoint_state_dict: Mapping[str, Any] | None = None,
    include_optimizer_state: bool = True,
) -> None:
    _deprecated("save_checkpoint")
    flat.save_checkpoint(
        ort_trainer._session, checkpoint_dir, checkpoint_prefix, checkpoint_state_dict, include_optimizer_state
    )


def experimental_load_checkpoint(
    ort_trainer: ORTTrainer, checkpoint_dir: Folder, checkpoint_prefix: str = "ORT_checkpoint", strict: bool = False
) -> dict[str, Any]:
    _deprecated("load_checkpoint")
    return flat.load_checkpoint(ort_trainer._session, checkpoint_dir, checkpoint_prefix, strict)


def _deprecated(method: str) -> None:
    warn(f"experimental_{method}() is deprecated: use ORTTrainer.{method}()", DeprecationWarning)
