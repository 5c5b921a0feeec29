"""The ranks and the device that the options ask for, and the options that are not supported."""

import torch

from pretrain.compat._errors import Refused, warn
from pretrain.compat.orttrainer_options import ORTTrainerOptions
from pretrain.errors import UserError
from pretrain.parallel import Group, connect, launcher
from pretrain.parallel.devices import take_device

_RECOMPUTE = ("transformer_layer_recompute", "gelu_recompute", "attn_dropout_recompute")


def recompute_option(options: ORTTrainerOptions) -> str | None:
    return next((f"graph_transformer.{name}" for name in _RECOMPUTE if getattr(options.graph_transformer, name)), None)


def refuse_unsupported(options: ORTTrainerOptions, as_graph: bool) -> None:
    default, ranks = ORTTrainerOptions(), options.distributed
    if ranks.enable_adasum:
        raise Refused("enable_adasum: Adasum is not supported; gradients are averaged over ranks")
    if ranks.horizontal_parallel_size > 1:
        raise Refused("distributed.horizontal_parallel_size: tensor parallelism is not supported")
    for name, value in ranks.pipeline_parallel:
        if value != getattr(default.distributed.pipeline_parallel, name):
            raise Refused(f"distributed.pipeline_parallel.{name}: pipeline parallelism is not supported")
    casts = options.graph_transformer.propagate_cast_ops_config
    if options.mixed_precision.enabled and casts != default.graph_transformer.propagate_cast_ops_config:
        raise Refused("graph_transformer.propagate_cast_ops_config: which operators run in fp16 cannot be chosen")
    if as_graph and (option := recompute_option(options)):
        raise Refused(f"{option} is supported for a torch module, not for an ONNX graph")
    for name in ("session_options", "provider_options"):
        if not as_graph and getattr(options, name):
            raise Refused(f"{name} configures ONNX Runtime, which does not run a torch module: leave it out")


def join_ranks(options: ORTTrainerOptions) -> Group:
    size, rank = options.distributed.world_size, options.distributed.world_rank
    if size == 1 and (found := launcher.detect()).size > 1:
        warn(f"{found.name} started {found.size} ranks, but world_size is 1: each trains a model of its own")
    group = connect() if size > 1 else Group()

    def check() -> None:
        if (group.rank, group.size) != (rank, size):
            raise UserError(
                f"world_rank is {rank} and world_size {size}, but this process is rank {group.rank} of {group.size}: "
                "start world_size processes with mpirun, srun or torchrun, and give each its own rank"
            )

    group.each(check)
    return group


def choose_device(options: ORTTrainerOptions, group: Group, obstacle: str | None) -> torch.device:
    """`obstacle` is a reason, other than the lack of one, why a GPU cannot be used."""
    name = options.device.id
    kind, _, index = name.lower().partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdigit()):
        raise Refused(f"the device must be cpu, cuda or cuda:N, not {name!r}")
    obstacle = obstacle if torch.cuda.is_available() else "torch sees no GPU"
    if kind == "cuda" and obstacle:
        warn(f"the device is {name!r}, but {obstacle}: TRAINING ON THE CPU. Name the device 'cpu' to silence this")
        kind = "cpu"
    if len(set(group.gather(kind))) > 1:
        raise UserError("some ranks would train on a GPU and some on the CPU: give every rank a GPU, or name 'cpu'")
    if kind == "cpu":
        return take_device("cpu", group) if group.size > 1 else torch.device("cpu")

    count = torch.cuda.device_count()
    unnamed = group.local_rank % count if group.size > 1 else torch.cuda.current_device()
    device = torch.device("cuda", int(index) if index else unnamed)
    if device.index >= count:
        raise UserError(f"the device is {name!r}, but torch sees only {count} GPUs")
    if group.size > 1:
        torch.cuda.set_device(device)
    if limit := options.device.mem_limit:
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total), device)
    return device
