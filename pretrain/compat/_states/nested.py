"""The nested state of the experimental API, which is also the tree in its HDF5 files."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from pretrain.compat._errors import Refused, require, warn
from pretrain.compat._files import PathOrStream, read_hdf5
from pretrain.compat._states import common
from pretrain.compat._states.common import MOMENTS, OURS
from pretrain.compat._training.session import Session

Tree = dict[str, Any]
_SECTIONS = ("model", "optimizer", "train_step_info")


def capture(session: Session) -> Tree:
    info, ranks, mixed = session.info, session.options.distributed, session.options.mixed_precision.enabled
    weights, spans = common.weights_of(session), common.owned_spans(session)
    split = {
        weight: {"original_dim": list(weights[weight].shape), "megatron_row_partition": -1}
        for weight, span in spans.items()
        if span.stop - span.start < weights[weight].numel()
    }
    if mixed and session.trainer.buffers.sharded:
        owned = {weight: common.cut(weights[weight], span) for weight, span in spans.items()}
        weights = {weight: value for weight, value in weights.items() if weight not in session.trainer.buffers.spans}
        weights |= owned

    state: Tree = {
        "model": {"full_precision": weights},
        "optimizer": common.optimizer_state(session),
        "trainer_options": {
            "mixed_precision": mixed,
            "zero_stage": ranks.deepspeed_zero_optimization.stage,
            "world_rank": ranks.world_rank,
            "world_size": ranks.world_size,
            "optimizer_name": info.optimizer_config.name,
            "data_parallel_size": ranks.data_parallel_size,
            "horizontal_parallel_size": 1,
        },
        "train_step_info": {"optimization_step": info.optimization_step, "step": info.step},
    }
    if common.is_zero(session):
        state["partition_info"] = split
    if len(extras := common.extras_of(session)) > 1:
        state[OURS] = extras
    return tree_map_only(torch.Tensor, torch.Tensor.numpy, state)  # type: ignore[no-any-return]


def load(session: Session, state: Mapping[str, Any], strict: bool) -> None:
    stored, ranks, extras = state.get("trainer_options", {}), session.options.distributed, state.get(OURS, {})
    common.check_version(extras)
    if "optimizer" in state and "optimizer_name" in stored:
        ours, theirs = session.info.optimizer_config.name, _text(stored["optimizer_name"])
        require(ours == theirs, f"Optimizer mismatch: expected {ours}, got {theirs}")
    if is_shard(state) and stored["world_size"] > 1:
        place = (int(stored["world_rank"]), int(stored["world_size"]))
        if not common.is_zero(session) or place != (ranks.world_rank, ranks.world_size):
            raise RuntimeError(f"this state is ZeRO shard {place[0]} of {place[1]}: give load_checkpoint all of them")
    for section in _SECTIONS:
        if section not in state:
            warn(f"Missing key: {section} in state_dict")
    common.restore(session, state, state.get("train_step_info", {}), extras, lambda: _contents(session, state, strict))


def weights_of(state: Tree) -> common.Tensors:
    """The weights under all their names. Only our own files record which are tied."""
    weights = {name: torch.tensor(value) for name, value in state["model"]["full_precision"].items()}
    return weights | {alias: weights[_text(name)] for alias, name in state.get(OURS, {}).get("tied", {}).items()}


def is_shard(state: Mapping[str, Any]) -> bool:
    stored = state.get("trainer_options", {})
    if stored.get("horizontal_parallel_size", 1) > 1:
        raise Refused("this checkpoint has horizontal_parallel_size above 1: tensor parallelism is not supported")
    return bool(stored.get("zero_stage", 0) > 0)


def read(paths: Sequence[PathOrStream]) -> Tree:
    """One whole state, from its one file or from all its shards."""
    require(paths, "no checkpoint path is given")
    states = [read_hdf5(path) for path in paths]
    for path, state in zip(paths, states, strict=True):
        common.check_version(state.get(OURS, {}))
        if not state.keys() & {"model", "optimizer", OURS, "user_dict"}:
            raise ValueError(f"{path} is an HDF5 file, but not an ORTTrainer checkpoint")
    if any(map(is_shard, states)):
        return _merge(states)
    require(len(paths) == 1, f"Expected number of files to load: 1, got {len(paths)}")
    return states[0]


def _merge(shards: list[Tree]) -> Tree:
    require(all(map(is_shard, shards)), "some of these checkpoints are ZeRO shards, and some are not")
    shards = sorted(shards, key=lambda shard: shard["trainer_options"]["world_rank"])
    options = shards[0]["trainer_options"]
    for key in ("mixed_precision", "world_size", "zero_stage", "optimizer_name"):
        require(all(shard["trainer_options"][key] == options[key] for shard in shards), f"the shards differ in {key}")
    ranks = [int(shard["trainer_options"]["world_rank"]) for shard in shards]
    require(ranks == list(range(options["world_size"])), f"expected {options['world_size']} shards, got ranks {ranks}")

    shapes: dict[tuple[str, ...], Any] = {}
    for shard in shards:
        for weight, place in shard.get("partition_info", {}).items():
            paths: list[tuple[str, ...]] = [("optimizer", weight, key) for key in MOMENTS]
            paths += [("model", "full_precision", weight)] if options["mixed_precision"] else []
            shapes |= dict.fromkeys(paths, tuple(place["original_dim"]))
    sections = [{key: shard[key] for key in shard.keys() & _SECTIONS} for shard in shards]
    alone = {"world_rank": 0, "world_size": 1, "zero_stage": 0, "data_parallel_size": 1, "horizontal_parallel_size": 1}
    from_first = {key: shards[0][key] for key in ("user_dict", OURS) if key in shards[0]}
    return {"trainer_options": options | alone, **from_first, **_merge_trees(sections, (), shapes)}


def _merge_trees(trees: list[Any], path: tuple[str, ...], shapes: Mapping[tuple[str, ...], Any]) -> Any:
    """`trees` are what the shards hold at `path`. Arrays at a path in `shapes` are joined; all others must agree."""
    if isinstance(trees[0], Mapping):
        keys = dict.fromkeys(key for tree in trees for key in tree)
        return {key: _merge_trees([tree[key] for tree in trees if key in tree], (*path, key), shapes) for key in keys}
    if path in shapes:
        return np.concatenate([piece.ravel() for piece in trees]).reshape(shapes[path])
    agree = all(np.array_equal(trees[0], other, equal_nan=True) for other in trees)
    require(agree, f"the shards differ in {'/'.join(path)}: they are not from one step of one run")
    return trees[0]


def _by_first_name(session: Session, entries: Mapping[str, Any]) -> Tree:
    aliases = session.network.aliases
    return {aliases.get(name, name): entries.get(aliases.get(name, name), value) for name, value in entries.items()}


def _check_keys(session: Session, state: Mapping[str, Any]) -> None:
    def compare(where: str, given: Collection[str], needed: Collection[str], optional: Collection[str] = ()) -> None:
        if missing := sorted(set(needed) - set(given) - set(optional)):
            raise RuntimeError(f"Missing keys: {missing} in state_dict{where}")
        if (extra := sorted(set(given) - set(needed))) and not common.is_zero(session):
            raise RuntimeError(f"Unexpected keys: {extra} in state_dict{where}")

    network = session.network
    if "model" in state:
        compare("[model]", state["model"], ["full_precision"])
        # An export dropped integer buffers that the graph did not read, and a shard lacks other ranks' weights.
        optional = {name for name, weight in network.weights.items() if not weight.is_floating_point()}
        optional |= network.trainable.keys() - common.owned_spans(session).keys()
        weights = _by_first_name(session, state["model"]["full_precision"])
        compare("[model][full_precision]", weights, network.weights, optional)
    if "optimizer" in state:
        given, needed = _by_first_name(session, state["optimizer"]), common.optimizer_keys(session)
        compare("[optimizer]", given, needed)
        for name, keys in needed.items():
            compare(f"[optimizer][{name}]", given[name], keys)


def _contents(session: Session, state: Mapping[str, Any], strict: bool) -> common.Contents:
    if strict:
        _check_keys(session, state)
    network, trainable = session.network, session.network.trainable
    weights = _by_first_name(session, state.get("model", {}).get("full_precision", {}))
    entries = _by_first_name(session, state.get("optimizer", {}))
    moments = [
        {name: _tensor(entry[key]) for name, entry in entries.items() if name in trainable and key in entry}
        for key in MOMENTS
    ]
    counts = [entry[key] for entry in entries.values() for key in ("Update_Count", "Step") if key in entry]
    known = {name: _tensor(value) for name, value in weights.items() if name in network.weights}
    return common.Contents(known, moments, common.applied_updates(counts), weights.keys() - known.keys())


def _tensor(value: Any) -> torch.Tensor:
    return value.detach() if isinstance(value, torch.Tensor) else torch.tensor(value)


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
