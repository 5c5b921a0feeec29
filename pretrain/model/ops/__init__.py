"""The operations that models are made of: in plain torch, through the CPU kernels, and through the GPU kernels."""
