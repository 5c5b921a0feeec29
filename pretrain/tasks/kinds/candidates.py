"""A cross-encoder reads each query with each passage, so it ranks only the candidates that a retriever has found."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pretrain.data.arrays import Ints
from pretrain.tasks.encoding import EncodedTexts, encode_texts, special_count
from pretrain.tasks.read.examples import Examples
from pretrain.tasks.runner import Runner
from pretrain.tasks.task import Tokenized
from pretrain.tasks.text_setup import TextSetup
from pretrain.tasks.token_checks import check_texts
from pretrain.ticker import Ticker

_PAIRS_AT_ONCE = 400  # for each rank
_LENGTHS_AT_ONCE = 1 << 14


@dataclass(frozen=True)
class Candidates(Tokenized):
    """`texts` are the queries, and `targets` is [queries, depth]: the passages to rank. Pairs are tokenized at need."""

    queries: Sequence[str]
    passages: Sequence[str]
    setup: TextSetup

    @classmethod
    def of(cls, examples: Examples, numbers: Ints, setup: TextSetup) -> "Candidates":
        queries, passages = [setup.pooling.query_prompt + query for (query,) in examples.inputs], examples.passages
        check_texts([[query, passages[own[0]]] for query, own in zip(queries, numbers, strict=True)], setup)
        used, places = np.unique(numbers, return_inverse=True)
        sizes = _lengths(queries, setup)[:, None] + _lengths([passages[each] for each in used], setup)[places]
        cut = int((sizes + special_count(setup.tokenizer, 2) > setup.max_length).sum())
        texts = encode_texts(setup.tokenizer, setup.config, [queries], setup.max_length)
        return cls(replace(texts, truncated=cut), numbers, len(queries), queries, passages, setup)

    @property
    def longest(self) -> int:
        return self.setup.max_length

    def pairs(self, rows: Ints, numbers: Ints) -> EncodedTexts:
        """Each of these queries with each passage in its row of `numbers`."""
        queries = [self.queries[row] for row in rows.repeat(numbers.shape[1]).tolist()]
        columns = queries, [self.passages[number] for number in numbers.ravel().tolist()]
        return encode_texts(self.setup.tokenizer, self.setup.config, columns, self.setup.max_length)

    def rerank(self, run: Runner) -> Tensor:
        """Collective. [queries, 2, depth]: the candidates in order, and their logits. A sigmoid would make ties."""
        count = min(self.rows, -(-self.targets.size // (_PAIRS_AT_ONCE * run.group.size)))
        ticker, logits = Ticker("query", self.rows), []
        for rows in np.array_split(np.arange(self.rows), count):
            logits.append(run.outputs(self.pairs(rows, self.targets[rows]), 1, lambda each: each).view(len(rows), -1))
            ticker.tick(count=len(rows))
        scores, order = torch.cat(logits).sort(descending=True, stable=True)
        return torch.stack([run.tensor(self.targets).gather(1, order).float(), scores], 1)


def _lengths(texts: Sequence[str], setup: TextSetup) -> Ints:
    """In tokens, without special ones, and up to the model's length."""
    parts = (texts[first : first + _LENGTHS_AT_ONCE] for first in range(0, len(texts), _LENGTHS_AT_ONCE))
    encoded = (encode_texts(setup.tokenizer, setup.config, [part], setup.max_length) for part in parts)
    lengths: Ints = np.concatenate([np.diff(each.offsets) for each in encoded])
    return lengths - special_count(setup.tokenizer, 1)
