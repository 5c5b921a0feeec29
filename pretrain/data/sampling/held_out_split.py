"""Which text is trained on and which is held out. It depends on the text alone, not on seed or sequence length."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from pretrain.data.arrays import Flags, Ints, Keys, distinct, draw, find, ranges
from pretrain.data.corpus.storage import Corpus
from pretrain.data.overlap import PASSAGE, Spans, inside

_MOST_HELD_OUT = 1 << 20  # tokens
_WHOLE = 1 << 62  # a part length that cuts no document


@dataclass(frozen=True)
class Split:
    """Text is held out in parts of documents, each known by a hash of its content, so its copies go with it.

    All spans are in ascending order, and each lies in one document.
    """

    part_length: int
    held_out: Keys  # ascending
    cuts: Mapping[str, Spans] = field(default_factory=dict)  # what else is not trained on, by corpus fingerprint

    def training(self, corpus: Corpus) -> Iterator[Spans]:
        return (kept for kept, _ in self._sides(corpus))

    def left_out(self, corpus: Corpus) -> Iterator[Spans]:
        """All that `training` omits."""
        return (left_out for _, left_out in self._sides(corpus))

    def evaluated(self, corpus: Corpus, seen: Flags) -> Iterator[Spans]:
        """One copy of each held-out part. `seen` [held_out] keeps track of them."""
        for starts, lengths, hashes, _ in _parts(corpus, self.part_length):
            found, places = find(hashes, self.held_out)
            each, first = np.unique(places[found], return_index=True)
            chosen = np.sort(np.flatnonzero(found)[first[~seen[each]]])
            seen[each] = True
            yield starts[chosen], lengths[chosen]

    def _sides(self, corpus: Corpus) -> Iterator[tuple[Spans, Spans]]:
        for starts, lengths, hashes, first in _parts(corpus, self.part_length):
            kept = ~find(hashes, self.held_out)[0]
            joined = np.zeros(len(kept) + 1, dtype=bool)  # whether a kept part continues a kept one
            joined[1:-1] = kept[1:] & kept[:-1] & ~first[1:]
            begins, ends = starts[kept & ~joined[:-1]], (starts + lengths)[kept & ~joined[1:]]
            training, left_out = (begins, ends - begins), (starts[~kept], lengths[~kept])
            if cuts := self.cuts.get(corpus.fingerprint):
                training, cut = _divide(training, cuts)
                all_starts, all_lengths = np.concatenate([left_out, cut], axis=1)
                left_out = np.sort(all_starts), all_lengths[all_starts.argsort()]
            yield training, left_out


def _divide(spans: Spans, cuts: Spans) -> tuple[Spans, Spans]:
    """What is left of the spans, and what is cut. A remnant that is shorter than a passage is cut too."""
    starts, ends = spans[0], spans[0] + spans[1]
    cut_edges = np.concatenate([cuts[0], cuts[0] + cuts[1]])
    edges = distinct(np.concatenate([starts, ends, cut_edges[inside(cut_edges, spans)]]))
    is_text = inside(edges[:-1], spans)
    begins, lengths = edges[:-1][is_text], np.diff(edges)[is_text]
    whole = spans[1][starts.searchsorted(begins, "right") - 1]
    kept = ~inside(begins, cuts) & (lengths >= np.minimum(whole, PASSAGE))
    return (begins[kept], lengths[kept]), (begins[~kept], lengths[~kept])


def hold_out(corpora: Sequence[Corpus], share: float) -> Split:
    """The parts with the lowest hashes, up to `share` of the tokens. There is always at least one."""
    total = sum(len(corpus.tokens) for corpus in corpora)
    target = min(share * total, _MOST_HELD_OUT)
    # Documents are held out whole unless they are so long that a few would be the whole set.
    length = int(np.clip(target / 32, min(256, max(total // 8, 2)), 16_384))
    lowest, sizes = np.empty(0, dtype=np.uint64), np.empty(0, dtype=np.int64)
    for corpus in corpora:
        for _, lengths, hashes, _ in _parts(corpus, length):
            if sizes.sum() >= target:
                lengths, hashes = lengths[hashes <= lowest[-1]], hashes[hashes <= lowest[-1]]
            lowest, which = np.unique(np.concatenate([lowest, hashes]), return_inverse=True)
            sizes = np.bincount(which, weights=np.concatenate([sizes, lengths]))
            enough = np.searchsorted(np.cumsum(sizes), target) + 1
            lowest, sizes = lowest[:enough], sizes[:enough]
    return Split(length, lowest)


def without(documents: Iterable[Keys]) -> Split:
    """Leaves out the documents with these hashes."""
    hashes = [np.empty(0, dtype=np.uint64), *(draw(each, 0) for each in documents)]
    return Split(_WHOLE, np.unique(np.concatenate(hashes)))


def _parts(corpus: Corpus, longest: int) -> Iterator[tuple[Ints, Ints, Keys, Flags]]:
    """Documents cut into equal parts: start, length, hash, and whether it is its document's first."""
    for starts, lengths, hashes in corpus.blocks():
        counts = (lengths - 1) // longest + 1
        document, number = np.repeat(np.arange(len(counts)), counts), ranges(0, counts)
        size, extra = (each[document] for each in np.divmod(lengths, counts))
        begins = starts[document] + number * size + np.minimum(number, extra)
        yield begins, size + (number < extra), draw(hashes[document], number), number == 0
