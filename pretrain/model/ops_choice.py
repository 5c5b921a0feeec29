"""The fastest operations that every rank can run."""

import logging
import os
from typing import Literal

import torch

from pretrain import kernels
from pretrain.kernels.gpu.cache import use_node_local_cache
from pretrain.model.config import ModelConfig
from pretrain.model.families.stock.model import StockOps
from pretrain.model.ops.cpu import CpuOps
from pretrain.model.ops.reference import Ops
from pretrain.model.ops.torch_attention import flash_fits
from pretrain.model.self_test import disagreement
from pretrain.parallel import Group

log = logging.getLogger(__name__)

# Where these hold for all ranks, plain torch was asked for or is the documented path.
_ASKED, _NO_COMPILE, _UNSUITED = "PRETRAIN_KERNELS is 0", "--no-compile", "the GPU is older than Ampere"
_NARROWEST_FOR_BF16 = 128  # the narrowest model whose gain has been measured


def fastest_precision(config: ModelConfig, device: torch.device, group: Group) -> Literal["fp16", "bf16", "fp32"]:
    """Collective. For training. A CPU only emulates 16 bits, unless it has a bf16 unit and our kernels run on it."""
    if device.type == "cuda":
        return "fp16"
    if not config.on_fast_path or config.hidden_size < _NARROWEST_FOR_BF16:
        return "fp32"
    group.on_root(lambda: bool(kernels.load(torch.bfloat16)))  # rank 0 builds them for the ranks that share its cache
    library = kernels.load(torch.bfloat16)
    return "bf16" if all(group.gather(library is not None and library.bf16_unit)) else "fp32"


def choose_ops(
    config: ModelConfig, device: torch.device, dtype: torch.dtype, group: Group | None = None, *, compile: bool = True
) -> Ops:
    """Collective. If one rank falls back to plain torch, all do: they would wait for it, and round differently."""
    if not config.on_fast_path:
        return StockOps(dtype)
    group = group or Group()
    flash = flash_fits(device, dtype, config.hidden_size // config.num_attention_heads)
    fused: Ops | str
    if device.type == "cpu":
        group.on_root(lambda: bool(kernels.load(dtype)))  # rank 0 builds them for the ranks that share its cache
    if os.environ.get("PRETRAIN_KERNELS") == "0":
        fused = _ASKED
    elif device.type == "cpu":
        fused = CpuOps(library, dtype) if (library := kernels.load(dtype)) else kernels.why_absent(dtype)
    else:
        fused = _NO_COMPILE if not compile else tried_gpu_ops(config, device, dtype) if flash else _UNSUITED

    reasons = group.gather(fused if isinstance(fused, str) else None)
    if isinstance(fused, Ops) and not any(reasons):
        return fused
    if not all(reason in (_ASKED, _NO_COMPILE, _UNSUITED) for reason in reasons):
        for reason in dict.fromkeys(filter(None, reasons)):
            ranks = [rank for rank, each in enumerate(reasons) if each == reason]
            where = f"for {group.name(ranks)}, " if len(ranks) < group.size else ""
            log.warning("%s%s, so plain torch trains%s, more slowly", where, reason, " on all ranks" * bool(where))
    return Ops(dtype, flash=flash)


def int16_is_faster(ops: Ops, group: Group) -> bool:
    """Collective. Whether it is on all ranks."""
    return all(group.gather(isinstance(ops, CpuOps) and bool(ops.kernels.call("int16_is_faster"))))


def tried_gpu_ops(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> Ops | str:
    """The fused operations, or the reason why they cannot be used."""
    try:
        use_node_local_cache()
        from pretrain.model.ops.gpu import GpuOps

        wrong = disagreement(ops := GpuOps(dtype), config, device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # no triton, no C compiler, no Python.h, a read-only cache: they share no class
        return f"the fused kernels do not run ({type(error).__name__}: {' '.join(str(error).split())[:200]})"
    return f"the fused kernels give a wrong {wrong}" if wrong else ops
