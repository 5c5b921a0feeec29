"""Which text is trained on and which is held out. It depends on the text alone, not on seed or sequence length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pretrain.data.arrays import Flags, Ints, Keys, draw, find, ranges
from pretrain.data.corpus.storage import Corpus

Spans = tuple[Ints, Ints]  # starts and lengths, in ascending order, of stretches that each lie in one document

_MOST_HELD_OUT = 1 << 20  # tokens
_WHOLE = 1 << 62  # a passage length that cuts no document


@dataclass(frozen=True)
class Split:
    """Text is held out in passages, identified by a hash of their content, so no copy of one is trained on."""

    passage_length: int
    held_out: Keys  # ascending

    def training(self, corpus: Corpus) -> Iterator[Spans]:
        for starts, lengths, hashes, first in _passages(corpus, self.passage_length):
            kept = ~find(hashes, self.held_out)[0]
            joined = np.zeros(len(kept) + 1, dtype=bool)  # whether a kept passage continues a kept one
            joined[1:-1] = kept[1:] & kept[:-1] & ~first[1:]
            begins, ends = starts[kept & ~joined[:-1]], (starts + lengths)[kept & ~joined[1:]]
            yield begins, ends - begins

    def left_out(self, corpus: Corpus, seen: Flags | None = None) -> Iterator[Spans]:
        """All that `training` omits or, with `seen` [held_out] to keep track, one copy of each passage."""
        for starts, lengths, hashes, _ in _passages(corpus, self.passage_length):
            found, places = find(hashes, self.held_out)
            chosen = np.flatnonzero(found)
            if seen is not None:
                distinct, first = np.unique(places[chosen], return_index=True)
                chosen = np.sort(chosen[first[~seen[distinct]]])
                seen[distinct] = True
            yield starts[chosen], lengths[chosen]


def hold_out(corpora: Sequence[Corpus], share: float) -> Split:
    """The passages with the lowest hashes, up to `share` of the tokens. There is always at least one."""
    total = sum(len(corpus.tokens) for corpus in corpora)
    target = min(share * total, _MOST_HELD_OUT)
    # Documents are held out whole unless they are so long that a few would be the whole set.
    length = int(np.clip(target / 32, min(256, max(total // 8, 2)), 16_384))
    lowest, sizes = np.empty(0, dtype=np.uint64), np.empty(0, dtype=np.int64)
    for corpus in corpora:
        for _, lengths, hashes, _ in _passages(corpus, length):
            if sizes.sum() >= target:
                lengths, hashes = lengths[hashes <= lowest[-1]], hashes[hashes <= lowest[-1]]
            lowest, which = np.unique(np.concatenate([lowest, hashes]), return_inverse=True)
            sizes = np.bincount(which, weights=np.concatenate([sizes, lengths]))
            enough = np.searchsorted(np.cumsum(sizes), target) + 1
            lowest, sizes = lowest[:enough], sizes[:enough]
    return Split(length, lowest)


def without(corpora: Sequence[Corpus]) -> Split:
    """Leaves out the documents of these corpora."""
    hashes = [np.empty(0, dtype=np.uint64), *(draw(corpus.hashes.whole(), 0) for corpus in corpora)]
    return Split(_WHOLE, np.unique(np.concatenate(hashes)))


def _passages(corpus: Corpus, longest: int) -> Iterator[tuple[Ints, Ints, Keys, Flags]]:
    """Documents cut into equal parts: start, length, hash, and whether it is its document's first."""
    for starts, lengths, hashes in corpus.blocks():
        counts = (lengths - 1) // longest + 1
        document, number = np.repeat(np.arange(len(counts)), counts), ranges(0, counts)
        size, extra = (each[document] for each in np.divmod(lengths, counts))
        begins = starts[document] + number * size + np.minimum(number, extra)
        yield begins, size + (number < extra), draw(hashes[document], number), number == 0
