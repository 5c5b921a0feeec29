"""The flat state of the legacy API, and its `.ort.pt` files."""

import os
import re
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pretrain.compat._errors import require, warn
from pretrain.compat._files import read_torch
from pretrain.compat._states import common
from pretrain.compat._states.common import MOMENTS, OURS, Tensors
from pretrain.compat._training.session import Session
from pretrain.store.files import new_file

Folder = str | os.PathLike[str]
_KEY = re.compile(r"(?:(?P<kind>Moment_[12]|Update_Count)_)?(?P<weight>.+?)(?P<half>_fp16)?(?P<view>_view_\d+)?")


def capture(session: Session, with_optimizer: bool) -> Tensors:
    if not session.started:
        return session.state_before_start()  # type: ignore[no-any-return]
    weights = common.weights_of(session, aliases=not with_optimizer)
    if not with_optimizer:
        return _with_extras(weights, {"version": common.VERSION})

    state, entries = dict(weights), common.optimizer_state(session)
    if session.options.mixed_precision.enabled:
        state |= {f"{name}_fp16": weights[name].half() for name in session.network.trainable}
    for name, span in common.owned_spans(session).items():
        piece = name if span.stop - span.start == weights[name].numel() else f"{name}_view_{int(span.start > 0)}"
        state |= {f"{key}_{piece}": value for key, value in entries.get(name, {}).items()}
    state |= entries.get(common.SHARED, {})
    counters = {"step": session.info.step, "optimization_step": session.info.optimization_step}
    return _with_extras(state, {**common.extras_of(session), **counters})


def load(session: Session, state: Mapping[str, Tensor], strict: bool) -> None:
    extras = _extras(state)
    common.check_version(extras)
    updates = common.applied_updates([state[key] for key in state if key == "Step" or key.startswith("Update_Count_")])
    counters = dict(extras)
    if updates is not None and "step" not in counters:  # ONNX Runtime kept no counter but the optimizer's
        counters = {"optimization_step": updates, "step": updates * session.options.batch.gradient_accumulation_steps}
    if session.keeps_schedule:
        counters.pop("optimization_step", None)
    common.restore(session, state, counters, extras, lambda: _contents(session, state, strict, updates))


def save_checkpoint(
    session: Session, folder: Folder, prefix: str, entries: Mapping[str, Any] | None, with_optimizer: bool
) -> None:
    require(os.path.isdir(folder), f"the checkpoint directory {folder} does not exist")
    path = _own_path(session, folder, prefix)
    if path.exists():
        warn(f"{path} already exists, overwriting")
    content = {**(entries or {}), "model": capture(session, with_optimizer)}
    with new_file(path) as temporary:
        torch.save(content, temporary)


def load_checkpoint(session: Session, folder: Folder, prefix: str, strict: bool) -> dict[str, Any]:
    require(os.path.isdir(folder), f"the checkpoint directory {folder} does not exist")
    own = _own_path(session, folder, prefix)
    contents = [_read(path) for path in ([own] if own.exists() else _find(Path(folder), prefix))]
    states = [content.pop("model") for content in contents]
    load(session, states[0] if len(states) == 1 else merge(states), strict)
    return {key: value for content in contents for key, value in content.items()}


def merge(shards: Sequence[Mapping[str, Tensor]]) -> Tensors:
    """`shards` are in rank order, which alone orders the pieces: the number after `_view_` is local to a rank."""
    merged: Tensors = {}
    pieces: dict[str, list[Tensor]] = {}
    for shard in shards:
        for key, value in shard.items():
            whole = re.sub(r"_view_\d+$", "", key)
            if whole != key and not key.startswith("Update_Count_"):
                pieces.setdefault(whole, []).append(value.flatten())
            else:
                first = merged.setdefault(whole, value)
                agree = first.shape == value.shape and first.allclose(value, 0, 0, equal_nan=True)
                require(agree, f"the shards differ in {whole}: they are not from one step of one run")
    for key, parts in pieces.items():
        weight = _parse(key)["weight"]
        like = merged.get(f"{weight}_fp16", merged.get(weight))
        joined = torch.cat(parts)
        require(like is not None and like.numel() == len(joined), f"the shards' pieces of {key} do not make it whole")
        merged[key] = joined.view_as(like)  # type: ignore[arg-type]
    return _with_extras(merged, _extras(shards[0]))


def _parse(key: str) -> re.Match[str]:
    match = _KEY.fullmatch(key)
    assert match, "a state's keys are not empty"
    return match


def _contents(session: Session, state: Mapping[str, Tensor], strict: bool, updates: int | None) -> common.Contents:
    network = session.network
    trainable, found, unknown = network.trainable, dict[str | None, Tensors](), []
    for key, value in state.items():
        match = _parse(key)
        name, kind, view, half = match["weight"], match["kind"], match["view"], match["half"]
        if key in network.weights:
            name, kind, view, half = key, None, None, None
        name = network.aliases.get(name, name)
        if name not in (trainable if kind else network.weights):
            unknown += [key] if key != "Step" else []
        elif view and not session.trainer.buffers.sharded:
            raise RuntimeError(f"{key} is a piece of a ZeRO shard: give load_checkpoint a folder with all the shards")
        elif half or (match["weight"] in network.aliases and name in state):
            found.setdefault(kind, {}).setdefault(name, value.detach())  # a copy; the original wins
        else:
            found.setdefault(kind, {})[name] = value.detach()
    if strict and unknown:
        raise RuntimeError(f"Checkpoint tensor: {unknown[0]} is not present in the model.")
    return common.Contents(found.get(None, {}), [found.get(kind, {}) for kind in MOMENTS], updates, unknown)


def _with_extras(tensors: Tensors, extras: Mapping[str, Any]) -> Tensors:
    """As in torch's own state dicts, `_metadata` survives `torch.save` and adds no key that other readers would see."""
    state = OrderedDict(tensors)
    state._metadata = {OURS: extras}  # type: ignore[attr-defined]
    return state


def _extras(state: Mapping[str, Tensor]) -> Mapping[str, Any]:
    extras: Mapping[str, Any] = getattr(state, "_metadata", {}).get(OURS, {})
    return extras


def _own_path(session: Session, folder: Folder, prefix: str) -> Path:
    ranks = session.options.distributed
    shard = f".ZeRO.{ranks.world_rank}.{ranks.world_size - 1}" if common.is_zero(session) else ""
    return Path(folder, f"{prefix}{shard}.ort.pt")


def _find(folder: Path, prefix: str) -> list[Path]:
    """The one file of this prefix, or all its shards in rank order."""
    if (whole := folder / f"{prefix}.ort.pt").exists():
        return [whole]
    pattern = re.compile(re.escape(whole.name.removesuffix(".ort.pt")) + r"\.ZeRO\.\d+\.(\d+)\.ort\.pt")
    highest = {int(match[1]) for path in whole.parent.iterdir() if (match := pattern.fullmatch(path.name))}
    require(highest, f"No checkpoint found with prefix '{prefix}' at '{folder}'")
    require(len(highest) == 1, f"{folder} holds shards of '{prefix}' from runs with different numbers of ranks")
    (last,) = highest
    paths = [folder / f"{prefix}.ZeRO.{rank}.{last}.ort.pt" for rank in range(last + 1)]
    missing = [path.name for path in paths if not path.exists()]
    require(not missing, f"{folder} lacks the ZeRO shard {', '.join(missing)}")
    return paths


def _read(path: Path) -> dict[str, Any]:
    content = read_torch(path)
    require(isinstance(content.get("model"), Mapping), f"{path} has no 'model' entry, so it is not a checkpoint")
    return content
