"""The weights that a new model starts from."""

import numpy as np
import torch
from numpy.typing import NDArray

from pretrain.model.encoder import Encoder


@torch.no_grad()
def init_as_published(model: Encoder, seed: int) -> None:
    model.init_weights(torch.Generator().manual_seed(seed))


@torch.no_grad()
def init_output_bias(model: Encoder, token_counts: NDArray[np.int64]) -> None:
    """Set the output bias to the words' log frequencies."""
    log_frequencies = torch.from_numpy(unigram_log_probabilities(token_counts, model.config.vocab_size))
    model.decoder[1].copy_(log_frequencies - log_frequencies.mean())


def unigram_log_probabilities(token_counts: NDArray[np.int64], vocab_size: int) -> NDArray[np.float64]:
    """Word frequencies, with one added to each count so that no word is impossible."""
    counts = np.pad(token_counts, (0, vocab_size - len(token_counts))) + 1.0
    result: NDArray[np.float64] = np.log(counts / counts.sum())
    return result
