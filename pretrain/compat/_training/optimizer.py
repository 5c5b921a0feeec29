"""ORTTrainer's optimizer settings and loss scalers, in the trainer's terms."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pretrain.compat._errors import warn
from pretrain.compat._step_info import TrainStepInfo
from pretrain.compat.optim import AdamConfig, LambConfig, SGDConfig, _OptimizerConfig
from pretrain.optim import SGD, Adam, Lamb
from pretrain.optim.optimizer import Optimizer

CONFIGS: dict[str, Callable[[], _OptimizerConfig]] = {
    "AdamOptimizer": AdamConfig,
    "LambOptimizer": LambConfig,
    "SGDOptimizer": SGDConfig,
}


def make_optimizer(name: str, settings: Mapping[str, Mapping[str, Any]], clip: bool) -> Optimizer:
    """`settings` has an entry for every trainable weight. What an entry lacks takes ORTTrainer's default."""
    defaults = CONFIGS[name]()._settings_of("")
    known = {key for config in CONFIGS.values() for key in config()._settings_of("")}
    complete, unused = {}, set()
    for weight, given in settings.items():
        given = {"lambda" if key == "lambda_coef" else key: value for key, value in given.items()}
        for key, value in given.items():
            if key not in known:
                raise ValueError(f"'{key}', given for {weight}, is not one of {', '.join(sorted(known))}")
            if not isinstance(value, int | float):
                raise ValueError(f"'{key}' of {weight} must be a float or an int, not {value!r}")
        unused |= given.keys() - defaults.keys()
        complete[weight] = defaults | given
    if unused:
        warn(f"{name} has no use for {', '.join(sorted(unused))}")
    if name == "SGDOptimizer":
        return SGD(max_grad_norm=None)
    overrides = {weight: _translate(name, each, clip) for weight, each in complete.items()}
    return Adam(overrides=overrides) if name == "AdamOptimizer" else Lamb(overrides=overrides)


def _translate(name: str, settings: Mapping[str, Any], clip: bool) -> dict[str, Any]:
    shared = {
        "betas": (float(settings["alpha"]), float(settings["beta"])),
        "epsilon": float(settings["epsilon"]),
        "weight_decay": float(settings["lambda"]),
        "bias_correction": bool(settings["do_bias_correction"]),
        "max_grad_norm": float(settings["max_norm_clip"]) if clip else None,
    }
    if name == "AdamOptimizer":
        return shared | {"decay_after_update": bool(settings["weight_decay_mode"])}
    return shared | {"ratio_bounds": (settings["ratio_min"], settings["ratio_max"])}


@dataclass(frozen=True, kw_only=True)
class ScalerAdapter:
    """One interface to the loss scalers of both APIs. The program's object keeps the state, since programs set it."""

    find: Callable[[], Any]  # returns that object, which a program may replace between steps
    update: Callable[[Any, TrainStepInfo], object]  # calls that object's update at the end of a window
    # The names of its attributes:
    scale: str
    stable_steps: str
    is_dynamic: str

    @property
    def loss_scale(self) -> float:
        return float(getattr(self.find(), self.scale))

    def state_dict(self) -> dict[str, Any]:
        return {"loss_scale": self.loss_scale, "stable_steps": int(getattr(self.find(), self.stable_steps, 0))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        scaler = self.find()
        if getattr(scaler, self.is_dynamic, True):
            setattr(scaler, self.scale, float(state["loss_scale"]))
            if hasattr(scaler, self.stable_steps):
                setattr(scaler, self.stable_steps, int(state["stable_steps"]))
