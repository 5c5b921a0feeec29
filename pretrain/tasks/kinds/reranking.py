"""A cross-encoder reads each query with each passage, so it ranks only the candidates that BM25 finds in the pool."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pretrain.data.arrays import Ints, ranges
from pretrain.tasks.encoding import EncodedTexts, encode_texts
from pretrain.tasks.runner import Runner
from pretrain.tasks.search_heads import SearchHead
from pretrain.tasks.task import Tokenized
from pretrain.tasks.text_setup import TextSetup
from pretrain.tasks.token_checks import check_texts
from pretrain.ticker import Ticker

_K1, _B = 0.9, 0.4  # Anserini's, which BEIR's baseline uses
_QUERIES_AT_ONCE = 4  # for each rank


@dataclass(frozen=True)
class Candidates(Tokenized):
    """`texts` are the queries and then the passages. `targets` is [queries, depth]: the passages to rank."""

    pairs_of: Callable[[Ints], EncodedTexts]  # these queries, each with each of its candidates


def find_candidates(
    head: SearchHead, setup: TextSetup, queries: Sequence[str], passages: Sequence[str], depth: int
) -> Candidates:
    texts = head.encode_both(queries, passages, setup)
    numbers = best_by_bm25(texts, len(queries), min(depth, len(passages)))
    lengths, specials = np.diff(texts.offsets) - 2, len(setup.tokenizer.template(2)) - 2
    cut = lengths[: len(queries), None] + lengths[len(queries) + numbers] + specials > setup.max_length

    asked = [setup.pooling.query_prompt + query for query in queries]
    check_texts([[query, passages[own[0]]] for query, own in zip(asked, numbers, strict=True)], setup)

    def pairs_of(rows: Ints) -> EncodedTexts:
        pairs = [(asked[row], passages[number]) for row in rows for number in numbers[row]]
        return encode_texts(setup.tokenizer, setup.config, list(zip(*pairs, strict=True)), setup.max_length)

    return Candidates(replace(texts, truncated=int(cut.sum())), numbers, len(queries), pairs_of)


def rerank(run: Runner, data: Candidates) -> Tensor:
    """Collective. [queries, 2, depth]: the candidates in order, and their logits. A sigmoid would make ties."""
    parts = np.array_split(np.arange(data.rows), -(-data.rows // (_QUERIES_AT_ONCE * run.group.size)))
    ticker, logits = Ticker("block of queries", len(parts)), []
    for rows in parts:
        logits.append(run.outputs(data.pairs_of(rows), 1, lambda each: each).view(len(rows), -1))
        ticker.tick()
    scores, order = torch.cat(logits).sort(descending=True, stable=True)
    return torch.stack([run.tensor(data.targets).gather(1, order).float(), scores], 1)


def best_by_bm25(texts: EncodedTexts, queries: int, depth: int) -> Ints:
    """[queries, depth], in the order of the pool. The terms are the model's tokens, so any script will do."""
    lengths = np.diff(texts.offsets)[queries:] - 2
    count, ids = len(lengths), texts.ids[ranges(texts.offsets[queries:-1] + 1, lengths)].astype(np.int64)
    keys, repeats = np.unique(ids * count + np.arange(count).repeat(lengths), return_counts=True)
    tokens, passages = np.divmod(keys, count)
    weights = repeats / (repeats + _K1 * (1 - _B + _B * lengths[passages] / lengths.mean()))
    best = []
    for row in range(queries):
        own = texts.ids[texts.offsets[row] + 1 : texts.offsets[row + 1] - 1]
        firsts = np.searchsorted(tokens, own)
        holders = np.searchsorted(tokens, own, side="right") - firsts
        places, rarity = ranges(firsts, holders), np.log1p((count - holders + 0.5) / (holders + 0.5))
        scores = np.bincount(passages[places], weights[places] * rarity.repeat(holders), count)
        least = np.partition(scores, -depth)[-depth]
        best.append(np.sort(np.concatenate([np.flatnonzero(scores > least), np.flatnonzero(scores == least)])[:depth]))
    return np.array(best)
