"""Which labelled examples are copies of each other: the same texts, apart from case, spacing or a few words."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pretrain.data.arrays import Ints, Keys, distinct, find, offsets_of
from pretrain.data.overlap import TextPassages

_CHARACTERS = 100_000  # of a text that are compared, which is more than a model reads
_PASSAGES_PER_CHANGE = 3  # that two texts must share for each word in which they differ
_MOST_VARIANTS = 50  # of one text. A passage that more texts have is a template's or a signature's
_CANDIDATES = 3  # that each text is compared with
_AT_ONCE = 1024  # texts


class Partition:
    """Sets of numbers that can be joined."""

    def __init__(self, size: int) -> None:
        self._parents, self._sizes = list(range(size)), [1] * size

    def root(self, number: int) -> int:
        while (parent := self._parents[number]) != number:
            self._parents[number] = number = self._parents[parent]
        return number

    def join(self, a: int, b: int, most: float = np.inf) -> None:
        a, b = sorted((self.root(a), self.root(b)))
        if a != b and self._sizes[a] + self._sizes[b] <= most:
            self._parents[b] = a
            self._sizes[a] += self._sizes[b]

    def roots(self) -> Ints:
        """The lowest number of each one's set."""
        return np.array([self.root(number) for number in range(len(self._parents))], np.int64)


def joined_by(keys: Sequence[Iterable[Hashable]]) -> list[int]:
    """A group for each example. Those that share one of their keys are in one."""
    groups, firsts = Partition(len(keys)), dict[Hashable, int]()
    for row, own in enumerate(keys):
        for key in own:
            groups.join(firsts.setdefault(key, row), row)
    roots: list[int] = groups.roots().tolist()
    return roots


class Numbers(NamedTuple):
    """Three numberings of texts, each of which joins more than the one before."""

    same: dict[str, int]  # apart from case and spacing
    near: dict[str, int]  # apart from a few words
    related: dict[str, int]  # also in another order, as one sentence with other entities marked: not independent


def number_texts(texts: Iterable[str]) -> Numbers:
    different = list(dict.fromkeys(texts))
    ids, keys = _words_and_passages(different)
    _, firsts, which = np.unique([each.sum() for each in keys], return_index=True, return_inverse=True)
    copies, related = Partition(len(different)), Partition(len(different))
    for a, b, changes in _near_copies(ids, keys, np.sort(firsts)):
        for each in (copies, related) if changes else (related,):
            each.join(a, b, _MOST_VARIANTS)  # or overlapping windows of a long text would all be one
    tables = firsts[which], copies.roots()[firsts[which]], related.roots()[firsts[which]]
    return Numbers(*(dict(zip(different, each.tolist(), strict=True)) for each in tables))


def _words_and_passages(texts: Sequence[str]) -> tuple[list[NDArray[np.int32]], list[Keys]]:
    """Of each text. They are found in blocks, since that takes seven times the memory of what is kept."""
    ids, keys, words = [], [], None
    for start in range(0, len(texts), _AT_ONCE):
        block = TextPassages((text[:_CHARACTERS].rstrip(" .") for text in texts[start : start + _AT_ONCE]), words)
        ids += np.split(block.ids.astype(np.int32), block.offsets[1:-1])
        keys += np.split(block.keys, offsets_of(np.bincount(block.owners))[1:-1])
        words = block.words
    return ids, keys


def _repeated(passages: Sequence[Keys], texts: Ints) -> tuple[Keys, Ints]:
    """The passages of `texts` that occur more than once among them, and the text of each."""
    every = np.concatenate([passages[text] for text in texts])
    every.sort()
    repeated, keys, owners = distinct(every[1:][every[1:] == every[:-1]]), [], []
    for block in np.array_split(texts, -(-len(texts) // _AT_ONCE)):
        own = np.concatenate([passages[text] for text in block])
        is_repeated = find(own, repeated)[0]
        keys.append(own[is_repeated])
        owners.append(block.repeat([len(passages[text]) for text in block])[is_repeated])
    return np.concatenate(keys), np.concatenate(owners)


def _near_copies(
    ids: Sequence[NDArray[np.int32]], passages: Sequence[Keys], texts: Ints
) -> Iterator[tuple[int, int, int]]:
    """Pairs among `texts`, with the number of words in which they differ.

    What they share is counted in passages and not in words, so that a template shorter than a passage adds nothing.
    """
    keys, owners = _repeated(passages, texts)
    if not len(keys):
        return
    order = np.argsort(keys, kind="stable")
    keys, owners = keys[order], owners[order]
    new_key = np.append(True, keys[1:] != keys[:-1])
    once = new_key | np.append(True, owners[1:] != owners[:-1])  # a text may repeat a passage
    keys, owners, runs = keys[once], owners[once], np.cumsum(new_key[once]) - 1
    holders = np.bincount(runs)[runs]
    telling = (holders > 1) & (holders <= np.clip(len(texts) // 20, 5, _MOST_VARIANTS))
    keys, owners = keys[telling], owners[telling]

    # A text's candidates are those that most often come just before it among the holders of a passage.
    size, follows = len(passages) + 1, keys[1:] == keys[:-1]
    pairs, counts = np.unique((owners[1:] * size + owners[:-1])[follows], return_counts=True)
    later, earlier = np.divmod(pairs[np.lexsort((-counts, pairs // size))], size)
    best = np.arange(len(later)) - np.searchsorted(later, later) < _CANDIDATES
    order = np.argsort(owners, kind="stable")
    keys, bounds = keys[order], np.searchsorted(owners[order], np.arange(size))
    for a, b in zip(earlier[best].tolist(), later[best].tolist(), strict=True):
        shared = len(
            set(keys[bounds[a] : bounds[a + 1]].tolist()).intersection(keys[bounds[b] : bounds[b + 1]].tolist())
        )
        if shared >= _PASSAGES_PER_CHANGE:
            first, second = Counter(ids[a].tolist()), Counter(ids[b].tolist())
            changes = max(first.total(), second.total()) - (first & second).total()
            if shared >= _PASSAGES_PER_CHANGE * changes:
                yield a, b, changes
