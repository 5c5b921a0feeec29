"""The optimizers' settings. They hold no state, so one object can serve many trainers."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

from torch import Tensor


@dataclass(frozen=True)
class Optimizer:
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

    def for_parameter(self, name: str, parameter: Tensor) -> Self:
        return dataclasses.replace(self, overrides={}, **self.overrides.get(name, {}))

    def gain(self, divisor: float, norm: float) -> float:
        """What unscales and clips a gradient that is `divisor` times too large, and whose true norm is `norm`."""
        return 1 / (divisor * max(1.0, norm / (self.max_grad_norm or math.inf)))


@dataclass(frozen=True)
class SGD(Optimizer):
    """Plain gradient descent, with no momentum or decay."""


@dataclass(frozen=True, kw_only=True)
class Adaptive(Optimizer):
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-6
    weight_decay: float = 0.01  # decoupled; biases and norms have none, unless `overrides` gives them some
    bias_correction: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (all(0 <= beta < 1 for beta in self.betas) and self.epsilon >= 0 and self.weight_decay >= 0):
            raise ValueError("betas must be in [0, 1), and epsilon and weight_decay must not be negative")

    def for_parameter(self, name: str, parameter: Tensor) -> Self:
        settings = super().for_parameter(name, parameter)
        if parameter.ndim < 2 and "weight_decay" not in self.overrides.get(name, {}):
            return dataclasses.replace(settings, weight_decay=0.0)
        return settings


@dataclass(frozen=True, kw_only=True)
class Adam(Adaptive):
    """Adam with decoupled weight decay, as `torch.optim.AdamW`."""

    decay_after_update: bool = False  # the older form: epsilon joins before bias correction, and decay comes last


@dataclass(frozen=True, kw_only=True)
class Lamb(Adaptive):
    """Adam's direction, scaled for each tensor by the ratio of the weight's norm to the direction's."""

    ratio_bounds: tuple[float, float] = (-math.inf, math.inf)


@dataclass(frozen=True, kw_only=True)
class Muon(Adam):
    """Nesterov momentum, made orthogonal, for the parameters named in `matrices`; Adam for all others."""

    matrices: frozenset[str]  # usually `hidden_matrices(model)`
    momentum: float = 0.95
    update_size: float = 0.3  # the root mean square of an orthogonal update, in learning rates

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (0 <= self.momentum < 1 and 0 < self.update_size < math.inf):
            raise ValueError("momentum must be in [0, 1), and update_size must be positive")
