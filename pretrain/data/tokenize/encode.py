"""Tokenizing megabytes of text at a time."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pretrain.data.arrays import Ints, offsets_of, ranges
from pretrain.data.tokenize.tokenizer import Tokenizer

_BATCH = 1 << 19  # characters in one call of the tokenizer, which needs about 40 bytes for each
_WORTH_IT = 1 << 20  # characters, below which importing Arrow costs more than it saves
_MEASURED = 1 << 16  # characters that are tokenized again, to see what unknown tokens stand for


class Encoded(NamedTuple):
    ids: NDArray[np.uint32]  # of all texts end to end
    lengths: Ints  # [texts]
    lost: int  # characters that became unknown tokens, or were dropped


def encode(texts: list[str], tokenizer: Tokenizer, exact: bool = False, by_word_from: int = _WORTH_IT) -> Encoded:
    """Unless they are `exact`, the texts' only whitespace is single spaces.

    Prose repeats its words many times in a few megabytes. Where no token can cross a space, each distinct word
    is tokenized once. Arrow finds them, without holding the interpreter's lock.
    """
    joiners = sum(text.count(each) for each in tokenizer.dropped_joiners for text in texts)
    if (
        exact
        or sum(map(len, texts)) < by_word_from
        or not (tokenizer.splits_at_spaces or tokenizer.splits_before_spaces)
    ):
        ids, lengths = encode_in_batches(texts, tokenizer)
        return Encoded(ids, lengths, joiners + _lost(texts, ids, lengths, None, tokenizer))
    import pyarrow.compute

    if tokenizer.splits_at_spaces:
        split = pyarrow.compute.split_pattern(pyarrow.array(texts), " ")
    else:  # a word keeps the space before it
        split = pyarrow.compute.split_pattern(pyarrow.array([text.replace(" ", "\n ") for text in texts]), "\n")
    words = split.values.dictionary_encode()
    distinct, which = words.dictionary.to_pylist(), words.indices.to_numpy()
    distinct_ids, distinct_lengths = encode_in_batches(distinct, tokenizer)
    lengths = distinct_lengths[which]
    ids = distinct_ids[ranges(offsets_of(distinct_lengths)[which], lengths)]
    lost = joiners + _lost(distinct, distinct_ids, distinct_lengths, which, tokenizer)
    return Encoded(ids, np.diff(offsets_of(lengths)[split.offsets.to_numpy()]), lost)


def encode_in_batches(texts: list[str], tokenizer: Tokenizer) -> tuple[NDArray[np.uint32], Ints]:
    sizes = offsets_of(np.fromiter(map(len, texts), dtype=np.int64) + 16)
    bounds = [*np.searchsorted(sizes, np.arange(0, sizes[-1], _BATCH)), len(texts)]
    batches = [tokenizer.encode_flat(texts[start:stop]) for start, stop in pairwise(bounds)]
    return np.concatenate([ids for ids, _ in batches]), np.concatenate([lengths for _, lengths in batches])


def _lost(texts: list[str], ids: NDArray[np.uint32], lengths: Ints, uses: Ints | None, tokenizer: Tokenizer) -> int:
    """`uses` names a text for each time that it occurs. Where many have unknown tokens, a sample stands for all."""
    if tokenizer.with_unknown is not tokenizer:
        tokenizer = tokenizer.with_unknown
        ids, lengths = encode_in_batches(texts, tokenizer)
    if tokenizer.unk_id is None or not len(places := np.flatnonzero(ids == tokenizer.unk_id)):
        return 0
    owners, unknown = np.unique(np.searchsorted(np.cumsum(lengths), places, side="right"), return_counts=True)
    times = np.ones_like(owners) if uses is None else np.bincount(uses)[owners]
    some = slice(None, None, 1 + sum(len(texts[each]) for each in owners.tolist()) // _MEASURED)
    lost = np.array(tokenizer.unknown_characters([texts[each] for each in owners[some].tolist()]))
    return round(float(lost @ times[some]) * float(unknown @ times) / float(unknown[some] @ times[some]))
