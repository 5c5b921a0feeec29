"""Pads a micro-batch to one of a few shapes for CUDA graphs, with sequences that change no loss or gradient."""

import numpy as np

from pretrain.data.arrays import offsets_of
from pretrain.data.batch import Batch

IGNORED = -100  # as a label


def padded_for_graphs(batch: Batch) -> Batch:
    """Adds under 2% at 192 x 128. The shape follows from the batch alone, so a resumed run rounds the same way."""
    sequences, targets = len(batch.offsets) - 1, len(batch.labels)
    more_sequences = _rounded(sequences + 1 + batch.tokens // 2048, 4) - sequences
    more_targets = _rounded(targets, 5) - targets
    more_tokens = _rounded(batch.tokens + more_sequences + more_targets, 7, 16) - batch.tokens
    offsets = offsets_of((more_tokens + np.arange(more_sequences)) // more_sequences)
    # No first token is a target, so the number of tokens that are read is fixed too.
    inner = np.delete(np.arange(more_tokens), offsets[:-1])
    positions = inner[np.arange(more_targets) * len(inner) // max(1, more_targets)]
    return Batch(
        np.pad(batch.input_ids, (0, more_tokens)),
        np.pad(batch.token_type_ids, (0, more_tokens)),
        np.pad(batch.position_ids, (0, more_tokens)),
        np.concatenate([batch.offsets, batch.tokens + offsets[1:]]),
        np.concatenate([batch.targets, batch.tokens + positions]),
        np.concatenate([batch.labels, np.full(more_targets, IGNORED)]),
        np.concatenate([batch.pair_labels, np.full(more_sequences if len(batch.pair_labels) else 0, IGNORED)]),
        np.concatenate([batch.noise, np.full(more_tokens if len(batch.noise) else 0, -1)]),
    )


def _rounded(count: int, bits: int, least_unit: int = 1) -> int:
    """Up, to so many significant bits."""
    unit = max(least_unit, 1 << max(0, count.bit_length() - bits))
    return -(-count // unit) * unit
