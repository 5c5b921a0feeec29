"""A session's weights, moments and counters, as the flat and the nested format both need them."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pretrain.compat._errors import warn
from pretrain.compat._training.session import Session
from pretrain.errors import UserError

VERSION = 1
OURS = "pretrain"  # the key of what ORTTrainer did not save: loss scale, counters, an unfinished window
MOMENTS = ("Moment_1", "Moment_2")
SHARED = "shared_optimizer_state"  # the entry of the optimizer's state that belongs to no weight
Tensors = dict[str, Tensor]


class Contents(NamedTuple):
    weights: Tensors
    moments: list[Tensors]
    updates: int | None  # how many the optimizer has applied
    unknown: Collection[str]  # keys that match nothing


def applied_updates(counters: list[Any]) -> int | None:
    """The optimizer's stored counters hold the number of its next update."""
    return max(0, *(int(torch.as_tensor(counter).max()) - 1 for counter in counters)) if counters else None


def is_zero(session: Session) -> bool:
    return session.options.distributed.deepspeed_zero_optimization.stage == 1


def owned_spans(session: Session) -> dict[str, slice]:
    """The elements of each flattened trainable weight that belong in this rank's state.

    ZeRO's files cut the weights, sorted by name and padded, into equal runs. The trainer shards them
    differently, which is why all ranks must save and load together.
    """
    sizes = {name: weight.numel() for name, weight in sorted(session.network.trainable.items())}
    if not session.trainer.buffers.sharded:
        return {name: slice(0, size) for name, size in sizes.items()}
    length = 32 * (sum(sizes.values()) // (32 * session.trainer.size) + 1)
    spans, start = {}, session.trainer.rank * length
    for name, size in sizes.items():
        if max(start, 0) < min(start + length, size):
            spans[name] = slice(max(start, 0), min(start + length, size))
        start -= size
    return spans


def cut(tensor: Tensor, span: slice) -> Tensor:
    """A copy: the tensor in its shape if `span` is all of it, else a one-dimensional piece."""
    return (tensor if span.stop - span.start == tensor.numel() else tensor.flatten()[span]).clone()


def weights_of(session: Session, *, aliases: bool = False) -> Tensors:
    weights = {name: weight.detach().to("cpu", copy=True) for name, weight in session.network.weights.items()}
    return weights | {alias: weights[name] for alias, name in session.network.aliases.items() if aliases}


def optimizer_keys(session: Session) -> dict[str, tuple[str, ...]]:
    """The keys that this rank's optimizer state has under each weight's name, and under `SHARED`."""
    match session.info.optimizer_config.name:
        case "AdamOptimizer":
            return dict.fromkeys(owned_spans(session), (*MOMENTS, "Update_Count"))
        case "LambOptimizer":
            return {**dict.fromkeys(owned_spans(session), MOMENTS), SHARED: ("Step",)}
    return {}


def optimizer_state(session: Session) -> dict[str, Tensors]:
    """Collective. The values of `optimizer_keys`: this rank's pieces of the moments, and the next update's number."""
    spans, count = owned_spans(session), torch.tensor([session.trainer.updates + 1])
    moments = dict(zip(MOMENTS, session.trainer.optimizer_state.whole_moments(), strict=False))
    return {
        name: {key: cut(moments[key][name], spans[name]) if key in MOMENTS else count.clone() for key in keys}
        for name, keys in optimizer_keys(session).items()
    }


def extras_of(session: Session) -> dict[str, Any]:
    extras: dict[str, Any] = {"version": VERSION}
    if session.scaler:
        extras["loss_scaler"] = session.scaler.state_dict()
    trainer = session.trainer
    if trainer.micro_batches and trainer.size > 1:
        warn("this state leaves out the gradients of an unfinished accumulation window: save when a window ends")
    elif trainer.micro_batches and trainer.step_scale:
        extras["micro_batches"] = trainer.micro_batches
        extras["gradients"] = trainer.buffers.by_name((trainer.buffers.gradients / trainer.step_scale).cpu())
        extras["window_scale"] = trainer.step_scale
    return extras


def check_version(extras: Mapping[str, Any]) -> None:
    if extras.get("version", VERSION) > VERSION:
        raise UserError(f"this checkpoint has version {extras['version']}: it needs a newer release of pretrain")


def restore(
    session: Session, state: Any, counters: Mapping[str, Any], extras: Mapping[str, Any], read: Callable[[], Contents]
) -> None:
    """What is not given stays as it is, and a state that is refused changes nothing.

    Before the first step, loading the tensors is deferred. Counters and loss scale load at once, for programs to use.
    """
    contents = _checked(session, read()) if session.started else None
    for name in ("step", "optimization_step"):
        if name in counters:
            setattr(session.info, name, int(counters[name]))
    if session.scaler and "loss_scaler" in extras:
        session.scaler.load_state_dict(extras["loss_scaler"])
    if contents:
        _restore_tensors(session, contents, extras)
    else:
        session.pending.append((state, lambda: _restore_tensors(session, _checked(session, read()), extras)))


def _checked(session: Session, contents: Contents) -> Contents:
    """Under ZeRO, a tensor may be whole or this rank's piece."""
    spans = owned_spans(session) if session.trainer.buffers.sharded else {}
    for name, value in (item for tensors in (contents.weights, *contents.moments) for item in tensors.items()):
        shape = session.network.weights[name].shape
        if value.shape != shape and not (name in spans and value.shape == (spans[name].stop - spans[name].start,)):
            raise RuntimeError(f"{name} has shape {list(shape)} in the model, but {list(value.shape)} in the state")
    if contents.unknown:
        examples = ", ".join(sorted(contents.unknown)[:5])
        warn(f"{len(contents.unknown)} of this state's entries match nothing and are not loaded, such as {examples}")
    return contents


def _restore_tensors(session: Session, contents: Contents, extras: Mapping[str, Any]) -> None:
    network, trainer = session.network, session.trainer
    trainable, spans = network.trainable, owned_spans(session)
    weights, moments, updates, _ = contents
    for name in weights.keys() - trainable.keys():
        network.weights[name].detach().copy_(weights[name])
    current = [trainable, *trainer.optimizer_state.whole_moments()]
    merged = [old | new for old, new in zip(current, [weights, *moments], strict=False)]
    if trainer.buffers.sharded:
        merged = [_join(session, tensors, spans) for tensors in merged]
        updates = max((count for count in trainer.group.gather(updates) if count is not None), default=None)
    progress = {**trainer.progress(), "updates": trainer.updates if updates is None else updates}
    trainer.load_state_dict({**progress, "model": merged[0], "moments": merged[1:]})

    if "gradients" in extras and trainer.size == 1 and not session.window_ended:
        for number in range(int(extras["micro_batches"])):
            replay = functools.partial(_add_gradients, trainable, {} if number else extras["gradients"])
            session.accumulate(replay, last=False, loss_scale=float(extras["window_scale"]))


def _add_gradients(trainable: Tensors, gradients: Mapping[str, Any], scale: float) -> Tensor:
    for name, weight in trainable.items():
        if name in gradients and weight.grad is not None:
            weight.grad.add_(torch.as_tensor(gradients[name]).to(weight.device), alpha=scale)
    return next(iter(trainable.values())).new_zeros(())


@torch.no_grad()
def _join(session: Session, tensors: Tensors, spans: Mapping[str, slice]) -> Tensors:
    """Whole tensors from every rank's own piece of them."""
    buffers = session.trainer.buffers
    whole = buffers.by_name(flat := torch.zeros_like(buffers.values))
    for name, span in spans.items():
        value = tensors[name].flatten()
        whole[name].view(-1)[span].copy_(value[span] if len(value) == whole[name].numel() else value)
    for bucket in buffers.buckets:
        buffers.transport.all_reduce(flat[bucket])()
    return buffers.by_name(flat.cpu())
