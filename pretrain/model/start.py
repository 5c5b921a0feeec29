"""The weights that a new model starts from."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from pretrain.model.bert import Bert

_CHANNELS = 32  # of the position table, which hold waves
_AMPLITUDE = 0.04
_GAIN = 1.3
_OFFSETS = (-1, 1, -2, 2)  # dealt out to the heads in turn, layer after layer


@torch.no_grad()
def start_as_published(model: Bert, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            module.weight.normal_(0, model.config.initializer_range, generator=generator)
    model.bert.embeddings.word_embeddings.weight[model.config.pad_token_id] = 0


@torch.no_grad()
def look_at_neighbours(model: Bert, token_counts: NDArray[np.int64]) -> None:
    """Give a freshly started model what it would spend its first thousands of steps finding.

    Some channels carry position as waves. A head's keys copy them, and its queries copy them turned by the head's
    offset, so its score peaks that many tokens away. The output bias starts at the words' log frequencies.
    """
    config, tables = model.config, model.bert.embeddings
    head_size = config.hidden_size // config.num_attention_heads
    waves = min(_CHANNELS, head_size // 2, config.hidden_size // 4) // 2
    channels = 2 * waves
    frequencies = 0.9 * math.pi * torch.logspace(0, -6, waves, base=2)
    angles = torch.arange(config.max_position_embeddings)[:, None] * frequencies
    tables.position_embeddings.weight.zero_()[:, :channels] = _AMPLITUDE * torch.cat([angles.cos(), angles.sin()], 1)
    tables.word_embeddings.weight[:, :channels] = 0
    tables.token_type_embeddings.weight[:, :channels] = 0

    for depth, layer in enumerate(model.bert.encoder.layer):
        for head in range(config.num_attention_heads):
            turn = frequencies * _OFFSETS[(depth * config.num_attention_heads + head) % len(_OFFSETS)]
            cos, sin = turn.cos().diag(), turn.sin().diag()
            rotation = torch.cat([torch.cat([cos, -sin], 1), torch.cat([sin, cos], 1)])
            rows = slice(head * head_size, head * head_size + channels)
            layer.attention.self.key.weight[rows].zero_()[:, :channels] = _GAIN * torch.eye(channels)
            layer.attention.self.query.weight[rows].zero_()[:, :channels] = _GAIN * rotation

    log_frequencies = torch.from_numpy(unigram_log_probabilities(token_counts, config.vocab_size))
    model.cls.predictions.bias.copy_(log_frequencies - log_frequencies.mean())


def unigram_log_probabilities(token_counts: NDArray[np.int64], vocab_size: int) -> NDArray[np.float64]:
    """Word frequencies, with one added to each count so that no word is impossible."""
    counts = np.pad(token_counts, (0, vocab_size - len(token_counts))) + 1.0
    result: NDArray[np.float64] = np.log(counts / counts.sum())
    return result
