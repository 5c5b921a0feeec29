"""Fused CPU kernels in C, compiled for this machine on first use. Without a compiler, torch does the work."""

from pretrain.kernels.library import Kernels, load

__all__ = ["Kernels", "load"]
