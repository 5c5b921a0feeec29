"""Loss scalers for mixed precision."""

from pretrain import optim
from pretrain.compat._errors import is_number, require
from pretrain.compat._step_info import TrainStepInfo


class LossScaler:
    """Subclass it and implement `update`, which is called once per accumulation window and sets `loss_scale`."""

    def __init__(self, loss_scale: float) -> None:
        self.input_name: str | None = None
        self.loss_scale = loss_scale
        self._initial_loss_scale = self.loss_scale

    @property
    def loss_scale(self) -> float:
        return self._loss_scale

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        require(is_number(value) and value > 0, f"'loss_scale' must be a number > 0, not {value!r}")
        self._loss_scale = float(value)

    def reset(self) -> None:
        self.loss_scale = self._initial_loss_scale

    def update(self, train_step_info: TrainStepInfo) -> float | None:
        raise NotImplementedError


class DynamicLossScaler(LossScaler):
    """Halves the scale on an overflow, and doubles it after `up_scale_window` updates without one."""

    def __init__(
        self,
        automatic_update: bool = True,
        loss_scale: float = 65536.0,
        up_scale_window: int = 2000,
        min_loss_scale: float = 1.0,
        max_loss_scale: float = 16777216.0,
    ) -> None:
        super().__init__(loss_scale)
        self.automatic_update, self.up_scale_window = automatic_update, up_scale_window
        self.min_loss_scale, self.max_loss_scale = min_loss_scale, max_loss_scale
        self._stable_steps_count = 0

    def reset(self) -> None:
        super().reset()
        self._stable_steps_count = 0

    def update(self, train_step_info: TrainStepInfo) -> float:
        if self.automatic_update:
            self.loss_scale, self._stable_steps_count = _next_scale(
                train_step_info.all_finite,
                (self.loss_scale, self._stable_steps_count),
                self.up_scale_window,
                (self.min_loss_scale, self.max_loss_scale),
            )
        return self.loss_scale


def _next_scale(
    all_finite: bool, state: tuple[float, int], window: int, bounds: tuple[float, float]
) -> tuple[float, int]:
    """`state` is the scale and the count of stable steps. Programs write to both, so their objects keep them."""
    rule = optim.DynamicLossScaler(state[0], window=window, minimum=bounds[0], maximum=bounds[1])
    rule.stable_steps = state[1]
    rule.update(bool(all_finite))
    return rule.loss_scale, rule.stable_steps
