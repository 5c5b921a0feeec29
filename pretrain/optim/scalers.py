"""Loss scalers, which keep fp16 gradients inside fp16's range."""

import math
from collections.abc import Mapping
from typing import Any


class LossScaler:
    """A fixed scale. Subclass it and override `update` for a rule of your own."""

    def __init__(self, loss_scale: float = 65536.0) -> None:
        if not 0 < loss_scale < math.inf:
            raise ValueError(f"loss_scale must be positive, not {loss_scale}")
        self.loss_scale = float(loss_scale)

    def update(self, all_finite: bool) -> None:
        """Called once a step, with the same answer on every rank."""

    def state_dict(self) -> dict[str, Any]:
        return {"loss_scale": self.loss_scale}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loss_scale = float(state["loss_scale"])


class DynamicLossScaler(LossScaler):
    """Halves the scale on an overflow, and doubles it after `window` steps without one."""

    def __init__(
        self, loss_scale: float = 65536.0, *, window: int = 2000, minimum: float = 1.0, maximum: float = 2.0**24
    ) -> None:
        super().__init__(loss_scale)
        if window < 1 or not 0 < minimum <= maximum:
            raise ValueError("a dynamic loss scaler needs window >= 1 and 0 < minimum <= maximum")
        self.window, self.minimum, self.maximum = window, minimum, maximum
        self.stable_steps = 0

    def update(self, all_finite: bool) -> None:
        self.stable_steps = self.stable_steps + 1 if all_finite else 0
        if not all_finite:
            self.loss_scale = max(self.minimum, self.loss_scale / 2)
        elif self.stable_steps >= self.window:
            self.loss_scale = min(self.maximum, self.loss_scale * 2)
            self.stable_steps = 0

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "stable_steps": self.stable_steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.stable_steps = int(state.get("stable_steps", 0))
