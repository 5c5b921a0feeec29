"""ORTTrainer's optimizer settings and loss scalers, in the trainer's terms."""

from collections.abc import Callable, Mapping
from typing import Any

from pretrain.compat._errors import warn
from pretrain.compat.optim import AdamConfig, LambConfig, SGDConfig, _OptimizerConfig
from pretrain.optim import SGD, Adam, Lamb, LossScaler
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
    overrides, unused = {}, set()
    for weight, given in settings.items():
        given = {"lambda" if key == "lambda_coef" else key: value for key, value in given.items()}
        for key, value in given.items():
            if key not in known:
                raise ValueError(f"'{key}', given for {weight}, is not one of {', '.join(sorted(known))}")
            if not isinstance(value, int | float):
                raise ValueError(f"'{key}' of {weight} must be a float or an int, not {value!r}")
        unused |= given.keys() - defaults.keys()
        if name != "SGDOptimizer":
            overrides[weight] = _translate({**defaults, **given}, clip)
    if unused:
        warn(f"{name} has no use for {', '.join(sorted(unused))}")
    if name == "SGDOptimizer":
        return SGD(max_grad_norm=None)
    dropped = "ratio_bounds" if name == "AdamOptimizer" else "decay_after_update"
    for translated in overrides.values():
        del translated[dropped]
    return Adam(overrides=overrides) if name == "AdamOptimizer" else Lamb(overrides=overrides)


def _translate(settings: Mapping[str, Any], clip: bool) -> dict[str, Any]:
    return {
        "betas": (float(settings["alpha"]), float(settings["beta"])),
        "epsilon": float(settings["epsilon"]),
        "weight_decay": float(settings["lambda"]),
        "bias_correction": bool(settings["do_bias_correction"]),
        "max_grad_norm": float(settings["max_norm_clip"]) if clip else None,
        "decay_after_update": bool(settings.get("weight_decay_mode")),
        "ratio_bounds": (settings.get("ratio_min"), settings.get("ratio_max")),
    }


class ScalerAdapter(LossScaler):
    """Shows a program's scaler to the trainer. The program's object keeps the state, since programs read and set it.

    `find` returns that object, which a program may replace between steps. `attributes` are its names for the scale,
    the count of stable steps, and whether the scale ever changes.
    """

    def __init__(
        self, find: Callable[[], Any], attributes: tuple[str, str, str], update: Callable[[Any, bool], object]
    ) -> None:
        self._find, self._update = find, update
        self._scale, self._stable_steps, self._dynamic = attributes

    @property
    def _scaler(self) -> Any:
        return self._find()

    @property
    def loss_scale(self) -> float:
        return float(getattr(self._scaler, self._scale))

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        setattr(self._scaler, self._scale, value)

    def update(self, all_finite: bool) -> None:
        self._update(self._scaler, all_finite)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "stable_steps": int(getattr(self._scaler, self._stable_steps, 0))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if getattr(self._scaler, self._dynamic, True):
            super().load_state_dict(state)
            if hasattr(self._scaler, self._stable_steps):
                setattr(self._scaler, self._stable_steps, int(state["stable_steps"]))
