"""The passages that answer a query, by the similarity of their vectors to its own, or by a cross-encoder's score."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from pretrain.data.arrays import Ints, Keys, below, draw, find, offsets_of
from pretrain.errors import UserError
from pretrain.tasks.kinds.joint_loss import joint_micro_batches
from pretrain.tasks.kinds.reranking import Candidates, find_candidates, rerank
from pretrain.tasks.metrics import Statistics, mean_of_column
from pretrain.tasks.pooling import Pooling
from pretrain.tasks.read.examples import Examples
from pretrain.tasks.read.queries import read_queries
from pretrain.tasks.runner import Runner
from pretrain.tasks.search_heads import SearchHead
from pretrain.tasks.settings import TaskSettings
from pretrain.tasks.task import MicroBatch, Task, Tokenized
from pretrain.tasks.text_setup import TextSetup

log = logging.getLogger(__name__)

_DEPTH = 100  # of the ranking that is kept
_SIMILARITIES_AT_ONCE = 1 << 24
_METRICS = ("ndcg_at_10", "mrr_at_10", "recall_at_1", "recall_at_10", "recall_at_100")


@dataclass(frozen=True)
class _Texts(Tokenized):
    """`texts` are the queries and then the passages. `targets` is [rows, 2]: a query and a relevant passage."""

    pooling: Pooling
    queries: int
    relevant: Keys  # the `_pair_keys` of `targets`, ascending
    negatives: Ints  # passages that the file calls irrelevant, query by query
    negative_offsets: Ints  # [queries + 1]


class Search(Task):
    name = "search"
    head: SearchHead = SearchHead()
    metrics = reported = tuple(mean_of_column(name, column) for column, name in enumerate(_METRICS))

    def __init__(self, settings: TaskSettings) -> None:
        self.splits, layout = read_queries(settings)
        self._pool = (self.splits.get("test") or self.splits["train"]).passages  # a part that is held out keeps all
        passages = len(self._pool)
        self.description = {"test_passages": passages}
        self.summary = f"search ({layout}), among {passages:,} passages in the test"
        if settings.epochs and settings.global_batch_size < 2:
            raise UserError("--task search learns from the other passages of a batch: raise --global-batch-size")

    def questions(self, examples: Examples) -> list[list[Sequence[str]]]:
        """A query with each of its passages, and also alone if the test can rank one of those.

        So a trained query is seen in a shared collection, but a stock question about other documents is not.
        """
        pool = set(self._pool)
        relevant = ([examples.passages[number] for number, grade in own if grade] for own in examples.targets)
        return [
            [*((query, text) for text in own), *[(query,)] * (not pool.isdisjoint(own))]
            for (query,), own in zip(examples.inputs, relevant, strict=True)
        ]

    def describe_model(self, setup: TextSetup) -> dict[str, Any]:
        if not setup.is_cross_encoder:
            return {"ranked_by": setup.pooling.similarity}
        is_large = len(self._pool) > _DEPTH
        return {"ranked_by": "cross-encoder" + f" on the best {_DEPTH} by BM25" * is_large}

    def tokenize(self, examples: Examples, setup: TextSetup) -> Tokenized:
        queries, pooling = [query for (query,) in examples.inputs], setup.pooling
        if examples is self.splits["test"]:
            prompts = f", after the prompts {pooling.query_prompt!r} and {pooling.passage_prompt!r}"
            has_prompts = bool(pooling.query_prompt or pooling.passage_prompt)
            log.info("Ranking  by %s%s", self.describe_model(setup)["ranked_by"], prompts * has_prompts)
        if setup.is_cross_encoder:
            return find_candidates(self.head, setup, queries, examples.passages, _DEPTH)
        texts = self.head.encode_both(queries, examples.passages, setup)
        judged = np.array(
            [
                (row, len(queries) + number, grade > 0)
                for row, own in enumerate(examples.targets)
                for number, grade in own
            ]
        )
        pairs, negatives = judged[judged[:, 2] == 1, :2], judged[judged[:, 2] == 0, :2]
        offsets = offsets_of(np.bincount(negatives[:, 0], minlength=len(queries)))
        relevant = np.sort(_pair_keys(*pairs.T))
        return _Texts(texts, pairs, len(pairs), pooling, len(queries), relevant, negatives[:, 1], offsets)

    def micro_batches(self, run: Runner, data: Tokenized, rows: Ints, key: int) -> list[MicroBatch]:
        """Each query chooses among the passages of the whole step, with one of each query's negatives if it has any.

        A passage is a candidate once, however many queries it answers, and is never a negative for one of those.
        """
        assert isinstance(data, _Texts)
        queries, positives = data.targets[rows].T
        firsts, counts = data.negative_offsets[queries], np.diff(data.negative_offsets)[queries]
        negatives = data.negatives[(firsts + below(draw(key, rows), np.maximum(1, counts)))[counts > 0]]
        passages = np.union1d(positives, negatives)
        right = np.asarray(np.searchsorted(passages, positives))
        also_right, _ = find(_pair_keys(queries[:, None], passages), data.relevant)
        also_right[np.arange(len(rows)), right] = False

        def loss(vectors: Tensor) -> Tensor:
            vectors = data.pooling.comparable(vectors)
            logits = data.pooling.scale * data.pooling.similarities(vectors[: len(rows)], vectors[len(rows) :])
            return F.cross_entropy(logits.masked_fill(run.tensor(also_right), -torch.inf), run.tensor(right))

        return joint_micro_batches(run, data.texts, np.concatenate([queries, passages]), loss, key)

    def predict(self, run: Runner, data: Tokenized) -> Tensor:
        """[queries, 2, depth]: the numbers of the best passages, and their scores."""
        if isinstance(data, Candidates):
            return rerank(run, data)
        assert isinstance(data, _Texts)
        vectors = data.pooling.comparable(self.head.predict(run, data.texts))
        passages = vectors[data.queries :]
        depth = min(_DEPTH, len(passages))

        def nearest(rows: Ints) -> tuple[Ints, Tensor]:
            scores, numbers = data.pooling.similarities(vectors[run.tensor(rows)], passages).topk(depth)
            return rows, torch.cat([numbers.float(), scores], 1)

        own = np.arange(run.group.rank, data.queries, run.group.size)
        parts = np.array_split(own, 1 + len(own) * len(passages) // _SIMILARITIES_AT_ONCE)
        return run.gather(map(nearest, parts), (data.queries, 2 * depth)).view(-1, 2, depth)

    def statistics(self, examples: Examples, predictions: NDArray[Any]) -> Statistics:
        """[queries, metrics], as trec_eval defines them: a passage's gain is its relevance."""
        gains, ideal, relevant = np.zeros((len(examples), _DEPTH)), np.zeros((len(examples), 10)), []
        for row, (own, ranking) in enumerate(zip(map(dict, examples.targets), predictions[:, 0], strict=True)):
            gains[row, : len(ranking)] = [own.get(number, 0.0) for number in ranking.astype(int).tolist()]
            ideal[row, : len(own)] = sorted(own.values(), reverse=True)[:10]
            relevant.append(sum(grade > 0 for grade in own.values()))
        ranks, hits = np.arange(1, 11), gains > 0
        discounts = 1 / np.log2(ranks + 1)
        recalls = [hits[:, :depth].sum(1) / relevant for depth in (1, 10, 100)]
        return np.stack([gains[:, :10] @ discounts / (ideal @ discounts), (hits[:, :10] / ranks).max(1), *recalls], 1)

    def answers(self, examples: Examples, predictions: NDArray[Any]) -> Iterator[dict[str, Any]]:
        for (query,), own, (numbers, scores) in zip(examples.inputs, examples.targets, predictions, strict=True):
            yield {
                "query": query,
                "prediction": examples.passages[int(numbers[0])],
                "relevant": [number for number, grade in own if grade],
                "relevance": [grade for _, grade in own if grade],
                "ranking": numbers.astype(int).tolist(),
                "scores": scores.tolist(),
            }


def _pair_keys(queries: Ints, passages: Ints) -> Keys:
    keys: Keys = (queries << 32 | passages).astype(np.uint64)
    return keys
