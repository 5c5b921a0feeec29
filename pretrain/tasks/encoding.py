"""Texts, pairs of texts and lists of words as token ids, laid out and cut as the saved tokenizer will do it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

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
    outputs: int  # one for each sequence or, with `marks`, for each word
    truncated: int = 0  # sequences
    marks: Ints | None = None  # [tokens]: the label of each token whose output is wanted, and -1 for the others
    unplaced_id: int = -1  # RoBERTa gives its padding token no position, even where a text spells it out

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def outputs_of(self, rows: Ints) -> Ints:
        """The numbers of the outputs that these sequences give, in order."""
        return rows if self.marks is None else self.batch(rows).labels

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


def framed(tokenizer: Tokenizer, ids: Ints, lengths: Ints, marks: Ints, outputs: int) -> EncodedTexts:
    """Runs of tokens as sequences, each between [CLS] and [SEP]."""
    offsets = offsets_of(lengths + 2)
    inner = ranges(offsets[:-1] + 1, lengths)
    all_ids, all_marks = np.full(offsets[-1], tokenizer.sep_id), np.full(offsets[-1], -1)
    all_ids[offsets[:-1]], all_ids[inner], all_marks[inner] = tokenizer.cls_id, ids, marks
    return EncodedTexts(all_ids, np.zeros_like(all_ids), offsets, outputs, marks=all_marks)


def encode_texts(
    tokenizer: Tokenizer, config: ModelConfig, columns: Sequence[Sequence[str]], max_length: int
) -> EncodedTexts:
    """One column of texts, or the two columns of pairs."""
    places = [(part, kind * (config.segments > 1), id) for part, kind, id in tokenizer.template(len(columns))]
    # Runs of special tokens, which have no part, and the places of the texts: (part, type, ids).
    runs = groupby(places, key=lambda place: place[:2])
    template = [(part, kind, np.array([place[2] for place in run])) for (part, kind), run in runs]
    room = max_length - (len(places) - len(columns))
    ids, types, lengths, truncated = [], [], [], 0
    for start in range(0, len(columns[0]), _AT_ONCE):
        pieces: list[tuple[Ints, int]] = []
        for texts in encode_starts([each[start : start + _AT_ONCE] for each in columns], tokenizer.as_stock, room):
            kept = _cut([len(text) for text in texts], room, isinstance(tokenizer, PythonTokenizer))
            truncated += sum(kept) < sum(map(len, texts))
            own = [(run if part is None else texts[part][: kept[part]], kind) for part, kind, run in template]
            lengths.append(sum(len(piece) for piece, _ in own))
            pieces += own
        ids.append(np.concatenate([piece for piece, _ in pieces]))
        types.append(np.repeat([kind for _, kind in pieces], [len(piece) for piece, _ in pieces]))
    return EncodedTexts(
        np.concatenate(ids), np.concatenate(types), offsets_of(np.array(lengths)), len(lengths), truncated
    ).for_model(config)


def _cut(lengths: list[int], room: int, in_python: bool) -> list[int]:
    """The longer text is cut first. If both are, it keeps the odd token, but in Python tokenizers the first does."""
    if len(lengths) == 1 or sum(lengths) <= room:
        return [min(length, room) for length in lengths]
    shorter = min(*lengths, room // 2)
    is_first_shorter = lengths[0] <= (shorter if in_python else lengths[1])
    return [shorter, room - shorter] if is_first_shorter else [room - shorter, shorter]


def windows(tokenizer: Tokenizer, sentences: Sequence[Sequence[str]], room: int) -> EncodedTexts:
    """Sequences in which each word's first piece is marked once, with the word's number.

    A sentence of over `room` pieces becomes windows that overlap by half, and a word is marked in the one whose middle
    is nearest. A word is cut to `room` pieces.
    """
    distinct: dict[str, int] = {}
    words = np.array([distinct.setdefault(word, len(distinct)) for sentence in sentences for word in sentence])
    pieces = word_pieces(tokenizer, list(distinct), room)
    sizes = np.array([len(each) for each in pieces])
    ids = np.concatenate(pieces)[ranges(offsets_of(sizes)[words], sizes[words])]
    word_starts = offsets_of(sizes[words])
    marks, kept = np.full(len(ids), -1), np.flatnonzero(sizes[words])
    marks[word_starts[kept]] = kept

    spans = []  # where each window begins and ends, and where its own words do
    bounds = word_starts[offsets_of(np.array([len(sentence) for sentence in sentences]))].tolist()
    for first, end in pairwise(bounds):
        starts = [*range(first, end - room, room // 2), max(first, end - room)]
        cuts = [first, *((a + b + room) // 2 for a, b in pairwise(starts)), end]
        spans += [(start, min(start + room, end), *cuts[n : n + 2]) for n, start in enumerate(starts)]
    table, marks_before = np.array(spans), offsets_of(marks >= 0)
    begins, ends, own_from, own_to = table[marks_before[table[:, 3]] > marks_before[table[:, 2]]].T
    lengths = ends - begins
    places = ranges(begins, lengths)
    is_own = (own_from.repeat(lengths) <= places) & (places < own_to.repeat(lengths))
    return framed(tokenizer, ids[places], lengths, np.where(is_own, marks[places], -1), len(words))


def word_pieces(tokenizer: Tokenizer, words: Sequence[str], most: int) -> list[Ints]:
    return [ids[:most] for (ids,) in encode_starts([words], tokenizer.for_words.as_stock, most)]
