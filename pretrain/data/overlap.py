"""The overlap of two sets of text, by passages: runs of 13 tokens, the length by which GPT-3's tests were checked."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, count
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from pretrain.data.arrays import Flags, Ints, Keys, distinct, draw, find, offsets_of, ranges
from pretrain.data.tokenize.tokenizer import Tokenizer

PASSAGE = 13

Spans = tuple[Ints, Ints]  # the starts and lengths of stretches of text
Text = tuple[NDArray[Any], Ints, Ints]  # ids, and the spans of them that are meant

_PASSAGE_OF_LETTERS = 50
_BASE = np.uint64(0x9E3779B97F4A7C15)
_WORD = re.compile(r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u9fff]+|\S")


def window_keys(ids: NDArray[Any], size: int, where: slice | Ints = slice(None)) -> Keys:
    """A polynomial hash of the `size` ids from each place on, or from those that `where` selects."""
    if len(ids) < size:
        return np.empty(0, np.uint64)
    keys: Keys = sliding_window_view(ids, size)[where].astype(np.uint64, copy=False) @ np.full(size, _BASE).cumprod()
    return keys


def passage_size(counts: Ints, tokenizer: Tokenizer) -> int:
    """Where the tokens are letters, as DNA's are, 13 of them would match by chance."""
    commonest: list[int] = np.argsort(-counts, kind="stable")[:100].tolist()
    letters = [each for each in commonest if len(tokenizer.decode([each]).strip("# ")) <= 1]
    return _PASSAGE_OF_LETTERS if counts[letters].sum() > 0.8 * counts.sum() else PASSAGE


class Found(NamedTuple):
    starts: Ints  # of every copy of the passages that are not common, ascending
    lengths: Ints
    which: Ints  # the passage that each is a copy of
    is_common: Flags  # [passages]

    @property
    def common_share(self) -> float:
        return int(self.is_common.sum()) / max(1, len(self.is_common))

    def occurs(self, chosen: Flags) -> Flags:
        """[passages]: the common ones, and those of the copies that `chosen` marks."""
        return self.is_common | (np.bincount(self.which[chosen], minlength=len(self.is_common)) > 0)


class Passages:
    """The distinct passages of some text, to be looked for in a corpus of any size. A long text should come in blocks.

    A stretch that is shorter than a passage is known by the passage that begins with it, and only it is reported.
    """

    def __init__(self, texts: Iterable[Text], size: int) -> None:
        self.size, self._stride = size, size // 2 + 1
        # Every passage holds an anchor that begins at a multiple of the stride, so only those places are looked up.
        self._anchor = size - self._stride + 1
        none, anchors = np.empty(0, np.uint64), []
        keys, short_keys, short_lengths = [none], [none], [np.empty(0, np.int64)]
        for ids, all_starts, all_lengths in texts:
            ids, fits = ids.astype(np.uint64), all_starts + size <= len(ids)
            starts, lengths = all_starts[fits], all_lengths[fits]
            whole, parts = (
                window_keys(ids, width)[ranges(starts, np.maximum(lengths, size) - width + 1)]
                for width in (size, self._anchor)
            )
            keys.append(distinct(whole))
            anchors.append(_upper_half(parts))
            short_keys.append(window_keys(ids, size, starts[lengths < size]))
            short_lengths.append(lengths[lengths < size])
        bits = min(sum(map(len, keys)).bit_length() + 4, 31)
        self._shift, self._may_occur = np.uint64(64 - bits), np.zeros(1 << bits, bool)
        for each in chain(map(_upper_half, keys), anchors):
            self._may_occur[each >> (32 - bits)] = True
        anchors.clear()
        keys[:] = [np.concatenate(keys)]  # frees the parts before the sort
        self._keys = distinct(keys.pop())
        self._lengths = np.full(len(self._keys), size, np.int8)
        self._lengths[self._keys.searchsorted(np.concatenate(short_keys))] = np.concatenate(short_lengths)

    def __len__(self) -> int:
        return len(self._keys)

    def find_in(self, blocks: Iterable[tuple[int, Ints]], most: int) -> Found:
        """A block is its place and its ids. A passage that occurs over `most` times is common."""
        counts, found = np.zeros(len(self), np.int64), [np.empty((2, 0), np.int64)]
        for first, ids in blocks:
            starts, which = self._find(ids.view(np.uint64))
            np.add.at(counts, which, 1)
            found.append(np.stack([first + starts, which])[:, counts[which] <= most])
        starts, which = np.concatenate(found, axis=1)
        starts, which = starts[counts[which] <= most], which[counts[which] <= most]
        return Found(starts, self._lengths[which].astype(np.int64), which, counts > most)

    def _find(self, ids: Keys) -> tuple[Ints, Ints]:
        anchors = window_keys(ids, self._anchor, slice(None, None, self._stride))
        places = self._stride * np.flatnonzero(self._may_occur[anchors >> self._shift])
        starts = (places[:, None] + np.arange(1 - self._stride, 1)).ravel()
        starts = starts[(starts >= 0) & (starts + self.size <= len(ids))]
        keys = window_keys(ids, self.size, starts)
        likely = self._may_occur[keys >> self._shift]
        is_found, which = find(keys[likely], self._keys)
        return starts[likely][is_found], which[is_found]


def _upper_half(keys: Keys) -> NDArray[np.uint32]:
    return (keys >> np.uint64(32)).astype(np.uint32)


def joined(starts: Ints, lengths: Ints) -> Spans:
    """Stretches in ascending order, with those that touch or overlap as one."""
    ends = np.maximum.accumulate(starts + lengths)
    is_first = np.append(True, starts[1:] > ends[:-1])[: len(starts)]
    return starts[is_first], ends[np.roll(is_first, -1)] - starts[is_first]


def inside(places: Ints, spans: Spans) -> Flags:
    """`spans` are in ascending order, and do not overlap."""
    starts, lengths = spans
    return starts.searchsorted(places, "right") > (starts + lengths).searchsorted(places, "right")


class TextPassages:
    """The passages of some texts, whatever their case, spacing or Unicode form. A token is a word or a sign, or a
    character of a script without spaces. A text that is shorter than a passage is one passage.

    Two sets can be compared if they were made with the same `words`.
    """

    def __init__(self, texts: Iterable[str], words: dict[str, int] | None = None) -> None:
        self.words = words = defaultdict(count(1).__next__) if words is None else words
        ids: list[int] = []
        lengths = []
        for text in texts:
            own = _WORD.findall(unicodedata.normalize("NFKC", text).casefold())
            ids += [*map(words.__getitem__, own), *[0] * (PASSAGE - len(own))]
            lengths.append(max(len(own), PASSAGE))
        self.ids = np.array(ids, dtype=np.int64)  # [tokens], with 0 as padding
        self.offsets = offsets_of(np.array(lengths, dtype=np.int64))
        counts = np.diff(self.offsets) - PASSAGE + 1
        self.owners = np.repeat(np.arange(len(counts)), counts)  # [passages]: the number of each one's text
        starts = ranges(self.offsets[:-1], counts)
        self.keys = draw(window_keys(self.ids.view(np.uint64), PASSAGE)[starts], 0)  # [passages]
