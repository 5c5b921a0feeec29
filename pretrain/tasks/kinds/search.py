"""The passages that answer a query, by the similarity of their vectors to its own, or by a cross-encoder's score."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from pretrain.data.arrays import Ints, Keys, below, draw, find, offsets_of
from pretrain.errors import UserError
from pretrain.model.pooling import Pooling
from pretrain.tasks.encoding import EncodedTexts, joined
from pretrain.tasks.kinds.candidates import Candidates
from pretrain.tasks.kinds.joint_loss import joint_micro_batches
from pretrain.tasks.metrics import Statistics, mean_of_column
from pretrain.tasks.ranking import Pool, best_by_bm25, best_by_vectors
from pretrain.tasks.read.examples import Examples
from pretrain.tasks.read.queries import read_queries
from pretrain.tasks.runner import Runner
from pretrain.tasks.search_heads import SearchHead
from pretrain.tasks.settings import TaskSettings
from pretrain.tasks.task import MicroBatch, Task, Tokenized
from pretrain.tasks.text_setup import TextSetup

log = logging.getLogger(__name__)

_DEPTH = 100  # of the deepest metric
_METRICS = ("ndcg_at_10", "mrr_at_10", "recall_at_1", "recall_at_10", "recall_at_100")


@dataclass(frozen=True)
class _Pairs(Tokenized):
    """`texts` are the queries and then the judged passages. `targets` is [rows, 2]: a query and a relevant passage."""

    pooling: Pooling
    relevant: Keys  # the `_pair_keys` of `targets`, ascending
    negatives: Ints  # passages that the file calls irrelevant, query by query
    negative_offsets: Ints  # [queries + 1]


@dataclass(frozen=True)
class _Searched(Tokenized):
    """`texts` are the queries."""

    pooling: Pooling
    examples: Examples
    pool: Pool

    @property
    def longest(self) -> int:
        return max([super().longest, *(int(np.diff(texts.offsets).max()) for _, texts in self.pool.blocks)])


class Search(Task):
    name = "search"
    head: SearchHead = SearchHead()
    metrics = reported = tuple(mean_of_column(name, column) for column, name in enumerate(_METRICS))

    def __init__(self, settings: TaskSettings) -> None:
        self.splits, layout = read_queries(settings)
        self._pool = (self.splits.get("test") or self.splits["train"]).passages  # a part that is held out keeps all
        self._depth, self._retriever = settings.candidates, settings.retriever or "BM25"
        passages = len(self._pool)
        self.description = {"test_passages": passages}
        self.summary = f"{self.name} ({layout}), among {passages:,} passages in the test"
        if self.name == "search" and settings.epochs and settings.global_batch_size < 2:
            raise UserError("--task search learns from the other passages of a batch: raise --global-batch-size")

    @property
    def fingerprint(self) -> object:
        return [super().fingerprint, self._depth]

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
        among = f" on the best {self._depth} by {self._retriever}" * (len(self._pool) > self._depth)
        return {"ranked_by": f"cross-encoder{among}"}

    def tokenize(self, examples: Examples, setup: TextSetup) -> Tokenized:
        if setup.is_cross_encoder:
            return self._candidates(examples, setup)
        if examples is self.splits.get("train"):
            return self._pairs(examples, setup)
        self._say_how(examples, setup)
        queries, pool = self._encode(examples, setup)
        texts = replace(queries, truncated=queries.truncated + pool.truncated)
        return _Searched(texts, np.empty(0), len(queries), setup.pooling, examples, pool)

    def _say_how(self, examples: Examples, setup: TextSetup) -> None:
        if examples is self.splits["test"]:
            prompts = setup.pooling.query_prompt, setup.pooling.passage_prompt
            after = f", after the prompts {prompts[0]!r} and {prompts[1]!r}" * any(prompts)
            log.info("Ranking  by %s%s", self.describe_model(setup)["ranked_by"], after)

    def _encode(self, examples: Examples, setup: TextSetup) -> tuple[EncodedTexts, Pool]:
        queries = self.head.encode_queries([query for (query,) in examples.inputs], setup)
        return queries, Pool.of(examples.passages, partial(self.head.encode_passages, setup=setup), self.group)

    def _candidates(self, examples: Examples, setup: TextSetup) -> Candidates:
        self._say_how(examples, setup)
        return Candidates.of(examples, np.sort(self._first_stage(examples, setup)[:, 0].long().numpy()), setup)

    def _first_stage(self, examples: Examples, setup: TextSetup) -> Tensor:
        found = best_by_bm25(*self._encode(examples, setup), self._depth + 1, setup.config.vocab_size, self.group)
        return self._without_themselves(examples, found)

    def _without_themselves(self, examples: Examples, found: Tensor) -> Tensor:
        """`found` is one deeper than is wanted, since a query that is also a passage must not find itself."""
        own = torch.tensor([examples.themselves.get(query, -1) for (query,) in examples.inputs], device=found.device)
        depth = min(self._depth, found.shape[2] - bool(examples.themselves))
        order = (found[:, 0] == own[:, None]).int().argsort(stable=True)[:, None, :depth]
        return found.gather(2, order.expand(-1, 2, -1))

    def _pairs(self, examples: Examples, setup: TextSetup) -> _Pairs:
        queries = self.head.encode_queries([query for (query,) in examples.inputs], setup)
        judged = np.array([(row, n, grade > 0) for row, own in enumerate(examples.targets) for n, grade in own])
        used, places = np.unique(judged[:, 1], return_inverse=True)
        texts = joined([queries, self.head.encode_passages([examples.passages[number] for number in used], setup)])
        judged[:, 1] = len(queries) + places
        pairs, negatives = judged[judged[:, 2] == 1, :2], judged[judged[:, 2] == 0, :2]
        offsets = offsets_of(np.bincount(negatives[:, 0], minlength=len(queries)))
        return _Pairs(texts, pairs, len(pairs), setup.pooling, np.sort(_pair_keys(*pairs.T)), negatives[:, 1], offsets)

    def micro_batches(self, run: Runner, data: Tokenized, rows: Ints, key: int) -> list[MicroBatch]:
        """Each query chooses among the passages of the whole step, with one of each query's negatives if it has any.

        A passage is a candidate once, however many queries it answers, and is never a negative for one of those.
        """
        assert isinstance(data, _Pairs)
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
            return data.rerank(run)
        assert isinstance(data, _Searched)
        found = best_by_vectors(run, data.pooling, data.texts, data.pool, self._depth + 1)
        return self._without_themselves(data.examples, found)

    def statistics(self, examples: Examples, predictions: NDArray[Any]) -> Statistics:
        """[queries, metrics], as trec_eval defines them: a passage's gain is its relevance."""
        gains, ideal, relevant = np.zeros((len(examples), _DEPTH)), np.zeros((len(examples), 10)), []
        for row, (own, ranking) in enumerate(zip(map(dict, examples.targets), predictions[:, 0, :_DEPTH], strict=True)):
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
