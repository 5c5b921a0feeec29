"""Sentences and pairs as token ids, laid out and cut as the saved tokenizer will do it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from pretrain.data import Batch, Tokenizer
from pretrain.data.arrays import Ints, offsets_of, ranges
from pretrain.model import ModelConfig

_AT_ONCE = 4096  # texts


@dataclass(frozen=True)
class Encoded:
    ids: Ints  # [tokens]
    types: Ints  # [tokens]
    offsets: Ints  # [examples + 1]
    truncated: int  # examples
    marks: Ints | None = None  # [tokens]: the label of each token whose output is wanted, and -1 for the others

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def split(self, rows: Ints, most_rows: int | None, most_tokens: int) -> list[Ints]:
        """`rows` in equal parts of at most `most_rows` or, without that, about `most_tokens`."""
        tokens = int((self.offsets[rows + 1] - self.offsets[rows]).sum())
        parts = -(-len(rows) // most_rows) if most_rows else min(len(rows), -(-tokens // most_tokens))
        return np.array_split(rows, parts) if parts else []

    def batch(self, rows: Ints) -> Batch:
        lengths, none = self.offsets[rows + 1] - self.offsets[rows], np.empty(0, np.int64)
        places = ranges(self.offsets[rows], lengths)
        marks = none if self.marks is None else self.marks[places]
        tokens, targets = (self.ids[places], self.types[places], ranges(0, lengths)), np.flatnonzero(marks >= 0)
        return Batch(*tokens, offsets_of(lengths), targets, marks[targets], none)


def framed(tokenizer: Tokenizer, ids: Ints, lengths: Ints, marks: Ints) -> Encoded:
    """Runs of tokens as sequences, each between [CLS] and [SEP]."""
    offsets = offsets_of(lengths + 2)
    inner = ranges(offsets[:-1] + 1, lengths)
    all_ids, all_marks = np.full(offsets[-1], tokenizer.sep_id), np.full(offsets[-1], -1)
    all_ids[offsets[:-1]], all_ids[inner], all_marks[inner] = tokenizer.cls_id, ids, marks
    return Encoded(all_ids, np.zeros_like(all_ids), offsets, 0, all_marks)


class TextEncoder:
    """For examples of `parts` texts: one or two."""

    def __init__(self, tokenizer: Tokenizer, config: ModelConfig, parts: int, max_length: int) -> None:
        places = [(part, kind * (config.segments > 1), id) for part, kind, id in tokenizer.template(parts)]
        # Runs of special tokens, which have no part, and the places of the texts: (part, type, ids).
        runs = groupby(places, key=lambda place: place[:2])
        self._template = [(part, kind, np.array([place[2] for place in run])) for (part, kind), run in runs]
        self._room = max_length - (len(places) - parts)
        self._tokenizer = tokenizer

    def encode(self, columns: Sequence[Sequence[str]]) -> Encoded:
        ids, types, lengths, truncated = [], [], [], 0
        for start in range(0, len(columns[0]), _AT_ONCE):
            pieces: list[tuple[Ints, int]] = []
            for texts in zip(
                *(self._tokenizer.encode(each[start : start + _AT_ONCE]) for each in columns), strict=True
            ):
                kept = _cut([len(text) for text in texts], self._room)
                truncated += sum(kept) < sum(map(len, texts))
                own = [(run if part is None else texts[part][: kept[part]], kind) for part, kind, run in self._template]
                lengths.append(sum(len(piece) for piece, _ in own))
                pieces += own
            ids.append(np.concatenate([piece for piece, _ in pieces]))
            types.append(np.repeat([kind for _, kind in pieces], [len(piece) for piece, _ in pieces]))
        return Encoded(np.concatenate(ids), np.concatenate(types), offsets_of(np.array(lengths)), truncated)


def _cut(lengths: list[int], room: int) -> list[int]:
    """The longer text gives way first."""
    if len(lengths) == 1 or sum(lengths) <= room:
        return [min(length, room) for length in lengths]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]
