"""Fast BERT pretraining on a laptop or a Slurm cluster.

The public Python surface is `pretrain.Trainer` with the names beside it in `__all__`, `pretrain.optim` and
`pretrain.compat`. Every other module is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from pretrain.errors import DivergedError

if TYPE_CHECKING:
    from pretrain import optim
    from pretrain.trainer import StepResult, Trainer

__version__ = "0.1.0"
__all__ = ["DivergedError", "StepResult", "Trainer", "optim"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the command line can set up threads and MPI before torch starts.
    if name == "optim":
        return importlib.import_module("pretrain.optim")
    if name in __all__:
        return getattr(importlib.import_module("pretrain.trainer"), name)
    raise AttributeError(f"module 'pretrain' has no attribute {name!r}")
