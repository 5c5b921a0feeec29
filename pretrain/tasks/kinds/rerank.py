"""A cross-encoder that learns to put a query's relevant passages first among a retriever's."""

import logging
from collections import ChainMap
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor

from pretrain.data.arrays import Ints, below, draw, offsets_of
from pretrain.errors import UserError
from pretrain.parallel.devices import take_device
from pretrain.store.locate import agree_on_source
from pretrain.tasks.answering import Answering
from pretrain.tasks.kinds.candidates import Candidates
from pretrain.tasks.kinds.search import Search
from pretrain.tasks.onnx_network import OnnxNetwork
from pretrain.tasks.ranking import best_by_vectors
from pretrain.tasks.read.examples import Examples
from pretrain.tasks.results import rounded
from pretrain.tasks.runner import Runner
from pretrain.tasks.search_heads import RerankHead
from pretrain.tasks.settings import TaskSettings
from pretrain.tasks.task import MicroBatch, Tokenized
from pretrain.tasks.text_setup import TextSetup
from pretrain.tasks.trained import open_trained

log = logging.getLogger(__name__)

_NEGATIVES = 3  # beside each relevant passage


@dataclass(frozen=True)
class _Groups(Tokenized):
    """`targets` is [rows, 2]: a query and a relevant passage."""

    candidates: Candidates
    negatives: Ints  # query by query
    negative_offsets: Ints  # [queries + 1]

    @property
    def longest(self) -> int:
        return self.candidates.longest


class Rerank(Search):
    name = "rerank"
    head = RerankHead()

    def __init__(self, settings: TaskSettings) -> None:
        super().__init__(settings)
        self._settings = settings
        self._alone: dict[str, dict[str, float | None]] = {}  # the retriever's scores, by the model that it serves

    def describe_model(self, setup: TextSetup) -> dict[str, Any]:
        return super().describe_model(setup) | {"retriever_scores": rounded(self._alone.get(setup.location))}

    @property
    def fingerprint(self) -> object:
        found = [xxhash.xxh3_64_hexdigest(each.numpy().tobytes()) for each in self._by_retriever.values()]
        return [super().fingerprint, found]

    def tokenize(self, examples: Examples, setup: TextSetup) -> Tokenized:
        data = self._candidates(examples, setup)
        if examples is not self.splits.get("train"):
            return data
        # The file's own negatives count, and so does each candidate that is not known to be relevant.
        judged = [dict(own) for own in examples.targets]
        negatives = [
            [number for number in dict.fromkeys([*own, *found]) if not own.get(number)]
            for own, found in zip(judged, data.targets.tolist(), strict=True)
        ]
        pairs = [(row, number) for row, own in enumerate(judged) if negatives[row] for number in own if own[number]]
        if not pairs:
            raise UserError("every candidate of --train is relevant, so there is nothing to learn: raise --candidates")
        flat, offsets = np.array([n for own in negatives for n in own]), offsets_of(np.array([*map(len, negatives)]))
        return _Groups(data.texts, np.array(pairs), len(pairs), data, flat, offsets)

    def micro_batches(self, run: Runner, data: Tokenized, rows: Ints, key: int) -> list[MicroBatch]:
        """A softmax over a relevant passage and a few negatives of the same query (Gao et al. 2021)."""
        assert isinstance(data, _Groups)
        if not len(own := np.array_split(rows, run.group.size)[run.group.rank]):
            return []
        queries, positives = data.targets[own].T
        firsts, counts = data.negative_offsets[queries, None], np.diff(data.negative_offsets)[queries, None]
        chosen = data.negatives[firsts + below(draw(draw(key, own)[:, None], np.arange(_NEGATIVES)), counts)]
        texts = data.candidates.pairs(queries, np.column_stack([positives, chosen]))
        groups = np.arange(len(texts)).reshape(len(own), -1)

        def share(part: Ints) -> Tensor:
            logits = run(texts, part.ravel()).view(part.shape)
            return F.cross_entropy(logits, logits.new_zeros(len(part), dtype=torch.long), reduction="sum") / len(rows)

        count = min(len(own), len(run.split(texts, groups.ravel())))
        return [partial(share, part) for part in np.array_split(groups, count)]

    def _first_stage(self, examples: Examples, setup: TextSetup) -> Tensor:
        split = next(name for name, each in self.splits.items() if each is examples)
        found = self._by_retriever[split] if self._settings.retriever else super()._first_stage(examples, setup)
        if split == "test":
            alone = self._alone[setup.location] = self.scores(self.statistics(examples, found.numpy())[examples.scored])
            log.info("Before   %s alone has ndcg_at_10 %s", self._retriever, rounded(alone["ndcg_at_10"]))
        return found

    @cached_property
    def _by_retriever(self) -> dict[str, Tensor]:
        """Collective. For each split. Those that share a pool are searched together, so it is embedded once."""
        settings, group, found = self._settings, self.group, dict[str, Tensor]()
        if not settings.retriever:
            return found
        model = open_trained(agree_on_source(settings.retriever, None, group).location, _own(settings), group)
        if model.task != "search":
            raise UserError(f"--retriever {settings.retriever} has a head for {model.task}: give an embedder")
        setup, device = model.setup, take_device(settings.device, group, share=settings.share_gpus)
        device = torch.device("cpu") if isinstance(model.network, OnnxNetwork) else device
        setup.pooling = setup.pooling.with_prompts(settings.query_prompt, settings.passage_prompt)
        answering = Answering(model, device, None, settings.micro_batch_size, group, together=True)
        for name, examples in self.splits.items():
            if name in found:
                continue
            sharing = {other: each for other, each in self.splits.items() if each.passages == examples.passages}
            joined = replace(examples, inputs=[query for each in sharing.values() for query in each.inputs])
            joined = replace(joined, themselves=dict(ChainMap(*(each.themselves for each in sharing.values()))))
            queries, pool = self._encode(joined, setup)
            search = partial(best_by_vectors, pooling=setup.pooling, queries=queries, pool=pool, depth=self._depth + 1)
            best = self._without_themselves(joined, answering.attempt(search).cpu())
            found |= zip(sharing, best.split([len(each) for each in sharing.values()]), strict=True)
        return found


def _own(settings: TaskSettings) -> TaskSettings:
    """--tokenizer is the reranker's."""
    return settings.model_copy(update={"tokenizer": None})
