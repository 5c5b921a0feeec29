"""Fused GPU kernels in Triton. None uses atomics, so a run repeats bit for bit."""
