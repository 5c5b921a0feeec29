"""From sample numbers to a masked batch. Each sample depends on its number and its random key alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Protocol

import numpy as np

from pretrain.config.data import DataSettings
from pretrain.data.arrays import Flags, Ints, Keys, below, chance, draw, offsets_of, ranges
from pretrain.data.batch import Batch
from pretrain.data.corpus.storage import Corpus
from pretrain.data.overlap import Passages, Text, inside
from pretrain.data.sampling.corpus_text import all_of, blocks_of, text_of
from pretrain.data.sampling.masking import Corrupt, Drawn
from pretrain.data.sampling.packing import Index
from pretrain.data.sampling.sentence_pairs import Pairer
from pretrain.data.tokenize.tokenizer import Tokenizer

_PAIRS, _SHORTEN, _SHORT_LENGTH = range(3)  # the random streams of a sample; masking has the next two
_MOST_COPIES = 100  # of a passage, whose places are kept. One with more counts as trained on


class Samples(Protocol):
    @property
    def fingerprint(self) -> str:
        """A hash of the text that the samples come from."""

    def __len__(self) -> int: ...

    def batch(self, numbers: Ints, keys: Keys, training: bool, corrupt: Corrupt) -> Batch:
        """The batch of these samples, of which there must be at least one."""

    def text(self, size: int) -> Iterator[Text]:
        """All that its samples are made from, in blocks, for passages of this size."""

    def whole_documents(self) -> Keys:
        """The hashes of the documents of which it has every token."""

    def holds(self, passages: Passages) -> Flags:
        """[passages]: which of them are in its text."""


def special_tokens(settings: DataSettings) -> int:
    """[CLS], and a [SEP] after each segment."""
    return 3 if settings.sentence_pairs else 2


@dataclass(frozen=True)
class TextSamples:
    corpus: Corpus
    index: Index
    tokenizer: Tokenizer
    settings: DataSettings

    @property
    def fingerprint(self) -> str:
        return self.corpus.fingerprint

    def __len__(self) -> int:
        return len(self.index)

    def batch(self, numbers: Ints, keys: Keys, training: bool, corrupt: Corrupt) -> Batch:
        settings, tokenizer = self.settings, self.tokenizer
        starts, lengths, counts = self.index.pieces(numbers)  # [sequences], [sequences], [samples]
        sample, firsts = np.repeat(np.arange(len(numbers)), counts), offsets_of(counts)[:-1]
        spare = settings.max_seq_length - np.add.reduceat(lengths + special_tokens(settings), firsts)
        if training and settings.short_sequence_share:
            cut = chance(draw(keys, _SHORTEN), settings.short_sequence_share) & (lengths[firsts] > 2)
            lengths[firsts[cut]] = 2 + below(draw(keys[cut], _SHORT_LENGTH), lengths[firsts[cut]] - 2)

        if not settings.sentence_pairs:
            second_starts, second_lengths, is_random = starts, np.zeros_like(lengths), np.empty(0, dtype=bool)
        else:
            pairer = Pairer(self.corpus, self.index, tokenizer, settings.max_seq_length)
            piece_keys = draw(draw(keys, _PAIRS)[sample], ranges(0, counts))
            lengths, second_starts, second_lengths, is_random = pairer.pair(
                starts, lengths, sample, piece_keys, spare[sample]
            )

        # [CLS] first [SEP], then second [SEP] where there is one.
        sizes = lengths + 2 + second_lengths + (second_lengths > 0)
        offsets = offsets_of(sizes)
        ids = np.full(offsets[-1], tokenizer.sep_id, dtype=np.int64)
        ids[offsets[:-1]] = tokenizer.cls_id
        ids[ranges(offsets[:-1] + 1, lengths)] = self.corpus.tokens[ranges(starts, lengths)]
        second = self.corpus.tokens[ranges(second_starts, second_lengths)]
        ids[ranges(offsets[:-1] + lengths + 2, second_lengths)] = second
        positions = ranges(0, sizes)
        types = (positions >= np.repeat(lengths + 2, sizes)).astype(np.int64)

        none = np.empty(0, np.int64)
        plain = Batch(ids, types, positions, offsets, none, none, is_random.astype(np.int64))
        rate = settings.mask_rate if training else settings.eval_mask_rate or settings.mask_rate
        sample_sizes = np.add.reduceat(sizes, firsts)
        return corrupt(Drawn(plain, sample_sizes, keys, tokenizer, training, rate, settings.whole_word_masking))

    def text(self, size: int) -> Iterator[Text]:
        return text_of(self.corpus, self.index.spans(), size)

    def whole_documents(self) -> Keys:
        starts, lengths = all_of(self.index.spans())
        first = self.corpus.offsets.searchsorted(starts, "left")
        last = self.corpus.offsets.searchsorted(starts + lengths, "right") - 1
        hashes: Keys = self.corpus.hashes[ranges(first, np.maximum(last - first, 0))]
        return hashes

    def holds(self, passages: Passages) -> Flags:
        found = passages.find_in(blocks_of(self.corpus, [], passages.size), _MOST_COPIES)
        is_own = np.zeros(len(found.starts), dtype=bool)
        for starts, lengths in self.index.spans():
            near = slice(*found.starts.searchsorted([starts[0], starts[-1] + lengths[-1]]))
            is_own[near] |= inside(found.starts[near], (starts, lengths))
        return found.occurs(is_own)


def gather(
    sources: Sequence[Samples], source: Ints, numbers: Ints, keys: Keys, training: bool, corrupt: Corrupt
) -> Batch:
    """One batch of samples from several sources, or of none."""
    present: list[int] = np.unique(source).tolist()
    parts = [sources[each].batch(numbers[source == each], keys[source == each], training, corrupt) for each in present]
    if len(parts) == 1:
        return parts[0]
    joined = {field.name: [np.empty(0, dtype=np.int64)] for field in fields(Batch)}
    joined["offsets"], tokens = [np.zeros(1, dtype=np.int64)], 0
    for part in parts:
        shifted = {"offsets": part.offsets[1:] + tokens, "targets": part.targets + tokens}
        for name, arrays in joined.items():
            arrays.append(shifted.get(name, getattr(part, name)))
        tokens += part.tokens
    return Batch(**{name: np.concatenate(arrays) for name, arrays in joined.items()})
