"""A run's checkpoints: when to save one, writing it in the background, and which to keep."""
