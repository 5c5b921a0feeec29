"""Choosing the tokens to predict, and hiding them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pretrain.data.arrays import Ints, Keys, below, draw, offsets_of, ranges
from pretrain.data.batch import Batch
from pretrain.data.tokenize.tokenizer import Tokenizer

_LONGEST_WORD = 16  # tokens; in a script without spaces, a "word" may be the whole sequence
_TARGETS, _REPLACEMENTS = 3, 4  # among the random streams of a sample
_NEVER = np.iinfo(np.uint64).max


@dataclass(frozen=True)
class Drawn:
    """Samples before any corruption, with the masking that the settings ask for."""

    batch: Batch  # with no targets
    sizes: Ints  # [samples], in tokens
    keys: Keys  # [samples], random
    tokenizer: Tokenizer
    training: bool
    mask_rate: float
    whole_words: bool


Corrupt = Callable[[Drawn], Batch]


def mask(drawn: Drawn) -> Batch:
    """BERT's masking, in place. Outside training, every target is replaced by [MASK]."""
    ids, keys, tokenizer, starts = drawn.batch.input_ids, drawn.keys, drawn.tokenizer, offsets_of(drawn.sizes)
    targets = choose_targets(ids, drawn.sizes, draw(keys, _TARGETS), tokenizer, drawn.mask_rate, drawn.whole_words)
    labels, ids[targets] = ids[targets], tokenizer.mask_id
    if drawn.training:
        owner = np.searchsorted(starts, targets, side="right") - 1
        ids[targets] = replacements(labels, draw(draw(keys, _REPLACEMENTS)[owner], targets - starts[owner]), tokenizer)
    return replace(drawn.batch, targets=targets, labels=labels)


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
    draws = np.where(ordinary, draw(keys[sample], unit), _NEVER)  # the lowest are chosen; a word's tokens share one

    table = np.full((len(lengths), lengths.max()), _NEVER, dtype=np.uint64)  # [samples, longest]
    table[sample, column] = draws
    table.sort(axis=1)
    firsts = offsets_of(lengths)[:-1]
    wanted = np.maximum(np.rint(rate * np.add.reduceat(ordinary, firsts)).astype(np.int64), 1)
    last = table[np.arange(len(lengths)), wanted - 1][sample]
    chosen = ordinary & (draws <= last)
    if whole_words:
        # The last word chosen is left out where that comes closer to the rate.
        with_it, without = np.add.reduceat(chosen, firsts), np.add.reduceat(draws < last, firsts)
        chosen &= (draws < last) | ((without == 0) | (with_it - wanted <= wanted - without))[sample]
    return np.flatnonzero(chosen)


def replacements(labels: Ints, keys: Keys, tokenizer: Tokenizer) -> Ints:
    """What the model sees in place of each target: 80% [MASK], 10% a random ordinary token, 10% the token itself."""
    tenth = below(draw(keys, 0), 10)
    random_ids = tokenizer.ordinary_ids[below(draw(keys, 1), len(tokenizer.ordinary_ids))]
    return np.where(tenth < 8, tokenizer.mask_id, np.where(tenth == 8, random_ids, labels))
