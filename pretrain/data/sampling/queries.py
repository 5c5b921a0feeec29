"""Queries for passages that have none: a passage's sentences, and crops around its rare words."""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from pretrain.data.arrays import Ints, Keys, below, chance, draw, ranges
from pretrain.data.tokenize.tokenizer import SENTENCE, WORD, Tokenizer

_SHORTEST_CROP, _LONGEST_CROP, _LONGEST_SENTENCE = 6, 18, 64  # tokens
_INTO_A_WORD = 4  # tokens by which a crop grows at each end, to hold whole words


class Queries(NamedTuple):
    """Runs of the passages' tokens, passage by passage."""

    owners: Ints
    starts: Ints
    lengths: Ints


def rarity_of(counts: Ints) -> Ints:
    """[vocab]: how readily each token becomes the centre of a query. Whole numbers make sums exact in any batch."""
    return 1 + (2**20 / np.sqrt(1 + counts)).astype(np.int64)


def token_counts(ids: Ints, offsets: Ints, words: int) -> scipy.sparse.csr_array:
    """[texts, words]"""
    counts = scipy.sparse.csr_array((np.ones(len(ids), np.float32), ids, offsets), (len(offsets) - 1, words), copy=True)
    counts.sum_duplicates()
    return counts


def draw_queries(
    tokenizer: Tokenizer,
    ids: Ints,
    offsets: Ints,
    keys: Keys,
    rarity: Ints,
    tokens_apart: int,
    sentence_share: float,
) -> Queries:
    """At least one for each passage, which must have a token. A passage's depend on its tokens and its key alone."""
    counts = -(-np.diff(offsets) // tokens_apart)
    owners = np.arange(len(counts)).repeat(counts)
    first, end, own = offsets[owners], offsets[owners + 1], draw(keys[owners], ranges(0, counts))
    sums = np.append(0, rarity[ids].cumsum())
    centres = sums.searchsorted(sums[first] + below(draw(own, 0), sums[end] - sums[first]), "right") - 1

    breaks = np.concatenate([tokenizer.breaks(passage) for passage in np.split(ids, offsets[1:-1])] + [[SENTENCE]])
    breaks[offsets] = SENTENCE
    words, sentences = np.flatnonzero(breaks >= WORD), np.flatnonzero(breaks == SENTENCE)
    size = _SHORTEST_CROP + below(draw(own, 1), _LONGEST_CROP - _SHORTEST_CROP + 1)
    starts = np.maximum(first, np.minimum(centres - below(draw(own, 2), size), end - size))
    stops = np.minimum(starts + size, end)
    starts = np.maximum(words[words.searchsorted(starts, "right") - 1], starts - _INTO_A_WORD)
    stops = np.minimum(words[words.searchsorted(stops)], stops + _INTO_A_WORD)

    after = sentences.searchsorted(centres, "right")
    length = sentences[after] - sentences[after - 1]
    is_sentence = chance(draw(own, 3), sentence_share) & (length >= _SHORTEST_CROP) & (length <= _LONGEST_SENTENCE)
    return Queries(
        owners, np.where(is_sentence, sentences[after - 1], starts), np.where(is_sentence, length, stops - starts)
    )
