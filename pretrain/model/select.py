"""The fastest operations that a device can run."""

import importlib.util
import logging
import os
import shutil
import sysconfig
from pathlib import Path

import torch

from pretrain import kernels
from pretrain.model.attention import flash_fits
from pretrain.model.config import ModelConfig
from pretrain.model.cpu_ops import CpuOps
from pretrain.model.ops import Ops

log = logging.getLogger(__name__)


def choose_ops(config: ModelConfig, device: torch.device, dtype: torch.dtype, *, compile: bool = True) -> Ops:
    if device.type == "cpu":
        library = kernels.load()
        return CpuOps(library, dtype) if library else Ops(dtype)
    flash = flash_fits(device, dtype, config.hidden_size // config.num_attention_heads)
    if flash and compile and _can_compile():
        from pretrain.model.gpu_ops import GpuOps

        return GpuOps(dtype)
    return Ops(dtype, flash=flash)


def _can_compile() -> bool:
    """Triton builds its launchers with the C compiler, against Python's headers."""
    headers = Path(sysconfig.get_path("include"), "Python.h")
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if importlib.util.find_spec("triton") and any(map(shutil.which, compilers)) and headers.exists():
        return True
    log.warning("the fused GPU kernels need triton, a C compiler and Python's headers, so the GPU trains more slowly")
    return False
