"""ModernBERT's initialisation from corpus statistics. With no position table, rotary angles aim its heads."""

import torch

from pretrain.data import TrainingData
from pretrain.model.families.modernbert.model import ModernBert
from pretrain.model.init.corpus_vectors import CorpusVectors, offset_of, word_scale
from pretrain.model.init.weight_init import init_output_bias

_CHANNELS = 8  # of the word table, which are the same for every word and so stand in for a bias
_AMPLITUDE = 1.5  # theirs, in root mean squares of a word's vector
_PAIRS = 8  # the fastest rotary pairs of a head, which find the neighbour
_LEAD = 3.0  # of that neighbour's attention logit over those of the tokens beside it


@torch.no_grad()
def init_from_corpus(model: ModernBert, data: TrainingData, sample_length: int, seed: int) -> None:
    """As BERT's: word vectors from co-occurrence, and attention heads that predict a word from its neighbours.

    A head's keys are a constant vector, and its queries are that vector turned by the head's offset. The rotary
    positions then make its score peak that many tokens away.
    """
    config, table = model.config, model.model.embeddings.tok_embeddings.weight
    width, heads = config.hidden_size, config.num_attention_heads
    scale, channels, half = word_scale(width), min(_CHANNELS, width // 8 * 2), width // heads // 2
    signs = (-1.0) ** torch.arange(channels)  # alternating, since a norm subtracts the mean
    vectors = CorpusVectors(data, sample_length, config.vocab_size, width - channels, seed)
    table.mul_(0.1 * scale / config.initializer_range)[:, channels:] += vectors.table(scale)
    table[:, :channels] = _AMPLITUDE * scale * signs
    reads_one = signs / (channels * _AMPLITUDE)

    for depth, layer in enumerate(model.model.layers):
        theta = config.global_rope_theta if layer.window is None else config.local_rope_theta
        frequencies = theta ** -(torch.arange(pairs := min(_PAIRS, max(1, half // 2))) / half)
        gain = (_LEAD * (2 * half) ** 0.5 / (1 - frequencies.cos()).sum()).sqrt()
        queries, keys, _ = layer.attn.Wqkv.weight.view(3, heads, 2, half, width)[..., :pairs, :]
        for head in range(heads):
            for rows, turn in ((queries, frequencies * offset_of(depth * heads + head)), (keys, 0 * frequencies)):
                rows[head].zero_()[..., :channels] = gain * torch.stack([turn.cos(), turn.sin()])[..., None] * reads_one

    attention = model.model.layers[0].attn
    vectors.add_guesses(attention.Wqkv.weight[2 * width :, channels:], attention.Wo.weight[channels:], heads)
    model.head.dense.weight.diagonal().add_(0.5)
    init_output_bias(model, data.token_counts)
