"""Is a run going well? One set of rules reads its rows of metrics, live and in `report`. Nothing here needs torch."""

from pretrain.run.health.facts import Facts
from pretrain.run.health.monitor import Finding, Monitor

__all__ = ["Facts", "Finding", "Monitor"]
