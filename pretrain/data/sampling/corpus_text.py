"""A corpus's text in the forms that the search for overlap takes."""

from collections.abc import Iterable, Iterator

import numpy as np

from pretrain.data.arrays import Ints, offsets_of, ranges
from pretrain.data.corpus.storage import Corpus
from pretrain.data.overlap import Spans, Text, joined
from pretrain.ticker import Ticker

_BLOCK = 1 << 18  # tokens


def all_of(spans: Iterable[Spans]) -> Spans:
    """Joined across the ends of documents, which another reading of the same file would put elsewhere."""
    starts, lengths = np.concatenate([np.empty((2, 0), np.int64), *spans], axis=1)
    return joined(np.sort(starts), lengths[starts.argsort()])


def text_of(corpus: Corpus, spans: Iterable[Spans], size: int) -> Iterator[Text]:
    """In blocks, one of which holds each run of `size` tokens. A shorter stretch comes with the tokens after it."""
    starts, lengths = all_of(spans)
    counts = np.maximum(lengths - size, 0) // _BLOCK + 1
    skipped = _BLOCK * ranges(0, counts)
    starts, lengths = starts.repeat(counts) + skipped, np.minimum(lengths.repeat(counts) - skipped, _BLOCK + size - 1)
    read = np.maximum(lengths, size)
    firsts = np.flatnonzero(np.diff(offsets_of(read)[:-1] // _BLOCK, prepend=-1))
    for block in map(slice, firsts, [*firsts[1:], None]):
        ids = corpus.tokens[np.minimum(ranges(starts[block], read[block]), len(corpus.tokens) - 1)]
        yield ids, offsets_of(read[block])[:-1], lengths[block]


def blocks_of(corpus: Corpus, left_out: Iterable[Spans], size: int) -> Iterator[tuple[int, Ints]]:
    """Each run of `size` tokens lies in one block. What is left out reads as -1."""
    tokens = corpus.arrays.open("tokens.bin", corpus.manifest["dtype"])  # this mapping reads ahead
    starts, lengths = all_of(left_out)
    ends, ticker = starts + lengths, Ticker("Looking for overlap: block", -(-len(tokens) // _BLOCK))
    for first in range(0, len(tokens), _BLOCK):
        ids = tokens[first : first + _BLOCK + size - 1].astype(np.int64)
        near = slice(ends.searchsorted(first, "right"), starts.searchsorted(first + len(ids)))
        begins, stops = (np.clip(each[near] - first, 0, len(ids)) for each in (starts, ends))
        ids[ranges(begins, stops - begins)] = -1
        yield first, ids
        ticker.tick()
