"""The libraries that ranks communicate through: MPI, gloo and NCCL."""
