"""The index of samples. A sample is a window of one document, or a group of short pieces that fill one together.

pieces.bin    int64 [pieces]: start << 17 | length, in the order of samples, a sample's longest piece first
samples.bin   int64 [samples + 1]: each sample's first piece
ends.bin      int64 [spans]: where each stretch of usable text ends
checksums.bin of those three, by block
"""

import bisect
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pretrain.data.arrays import Ints, draw, offsets_of, ranges
from pretrain.data.cache import read_record
from pretrain.data.checksums import StoredArrays, write_checksums
from pretrain.data.overlap import Spans, joined
from pretrain.store.files import write_json

VERSION = 2
_LENGTH_BITS = 17
_BLOCK = 1 << 18  # pieces packed together
_SHORTEST_TAIL = 16


class Index:
    def __init__(self, folder: Path) -> None:
        self.arrays = StoredArrays(folder, read_record(folder / "index.json", VERSION, "sizes"))
        self._pieces = self.arrays.open("pieces.bin", "<i8", at_random=True)
        self._samples = self.arrays.open("samples.bin", "<i8", at_random=True)
        self._ends = self.arrays.open("ends.bin", "<i8")

    def __len__(self) -> int:
        return len(self._samples) - 1

    def pieces(self, samples: Ints) -> tuple[Ints, Ints, Ints]:
        """The starts and lengths of these samples' pieces, and how many each sample has."""
        first = self._samples[samples]
        counts = self._samples[samples + 1] - first
        starts, lengths = np.divmod(self._pieces[ranges(first, counts)], 1 << _LENGTH_BITS)
        return starts, lengths, counts

    def longest_piece(self, samples: Ints) -> tuple[Ints, Ints]:
        starts, lengths = np.divmod(self._pieces[self._samples[samples]], 1 << _LENGTH_BITS)
        return starts, lengths

    def spans(self) -> Iterator[Spans]:
        """All of its text, a block of pieces at a time."""
        for first in range(0, len(self._pieces), _BLOCK):
            yield joined(*np.divmod(np.sort(self._pieces[first : first + _BLOCK]), 1 << _LENGTH_BITS))

    def text_end(self, positions: Ints) -> Ints:
        """How far text may be read on from each position, before its document ends or held-out text begins."""
        return self._ends.unchecked[self._ends.searchsorted(positions, "right")]


def write_index(folder: Path, spans: Iterable[Spans], max_length: int, special_tokens: int) -> None:
    """`special_tokens` is how many each sequence adds to its piece."""
    folder.mkdir(exist_ok=True)
    written = 0
    with (
        (folder / "pieces.bin").open("wb") as piece_file,
        (folder / "samples.bin").open("wb") as sample_file,
        (folder / "ends.bin").open("wb") as end_file,
    ):
        sample_file.write(bytes(8))
        for span_starts, span_lengths in spans:
            end_file.write((span_starts + span_lengths).astype("<i8").tobytes())
            for starts, lengths in _windows(span_starts, span_lengths, max_length - special_tokens):
                order, counts = pack(lengths + special_tokens, max_length)
                piece_file.write((starts << _LENGTH_BITS | lengths)[order].astype("<i8").tobytes())
                sample_file.write((written + np.cumsum(counts)).astype("<i8").tobytes())
                written += len(order)
    write_json(folder / "index.json", {"version": VERSION, **write_checksums(folder)})


def _windows(starts: Ints, lengths: Ints, width: int) -> Iterator[Spans]:
    """Cut spans into windows that hold every token once. A very short last one borrows from the one before."""
    firsts = offsets_of((lengths - 1) // width + 1)
    last_cut = np.maximum(lengths - min(_SHORTEST_TAIL, width // 2), 0)
    for block in range(0, firsts[-1], _BLOCK):
        bounds = np.clip(firsts, block, block + _BLOCK)
        span = np.repeat(np.arange(len(starts)), np.diff(bounds))
        begin = (np.arange(bounds[0], bounds[-1]) - firsts[span]) * width
        length, latest = lengths[span], last_cut[span]
        end = np.where(begin + width >= length, length, np.minimum(begin + width, latest))
        begin = np.minimum(begin, latest)
        yield starts[span] + begin, end - begin


def pack(sizes: Ints, capacity: int) -> tuple[Ints, Ints]:
    """First-fit decreasing. Returns the items in the order of their bins, and the number in each bin.

    It works on the histogram of sizes: a bin's pattern is found once and repeated while items last.
    """
    full, short = np.flatnonzero(sizes == capacity), np.flatnonzero(sizes < capacity)
    # Equal sizes are shuffled, so that neighbours in the corpus do not share a bin.
    short = short[np.lexsort((draw(0, short), sizes[short]))]
    histogram = np.bincount(sizes[short], minlength=1)
    left, cursor = histogram.tolist(), offsets_of(histogram).tolist()
    available: list[int] = np.flatnonzero(histogram).tolist()
    orders: list[Any] = [full]
    counts = [np.ones(len(full), dtype=np.int64)]
    while available:
        pattern, room, limit = {}, capacity, len(available)
        while limit := bisect.bisect_right(available, room, hi=limit):
            limit -= 1
            size = available[limit]
            pattern[size] = min(room // size, left[size])
            room -= size * pattern[size]
        bins = min(left[size] // each for size, each in pattern.items())
        columns = []
        for size, each in pattern.items():
            columns.append(short[cursor[size] : cursor[size] + bins * each].reshape(bins, each))
            cursor[size] += bins * each
            left[size] -= bins * each
            if not left[size]:
                available.remove(size)
        orders.append(np.hstack(columns).ravel())
        counts.append(np.full(bins, sum(pattern.values())))
    return np.concatenate(orders), np.concatenate(counts)
