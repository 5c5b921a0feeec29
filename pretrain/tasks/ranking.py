"""The best passages for each query, from a pool of any size. Each rank scores its own blocks of the pool."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from pretrain.data.arrays import offsets_of, ranges
from pretrain.data.sampling.queries import token_counts
from pretrain.errors import DivergedError, UserError
from pretrain.model.pooling import Pooling
from pretrain.parallel import Group
from pretrain.tasks.encoding import EncodedTexts
from pretrain.tasks.runner import Runner
from pretrain.tasks.search_heads import embed
from pretrain.ticker import Ticker
from pretrain.trainer.out_of_memory import on_all_ranks_or_none

MOST_PASSAGES = 1 << 24  # whose numbers fp32 holds exactly
_BLOCK, _QUERIES_AT_ONCE = 4096, 1024
_K1, _B = 0.9, 0.4  # Anserini's, which BEIR's baseline uses

Scorer = Callable[[slice], Tensor]  # from some queries to their scores for one block: [queries, passages]


@dataclass(frozen=True)
class Pool:
    blocks: list[tuple[int, EncodedTexts]]  # this rank's, each with the number of its first passage
    size: int
    truncated: int  # on all ranks

    @classmethod
    def of(cls, passages: Sequence[str], encode: Callable[[Sequence[str]], EncodedTexts], group: Group) -> "Pool":
        """Collective. A rank tokenizes only its own blocks."""
        if len(passages) > MOST_PASSAGES:
            raise UserError(f"a search among {len(passages):,} passages is over the limit of {MOST_PASSAGES:,}")
        count = group.size * -(-len(passages) // (group.size * _BLOCK))
        bounds = list(pairwise(number * len(passages) // count for number in range(count + 1)))
        own = [(first, end) for first, end in bounds[group.rank :: group.size] if end > first]
        ticker = Ticker("Tokenizing block", len(own))

        def compact(first: int, end: int) -> tuple[int, EncodedTexts]:
            texts = encode(passages[first:end])
            ticker.tick()
            return first, replace(texts, ids=texts.ids.astype(np.int32), types=texts.types.astype(np.int8))

        blocks = group.build(lambda: [compact(*each) for each in own])
        return cls(blocks, len(passages), int(group.sum([sum(texts.truncated for _, texts in blocks)])[0]))


def best_by_vectors(run: Runner, pooling: Pooling, queries: EncodedTexts, pool: Pool, depth: int) -> Tensor:
    """Collective. [queries, 2, depth]: the passages' numbers, and their scores. It holds one block's vectors."""
    asked, alone = pooling.comparable(embed(run, queries)), replace(run, group=Group())
    ticker = Ticker("passage", sum(len(texts) for _, texts in pool.blocks))

    def scorers() -> Iterator[tuple[int, Scorer]]:
        for first, texts in pool.blocks:
            vectors = pooling.comparable(embed(alone, texts, ticker))
            yield first, lambda rows: pooling.similarities(asked[rows], vectors)  # noqa: B023

    return _best(scorers(), len(queries), min(depth, pool.size), run.device, run.group)


def best_by_bm25(queries: EncodedTexts, pool: Pool, depth: int, words: int, group: Group) -> Tensor:
    """Collective. The same by BM25. Its terms are the model's tokens, so any script will do."""
    holders, tokens = np.zeros(words), 0
    for _, texts in pool.blocks:
        counts = _counts(texts, words)
        holders, tokens = holders + np.bincount(counts.indices, minlength=words), tokens + counts.sum()
    tokens, *holders = group.sum([tokens, *holders])  # type: ignore[assignment]
    asked = _counts(queries, words).multiply(np.log((pool.size + 1) / (np.array(holders) + 0.5))).tocsr()

    def scorers() -> Iterator[tuple[int, Scorer]]:
        for first, texts in pool.blocks:
            weights = _counts(texts, words)
            lengths = weights.sum(1).repeat(np.diff(weights.indptr)) * pool.size / max(1, tokens)
            weights.data /= weights.data + _K1 * (1 - _B + _B * lengths)
            yield first, lambda rows: torch.from_numpy((asked[rows] @ weights.T).toarray())  # noqa: B023

    return _best(scorers(), len(queries), min(depth, pool.size), torch.device("cpu"), group)


def _counts(texts: EncodedTexts, words: int) -> scipy.sparse.csr_array:
    """[texts, words], without the two special tokens of each."""
    lengths = np.diff(texts.offsets) - 2
    return token_counts(texts.ids[ranges(texts.offsets[:-1] + 1, lengths)], offsets_of(lengths), words).astype(float)


def _best(
    scorers: Iterable[tuple[int, Scorer]], queries: int, depth: int, device: torch.device, group: Group
) -> Tensor:
    def own_best() -> Tensor | None:
        best = torch.full((queries, depth), torch.iinfo(torch.int64).min, device=device)
        try:
            for first, score in scorers:
                for rows in (slice(row, row + _QUERIES_AT_ONCE) for row in range(0, queries, _QUERIES_AT_ONCE)):
                    best[rows] = torch.cat([best[rows], _keys(score(rows), first)], 1).topk(depth).values
        except DivergedError:
            return None
        return best

    best = on_all_ranks_or_none(own_best, group)
    if any(group.gather(best is None)) or best is None:
        raise DivergedError("the model's answers are not finite: lower --learning-rate")
    return torch.cat([_merged(part, group) for part in best.split(_QUERIES_AT_ONCE)])


def _merged(best: Tensor, group: Group) -> Tensor:
    """Collective. A transport sums floats, and fp32 holds each 16 bits of a key exactly."""
    every = torch.zeros((group.size, len(best), 4 * best.shape[1]), device=best.device)
    every[group.rank] = best.view(torch.int16)
    group.transport(best.device).all_reduce(every.view(-1))()
    keys = every.short().view(torch.int64).transpose(0, 1).flatten(1).topk(best.shape[1]).values
    return torch.stack([(~keys & 0xFFFFFFFF).float(), _in_order((keys >> 32).int()).view(torch.float32)], 1)


def _keys(scores: Tensor, first: int) -> Tensor:
    """They sort by score, and equal scores by the passage's number, so the blocks and ranks do not matter."""
    numbers = torch.arange(first, first + scores.shape[1], device=scores.device)
    return _in_order(scores.float().contiguous().view(torch.int32)).long() << 32 | ~numbers & 0xFFFFFFFF


def _in_order(bits: Tensor) -> Tensor:
    """Between a float's bits and an integer that sorts as it does, both ways."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)
