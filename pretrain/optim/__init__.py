"""Optimizers, learning-rate schedules and loss scalers for `pretrain.Trainer`."""

from pretrain.optim.muon import hidden_matrices
from pretrain.optim.optimizers import SGD, Adam, Lamb, Muon
from pretrain.optim.scalers import DynamicLossScaler, LossScaler
from pretrain.optim.schedules import WarmupSchedule

__all__ = ["SGD", "Adam", "DynamicLossScaler", "Lamb", "LossScaler", "Muon", "WarmupSchedule", "hidden_matrices"]
