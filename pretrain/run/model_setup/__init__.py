"""Where a run's model comes from: a preset or config.json, or the weights of another model."""

from pretrain.run.model_setup.start import Start, choose_start

__all__ = ["Start", "choose_start"]
