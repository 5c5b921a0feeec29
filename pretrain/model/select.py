"""The fastest operations that a device can run."""

import logging

import torch

from pretrain import kernels
from pretrain.model.attention import flash_fits
from pretrain.model.config import ModelConfig
from pretrain.model.cpu_ops import CpuOps
from pretrain.model.ops import Ops
from pretrain.model.trial import disagreement
from pretrain.parallel import Group

log = logging.getLogger(__name__)


def choose_ops(config: ModelConfig, device: torch.device, dtype: torch.dtype, *, compile: bool = True) -> Ops:
    if device.type == "cpu":
        library = kernels.load()
        return CpuOps(library, dtype) if library else Ops(dtype)
    flash = flash_fits(device, dtype, config.hidden_size // config.num_attention_heads)
    return (flash and compile and tried_gpu_ops(config, device, dtype)) or Ops(dtype, flash=flash)


def shared_ops(
    config: ModelConfig, device: torch.device, dtype: torch.dtype, group: Group, *, compile: bool = True
) -> Ops:
    """Collective. Rank 0 first builds the CPU kernels, for the ranks that share its cache."""
    if device.type == "cpu":
        group.on_root(lambda: choose_ops(config, device, dtype).describe())
    return choose_ops(config, device, dtype, compile=compile)


def tried_gpu_ops(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> Ops | None:
    try:
        from pretrain.model.gpu_ops import GpuOps

        if (name := disagreement(ops := GpuOps(dtype), config, device)) is None:
            return ops
        problem = f"give a wrong gradient for {name}"
    except Exception as error:  # no triton, no C compiler, no Python.h, a read-only cache: they share no class
        problem = f"do not run ({type(error).__name__}: {' '.join(str(error).split())[:200]})"
    log.warning("on %s the fused kernels %s, so plain torch trains, more slowly", device, problem)
    return None
