"""What schedulers and loss scalers are told about a step."""

from pretrain.compat._errors import require
from pretrain.compat.optim.config import _OptimizerConfig


class TrainStepInfo:
    """`step` counts calls of `train_step`, and `optimization_step` applied updates."""

    def __init__(
        self,
        optimizer_config: _OptimizerConfig,
        all_finite: bool = True,
        fetches: list[str] = [],  # noqa: B006
        optimization_step: int = 0,
        step: int = 0,
    ) -> None:
        require(isinstance(optimizer_config, _OptimizerConfig), "'optimizer_config' must be an optimizer config")
        require(isinstance(all_finite, bool), "'all_finite' must be a bool")
        require(
            isinstance(fetches, list) and all(isinstance(name, str) for name in fetches),
            "'fetches' must be a list of str",
        )
        for name, count in (("optimization_step", optimization_step), ("step", step)):
            require(isinstance(count, int) and count >= 0, f"'{name}' must be an int >= 0")
        self.optimizer_config = optimizer_config
        self.all_finite = all_finite
        self.fetches = list(fetches)
        self.optimization_step = optimization_step
        self.step = step
