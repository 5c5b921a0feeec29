"""Checkpoints: their format, writing them, which to keep, and resuming from one."""
