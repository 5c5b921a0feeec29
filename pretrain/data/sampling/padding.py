"""Pads a micro-batch to one of a few shapes for CUDA graphs, with sequences that change no loss or gradient."""

import numpy as np

from pretrain.data.arrays import offsets_of
from pretrain.data.batch import Batch

IGNORED = -100  # as a label


def padded_for_graphs(batch: Batch, coarse: bool = False) -> Batch:
    """Adds under 2% at 192 x 128 or, if `coarse`, about 6% for a quarter as many shapes.

    The shape does not depend on earlier batches, so a resumed run rounds the same way.
    """
    sequences, targets = len(batch.offsets) - 1, len(batch.labels)
    sequence_bits, target_bits, token_bits = (2, 4, 4) if coarse else (3, 5, 7)
    more_sequences = _rounded(sequences + 1 + batch.tokens // 2048, sequence_bits, 8) - sequences
    more_targets = _rounded(targets, target_bits, 16) - targets
    more_tokens = _rounded(batch.tokens + more_sequences + more_targets, token_bits, 64) - batch.tokens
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


def _rounded(count: int, bits: int, least_unit: int) -> int:
    """Rounded up to `bits` significant bits, and to a multiple of `least_unit`."""
    unit = max(least_unit, 1 << max(0, count.bit_length() - bits))
    return -(-count // unit) * unit
