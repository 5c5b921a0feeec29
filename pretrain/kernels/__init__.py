"""Fused kernels: in C for CPUs, and in Triton for GPUs. Where they cannot be compiled, torch does the work."""

from pretrain.kernels.cpu.library import Kernels, load, why_absent

__all__ = ["Kernels", "load", "why_absent"]
