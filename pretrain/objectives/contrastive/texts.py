"""Passages and their queries as an embedder reads them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pretrain.data import Batch, Tokenizer
from pretrain.data.arrays import Ints, Keys, draw, offsets_of, ranges
from pretrain.data.sampling.masking import Drawn
from pretrain.data.sampling.queries import Queries, draw_queries, rarity_of
from pretrain.data.sampling.samples import Samples, gather
from pretrain.model.pooling import Pooling

_STREAM = 17  # among the random streams of a sample


@dataclass(frozen=True)
class Passages:
    """Without special tokens. A sample that packs several short documents is as many passages."""

    ids: Ints
    offsets: Ints  # [passages + 1]
    keys: Keys  # [passages], random

    @classmethod
    def of(cls, drawn: Drawn) -> "Passages":
        offsets, samples = drawn.batch.offsets, offsets_of(drawn.sizes)
        lengths, sample = np.diff(offsets) - 2, samples.searchsorted(offsets[:-1], "right") - 1
        keys = draw(draw(drawn.keys, _STREAM)[sample], offsets[:-1] - samples[sample])
        return cls(drawn.batch.input_ids[ranges(offsets[:-1] + 1, lengths)], offsets_of(lengths), keys)

    @classmethod
    def spread_over(cls, sources: Sequence[Samples], most: int) -> "Passages":
        """All of the sources' passages, or `most` that are evenly spread."""
        bounds = offsets_of(np.array([len(source) for source in sources]))
        numbers = np.arange(count := min(most, bounds[-1])) * bounds[-1] // max(1, count)
        source = bounds.searchsorted(numbers, "right") - 1
        batch = gather(sources, source, numbers - bounds[source], draw(0, numbers), False, lambda drawn: drawn.batch)
        total = len(batch.offsets) - 1
        kept = np.arange(count := min(most, total)) * total // max(1, count)
        lengths = np.diff(batch.offsets)[kept] - 2
        return cls(batch.input_ids[ranges(batch.offsets[kept] + 1, lengths)], offsets_of(lengths), draw(0, kept))

    def __len__(self) -> int:
        return len(self.keys)

    def whole(self) -> list[Ints]:
        return np.split(self.ids, self.offsets[1:-1])

    def parts(self, queries: Queries) -> list[Ints]:
        return [self.ids[start : start + length] for start, length in zip(*queries[1:], strict=True)]


class Texts:
    """`counts` has how often each token is in the collection."""

    def __init__(self, tokenizer: Tokenizer, pooling: Pooling, counts: Ints, max_length: int) -> None:
        self.tokenizer, self._rarity = tokenizer, rarity_of(counts)
        prompts = pooling.passage_prompt, pooling.query_prompt
        ids = (tokenizer.as_stock.encode_flat([prompt.rstrip()])[0] for prompt in prompts)
        self._starts = [np.array([tokenizer.cls_id, *each]) for each in ids]
        self._lengths = [min(each or max_length, max_length) for each in (pooling.passage_length, pooling.query_length)]

    def queries(self, passages: Passages, tokens_apart: int, sentence_share: float) -> Queries:
        text = passages.ids, passages.offsets, passages.keys
        return draw_queries(self.tokenizer, *text, self._rarity, tokens_apart, sentence_share)

    def batch(self, passages: Sequence[Ints] = (), queries: Sequence[Ints] = ()) -> Batch:
        """Each after the prompt of its kind. `pair_labels` is 1 for a query."""
        kinds = np.repeat([0, 1], [len(passages), len(queries)])
        rows = [
            np.append(np.append(self._starts[kind], ids)[: self._lengths[kind] - 1], self.tokenizer.sep_id)
            for kind, ids in zip(kinds, [*passages, *queries], strict=True)
        ]
        ids, sizes, none = np.concatenate(rows), np.array([len(row) for row in rows]), np.empty(0, np.int64)
        return Batch(ids, np.zeros_like(ids), ranges(0, sizes), offsets_of(sizes), none, none, kinds)
