"""Tokenizing megabytes of text at a time."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from pretrain.data.arrays import Ints, offsets_of, ranges
from pretrain.data.tokenizer import Tokenizer

_BATCH = 1 << 19  # characters in one call of the tokenizer, which needs about 40 bytes for each
_WORTH_IT = 1 << 20  # characters, below which importing Arrow costs more than it saves


def encode(texts: list[str], tokenizer: Tokenizer) -> tuple[NDArray[np.uint32], Ints]:
    """The ids of all texts end to end, and how many each text has.

    Prose repeats its words many times in a few megabytes. Where no token can cross a space, each distinct word
    is tokenized once. Arrow finds them, without holding the interpreter's lock.
    """
    if not tokenizer.splits_at_spaces or sum(map(len, texts)) < _WORTH_IT:
        return _in_batches(texts, tokenizer)
    import pyarrow.compute

    split = pyarrow.compute.split_pattern(pyarrow.array(texts), " ")
    words = split.values.dictionary_encode()
    distinct_ids, distinct_lengths = _in_batches(words.dictionary.to_pylist(), tokenizer)
    which = words.indices.to_numpy()
    lengths = distinct_lengths[which]
    ids = distinct_ids[ranges(offsets_of(distinct_lengths)[which], lengths)]
    return ids, np.diff(offsets_of(lengths)[split.offsets.to_numpy()])


def _in_batches(texts: list[str], tokenizer: Tokenizer) -> tuple[NDArray[np.uint32], Ints]:
    sizes = offsets_of(np.fromiter(map(len, texts), dtype=np.int64) + 16)
    bounds = [*np.searchsorted(sizes, np.arange(0, sizes[-1], _BATCH)), len(texts)]
    batches = [tokenizer.encode_flat(texts[start:stop]) for start, stop in pairwise(bounds)]
    return np.concatenate([ids for ids, _ in batches]), np.concatenate([lengths for _, lengths in batches])
