"""Ranks: finding the launcher, talking between them, and sharing out gradients and optimizer state."""

from pretrain.parallel.connect import connect
from pretrain.parallel.group import Group

__all__ = ["Group", "connect"]
