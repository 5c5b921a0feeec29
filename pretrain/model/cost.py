"""The matrix arithmetic that a training step cannot avoid."""

import numpy as np

from pretrain.data.batch import Batch
from pretrain.model.config import ModelConfig, ModernBertConfig


def necessary_flops(config: ModelConfig, batch: Batch) -> float:
    """Forward and backward, counting no padding, no recomputation and no output that the loss does not read."""
    width, inner = config.hidden_size, 2 * config.intermediate_size
    windows: list[int | None] = [None] * config.num_hidden_layers
    if isinstance(config, ModernBertConfig):
        inner, windows = 3 * config.intermediate_size, [config.window(depth) for depth in range(len(windows))]
    lengths = np.diff(batch.offsets).astype(np.float64)
    pairs, targets = len(batch.nsp_labels), len(batch.mlm_labels)
    read = np.diff(np.searchsorted(batch.mlm_positions, batch.offsets)) + (pairs > 0)  # for each sequence

    def layer(queries: np.ndarray, window: int | None) -> float:
        beyond = np.maximum(lengths - 1 - window, 0) if window is not None else 0
        keys = lengths - beyond * (beyond + 1) / lengths  # that a query sees, on average
        keys_and_values = 2 * width * width * batch.tokens
        return float(keys_and_values + width * (2 * width + inner) * queries.sum() + 2 * width * (queries @ keys))

    inner_layers = sum(windows[:-1].count(window) * layer(lengths, window) for window in set(windows[:-1]))
    heads = targets * width * (width + config.vocab_size) + pairs * width * (width + 2)
    return 6 * (inner_layers + layer(read, windows[-1]) + heads)
