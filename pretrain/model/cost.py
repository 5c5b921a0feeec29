"""The matrix arithmetic that a training step cannot avoid."""

import numpy as np

from pretrain.data.batch import Batch
from pretrain.model.config import ModelConfig


def necessary_flops(config: ModelConfig, batch: Batch) -> float:
    """Forward and backward, counting no padding, no recomputation and no output that the loss does not read."""
    width, inner = config.hidden_size, config.intermediate_size
    lengths = np.diff(batch.offsets).astype(np.float64)
    pairs, targets = len(batch.nsp_labels), len(batch.mlm_labels)
    read = np.diff(np.searchsorted(batch.mlm_positions, batch.offsets)) + (pairs > 0)  # for each sequence

    def layer(queries: np.ndarray) -> float:
        keys_and_values = 2 * width * width * batch.tokens
        return float(keys_and_values + 2 * width * (width + inner) * queries.sum() + 2 * width * (queries @ lengths))

    heads = targets * width * (width + config.vocab_size) + pairs * width * (width + 2)
    return 6 * ((config.num_hidden_layers - 1) * layer(lengths) + layer(read) + heads)
