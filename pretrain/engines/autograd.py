"""An objective's forward and backward passes, through torch's autograd."""

from contextlib import AbstractContextManager, ExitStack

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
        self._is_new_step = True

    def start_step(self) -> None:
        self._is_new_step = True

    def backward(self, batch: Weighted, scale: float) -> Tensor:
        with ExitStack() as stack:
            for ops in dict.fromkeys([self.objective.ops, *(ops for _, ops in self.objective.others)]):
                stack.enter_context(ops.holding_weights(have_changed=self._is_new_step))
            self._is_new_step = False
            return self._backward(batch, scale)

    def _backward(self, batch: Weighted, scale: float) -> Tensor:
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
