"""The overlap of two sets of text, by passages: runs of 13 tokens, the length by which GPT-3's tests were checked."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pretrain.data.arrays import Flags, Ints, Keys, draw, offsets_of, ranges

PASSAGE = 13

_BASE = 0x9E3779B97F4A7C15
_WORD = re.compile(r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u9fff]+|\S")


def window_keys(ids: NDArray[Any], size: int) -> Keys:
    """[len(ids) - size + 1]: a polynomial hash of each run of `size` ids, built by doubling."""
    if size == 1 or len(ids) < size:
        return ids[: max(0, len(ids) - size + 1)].astype(np.uint64)
    half = size // 2
    keys = window_keys(ids, half)
    keys = keys[:-half] * np.uint64(pow(_BASE, half, 1 << 64)) + keys[half:]
    return keys[:-1] * np.uint64(_BASE) + ids[size - 1 :].astype(np.uint64) if size % 2 else keys


def covered(total: int, starts: Ints, lengths: Ints) -> Flags:
    """[total]: which places lie in one of these stretches."""
    edges = np.bincount(starts, minlength=total + 1) - np.bincount(starts + lengths, minlength=total + 1)
    return np.cumsum(edges[:total]) > 0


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
        self.offsets = offsets_of(np.array(lengths, dtype=np.int64))
        counts = np.diff(self.offsets) - PASSAGE + 1
        self.starts = ranges(self.offsets[:-1], counts)  # [passages]
        self.owners = np.repeat(np.arange(len(counts)), counts)  # [passages]: the number of each one's text
        self.keys = draw(window_keys(np.array(ids, dtype=np.int64), PASSAGE)[self.starts], 0)  # [passages]

    def shares(self, chosen: Flags) -> NDArray[np.float64]:
        """[texts]: how much of each lies in the passages that `chosen` marks."""
        starts = self.starts[chosen]
        before = offsets_of(covered(int(self.offsets[-1]), starts, np.full(len(starts), PASSAGE)))
        return np.diff(before[self.offsets]) / np.diff(self.offsets)


def shares_in(texts: Iterable[str], others: Iterable[str]) -> NDArray[np.float64]:
    """[texts]: how much of each lies in passages that `others` have too."""
    own = TextPassages(texts)
    return own.shares(np.isin(own.keys, TextPassages(others, own.words).keys))
