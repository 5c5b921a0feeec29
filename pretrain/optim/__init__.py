"""Optimizers, learning-rate schedules and loss scalers for `pretrain.Trainer`."""

from pretrain.optim.adam import Adam
from pretrain.optim.lamb import Lamb, StableAdamW
from pretrain.optim.muon import Muon, hidden_matrices
from pretrain.optim.optimizer import SGD
from pretrain.optim.scalers import DynamicLossScaler, LossScaler
from pretrain.optim.schedules import WarmupSchedule

__all__ = [
    "SGD",
    "Adam",
    "DynamicLossScaler",
    "Lamb",
    "LossScaler",
    "Muon",
    "StableAdamW",
    "WarmupSchedule",
    "hidden_matrices",
]
