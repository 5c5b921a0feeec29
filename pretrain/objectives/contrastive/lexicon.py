"""A vector for each word, which a contrastive loss fits so that an embedder tells a collection's passages apart."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.data import Batch
from pretrain.data.arrays import Ints, below, draw, permute
from pretrain.data.sampling.queries import token_counts
from pretrain.model.inputs import send
from pretrain.ticker import Ticker

_K1 = 1.2  # as in BM25, repeats of a word count less and less
_BATCH, _NEIGHBOURS = 1024, 4  # passages in a step, and the hard negatives that are mined for each
_PASSES, _FEWEST_STEPS, _MOST_STEPS, _RATE = 50, 100, 1000, 4e-3
# The soft labels are a softmax over the original's cosine plus twice TF-IDF's. The model's own logits are less flat.
_OF_WORDS, _LABEL_SCALE, _SCALE = 2.0, 5.0, 10.0
_USUAL_SPREAD = 0.1  # of the cosines that those scales suit. E5's are several times closer together
_TEACHER_TEMPERATURE = 3.0


class Lexicon(nn.Module):
    """A text's vector is the sum of its words', weighted by TF-IDF of unit length."""

    table: Tensor
    idf: Tensor

    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.register_buffer("table", torch.zeros(words, width))
        self.register_buffer("idf", torch.zeros(words))

    def forward(self, ids: Tensor, offsets: Tensor) -> Tensor:
        """[texts, width]"""
        owners, words = torch.repeat_interleave(offsets.diff().long(), output_size=len(ids)), len(self.idf)
        keys, counts = (owners * words + ids).unique(return_counts=True)
        owners, ids = keys // words, keys % words
        starts = torch.searchsorted(owners, torch.arange(len(offsets), device=ids.device))
        weights = counts / (counts + _K1) * self.idf[ids]
        lengths = torch.segment_reduce(weights.square(), "sum", offsets=starts, unsafe=True).sqrt().clamp(min=1e-6)
        return F.embedding_bag(ids, self.table, starts[:-1], mode="sum", per_sample_weights=weights / lengths[owners])


@dataclass(frozen=True)
class Embedded:
    texts: Batch
    vectors: Tensor  # the original model's, of unit length


@dataclass(frozen=True)
class Judged:
    """A cross-encoder's logits for one query of each passage."""

    queries: Ints  # [passages]
    candidates: Ints  # [passages, candidates]: the passage itself, and its neighbours
    logits: Tensor  # [passages, candidates]
    weight: float  # their share of the loss


def nearest_others(vectors: Tensor) -> Ints:
    """[passages, neighbours]"""
    found = []
    for first in range(0, len(vectors), _BATCH):
        cosines = vectors[first : first + _BATCH] @ vectors.T
        cosines.diagonal(first).fill_(-2)
        found.append(cosines.topk(min(_NEIGHBOURS, len(vectors) - 1)).indices)
    return torch.cat(found).cpu().numpy()


def fit_lexicon(
    lexicon: Lexicon,
    passages: Embedded,
    queries: Embedded,
    query_offsets: Ints,
    neighbours: Ints,
    judged: Judged | None,
    seed: int,
) -> None:
    """Passage i has the queries `query_offsets[i]:query_offsets[i + 1]`. A query chooses among a step's passages.

    Half of those are drawn at random, and each brings one of its `neighbours`. A neighbour may answer the query too,
    which is why the labels are soft. They also keep the result close to the original.
    """
    count, device = len(passages.vectors), lexicon.table.device
    words = len(lexicon.idf)
    holders = np.bincount(
        token_counts(passages.texts.input_ids, passages.texts.offsets, words).indices, minlength=words
    )
    idf, used = np.log((count + 1) / (holders + 0.5)).astype(np.float32), np.flatnonzero(holders)
    of_passages, of_queries = (_tf_idf(each.texts, idf)[:, used] for each in (passages, queries))
    some = queries.vectors[:: -(-len(queries.vectors) // _BATCH)]
    sharpness = _USUAL_SPREAD / float((some @ passages.vectors.T).std(1).mean().clamp(0.01, _USUAL_SPREAD))
    table = torch.zeros(len(used), lexicon.table.shape[1], device=device, requires_grad=True)

    def adapter(texts: Embedded, weights: scipy.sparse.csr_array) -> Callable[[Ints], Tensor]:
        def vectors(rows: Ints) -> Tensor:
            own = weights[rows]
            ids, starts, shares = (send(each, device) for each in (own.indices, own.indptr[:-1], own.data))
            added = F.embedding_bag(ids, table, starts, mode="sum", per_sample_weights=shares)
            return F.normalize(texts.vectors[send(rows, device)] + added)

        return vectors

    passage_vectors, query_vectors = adapter(passages, of_passages), adapter(queries, of_queries)

    def loss(chosen: Ints, key: int) -> Tensor:
        asked = query_offsets[chosen] + below(draw(key, chosen), np.diff(query_offsets)[chosen])
        by_words = send((of_queries[asked] @ of_passages[chosen].T).toarray(), device)
        by_model = queries.vectors[send(asked, device)] @ passages.vectors[send(chosen, device)].T
        labels = (_LABEL_SCALE * (sharpness * by_model + _OF_WORDS * by_words)).softmax(1)
        total = F.cross_entropy(_SCALE * sharpness * query_vectors(asked) @ passage_vectors(chosen).T, labels)
        if not judged:
            return total
        candidates = passage_vectors(judged.candidates[chosen].ravel()).unflatten(0, (len(chosen), -1))
        logits = _SCALE * sharpness * (query_vectors(judged.queries[chosen])[:, None] * candidates).sum(2)
        labels = (judged.logits[send(chosen, device)] / _TEACHER_TEMPERATURE).softmax(1)
        return torch.lerp(total, F.cross_entropy(logits, labels), judged.weight)

    steps = int(np.clip(_PASSES * count / _BATCH, _FEWEST_STEPS, _MOST_STEPS))
    adam, ticker, half = torch.optim.Adam([table], fused=True), Ticker("Fitting word vectors: step", steps), _BATCH // 2
    for step in range(steps):
        epoch, place = np.divmod(step * half + np.arange(half), count)
        drawn, key = permute(place, count, draw(seed, epoch)), int(draw(seed + 1, step)[0])
        chosen = np.union1d(drawn, neighbours[drawn, below(draw(key + 1, drawn), neighbours.shape[1])])
        adam.param_groups[0]["lr"] = _RATE / sharpness**0.5 * (1 - step / steps)
        loss(chosen, key).backward()
        adam.step()
        adam.zero_grad()
        ticker.tick()
    lexicon.idf.copy_(torch.from_numpy(idf))
    lexicon.table[send(used, device)] = table.detach()


def _tf_idf(texts: Batch, idf: np.typing.NDArray[np.float32]) -> scipy.sparse.csr_array:
    """[texts, words]: the weights of `Lexicon.forward`."""
    weights = token_counts(texts.input_ids, texts.offsets, len(idf))
    weights.data *= idf[weights.indices] / (weights.data + _K1)
    weights.data /= np.sqrt(weights.power(2).sum(1)).clip(1e-6).repeat(np.diff(weights.indptr))
    return weights
