"""An optimizer is its settings and its `step`. It holds no state, so one object can serve many trainers."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from pretrain.optim.state import OptimizerState, Update
from pretrain.parallel.buffers import FlatBuffers


@dataclass(frozen=True)
class Optimizer:
    moments: ClassVar[int] = 0  # how many numbers it keeps for each weight
    learning_rate: float = 1e-3
    _: KW_ONLY
    max_grad_norm: float | None = 1.0  # of all gradients together; None does not clip
    overrides: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # parameter name -> its own settings

    def __post_init__(self) -> None:
        if not 0 <= self.learning_rate < math.inf:
            raise ValueError(f"learning_rate must not be negative: {self.learning_rate}")
        if self.max_grad_norm is not None and not self.max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive or None: {self.max_grad_norm}")
        for name, settings in self.overrides.items():
            if "learning_rate" in settings:
                raise ValueError(f"{name} cannot have a learning rate of its own: the schedule sets one for all")

    def new_state(self, buffers: FlatBuffers) -> OptimizerState:
        if unknown := self.overrides.keys() - buffers.parameters.keys():
            raise ValueError(f"the optimizer's overrides name no trainable parameter: {', '.join(sorted(unknown))}")
        return OptimizerState(self, buffers)

    def for_parameter(self, name: str, parameter: Tensor) -> Self:
        return dataclasses.replace(self, overrides={}, **self.overrides.get(name, {}))

    def gain(self, update: Update) -> float:
        """The factor that unscales and clips the gradient."""
        return 1 / (update.divisor * max(1.0, update.norm / (self.max_grad_norm or math.inf)))

    def step(self, state: OptimizerState, update: Update) -> None:
        """Collective. Updates this rank's pieces of the weights, and leaves their gradients zero."""
        for group in state.groups:
            weights, gradients = group.of_flat(state.buffers.values), group.of_flat(state.buffers.gradients)
            if weights:
                torch._foreach_add_(weights, gradients, alpha=-update.learning_rate * group.settings.gain(update))
        state.buffers.gradients.zero_()


@dataclass(frozen=True)
class SGD(Optimizer):
    """Plain gradient descent, with no momentum or decay."""
