"""ORTTrainer's optimizer configs and learning-rate schedulers."""

from pretrain.compat.optim import config, lr_scheduler
from pretrain.compat.optim.config import AdamConfig, LambConfig, SGDConfig, _OptimizerConfig
from pretrain.compat.optim.lr_scheduler import (
    ConstantWarmupLRScheduler,
    CosineWarmupLRScheduler,
    LinearWarmupLRScheduler,
    PolyWarmupLRScheduler,
    _LRScheduler,
)

__all__ = [
    "AdamConfig",
    "ConstantWarmupLRScheduler",
    "CosineWarmupLRScheduler",
    "LambConfig",
    "LinearWarmupLRScheduler",
    "PolyWarmupLRScheduler",
    "SGDConfig",
    "_LRScheduler",
    "_OptimizerConfig",
    "config",
    "lr_scheduler",
]
