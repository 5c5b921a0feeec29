"""The seed of dropout, which ORTTrainer programs set apart from torch's."""

import operator

import torch

_chosen: int | None = None


def set_seed(seed: int) -> None:
    """Seed the dropout of every ORTTrainer in this process. Until it is called, `torch.manual_seed` decides."""
    global _chosen
    _chosen = operator.index(seed)


def dropout_seed() -> int:
    return torch.initial_seed() if _chosen is None else _chosen
