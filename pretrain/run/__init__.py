"""A training run: the loop, its checkpoints, signals and logs."""
