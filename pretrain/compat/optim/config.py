"""Optimizer configs. A group in `params` is `{"params": [weight names], setting: value, ...}`."""

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pretrain.compat._errors import is_number, require

Groups = list[dict[str, Any]]


class _OptimizerConfig:
    def __init__(self, name: str, params: Groups, defaults: dict[str, Any]) -> None:
        names = ("AdamOptimizer", "LambOptimizer", "SGDOptimizer")
        require(name in names, f"the optimizer's name must be one of {', '.join(names)}, not {name!r}")
        require(isinstance(defaults, dict) and "lr" in defaults, "'defaults' must be a dict that holds 'lr'")
        require(isinstance(params, list), "'params' must be a list of groups")
        self.name = name
        self.defaults = _checked(defaults)
        self.lr = defaults["lr"]
        self.params: Groups = []
        for group in params:
            require(
                isinstance(group, dict) and isinstance(group.get("params"), list | tuple | set) and len(group) > 1,
                "each group in 'params' must be a dict of 'params', a list of names, and at least one setting",
            )
            require(all(isinstance(weight, str) for weight in group["params"]), "a group names weights by str")
            require("lr" not in group, "'lr' is not supported inside params")
            settings = _checked(group)
            unknown = settings.keys() - self.defaults.keys() - {"params"}
            require(not unknown, f"{name} has no setting {', '.join(sorted(unknown))}")
            self.params.append({**self.defaults, **settings})

    def _settings_of(self, weight: str) -> dict[str, Any]:
        """The last group that names the weight wins."""
        group = next((group for group in reversed(self.params) if weight in group["params"]), {})
        return {key: group.get(key, default) for key, default in self.defaults.items() if key != "lr"}


class SGDConfig(_OptimizerConfig):
    """Plain gradient descent: no momentum, decay or clipping."""

    def __init__(self, params: Groups = [], lr: float = 0.001) -> None:  # noqa: B006
        require(not params, "'params' must be an empty list for SGD optimizer")
        super().__init__("SGDOptimizer", params, {"lr": lr})


@dataclass(eq=False)
class AdamConfig(_OptimizerConfig):
    class DecayMode(enum.IntEnum):
        BEFORE_WEIGHT_UPDATE = 0
        AFTER_WEIGHT_UPDATE = 1

    params: Groups = field(default_factory=list)
    lr: float = 0.001
    alpha: float = 0.9
    beta: float = 0.999
    lambda_coef: float = 0.0
    epsilon: float = 1e-8
    max_norm_clip: float = 1.0
    do_bias_correction: bool = True
    weight_decay_mode: DecayMode = DecayMode.BEFORE_WEIGHT_UPDATE

    def __post_init__(self) -> None:
        mode, defaults = self.weight_decay_mode, dict(vars(self))
        require(isinstance(self.do_bias_correction, bool), "'do_bias_correction' must be a bool")
        require(isinstance(mode, self.DecayMode), "'weight_decay_mode' must be an AdamConfig.DecayMode")
        super().__init__("AdamOptimizer", defaults.pop("params"), defaults)


@dataclass(eq=False)
class LambConfig(_OptimizerConfig):
    params: Groups = field(default_factory=list)
    lr: float = 0.001
    alpha: float = 0.9
    beta: float = 0.999
    lambda_coef: float = 0.0
    ratio_min: float = -math.inf
    ratio_max: float = math.inf
    epsilon: float = 1e-6
    max_norm_clip: float = 1.0
    do_bias_correction: bool = False

    def __post_init__(self) -> None:
        bounds, defaults = (self.ratio_min, self.ratio_max), dict(vars(self))
        require(isinstance(self.do_bias_correction, bool), "'do_bias_correction' must be a bool")
        require(all(isinstance(bound, float) for bound in bounds), "the ratio bounds must be floats")
        super().__init__("LambOptimizer", defaults.pop("params"), defaults)


def _checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that spells the weight decay `lambda`."""
    for key, value in settings.items():
        if key in ("lr", "alpha", "beta", "lambda", "lambda_coef", "epsilon"):
            require(is_number(value) and value >= 0, f"'{key}' must be a number >= 0, not {value!r}")
        elif key == "max_norm_clip":
            require(is_number(value) and value > 0, f"'{key}' must be a number > 0, not {value!r}")
    checked = {"lambda" if key == "lambda_coef" else key: value for key, value in settings.items()}
    return checked | ({"lambda": settings["lambda_coef"]} if "lambda_coef" in settings else {})
