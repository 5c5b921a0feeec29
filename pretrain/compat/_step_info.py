"""What schedulers and loss scalers are told about a step."""

from dataclasses import dataclass, field

from pretrain.compat._errors import require
from pretrain.compat.optim.config import _OptimizerConfig


@dataclass(eq=False)
class TrainStepInfo:
    """`step` counts calls of `train_step`, and `optimization_step` applied updates."""

    optimizer_config: _OptimizerConfig
    all_finite: bool = True
    fetches: list[str] = field(default_factory=list)
    optimization_step: int = 0
    step: int = 0

    def __post_init__(self) -> None:
        require(isinstance(self.optimizer_config, _OptimizerConfig), "'optimizer_config' must be an optimizer config")
        require(isinstance(self.all_finite, bool), "'all_finite' must be a bool")
        require(
            isinstance(self.fetches, list) and all(isinstance(name, str) for name in self.fetches),
            "'fetches' must be a list of str",
        )
        for name, count in (("optimization_step", self.optimization_step), ("step", self.step)):
            require(isinstance(count, int) and count >= 0, f"'{name}' must be an int >= 0")
        self.fetches = list(self.fetches)
