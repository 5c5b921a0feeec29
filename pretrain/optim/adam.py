"""Adam, and the fused pass that the other adaptive optimizers build on."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from pretrain.optim.optimizer import Optimizer
from pretrain.optim.state import OptimizerState, ParameterGroup, Update

_UNCORRECTED_STEP = 1e9  # a step count at which bias correction has no effect


@dataclass(frozen=True, kw_only=True)
class Adaptive(Optimizer):
    moments = 2
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-6
    weight_decay: float = 0.01  # decoupled; biases and norms have none, unless `overrides` gives them some
    bias_correction: bool = True
    rate_factor: float = 1.0  # multiplies the learning rate, so `overrides` can make one parameter learn faster

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (all(0 <= beta < 1 for beta in self.betas) and self.epsilon >= 0 and self.weight_decay >= 0):
            raise ValueError("betas must be in [0, 1), and epsilon and weight_decay must not be negative")

    def for_parameter(self, name: str, parameter: Tensor) -> Self:
        settings = super().for_parameter(name, parameter)
        if parameter.ndim < 2 and "weight_decay" not in self.overrides.get(name, {}):
            return dataclasses.replace(settings, weight_decay=0.0)
        return settings

    def corrections(self, update: Update) -> list[float]:
        return [1 - beta**update.number if self.bias_correction else 1.0 for beta in self.betas]

    def adam_pass(
        self, state: OptimizerState, group: ParameterGroup, update: Update, out: list[Tensor],
        keep: float, rate: float, epsilon: float,
    ) -> None:  # fmt: skip
        """out = keep * weights - rate * Adam's direction. Advances the moments, and leaves the gradients zero."""
        values, gain, (first, second) = state.buffers.values, self.gain(update), self.corrections(update)
        weights, gradients = group.of_flat(values), group.of_flat(state.buffers.gradients)
        means, squares = (group.of_state(moment) for moment in state.moments)
        if not weights:
            return
        if state.kernels is not None:
            numbers = [float(x) for x in (gain, *self.betas, keep, rate / first, second**-0.5, epsilon)]
            for tensors in zip(out, weights, gradients, means, squares, strict=True):
                state.kernels.call("adam", *tensors, len(tensors[0]), *numbers)
            return
        if out is not weights:
            torch._foreach_copy_(out, weights)
        steps = [values.new_full((), update.number if self.bias_correction else _UNCORRECTED_STEP)] * len(out)
        torch._fused_adamw_(
            out, gradients, means, squares, [], steps, lr=rate, beta1=self.betas[0], beta2=self.betas[1],
            weight_decay=(1 - keep) / rate if rate else 0.0, eps=epsilon, amsgrad=False, maximize=False,
            grad_scale=values.new_full((), 1 / gain),
        )  # fmt: skip
        torch._foreach_zero_(gradients)


@dataclass(frozen=True, kw_only=True)
class Adam(Adaptive):
    """Adam with decoupled weight decay, as `torch.optim.AdamW`."""

    decay_after_update: bool = False  # the older form: epsilon is added before bias correction, and decay is last

    def step(self, state: OptimizerState, update: Update) -> None:
        for group in state.groups:
            group.settings.step_group(state, group, update)

    def step_group(self, state: OptimizerState, group: ParameterGroup, update: Update) -> None:
        rate = update.learning_rate * self.rate_factor
        keep, epsilon = 1 - rate * self.weight_decay, self.epsilon
        if self.decay_after_update:
            rate, epsilon = rate * keep, epsilon / math.sqrt(self.corrections(update)[1])
        self.adam_pass(state, group, update, group.of_flat(state.buffers.values), keep, rate, epsilon)
