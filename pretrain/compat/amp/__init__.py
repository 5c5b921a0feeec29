"""ORTTrainer's loss scalers."""

from pretrain.compat.amp import loss_scaler
from pretrain.compat.amp.loss_scaler import DynamicLossScaler, LossScaler

__all__ = ["DynamicLossScaler", "LossScaler", "loss_scaler"]
