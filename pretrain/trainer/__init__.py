"""One step of maths for every door: accumulation, allreduce, loss scale, clipping, schedule and update."""

from pretrain.trainer.trainer import StepResult, Trainer

__all__ = ["StepResult", "Trainer"]
