"""ONNX Runtime's removed `ORTTrainer`, both APIs, as thin layers over `pretrain.Trainer`.

This package stands for `onnxruntime.training`, and `ort_trainer` for `onnxruntime.capi.ort_trainer`.
"""

from pretrain.compat import amp, checkpoint, optim, ort_trainer, orttrainer
from pretrain.compat._training.seed import set_seed
from pretrain.compat.orttrainer import ORTTrainer, ORTTrainerOptions, TrainStepInfo
from pretrain.compat.orttrainer_options import PropagateCastOpsStrategy

__all__ = [
    "ORTTrainer",
    "ORTTrainerOptions",
    "PropagateCastOpsStrategy",
    "TrainStepInfo",
    "amp",
    "checkpoint",
    "optim",
    "ort_trainer",
    "orttrainer",
    "set_seed",
]
