"""Data parallelism: detecting the launcher, collectives, and sharding gradients and optimizer state."""

from pretrain.parallel.connect import connect
from pretrain.parallel.group import Group

__all__ = ["Group", "connect"]
