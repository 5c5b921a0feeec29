"""Fast BERT pretraining on a laptop or a Slurm cluster.

The public Python surface is the names in `__all__` and `pretrain.compat`. Every other module is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from pretrain.errors import DivergedError, UserError

if TYPE_CHECKING:
    from pretrain import optim
    from pretrain.api.functions import compare, evaluate, export, finetune, prepare, train
    from pretrain.api.results import (
        ComparedModel,
        CompareResult,
        EvaluateResult,
        ExportResult,
        FinetuneResult,
        PrepareResult,
        TrainResult,
    )
    from pretrain.trainer import StepResult, Trainer

__version__ = "0.1.0"
__all__ = [
    "CompareResult",
    "ComparedModel",
    "DivergedError",
    "EvaluateResult",
    "ExportResult",
    "FinetuneResult",
    "PrepareResult",
    "StepResult",
    "TrainResult",
    "Trainer",
    "UserError",
    "compare",
    "evaluate",
    "export",
    "finetune",
    "optim",
    "prepare",
    "train",
]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the command line can set up threads and MPI before torch starts.
    if name == "optim":
        return importlib.import_module("pretrain.optim")
    if name in __all__:
        home = "trainer" if name in ("StepResult", "Trainer") else "api.functions" if name.islower() else "api.results"
        return getattr(importlib.import_module(f"pretrain.{home}"), name)
    raise AttributeError(f"module 'pretrain' has no attribute {name!r}")


def __dir__() -> list[str]:
    """For a notebook's completion."""
    return sorted({*globals(), *__all__})
