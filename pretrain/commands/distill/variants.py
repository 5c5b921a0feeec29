"""New texts for a classifier's student. On repeats of the same ones it would only learn those by heart."""

import numpy as np

from pretrain.data.arrays import below, chance, draw, offsets_of, ranges
from pretrain.tasks.encoding import EncodedTexts, framed, joined
from pretrain.tasks.text_setup import TextSetup

_REPLACED, _JOINED = 0.15, 0.5  # of the tokens, and of the texts
_MOST_TOKENS = 20_000_000


def with_variants(texts: EncodedTexts, setup: TextSetup, tokens: float, seed: int) -> EncodedTexts:
    """Adds about so many tokens. A variant is a text, or two in a row, in which some tokens are replaced by others."""
    tokenizer, lengths = setup.tokenizer, np.diff(texts.offsets) - 2
    if (count := int(min(tokens, _MOST_TOKENS) / (2 + (1 + _JOINED) * lengths.mean()))) < 1:
        return texts
    keys = draw(seed, np.arange(count))
    first, second = (below(draw(keys, stream), len(texts)) for stream in range(2))
    added = np.minimum(lengths[second] * chance(draw(keys, 2), _JOINED), setup.max_length - 2 - lengths[first])
    starts, sizes = texts.offsets[np.stack([first, second], 1)] + 1, np.stack([lengths[first], added], 1)
    ids = texts.ids[ranges(starts.ravel(), sizes.ravel())]
    # Replacements favour the text's rare words, and now and then bring one that it lacks.
    counts = np.bincount(texts.ids, minlength=tokenizer.vocab_size)[: tokenizer.vocab_size]
    bounds = offsets_of((100 * np.sqrt(counts + 0.25)).astype(np.int64) * tokenizer.ordinary)
    places = np.flatnonzero(chance(draw(seed + 1, np.arange(len(ids))), _REPLACED))
    ids[places] = bounds.searchsorted(below(draw(seed + 2, places), bounds[-1]), "right") - 1
    return joined([texts, framed(tokenizer, ids, sizes.sum(1), np.full(len(ids), -1), count)])
