"""The libraries that ranks talk through: MPI, gloo and NCCL."""
