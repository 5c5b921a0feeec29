"""Texts and pairs of texts as token ids, laid out and cut as the saved tokenizer will do it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from pretrain.data import Batch, Tokenizer
from pretrain.data.arrays import Ints, offsets_of, ranges
from pretrain.data.tokenize.huggingface import PythonTokenizer
from pretrain.data.tokenize.starts import encode_starts
from pretrain.model import ModelConfig

_AT_ONCE = 4096  # texts


@dataclass(frozen=True)
class EncodedTexts:
    ids: Ints  # [tokens]
    types: Ints  # [tokens]
    offsets: Ints  # [sequences + 1]
    outputs: int  # one for each sequence or, with `marks`, for each word or token that is marked
    truncated: int = 0  # sequences
    marks: Ints | None = None  # [tokens]: the label of each token whose output is wanted, and -1 for the others
    unplaced_id: int = -1  # RoBERTa gives its padding token no position, even where a text spells it out

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def outputs_of(self, rows: Ints) -> Ints:
        """The numbers of the outputs that these sequences give, in order."""
        if self.marks is None:
            return rows
        marks = self.marks[ranges(self.offsets[rows], self.offsets[rows + 1] - self.offsets[rows])]
        return marks[marks >= 0]

    def split(self, rows: Ints, most_rows: int | None, most_tokens: int) -> list[Ints]:
        """`rows` in equal parts of at most `most_rows` or, without that, about `most_tokens`."""
        tokens = int((self.offsets[rows + 1] - self.offsets[rows]).sum())
        parts = -(-len(rows) // most_rows) if most_rows else min(len(rows), -(-tokens // most_tokens))
        return np.array_split(rows, parts) if parts else []

    def batch(self, rows: Ints) -> Batch:
        lengths, none = self.offsets[rows + 1] - self.offsets[rows], np.empty(0, np.int64)
        places = ranges(self.offsets[rows], lengths)
        marks = none if self.marks is None else self.marks[places]
        ids, offsets, targets = self.ids[places], offsets_of(lengths), np.flatnonzero(marks >= 0)
        before = offsets_of(ids != self.unplaced_id)
        positions = np.where(ids != self.unplaced_id, before[:-1] - before[offsets[:-1]].repeat(lengths), -1)
        return Batch(ids, self.types[places], positions, offsets, targets, marks[targets], none)

    def for_model(self, config: ModelConfig) -> "EncodedTexts":
        return replace(self, unplaced_id=config.pad_token_id) if getattr(config, "position_offset", 0) else self


def joined(parts: Sequence[EncodedTexts]) -> EncodedTexts:
    """Of texts that have one output each."""
    ids, types = np.concatenate([each.ids for each in parts]), np.concatenate([each.types for each in parts])
    offsets = offsets_of(np.concatenate([np.diff(each.offsets) for each in parts]))
    truncated = sum(each.truncated for each in parts)
    return EncodedTexts(ids, types, offsets, len(offsets) - 1, truncated, unplaced_id=parts[0].unplaced_id)


def framed(tokenizer: Tokenizer, ids: Ints, lengths: Ints, marks: Ints, outputs: int) -> EncodedTexts:
    """Runs of tokens as sequences, each between [CLS] and [SEP]."""
    offsets = offsets_of(lengths + 2)
    inner = ranges(offsets[:-1] + 1, lengths)
    all_ids, all_marks = np.full(offsets[-1], tokenizer.sep_id), np.full(offsets[-1], -1)
    all_ids[offsets[:-1]], all_ids[inner], all_marks[inner] = tokenizer.cls_id, ids, marks
    return EncodedTexts(all_ids, np.zeros_like(all_ids), offsets, outputs, marks=all_marks)


def special_count(tokenizer: Tokenizer, texts: int) -> int:
    """The tokens that are put around one text, or two."""
    return len(tokenizer.template(texts)) - texts


def laid_out(tokenizer: Tokenizer, config: ModelConfig, rows: Sequence[Sequence[Ints]]) -> EncodedTexts:
    """Each row's one or two runs of tokens, with the special tokens around them."""
    places = [(part, kind * (config.segments > 1), id) for part, kind, id in tokenizer.template(len(rows[0]))]
    # Runs of special tokens, which have no part, and the places of the texts: (part, type, ids).
    runs = groupby(places, key=lambda place: place[:2])
    template = [(part, kind, np.array([place[2] for place in run])) for (part, kind), run in runs]
    pieces = [run if part is None else row[part] for row in rows for part, _, run in template]
    sizes = np.array([len(piece) for piece in pieces])
    types = np.tile([kind for _, kind, _ in template], len(rows)).repeat(sizes)
    offsets = offsets_of(sizes.reshape(len(rows), -1).sum(1))
    return EncodedTexts(np.concatenate(pieces), types, offsets, len(rows)).for_model(config)


def encode_texts(
    tokenizer: Tokenizer, config: ModelConfig, columns: Sequence[Sequence[str]], max_length: int
) -> EncodedTexts:
    """One column of texts, or the two columns of pairs."""
    room, rows, truncated = max_length - special_count(tokenizer, len(columns)), [], 0
    for start in range(0, len(columns[0]), _AT_ONCE):
        for texts in encode_starts([each[start : start + _AT_ONCE] for each in columns], tokenizer.as_stock, room):
            kept = _cut([len(text) for text in texts], room, isinstance(tokenizer, PythonTokenizer))
            truncated += sum(kept) < sum(map(len, texts))
            rows.append([text[:count].copy() for text, count in zip(texts, kept, strict=True)])
    return replace(laid_out(tokenizer, config, rows), truncated=truncated)


def _cut(lengths: list[int], room: int, in_python: bool) -> list[int]:
    """The longer text is cut first. If both are, it keeps the odd token, but in Python tokenizers the first does."""
    if len(lengths) == 1 or sum(lengths) <= room:
        return [min(length, room) for length in lengths]
    shorter = min(*lengths, room // 2)
    is_first_shorter = lengths[0] <= (shorter if in_python else lengths[1])
    return [shorter, room - shorter] if is_first_shorter else [room - shorter, shorter]
