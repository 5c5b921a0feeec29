"""Learning-rate schedulers. `warmup` is a share of `total_steps`, over which the rate rises from 0."""

from typing import TYPE_CHECKING

from pretrain.compat._errors import require
from pretrain.optim.schedules import Shape, WarmupSchedule

if TYPE_CHECKING:
    from pretrain.compat._step_info import TrainStepInfo


class _LRScheduler:
    """Subclass it and implement `get_lr`."""

    def __init__(self) -> None:
        self._last_lr: list[float] = []

    def get_lr(self, train_step_info: "TrainStepInfo") -> list[float]:
        """This step's learning rate, as a list of one."""
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        return self._last_lr

    def _step(self, train_step_info: "TrainStepInfo") -> list[float]:
        self._last_lr = self.get_lr(train_step_info)
        return self._last_lr


class _WarmupLRScheduler(_LRScheduler):
    def __init__(self, total_steps: int, warmup: float = 0.002) -> None:
        super().__init__()
        require(isinstance(total_steps, int) and total_steps > 0, "'total_steps' must be an int > 0")
        require(isinstance(warmup, float) and 0 <= warmup < 1, "'warmup' must be a float in [0, 1)")
        self.total_steps, self.warmup = total_steps, warmup

    def _follow(self, shape: Shape, info: "TrainStepInfo", **settings: float) -> list[float]:
        steps = self.total_steps
        schedule = WarmupSchedule(shape, info.optimizer_config.lr, steps, self.warmup * steps, **settings)
        return [schedule(info.optimization_step)]


class ConstantWarmupLRScheduler(_WarmupLRScheduler):
    def get_lr(self, train_step_info: "TrainStepInfo") -> list[float]:
        return self._follow("constant", train_step_info)


class LinearWarmupLRScheduler(_WarmupLRScheduler):
    def get_lr(self, train_step_info: "TrainStepInfo") -> list[float]:
        return self._follow("linear", train_step_info)


class CosineWarmupLRScheduler(_WarmupLRScheduler):
    def __init__(self, total_steps: int, cycles: float = 0.5, warmup: float = 0.002) -> None:
        super().__init__(total_steps, warmup)
        require(isinstance(cycles, float) and cycles > 0, "'cycles' must be a float > 0")
        self.cycles = cycles

    def get_lr(self, train_step_info: "TrainStepInfo") -> list[float]:
        return self._follow("cosine", train_step_info, cycles=self.cycles)


class PolyWarmupLRScheduler(_WarmupLRScheduler):
    def __init__(self, total_steps: int, lr_end: float = 1e-7, power: float = 1.0, warmup: float = 0.002) -> None:
        super().__init__(total_steps, warmup)
        require(isinstance(lr_end, float) and lr_end >= 0, "'lr_end' must be a float >= 0")
        require(isinstance(power, float) and power >= 0, "'power' must be a float >= 0")
        self.lr_end, self.power = lr_end, power

    def get_lr(self, train_step_info: "TrainStepInfo") -> list[float]:
        require(train_step_info.optimizer_config.lr > self.lr_end, "'lr_end' must be below the optimizer's 'lr'")
        return self._follow("polynomial", train_step_info, power=self.power, end=self.lr_end)
