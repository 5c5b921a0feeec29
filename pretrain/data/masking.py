"""Choosing the tokens to predict, and hiding them."""

import numpy as np

from pretrain.data.arrays import Ints, Keys, below, draw, offsets_of, ranges
from pretrain.data.tokenizer import Tokenizer

_LONGEST_WORD = 16  # tokens; in a script without spaces, a "word" may be the whole sequence
_NEVER = np.iinfo(np.uint64).max


def choose_targets(ids: Ints, lengths: Ints, keys: Keys, tokenizer: Tokenizer, rate: float, whole_words: bool) -> Ints:
    """Ascending positions of `rate` of each sample's ordinary tokens, and of at least one if it has any.

    `ids` holds samples of `lengths` tokens end to end, and `keys` one random key for each.
    """
    sample, column = np.repeat(np.arange(len(lengths)), lengths), ranges(0, lengths)
    unit = column
    if whole_words:
        positions = np.arange(len(ids))
        into_word = positions - np.maximum.accumulate(positions * (tokenizer.word_starts(ids) | (column == 0)))
        unit = column - into_word % _LONGEST_WORD
    ordinary = tokenizer.ordinary[ids]
    lots = np.where(ordinary, draw(keys[sample], unit), _NEVER)  # the lowest lots win; a word's tokens share one

    table = np.full((len(lengths), lengths.max()), _NEVER, dtype=np.uint64)  # [samples, longest]
    table[sample, column] = lots
    table.sort(axis=1)
    firsts = offsets_of(lengths)[:-1]
    wanted = np.maximum(np.rint(rate * np.add.reduceat(ordinary, firsts)).astype(np.int64), 1)
    last = table[np.arange(len(lengths)), wanted - 1][sample]
    chosen = ordinary & (lots <= last)
    if whole_words:
        # The word on the border is left out where that comes closer to the rate.
        with_it, without = np.add.reduceat(chosen, firsts), np.add.reduceat(lots < last, firsts)
        chosen &= (lots < last) | ((without == 0) | (with_it - wanted <= wanted - without))[sample]
    return np.flatnonzero(chosen)


def corrupt(labels: Ints, keys: Keys, tokenizer: Tokenizer) -> Ints:
    """What the model sees in place of each target: 80% [MASK], 10% a random ordinary token, 10% the token itself."""
    tenth = below(draw(keys, 0), 10)
    random_ids = tokenizer.ordinary_ids[below(draw(keys, 1), len(tokenizer.ordinary_ids))]
    return np.where(tenth < 8, tokenizer.mask_id, np.where(tenth == 8, random_ids, labels))
