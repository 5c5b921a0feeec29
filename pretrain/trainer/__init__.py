"""The `Trainer` that the commands and the ORTTrainer APIs share: accumulation, allreduce, loss scale and update."""

from pretrain.trainer.trainer import StepResult, Trainer

__all__ = ["StepResult", "Trainer"]
