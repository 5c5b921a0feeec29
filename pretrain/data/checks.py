"""Signs that a corpus was not read as its owner meant."""

import logging
from collections.abc import Sequence

import numpy as np

from pretrain.data.arrays import Ints, below, draw
from pretrain.data.corpus import Corpus
from pretrain.data.tokenizer import SENTENCE, Tokenizer
from pretrain.errors import UserError

log = logging.getLogger(__name__)

_SAMPLE = 1000  # documents
_LONG_ENOUGH = 64  # tokens, for a document without punctuation


def unknown_rate(counts: Ints, tokenizer: Tokenizer) -> float:
    return 0.0 if tokenizer.unk_id is None else float(counts[tokenizer.unk_id] / counts.sum())


def check_fit(name: str, corpora: Sequence[Corpus], tokenizer: Tokenizer, strict: bool) -> None:
    """Warn of many unknown tokens. With `strict`, refuse a corpus that is mostly unknown."""
    rate = max(unknown_rate(corpus.counts, tokenizer) for corpus in corpora)
    message = (
        f"{rate:.0%} of the tokens of {name} are unknown to the tokenizer: "
        "use a --tokenizer made for this text, or train one with a large enough --vocab-size"
    )
    if strict and rate > 0.5:
        raise UserError(message)
    if rate > 0.02:
        log.warning("%s", message)


def check_pairs(corpora: Sequence[Corpus], tokenizer: Tokenizer) -> None:
    """Warn if about half the documents or more are a single short sentence, such as a heading."""
    for corpus in corpora:
        count = len(corpus.hashes)
        chosen = np.arange(count) if count <= _SAMPLE else below(draw(0, np.arange(_SAMPLE)), count)
        documents = (corpus.tokens[corpus.offsets[each] : corpus.offsets[each + 1]] for each in chosen)
        share = np.mean([len(ids) < _LONG_ENOUGH and SENTENCE not in tokenizer.breaks(ids) for ids in documents])
        if share > 0.45:
            log.warning(
                "%.0f%% of the documents are one sentence or less, too short to pair. If blank lines do not end "
                "documents in this text, pass --document-break file; if they are short, pass --objective mlm",
                100 * share,
            )
            return
