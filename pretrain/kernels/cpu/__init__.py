"""Fused CPU kernels in C, compiled for this machine on first use."""
