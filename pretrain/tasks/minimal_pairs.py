"""Minimal pairs, scored by pseudo-log-likelihood (Salazar et al. 2020). It needs no training."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from pretrain.data import Batch, Tokenizer
from pretrain.data.arrays import Ints, offsets_of, ranges
from pretrain.model import Encoder, Inputs, Ops
from pretrain.parallel import Group
from pretrain.tasks.encoding import framed
from pretrain.tasks.read.minimal_pairs import MinimalPairs
from pretrain.ticker import Ticker
from pretrain.trainer.precision import DTYPES, forward_context

_TOKENS = {"cpu": 4096, "cuda": 65_536}  # in a batch


@dataclass(frozen=True)
class PairScores:
    """A model whose outputs are not finite gets NaN."""

    accuracy: float  # the share of pairs whose good sentence is the likelier; a tie counts as wrong
    by_file: dict[str, float]
    ties: int  # mostly pairs that the tokenizer cannot tell apart
    # Of the good and the bad sentences. That per word can be compared between tokenizers.
    token_perplexities: tuple[float, float]
    word_perplexities: tuple[float, float]


def pair_accuracy(
    minimal_pairs: MinimalPairs,
    model: Encoder,
    ops: Ops,
    tokenizer: Tokenizer,
    group: Group,
    progress: Callable[[], None] = lambda: None,
) -> PairScores:
    """Collective. Leaves the model, and torch's generator, as they were. `progress` is called after each batch."""
    sides = minimal_pairs.good, minimal_pairs.bad
    # Sentences with the same tokens are scored once, so that they tie exactly.
    distinct: dict[bytes, int] = {}
    which = np.array(
        [[distinct.setdefault(ids.tobytes(), len(distinct)) for ids in tokenizer.as_stock.encode(s)] for s in sides]
    )
    ids, lengths = np.frombuffer(b"".join(distinct), np.int64), np.array([len(each) // 8 for each in distinct])
    was_training = model.training
    try:
        likelihoods = pseudo_log_likelihoods(ids, lengths, model.eval(), ops, tokenizer, group, progress)[which]
    finally:
        model.train(was_training)

    good, bad = likelihoods
    right = np.where(np.isfinite(good - bad), good > bad, np.nan)
    by_file = {
        minimal_pairs.files[file]: float(right[minimal_pairs.file_of == file].mean())
        for file in np.unique(minimal_pairs.file_of)
    }
    words = np.array([sum(len(sentence.split()) for sentence in side) for side in sides])
    with np.errstate(over="ignore", invalid="ignore"):
        per_token, per_word = (np.exp(-likelihoods.sum(1) / count).tolist() for count in (lengths[which].sum(1), words))
    return PairScores(float(right.mean()), by_file, int((good == bad).sum()), tuple(per_token), tuple(per_word))


@torch.no_grad()
def pseudo_log_likelihoods(
    ids: Ints, lengths: Ints, model: Encoder, ops: Ops, tokenizer: Tokenizer, group: Group, progress: Callable[[], None]
) -> NDArray[np.float64]:
    """Collective. [sentences]: the sum of each token's log probability, in a copy of the sentence that masks it alone.

    Only the masked token of a copy reaches the last feed-forward block and the vocabulary. Of a sentence that is too
    long for the model, a copy holds the stretch around the mask.
    """
    device, offsets = model.decoder[0].device, offsets_of(lengths)
    sentence_of = np.repeat(np.arange(len(lengths)), lengths)  # [copies], of which there is one for each token
    sizes = np.minimum(lengths, model.config.max_length - 2)[sentence_of]
    starts = np.clip(np.arange(len(ids)) - sizes // 2, offsets[sentence_of], offsets[sentence_of + 1] - sizes)

    def batch(copies: Ints) -> Batch:
        places = ranges(starts[copies], sizes[copies])
        masked = places == copies.repeat(sizes[copies])
        tokens, labels = np.where(masked, tokenizer.mask_id, ids[places]), np.where(masked, ids[places], -1)
        texts = framed(tokenizer, tokens, sizes[copies], labels, len(copies)).for_model(model.config)
        return texts.batch(np.arange(len(copies)))

    count = min(len(ids), math.ceil((sizes + 2).sum() / _TOKENS[device.type]))
    parts = np.array_split(np.arange(len(ids)), count) if count else []
    precision = next(
        name for name, dtype in DTYPES.items() if dtype == (torch.float32 if ops.rounds_itself else ops.dtype)
    )
    totals, ticker = np.zeros(len(lengths)), Ticker("batch", math.ceil(count / group.size))
    for copies in parts[group.rank :: group.size]:
        inputs, done = Inputs.of(batch(copies), device), 0
        with forward_context(precision, device):  # type: ignore[arg-type]
            for logits in model.word_logits(model(inputs, ops), inputs, ops):
                rows = slice(done, done := done + len(logits))
                of_right = logits.gather(1, inputs.labels[rows, None])[:, 0]
                most = logits.amax(1)
                log_p = of_right - most - logits.sub_(most[:, None]).exp_().sum(1).log()
                np.add.at(totals, sentence_of[copies[rows]], log_p.cpu().numpy())
        ticker.tick()
        progress()
    return np.array(group.sum(totals.tolist()))
