"""The fastest operations that a device can run."""

import os
import shutil

import torch

from pretrain import kernels
from pretrain.model.attention import flash_fits
from pretrain.model.config import ModelConfig
from pretrain.model.cpu_ops import CpuOps
from pretrain.model.ops import Ops


def choose_ops(config: ModelConfig, device: torch.device, dtype: torch.dtype, *, compile: bool = True) -> Ops:
    if device.type == "cpu":
        library = kernels.load()
        return CpuOps(library, dtype) if library else Ops(dtype)
    flash = flash_fits(device, dtype, config.hidden_size // config.num_attention_heads)
    return Ops(dtype, flash=flash, compiler="inductor" if compile and _can_compile() else None)


def _can_compile() -> bool:
    from torch.utils._triton import has_triton

    return has_triton() and any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
