"""The weights that a new model starts from."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from pretrain.data import TrainingData
from pretrain.model.bert import Bert
from pretrain.model.company import Company
from pretrain.model.encoder import Encoder

_CHANNELS = 32  # of the position table, which hold waves
_AMPLITUDE = 0.04
_GAIN = 1.3
_OFFSETS = (-1, 1, -2, 2)  # dealt out to the heads in turn, layer after layer

_WORD_SCALE = 0.1  # the root mean square of counted word vectors, at a width of 128
_GUESS_GAIN = 6.0
_MOST_TOKENS, _MOST_DIMENSIONS = 1 << 22, 256  # these bound the time that counting takes, whatever the corpus and model


@torch.no_grad()
def start_as_published(model: Encoder, seed: int) -> None:
    model.draw_weights(torch.Generator().manual_seed(seed))


@torch.no_grad()
def look_at_neighbours(
    model: Bert, token_counts: NDArray[np.int64], most_channels: int = _CHANNELS, amplitude: float = _AMPLITUDE
) -> int:
    """Give a freshly started model what it would spend its first thousands of steps finding.

    Some channels carry position as waves. A head's keys copy them, and its queries copy them turned by the head's
    offset, so its score peaks that many tokens away. The output bias starts at the words' log frequencies.
    Returns the number of those channels, which are the first.
    """
    config, tables = model.config, model.bert.embeddings
    head_size = config.hidden_size // config.num_attention_heads
    waves = min(most_channels, head_size // 2, config.hidden_size // 4) // 2
    channels = 2 * waves
    frequencies = 0.9 * math.pi * torch.logspace(0, -6, waves, base=2)
    angles = torch.arange(config.max_position_embeddings)[:, None] * frequencies
    tables.position_embeddings.weight.zero_()[:, :channels] = amplitude * torch.cat([angles.cos(), angles.sin()], 1)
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

    guess_by_frequency(model, token_counts)
    return channels


@torch.no_grad()
def guess_by_frequency(model: Encoder, token_counts: NDArray[np.int64]) -> None:
    """Set the output bias to the words' log frequencies."""
    log_frequencies = torch.from_numpy(unigram_log_probabilities(token_counts, model.config.vocab_size))
    model.decoder[1].copy_(log_frequencies - log_frequencies.mean())


@torch.no_grad()
def learn_from_counts(model: Bert, data: TrainingData, sample_length: int, seed: int) -> None:
    """Make a freshly started model one that already guesses a word from its neighbours, by counting alone.

    The word table gets vectors that are alike for words in like company. The first layer's heads look at the
    neighbours, and map each one's vector to that of the word to be expected beside it. The residual stream takes the
    sum to the decoder, which is the word table again.
    """
    config, tables = model.config, model.bert.embeddings
    width, heads = config.hidden_size, config.num_attention_heads
    scale = _WORD_SCALE * (128 / max(128, width)) ** 0.5  # keeps the spread of the logits as the width grows
    tables.word_embeddings.weight.mul_(0.1 * scale / config.initializer_range)
    tables.token_type_embeddings.weight.mul_(0.2 * scale / config.initializer_range)
    channels = look_at_neighbours(model, data.token_counts, _CHANNELS // 2, 1.6 * scale)

    generator = torch.Generator().manual_seed(seed + 1)
    company = Company(*data.text(max(1, _MOST_TOKENS // sample_length)), config.vocab_size)
    vectors = company.word_vectors(min(width - channels, _MOST_DIMENSIONS), generator)
    # Unseen words get random vectors. With a short one, [MASK] would be all position, and every head would look at it.
    unseen = ~vectors.any(dim=1)
    vectors[unseen] = torch.randn(int(unseen.sum()), vectors.shape[1], generator=generator)
    # A random rotation gives every channel the same share of the strong dimensions.
    spread = torch.linalg.qr(torch.randn(width - channels, vectors.shape[1], generator=generator)).Q
    spread *= math.sqrt((width - channels) / vectors.shape[1])
    tables.word_embeddings.weight[:, channels:] += scale * vectors @ spread.T

    attention, size = model.bert.encoder.layer[0].attention, width // heads
    guesses = [torch.linalg.svd(company.guess(vectors, offset)) for offset in _OFFSETS[:heads]]
    spread = F.normalize(spread, dim=0)
    for head in range(heads):  # heads with one offset share out its map, the strongest directions first
        turn, which = divmod(head, len(_OFFSETS))
        left, strengths, right = guesses[which]
        part = slice(turn * size, (turn + 1) * size)
        roots = (_GUESS_GAIN * strengths[part]).sqrt()
        rows = slice(head * size, head * size + len(roots))
        attention.self.value.weight[rows, channels:] += roots[:, None] * right[part] @ spread.T
        attention.output.dense.weight[channels:, rows] += spread @ left[:, part] * roots
    model.cls.predictions.transform.dense.weight.diagonal().add_(0.5)


def unigram_log_probabilities(token_counts: NDArray[np.int64], vocab_size: int) -> NDArray[np.float64]:
    """Word frequencies, with one added to each count so that no word is impossible."""
    counts = np.pad(token_counts, (0, vocab_size - len(token_counts))) + 1.0
    result: NDArray[np.float64] = np.log(counts / counts.sum())
    return result
