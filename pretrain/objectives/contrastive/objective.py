"""The model learns the vectors of its frozen original plus a lexicon, and is judged on held-out pairs."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.data import Batch, EvalSet
from pretrain.data.arrays import Ints, offsets_of
from pretrain.data.sampling.hdf5_shards import ShardSamples
from pretrain.data.sampling.masking import Drawn
from pretrain.errors import UserError
from pretrain.model import Inputs, Ops, build_model, choose_ops
from pretrain.model.flops import necessary_flops
from pretrain.model.networks import Embedder
from pretrain.model.ops.cpu import CpuOps
from pretrain.model.ops.int16 import Int16Ops
from pretrain.model.ops.reference import Loss
from pretrain.model.ops_choice import int16_is_faster
from pretrain.model.pooling import Pooling, read_pooling
from pretrain.objectives.contrastive.lexicon import Embedded, Judged, Lexicon, fit_lexicon, nearest_others
from pretrain.objectives.contrastive.texts import Passages, Texts
from pretrain.objectives.objective import Objective, Scores, Setup
from pretrain.parallel import Group
from pretrain.ticker import Ticker

log = logging.getLogger(__name__)

_FEWEST_FITTED, _MOST_FITTED = 256, 1 << 15  # passages that the lexicon is fitted on
_MOST_EVALUATED = 4096  # passages, each of which is compared with all
# A passage's tokens for each query, and the share of those that are sentences. Crops teach a word in fewer tokens.
_IN_FITTING, _IN_TRAINING, _IN_EVALUATION = (28, 0.5), (15, 0.15), (1 << 20, 1.0)
_TOKENS = {"cpu": 2048, "cuda": 16_384}  # in a micro-batch without gradients


class Contrastive(Objective):
    loss_names = ("query_loss", "passage_loss")
    heads = ()
    expansion = 2.25
    word_rate = 10.0
    is_saved_alone = True

    @classmethod
    def watched(cls) -> str:
        return "contrastive_loss"

    def prepare(self, setup: Setup) -> list[Tensor]:
        model, data, group = self.model, setup.data, setup.group
        sources = [*setup.sources, *(source for each in data.eval_sets.values() for source in each.sources)]
        if any(isinstance(source, ShardSamples) for source in sources):
            raise UserError("--objective contrastive needs text, and HDF5 shards are masked: pass --objective mlm")
        name, files = str(setup.start.init_from), model.config.sentence_files
        self._pooling = Pooling(**group.on_root(lambda: asdict(read_pooling(files, name, trains=False))))
        longest = max(self._pooling.max_length or model.config.max_length, setup.sampling.max_seq_length)
        self._texts = Texts(data.tokenizer, self._pooling, data.token_counts, min(longest, model.config.max_length))
        original = build_model(model.config.with_dropout(0.0)).to(self.device)
        original.load_state_dict(model.state_dict())
        for head in sorted(set(model.heads.values()) - {"pooler"}):
            model.drop_head(head)
        self._original = Embedder(original, self._pooling).to(self.device).requires_grad_(False)
        group.on_root(lambda: self._original.load_dense(name))
        self._embedder = Embedder(model, self._pooling)
        self._embedder.dense = self._original.dense
        self._lexicon = Lexicon(model.config.vocab_size, self._original.width).to(self.device)
        self._frozen_ops = self._ops_to_answer(setup)
        self.others.append((original, self._frozen_ops))
        model.attach("original", self._original)
        model.attach("lexicon", self._lexicon)
        if not setup.is_resumed:
            group.broadcast_weights(list(self._original.state_dict().values()))
            self._fit(setup)
        return []

    def _ops_to_answer(self, setup: Setup) -> Ops:
        """Collective."""
        if not isinstance(self.ops, CpuOps):
            return self.ops
        ops = choose_ops(self.model.config, self.device, torch.float32, setup.group)
        return Int16Ops(ops.kernels) if int16_is_faster(ops, setup.group) and isinstance(ops, CpuOps) else ops

    def _fit(self, setup: Setup) -> None:
        """Collective. All ranks embed, and rank 0 fits. A short run does not pay for the whole collection."""
        texts, group = self._texts, setup.group
        passages = Passages.spread_over(setup.sources, int(np.clip(4 * setup.samples, _FEWEST_FITTED, _MOST_FITTED)))
        if len(passages) < 2:
            raise UserError("--objective contrastive tells passages apart, and --data has only one: give more text")
        drawn = texts.queries(passages, *_IN_FITTING)
        whole, parts, offsets = passages.whole(), passages.parts(drawn), offsets_of(np.bincount(drawn.owners))
        log.info("Fitting a vector for each word on %s passages and %s queries", f"{len(whole):,}", f"{len(parts):,}")
        with torch.no_grad():
            vectors = self._vectors(whole, parts, self._original_vectors, group, lambda: False, shows=True)
        assert vectors is not None
        if not vectors.isfinite().all():
            raise UserError(f"the vectors of {setup.start.init_from} are not finite here: try --precision bf16 or fp32")
        of_passages, of_queries = F.normalize(vectors).split([len(whole), len(parts)])
        neighbours, judged = nearest_others(of_passages), None
        if setup.judge:
            candidates, decode = np.column_stack([np.arange(len(whole)), neighbours]), texts.tokenizer.decode
            words = [decode(ids) for ids in whole]
            pairs = [(decode(parts[row]), words[n]) for row, own in zip(offsets, candidates, strict=False) for n in own]
            logits = setup.judge(pairs).to(self.device).view(candidates.shape)
            judged = Judged(offsets[:-1], candidates, logits, setup.settings.teacher_weight)
        both = Embedded(texts.batch(whole), of_passages), Embedded(texts.batch((), parts), of_queries)
        group.on_root(lambda: fit_lexicon(self._lexicon, *both, offsets, neighbours, judged, setup.sampling.seed))

    def corrupt(self, drawn: Drawn) -> Batch:
        passages = Passages.of(drawn)
        return self._texts.batch(passages.whole(), passages.parts(self._texts.queries(passages, *_IN_TRAINING)))

    def counts(self, batch: Batch) -> Sequence[int]:
        return (queries := int(batch.pair_labels.sum())), len(batch.pair_labels) - queries

    def losses(self, inputs: Inputs, scales: Sequence[float] | Tensor) -> Sequence[Loss | None]:
        """Squared distances, in units of the original vector's length, which a target keeps for a dot product."""
        with torch.no_grad():
            original = self._original_vectors(inputs)
            length, words = (
                original.norm(dim=1, keepdim=True),
                self._lexicon(inputs.input_ids, inputs.all_layout.offsets[0]),
            )
            targets = F.normalize(original / length + words)
        distances = (self._embedder(inputs, self.ops) / length - targets).square().sum(1)
        is_query = inputs.pair_labels if len(inputs.pair_labels) else torch.zeros_like(distances)
        return Loss.of((distances * is_query).sum(), scales[0]), Loss.of((distances * (1 - is_query)).sum(), scales[1])

    def evaluate(
        self, eval_set: EvalSet, group: Group, limit: int, stop: Callable[[], bool], **_: Any
    ) -> Scores | None:
        """A sentence is taken out of each held-out passage, and must find the rest of it among all the others."""
        passages, texts = Passages.spread_over(eval_set.sources, min(limit, _MOST_EVALUATED)), self._texts
        scores = dict.fromkeys(["eval_contrastive_loss", "eval_contrastive_baseline", "eval_search_accuracy"], math.nan)
        if len(passages) < 2:
            return scores
        drawn = texts.queries(passages, *_IN_EVALUATION)
        lengths = np.minimum(drawn.lengths, -(-np.diff(passages.offsets) // 2))
        places = zip(passages.whole(), drawn.starts - passages.offsets[:-1], lengths, strict=True)
        rests = [np.delete(ids, slice(start, start + length)) for ids, start, length in places]
        with self.evaluating():
            parts = passages.parts(drawn._replace(lengths=lengths))
            vectors = self._vectors(rests, parts, lambda inputs: self._embedder(inputs, self.ops), group, stop)
        if vectors is None:
            return None
        of_passages, of_queries = self._pooling.comparable(vectors).double().chunk(2)
        similarities, right = (
            self._pooling.similarities(of_queries, of_passages),
            torch.arange(len(rests)).to(self.device),
        )
        # Models spread their similarities differently, so each is judged at the temperature that suits it best.
        logits = similarities / similarities.std().clamp(min=1e-12)
        loss = torch.stack([F.cross_entropy(logits * 1.1**power, right) for power in range(-25, 26)]).min()
        accuracy = (similarities.argmax(1) == right).double().mean()
        return dict(zip(scores, [float(loss), math.log(len(rests)), float(accuracy)], strict=True))

    def _original_vectors(self, inputs: Inputs) -> Tensor:
        with self.forward_context():
            vectors: Tensor = self._original(inputs, self._frozen_ops)
        return vectors.float()

    def _vectors(
        self,
        passages: Sequence[Ints],
        queries: Sequence[Ints],
        embed: Callable[[Inputs], Tensor],
        group: Group,
        stop: Callable[[], bool],
        shows: bool = False,
    ) -> Tensor | None:
        """Collective. [passages + queries, width], or None if `stop` says so on any rank."""
        rows, size = [*passages, *queries], _TOKENS[self.device.type]
        ends = np.cumsum([len(ids) + 2 for ids in rows])
        parts = np.split(np.arange(len(rows)), np.flatnonzero(np.diff(ends // size)) + 1)
        vectors = torch.zeros(len(rows), self._original.width, device=self.device)
        ticker = Ticker("Embedding: micro-batch", -(-len(parts) // group.size))
        for first in range(0, len(parts), group.size):
            if group.sum([stop()])[0]:
                return None
            for part in parts[first + group.rank : first + group.rank + 1]:
                kinds = ([rows[n] for n in part if (n < len(passages)) == is_passage] for is_passage in (True, False))
                vectors[part[0] : part[-1] + 1] = embed(Inputs.of(self._texts.batch(*kinds), self.device))
            if shows:
                ticker.tick()
        group.transport(self.device).all_reduce(vectors.view(-1))()
        return vectors

    def describe(self) -> str:
        return "a frozen copy of it, and a vector for each word that a contrastive loss has fitted to this text"

    @property
    def replayable(self) -> bool:
        """The lexicon's shapes depend on the words in a micro-batch."""
        return False

    def charts(self) -> dict[str, str]:
        return {"search_accuracy": "Held-out sentences that find their passage"}

    def flops(self, batch: Batch) -> float:
        return necessary_flops(self.model.config, replace(batch, pair_labels=batch.labels), is_all_read=True) * 4 / 3
