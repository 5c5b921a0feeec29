"""Sentences and pairs as token ids, laid out and cut as the saved tokenizer will do it."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
import tokenizers

from pretrain.data import Batch, Tokenizer
from pretrain.data.arrays import Ints, offsets_of, ranges
from pretrain.errors import UserError
from pretrain.model import ModelConfig

_AT_ONCE = 4096  # texts


@dataclass(frozen=True)
class Encoded:
    ids: Ints  # [tokens]
    types: Ints  # [tokens]
    offsets: Ints  # [examples + 1]
    truncated: int  # examples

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
        return Batch(self.ids[places], self.types[places], ranges(0, lengths), offsets_of(lengths), none, none, none)


class Encoder:
    """For examples of `parts` texts: one or two."""

    def __init__(self, tokenizer: Tokenizer, config: ModelConfig, parts: int, max_length: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save(folder)
            probe = tokenizers.Tokenizer.from_file(str(Path(folder, "tokenizer.json"))).encode(*"ab"[:parts])
        if probe.ids[:1] != [tokenizer.cls_id]:
            raise UserError("the tokenizer does not begin a text with its [CLS] token, which a classifier reads")
        types = probe.type_ids if config.segments > 1 else [0] * len(probe)
        # Runs of special tokens, which have no part, and the places of the texts: (part, type, ids).
        runs = groupby(zip(probe.sequence_ids, types, probe.ids, strict=True), key=lambda token: token[:2])
        self._template = [(part, kind, np.array([token[2] for token in run])) for (part, kind), run in runs]
        self._room = max_length - probe.sequence_ids.count(None)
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
