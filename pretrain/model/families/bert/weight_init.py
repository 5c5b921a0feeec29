"""BERT's own initialisations: heads that attend to their neighbours, and word vectors from co-occurrence counts."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from pretrain.data import TrainingData
from pretrain.model.families.bert.model import Bert
from pretrain.model.families.family import HeadStart
from pretrain.model.init.corpus_vectors import CorpusVectors, offset_of, word_scale
from pretrain.model.init.weight_init import init_output_bias

_CHANNELS = 32  # of the position table, which hold sinusoids
_AMPLITUDE = 0.04
_GAIN = 1.3


@torch.no_grad()
def init_neighbours(
    model: Bert, token_counts: NDArray[np.int64], most_channels: int = _CHANNELS, amplitude: float = _AMPLITUDE
) -> int:
    """Make each head attend to a neighbouring token, which a new model takes thousands of steps to learn.

    The first channels hold sinusoidal position embeddings. A head's keys copy them, and its queries copy them rotated
    by the head's offset, so its score peaks that many tokens away. The output bias starts at the log frequencies.
    Returns the number of those channels.
    """
    config, tables = model.config, model.bert.embeddings
    head_size = config.hidden_size // config.num_attention_heads
    sinusoids = min(most_channels, head_size // 2, min(config.hidden_size, config.embedding_width) // 4) // 2
    channels = 2 * sinusoids
    frequencies = 0.9 * math.pi * torch.logspace(0, -6, sinusoids, base=2)
    angles = torch.arange(config.max_position_embeddings)[:, None] * frequencies
    tables.position_embeddings.weight.zero_()[:, :channels] = amplitude * torch.cat([angles.cos(), angles.sin()], 1)
    tables.word_embeddings.weight[:, :channels] = 0
    if config.type_vocab_size:
        tables.token_type_embeddings.weight[:, :channels] = 0
    if config.embedding_width != config.hidden_size:  # the tables' channels become the first of the layers'
        model.bert.embeddings_project.weight[: config.embedding_width].zero_().diagonal().fill_(1)

    for depth, layer in enumerate(model.bert.encoder.layer):
        for head in range(config.num_attention_heads):
            turn = frequencies * offset_of(depth * config.num_attention_heads + head)
            cos, sin = turn.cos().diag(), turn.sin().diag()
            rotation = torch.cat([torch.cat([cos, -sin], 1), torch.cat([sin, cos], 1)])
            rows = slice(head * head_size, head * head_size + channels)
            layer.attention.self.key.weight[rows].zero_()[:, :channels] = _GAIN * torch.eye(channels)
            layer.attention.self.query.weight[rows].zero_()[:, :channels] = _GAIN * rotation

    init_output_bias(model, token_counts)
    return channels


@torch.no_grad()
def init_from_corpus(model: Bert, data: TrainingData, sample_length: int, seed: int) -> None:
    """Set a new model's weights from co-occurrence counts, so that it predicts a word from its neighbours.

    The word table gets vectors that are similar for words in similar contexts. The first layer's heads look at
    the neighbours, and map each one's vector to that of the word to be expected beside it. The residual stream takes
    the sum to the decoder, which is the word table again.
    """
    config, tables = model.config, model.bert.embeddings
    width = min(config.hidden_size, config.embedding_width)
    scale = word_scale(width)
    tables.word_embeddings.weight.mul_(0.1 * scale / config.initializer_range)
    if config.type_vocab_size:
        tables.token_type_embeddings.weight.mul_(0.2 * scale / config.initializer_range)
    channels = init_neighbours(model, data.token_counts, _CHANNELS // 2, 1.6 * scale)

    vectors = CorpusVectors(data, sample_length, config.vocab_size, width - channels, seed)
    tables.word_embeddings.weight[:, channels:width] += vectors.table(scale)
    attention = model.bert.encoder.layer[0].attention
    values, mixer = attention.self.value.weight[:, channels:width], attention.output.dense.weight[channels:width]
    vectors.add_guesses(values, mixer, config.num_attention_heads)
    model.cls.predictions.transform.dense.weight.diagonal().add_(0.5)


HEAD_STARTS: dict[str, HeadStart] = {
    "neighbours": lambda model, data, *_: init_neighbours(model, data.token_counts),
    "corpus": init_from_corpus,
}
