"""An objective's forward and backward passes, through torch's autograd."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from pretrain.model import Inputs
from pretrain.objectives import Objective
from pretrain.objectives.objective import Weighted
from pretrain.trainer.engine import Engine
from pretrain.trainer.precision import backward_context


class AutogradEngine(Engine):
    def __init__(self, objective: Objective) -> None:
        self.objective, self.parts = objective, len(objective.loss_names)

    def backward(self, batch: Weighted, scale: float) -> Tensor:
        return self.passes(Inputs.of(batch.batch, self.objective.device), batch.factors(scale))

    def updating(self) -> AbstractContextManager[None]:
        return self.objective.updating()

    def passes(self, inputs: Inputs, factors: tuple[float, ...] | Tensor) -> Tensor:
        """Forward and backward. `factors` come from `Weighted.factors`. Returns the weighted losses."""
        objective, weighted = self.objective, torch.zeros(self.parts, device=self.objective.device)
        with objective.forward_context():
            losses = {n: loss for n, loss in enumerate(objective.losses(inputs, factors[self.parts :])) if loss}
        for number, loss in losses.items():
            weighted[number] = loss.total * factors[number]
        if roots := [loss.scaled for loss in losses.values() if loss.scaled.requires_grad]:
            with backward_context(objective.precision, objective.device):
                torch.autograd.backward(roots)
        return weighted
