"""Warnings about a corpus that does not suit its tokenizer or the objective."""

import logging
from collections.abc import Sequence

import numpy as np

from pretrain.data.arrays import Ints, below, draw
from pretrain.data.corpus.storage import Corpus
from pretrain.data.tokenize.tokenizer import SENTENCE, Tokenizer
from pretrain.data.tokenize.unknown import check_known

log = logging.getLogger(__name__)

_SAMPLE = 1000  # documents
_LONG_ENOUGH = 64  # tokens, for a document without punctuation


def unknown_rate(counts: Ints, tokenizer: Tokenizer) -> float:
    return 0.0 if tokenizer.unk_id is None else float(counts[tokenizer.unk_id] / counts.sum())


def lost_share(corpus: Corpus) -> float | None:
    """The share of the characters that became unknown tokens or were dropped, spaces aside. None if not counted."""
    facts = corpus.manifest
    if facts["characters"] is None:
        return None
    return float(min(facts["unknown_characters"] / max(facts["characters"], 1), 1))


def check_fit(name: str, corpora: Sequence[Corpus], tokenizer: Tokenizer, strict: bool) -> None:
    """Warn of much unknown text. With `strict`, refuse a corpus that is mostly unknown."""
    tokens = max(unknown_rate(corpus.counts, tokenizer) for corpus in corpora)
    characters = max(lost_share(corpus) or 0 for corpus in corpora)
    advice = (
        "use a --tokenizer made for this text, or train one with a large enough --vocab-size, "
        "or with --tokenizer-type bpe or characters, which take words of any length. "
        "Beside --init-from, these need --new-tokenizer"
    )
    check_known(tokens, characters, name, advice, strict)


def check_whole_words(corpora: Sequence[Corpus], tokenizer: Tokenizer) -> None:
    counts = np.sum([corpus.counts for corpus in corpora], axis=0)
    begins, ideographs = (counts[flags].sum() / counts.sum() for flags in tokenizer.lone_tokens())
    if ideographs > 0.3:
        log.warning(
            "--whole-word-masking has no effect on Chinese characters, which are %.0f%% of the tokens: "
            "the text does not show where their words end, so each is masked by itself",
            100 * ideographs,
        )
    elif begins > 0.999:
        log.warning("--whole-word-masking has no effect: the tokenizer does not split the words of this text")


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
