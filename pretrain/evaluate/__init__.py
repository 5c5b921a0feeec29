"""Scoring a model: held-out loss, and fine-tuning."""
